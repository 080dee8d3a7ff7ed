"""Names a data set by its content, whichever of its columns a job goes on to use."""

from collections.abc import Sequence
from typing import Any

from tierfed.core.data_options import DataOptions, ReadOptions
from tierfed.data import binary
from tierfed.data.collect.store import identity_of, is_store
from tierfed.data.corpus import Request
from tierfed.data.load import read
from tierfed.data.sources import kind_of, path_of


def identities(sources: Sequence[Any], options: ReadOptions) -> list[str]:
    """The fingerprints under which a privacy ledger knows `sources`."""
    paths = [path for source in sources if kind_of(source) == "array" and (path := path_of(source))]
    if paths and len(paths) == len(sources):
        return list(map(binary.identity, paths))
    stores = [path for source in sources if (path := path_of(source)) and is_store(path)]
    if stores and len(stores) == len(sources):  # One may have no rows yet, or a great many.
        return list(map(identity_of, stores))
    reading = DataOptions(**{name: getattr(options, name) for name in ReadOptions.model_fields})
    return read(sources, None, Request(reading, needs_label=False)).fingerprints()
