"""Collects the chunks of tables in one matrix, which is the only full copy of the data."""

import mmap
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from tierfed.core.arrays import Floats, Ids
from tierfed.data.schema import Schema
from tierfed.data.tables.cells import Cells, blanked, factorize, in_halves, whole
from tierfed.data.tables.table import Chunk, Table


@dataclass(frozen=True)
class Slot:
    """A column to collect. One that is not kept as `text` is read as numbers wherever a sample allows."""

    name: str
    text: bool = False
    advice: str = ""


class Gathered:
    """A row for each row of the tables added, and a column for each slot."""

    def __init__(self, slots: Sequence[Slot], expected_rows: int = 0) -> None:
        self.slots = slots
        # The spare rows cost nothing unless they are written.
        self._store = np.empty((expected_rows + expected_rows // 8, len(slots)))
        _claim(self._store[: expected_rows - expected_rows // 8])
        self._height = 0
        self.tables: list[Table] = []
        self.bounds = [0]
        self._texts: list[dict[int, pl.Series]] = []
        self._starts: list[int] = []
        self._row_numbers: list[range | Ids] = []

    @property
    def matrix(self) -> Floats:
        return self._store[: self._height]

    def add(self, table: Table, chunks: Iterable[Chunk] | None = None) -> None:
        names = [table.find(slot.name) for slot in self.slots]
        plain = plain_columns(table, self.slots)
        pieces: dict[int, list[pl.Series]] = {
            at: [] for at, name in enumerate(names) if name is not None and name not in plain
        }
        for chunk in table.chunks(plain) if chunks is None else chunks:
            start, height = self._height, chunk.frame.height
            columns = []
            for at, name in enumerate(names):
                if name is None:
                    column = pl.Series(np.full(height, np.nan))
                elif at in pieces:
                    column = _coded(chunk.frame[name], pieces[at])
                else:
                    column = _numbers(table, chunk, name, self.slots[at].advice)
                columns.append(column.alias(str(at)))
            block = pl.DataFrame(columns).to_numpy(writable=True).reshape(height, len(names))
            blanked(block, ())
            if sentinels := table.notation.sentinels:
                numeric = [at for at in range(len(names)) if at not in pieces]
                block[:, numeric] = blanked(block[:, numeric], sentinels)
            self._height += height
            if self._height > len(self._store):
                # Resizing in place moves pages rather than bytes, so the matrix is never held twice.
                # No view of it outlives a statement until all tables are added.
                self._store.resize((self._height, len(names)), refcheck=False)
            self._store[start : self._height] = block
            self._starts.append(start)
            self._row_numbers.append(chunk.rows)
        self.tables.append(table)
        self.bounds.append(len(self.matrix))
        self._texts.append({at: self._merged(at, texts) for at, texts in pieces.items()})

    def _merged(self, slot: int, pieces: list[pl.Series]) -> pl.Series:
        """The distinct texts of the latest table's chunks, to which its codes then refer."""
        if len(pieces) < 2:
            return pieces[0] if pieces else pl.Series(dtype=pl.String)
        places, texts = factorize(pl.concat(pieces))
        codes = self.matrix[self.bounds[-2] :, slot]
        codes[:] = np.append(places, np.nan)[whole(codes)]
        return texts

    def cells(self, slot: int) -> list[Cells]:
        """The slot's column in each table. Their `values` are views of the matrix."""
        return [
            Cells(
                table,
                table.find(self.slots[slot].name) or self.slots[slot].name,
                self.matrix[start:stop, slot],
                texts.get(slot),
                lambda row, start=start: self._row_number(start + row),  # type: ignore[misc]
            )
            for table, texts, start, stop in zip(
                self.tables, self._texts, self.bounds, self.bounds[1:], strict=False
            )
        ]

    def _row_number(self, row: int) -> int:
        chunk = bisect_right(self._starts, row) - 1
        return int(self._row_numbers[chunk][row - self._starts[chunk]])

    def keep(self, slots: Sequence[int]) -> Floats:
        """Only these columns, moved to the left of the matrix. The others are lost."""
        if list(slots) != list(range(len(slots))):
            for start in range(0, len(self.matrix), 4096):
                block = self.matrix[start : start + 4096]
                block[:, : len(slots)] = block[:, slots]
        return self.matrix[:, : len(slots)]


def _claim(rows: Floats) -> None:
    """Has the system map the pages of `rows` now, on two cores. Met one by one, each would stall the parser."""
    pages = rows.reshape(-1)[:: mmap.PAGESIZE // rows.itemsize]
    in_halves(len(pages), lambda half: pages[half].fill(0))


def plain_columns(table: Table, slots: Sequence[Slot]) -> set[str]:
    """The table's own names for the slots that can be read straight into numbers."""
    wanted = {table.find(slot.name) for slot in slots} - {
        table.find(slot.name) for slot in slots if slot.text
    }
    return {name for name in wanted if name is not None and table.is_plain(name)}


def _coded(column: pl.Series, pieces: list[pl.Series]) -> pl.Series:
    """Each cell's place in `pieces`, end to end, which gains a piece if the first lacks any of its texts."""
    column = column.cast(pl.String)
    if len(pieces) == 1:
        codes = column.cast(pl.Enum(pieces[0]), strict=False).to_physical()
        if codes.null_count() == column.null_count():
            return codes.cast(pl.Float64)
    places, texts = factorize(column)
    offset = sum(map(len, pieces))
    pieces.append(texts)
    return pl.Series(places + offset)


def _numbers(table: Table, chunk: Chunk, name: str, advice: str) -> pl.Series:
    column = chunk.frame[name]
    if (dtype := column.dtype) != pl.String:
        return column if dtype == pl.Float64 else column.cast(pl.Float64)
    if table.notation.decimal != "comma":
        numbers = column.cast(pl.Float64, strict=False)
        if numbers.null_count() == column.null_count():
            return numbers
    return pl.Series(Cells.of(table, column, chunk.rows).numbers(advice=advice))


def input_slots(schema: Schema) -> list[Slot]:
    return [Slot(column.name, column.type != "number" or bool(column.unit)) for column in schema.columns]


def label_slot(schema: Schema) -> Slot:
    return Slot(schema.label or "", schema.task != "regress" or bool(schema.label_unit))
