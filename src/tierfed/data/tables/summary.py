"""Accounts of a whole table: for people, and for hashing."""

import zlib
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import polars as pl

from tierfed.core.arrays import Floats
from tierfed.data.schema import Column
from tierfed.data.tables.cells import Cells
from tierfed.data.tables.gather import Slot, plain_columns
from tierfed.data.tables.table import Table
from tierfed.data.words import fold, listing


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
    slots = [Slot(name) for name in table.names]
    for chunk in table.chunks(plain_columns(table, slots)):
        columns = []
        for column in chunk.frame:
            if column.dtype == pl.String:
                cells = Cells.of(table, column, chunk.rows)
                sums = pl.Series([zlib.crc32(fold(text).encode()) for text in cells.clean], dtype=pl.Float64)
                values = table.notation.numbers(cells.clean).fill_null(sums).to_numpy()
                columns.append(
                    np.append(np.where(cells.gaps.to_numpy(), np.nan, values), np.nan)[cells.codes]
                )
            else:
                columns.append(column.cast(pl.Float64).to_numpy())
        yield np.column_stack(columns)
