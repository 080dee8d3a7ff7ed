"""`tierfed.inspect`."""

import os
from typing import Any

from tierfed.core.data_options import DataOptions
from tierfed.core.job import validated
from tierfed.data.describe import describe


def inspect(data: Any, **options: Any) -> dict[str, Any]:
    """How `data` would be read: its rows, its columns and their types, and what is left out and why."""
    entries = list(data) if isinstance(data, list | tuple) else [data]
    if not all(isinstance(entry, str | os.PathLike) for entry in entries):
        from tierfed.learn.sources import as_sources  # Files alone are inspected without loading PyTorch.

        entries = as_sources(data)
    return describe(entries, validated(DataOptions, options))
