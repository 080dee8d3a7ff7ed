"""Accounts of a whole table: for people, and for hashing."""

import zlib
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import polars as pl

from tierfed.core.arrays import Floats
from tierfed.data.schema import Column
from tierfed.data.tables import dates
from tierfed.data.tables.cells import Cells
from tierfed.data.tables.gather import Slot, plain_columns
from tierfed.data.tables.table import Table
from tierfed.data.words import TRUTH, fold, listing


def column_facts(column: Column, values: Floats) -> dict[str, Any]:
    if column.type == "category":
        missing = int((values == column.values.index("")).sum()) if "" in column.values else 0
        known = [value for value in column.values if value]
        detail = f"{'over ' if column.buckets else ''}{len(known)} values: {listing(known, 5)}"
    else:
        missing, ends = int(np.isnan(values).sum()), (np.nanmin(values), np.nanmax(values))
        if column.type == "date":
            moments = (datetime(1970, 1, 1) + timedelta(seconds=max(float(end), -6e10)) for end in ends)
            detail = " to ".join(f"{moment:%Y-%m-%d %H:%M}".removesuffix(" 00:00") for moment in moments)
        else:
            detail = (
                "yes or no" if column.type == "flag" else f"{ends[0]:g} to {ends[1]:g} {column.unit}".strip()
            )
    return {"name": column.name, "type": column.type, "missing": missing, "detail": detail}


def every_cell(table: Table) -> Iterator[Floats]:
    """All of a table as numbers, with a checksum for each text, in a way that re-saving keeps."""
    for chunk in table.chunks(plain_columns(table, [Slot(name) for name in table.names])):
        yield np.column_stack([_as_numbers(table, column) for column in chunk.frame])


def _as_numbers(table: Table, column: pl.Series) -> Floats:
    if column.dtype != pl.String:
        return column.cast(pl.Float64).to_numpy()
    cells = Cells.of(table, column, range(len(column)))
    # No date is a number too, so the order of these readings changes no hash.
    found = dates.seconds(cells.clean, table.notation.date_order or "dmy")
    for reading in (table.notation.numbers, _checksums):
        if len(rest := found.is_null().arg_true()):
            found.scatter(rest, reading(cells.clean.gather(rest)))
    return cells.by_row(found)


def _checksums(clean: pl.Series) -> pl.Series:
    # Most cleaned texts are folded already, and finding the others costs far less than folding all.
    if len(odd := clean.str.contains(r"[^ -~]|  |[.,]00?$").arg_true()):
        clean = clean.scatter(odd, list(map(fold, clean.gather(odd))))
    sums = np.fromiter(map(zlib.crc32, clean.cast(pl.Binary).to_list()), np.float64, len(clean))
    return clean.replace_strict(TRUTH, default=pl.Series(sums), return_dtype=pl.Float64)
