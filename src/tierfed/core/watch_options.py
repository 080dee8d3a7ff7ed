"""The options that say who watches a run. They never change its result. `Job` includes them."""

import os
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tierfed.core.data_options import Options


def _text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Location = Annotated[str, BeforeValidator(_text)]


class TrackOptions(Options):
    """Where a run's history goes. `track` takes these too."""

    tensorboard: Location | None = Field(
        None, min_length=1, description="A TensorBoard log folder to write the run's history under."
    )
    mlflow: Location | None = Field(
        None, min_length=1, description="An MLflow tracking URI to send the run's history to."
    )
    mlflow_experiment: str | None = Field(None, min_length=1, description="The MLflow experiment: tierfed.")


class WatchOptions(TrackOptions):
    live: bool | None = Field(None, description="Serve a live page of the run on loopback.")
    live_port: int | None = Field(None, ge=1, le=65535, description="The live page's port: a free one.")


# They are for one command alone, so neither a run's job file nor an offer to devices holds them.
WATCHING = frozenset(WatchOptions.model_fields)
