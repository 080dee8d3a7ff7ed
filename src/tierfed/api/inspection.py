"""`tierfed.inspect`."""

import os
from pathlib import Path
from typing import Any

from tierfed.core.data_options import DataOptions
from tierfed.core.job import validated
from tierfed.core.runs import replacing
from tierfed.data.corpus import Request
from tierfed.data.describe import describe
from tierfed.data.load import read


def entries_of(data: Any) -> list[Any]:
    """Each device's data. Files alone are taken without loading PyTorch."""
    entries = list(data) if isinstance(data, list | tuple) else [data]
    if all(isinstance(entry, str | os.PathLike) for entry in entries):
        return entries
    from tierfed.learn.sources import as_sources

    return as_sources(data)


def inspect(data: Any, *, schema: str | os.PathLike[str] | None = None, **options: Any) -> dict[str, Any]:
    """How `data` would be read: its rows, its columns and their types, and what is left out and why.

    With `schema`, also write the draft schema to that file.
    """
    entries, reading = entries_of(data), validated(DataOptions, options)
    if schema is not None:
        with replacing(Path(schema)) as scratch:
            scratch.write_text(
                read(entries, None, Request(reading)).schema.model_dump_json(indent=1), encoding="utf-8"
            )
    return describe(entries, reading)
