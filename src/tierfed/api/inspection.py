"""`tierfed.inspect`."""

import os
from typing import Any

from tierfed.core.data_options import DataOptions
from tierfed.core.job import validated
from tierfed.data.describe import describe


def entries_of(data: Any) -> list[Any]:
    """Each device's data. Files alone are taken without loading PyTorch."""
    entries = list(data) if isinstance(data, list | tuple) else [data]
    if all(isinstance(entry, str | os.PathLike) for entry in entries):
        return entries
    from tierfed.learn.sources import as_sources

    return as_sources(data)


def inspect(data: Any, **options: Any) -> dict[str, Any]:
    """How `data` would be read: its rows, its columns and their types, and what is left out and why."""
    return describe(entries_of(data), validated(DataOptions, options))
