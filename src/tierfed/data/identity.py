"""Names a data set by its content, whichever of its columns a job goes on to use."""

from collections.abc import Sequence
from typing import Any

from tierfed.core.data_options import DataOptions, ReadOptions
from tierfed.data.corpus import Request
from tierfed.data.load import read


def identities(sources: Sequence[Any], options: ReadOptions) -> list[str]:
    """The fingerprints under which a privacy ledger knows `sources`."""
    reading = DataOptions(**{name: getattr(options, name) for name in ReadOptions.model_fields})
    return read(sources, None, Request(reading, needs_label=False)).fingerprints()
