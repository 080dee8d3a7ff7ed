"""Matches the rows of several tables by an id."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from tierfed.core.arrays import Ids
from tierfed.core.errors import InputError
from tierfed.data.tables.table import Table
from tierfed.data.words import counted, listing


@dataclass(frozen=True)
class Tally:
    source: str
    rows: int
    without_id: int
    repeated: int  # Ids that are on more than one row.
    unmatched: int  # Ids that some other table lacks.

    def __str__(self) -> str:
        empty = f", and {counted(self.without_id, 'row')} with no id" if self.without_id else ""
        return (
            f"{self.source} has {counted(self.rows, 'row')}, with {counted(self.repeated, 'repeated id')} and "
            f"{counted(self.unmatched, 'unmatched id')}{empty}."
        )


@dataclass(frozen=True)
class Alignment:
    """Table `t` has `ids[i]` in its row `rows[t][i]`. The ids are sorted, so no table's own order matters."""

    ids: pl.Series
    rows: list[Ids]
    tallies: list[Tally]

    @property
    def sizes(self) -> list[int]:
        return [tally.rows for tally in self.tallies]

    def warnings(self) -> list[str]:
        if all(size == len(self.ids) for size in self.sizes):
            return []
        each = " ".join(map(str, self.tallies))
        return [f"Warning: only the {counted(len(self.ids), 'row')} that every party has can be used. {each}"]

    def notices(self) -> list[str]:
        told = (
            f"Aligned {counted(len(self.ids), 'row')}. Whoever aligns sees every party's ids, and each party "
            "learns which of its own the others have too."
        )
        return [told, *self.warnings()]

    def counts(self) -> dict[str, Any]:
        names = ("rows", "without_id", "repeated", "unmatched")
        return {"matched": len(self.ids)} | {name: [getattr(t, name) for t in self.tallies] for name in names}


def _ids(table: Table, name: str) -> pl.Series:
    """Ids as text, with null for none. 17 and 17.0 are one id, since a spreadsheet turns one into the other."""
    own = table.find(name) or name
    pieces = [chunk.frame[own].cast(pl.String) for chunk in table.chunks(())]
    texts = pl.concat([pl.Series(own, [], pl.String), *pieces]).str.strip_chars()
    texts = texts.str.replace(r"^(-?[0-9]+)\.0$", "$1")
    gaps = texts.str.to_lowercase().is_in(["", "nan", "null", *table.notation.missing])
    return texts.set(gaps.fill_null(False), None).alias("id")


def align(tables: Sequence[Table], id_column: str) -> Alignment:
    columns = [_ids(table, id_column) for table in tables]
    known = [column.drop_nulls() for column in columns]
    holders = pl.concat([ids.unique() for ids in known]).value_counts()
    shared = holders.filter(pl.col("count") == len(tables)).select("id").sort("id")
    repeats = [ids.filter(ids.is_duplicated()).unique(maintain_order=True) for ids in known]
    tallies = [
        Tally(table.source, len(column), column.null_count(), len(again), ids.n_unique() - shared.height)
        for table, column, ids, again in zip(tables, columns, known, repeats, strict=True)
    ]
    each = " ".join(map(str, tallies))
    if examples := [value for again in repeats for value in again.head(3)]:
        raise InputError(
            f"Cannot align rows by {id_column!r}, since ids such as {listing(examples[:3])} are on several rows. "
            f"{each} Keep one row for each id, or name another --id-column."
        )
    if not shared.height:
        firsts = "; ".join(listing(ids.head(2)) or "none" for ids in known)
        raise InputError(
            f"No value of {id_column!r} is in every party's table. {each} Their first ids are {firsts}. Write "
            "ids alike, in case and leading zeros too, or name another --id-column."
        )
    rows = [
        shared.join(column.to_frame().with_row_index("row"), "id", maintain_order="left")["row"]
        .cast(pl.Int64)
        .to_numpy()
        for column in columns
    ]
    return Alignment(shared["id"], rows, tallies)
