"""The options that say who watches a run. They never change its result. `Job` includes them."""

from pydantic import Field

from tierfed.core.data_options import Options


class WatchOptions(Options):
    live: bool | None = Field(None, description="Serve a live page of the run on loopback.")
