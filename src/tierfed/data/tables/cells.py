"""One column of one table, and its reading as numbers, flags, dates, categories or labels."""

import re
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NoReturn

import numpy as np
import polars as pl

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.errors import InputError
from tierfed.data.labels import Labels, tally
from tierfed.data.schema import Column
from tierfed.data.tables import dates
from tierfed.data.tables.notation import cleaned, is_number, split_units
from tierfed.data.tables.table import Table
from tierfed.data.words import TRUTH, fold, number_text, quoted, value_key

_LONG = 100_000


def factorize(column: pl.Series) -> tuple[Floats, pl.Series]:
    """The distinct texts of a column, after each row's place among them, which is NaN for a null."""
    column = column.cast(pl.String)
    texts = column.drop_nulls().unique(maintain_order=True)
    if len(texts) == len(column):  # As with times, where an Enum would cost the most and tell nothing.
        return np.arange(len(texts), dtype=np.float64), texts
    return column.cast(pl.Enum(texts)).to_physical().cast(pl.Float64).to_numpy(), texts


@dataclass
class Cells:
    """`values` are the numbers themselves, or places in `texts`, so that each text is read only once."""

    table: Table
    name: str
    values: Floats
    texts: pl.Series | None
    row_number: Callable[[int], int]

    @classmethod
    def of(cls, table: Table, column: pl.Series, rows: Sequence[int] | Ids) -> "Cells":
        return cls(table, column.name, *factorize(column), lambda row: int(rows[row]))

    def apart(self) -> "Cells":
        """With values of its own, which are quicker to pass over, and outlast the matrix."""
        return replace(self, values=copy_column(self.values, np.empty(len(self.values))))

    @cached_property
    def codes(self) -> Ids:
        return whole(self.values)

    @cached_property
    def clean(self) -> pl.Series:
        assert self.texts is not None
        return cleaned(self.texts)

    @cached_property
    def gaps(self) -> pl.Series:
        return self.table.notation.is_gap(self.clean)

    @cached_property
    def counts(self) -> Ids:
        """Rows for each of `texts`."""
        return tally(self.codes, len(self.clean))

    def share(self, chosen: pl.Series) -> float:
        """The share of the rows that have a value whose text is `chosen`."""
        counts = self.counts * ~self.gaps.to_numpy()
        return float(counts[chosen.to_numpy()].sum() / max(1, counts.sum()))

    def labels(self) -> Labels:
        """Each row's text, with the empty text for a missing value."""
        missing = self.table.notation.missing
        if self.texts is None:
            return Labels.of(self.table.source, self.values)
        return Labels(self.table.source, self.codes, [t if value_key(t, missing) else "" for t in self.texts])

    @cached_property
    def keyed(self) -> tuple[Ids, list[str]]:
        """Each row's place in a list of folded texts, whose last is the empty text."""
        if self.texts is None:
            distinct = np.unique(self.values[~np.isnan(self.values)])
            return np.searchsorted(distinct, self.values), [*map(number_text, distinct.tolist()), ""]
        keys = [value_key(text, self.table.notation.missing) for text in self.texts]
        return self.codes, [*keys, ""]

    def categories(self) -> Counter[str]:
        places, keys = self.keyed
        rows = np.bincount(places, minlength=len(keys)) if self.texts is None else self.counts
        counts = Counter({"": len(places) - int(rows.sum())})
        for key, count in zip(keys, rows.tolist(), strict=False):
            counts[key] += count
        return +counts

    def encoded(self, column: Column, advice: str = "") -> Floats:
        """The values as `column` encodes them. `advice` offers a way out when a cell is no number."""
        if column.type == "category":
            places, keys = self.keyed
            known = {value: code for code, value in enumerate(column.values)}
            codes = [known[key] if key in known else _bucket(key, column) for key in keys]
            return np.array(codes, np.float64)[places]
        if self.texts is None:
            if column.type != "date":
                return self.values
            seconds = dates.from_serials(self.values)
            for row in np.flatnonzero(np.isnan(seconds) != np.isnan(self.values))[:1]:
                self._refuse(row, number_text(float(self.values[row])), _NO_DATE)
            return seconds
        if column.type == "date":
            parsed = self._dates()
            if (parsed.is_null() & ~self.gaps).any():
                serials = dates.from_serials(self.table.notation.numbers(self.clean).to_numpy())
                parsed = parsed.fill_null(pl.Series(serials, nan_to_null=True))
            return self._spread(parsed, _NO_DATE)
        if column.type == "flag":
            truths = [TRUTH.get(value_key(text)) for text in self.texts]
            return self._spread(pl.Series(truths, dtype=pl.Float64), "is neither yes nor no. Correct it")
        return self.numbers(column.unit, advice)

    def numbers(self, unit: str = "", advice: str = "") -> Floats:
        if self.texts is None:
            return self.values
        notation, cells = self.table.notation, self.clean
        if not unit and (stated := re.search(r"[\[(]([^\])]+)[\])]$", self.name)):
            unit = fold(stated[1])
        if unit:
            bare, units = split_units(cells)
            cells = bare.zip_with(units == unit, cells)
        self._check(
            notation.ambiguous(cells),
            "could have a decimal mark or a thousands mark. Say which with --decimal point or --decimal comma",
        )
        numbers = notation.numbers(cells)
        self._check(
            numbers.is_null() & is_number(cells) & ~self.gaps,
            f"does not have the decimal {notation.decimal or notation.usual_decimal or 'point'} of the file's "
            "other numbers. Correct it, or set --decimal",
        )
        values = self._spread(
            numbers, f"is not a number{unit and f' in {unit!r}'}. Correct it, or list it in --missing{advice}"
        )
        return blanked(values, notation.sentinels)

    def _dates(self) -> pl.Series:
        notation, cells = self.table.notation, self.clean
        either = cells.str.contains(dates.EITHER_ORDER)
        if notation.date_order is None and either.any():
            day_first, month_first = dates.seconds(cells, "dmy"), dates.seconds(cells, "mdy")
            if day_first.null_count() != month_first.null_count():
                notation.date_order = "dmy" if day_first.null_count() < month_first.null_count() else "mdy"
            elif notation.usual_date_order:
                notation.date_order = notation.usual_date_order
            else:
                self._check(
                    day_first.ne_missing(month_first),
                    "could have the day or the month first. Say which with --date-order dmy or --date-order mdy",
                )
        return dates.seconds(cells, notation.date_order or "dmy")

    def _spread(self, parsed: pl.Series, problem: str) -> Floats:
        self._check(parsed.is_null() & ~self.gaps, problem)
        return self.by_row(parsed)

    def by_row(self, parsed: pl.Series) -> Floats:
        """A number for each row, from one for each text."""
        return np.append(np.where(self.gaps.to_numpy(), np.nan, parsed.to_numpy()), np.nan)[self.codes]

    def _check(self, bad: pl.Series, problem: str) -> None:
        if bad.any():
            assert self.texts is not None
            row = int(np.argmax(np.append(bad.to_numpy(), False)[self.codes]))
            self._refuse(row, self.texts[int(self.codes[row])], problem)

    def _refuse(self, row: int, text: str, problem: str) -> NoReturn:
        raise InputError(
            f"{self.table.source}, row {self.row_number(row)}, column {self.name!r}: {quoted(text)} {problem}."
        )


_NO_DATE = "is not a date. Write it like 2024-01-31 or 2024-01-31 17:30:00, or check --date-order"


def whole(places: Floats) -> Ids:
    """Places as integers, with -1 for NaN."""
    out: Ids = np.empty(len(places), np.int64)
    in_halves(len(out), lambda rows: np.fmax(places[rows], -1, out=out[rows], casting="unsafe"))
    return out


def in_halves(count: int, work: Callable[[slice], object]) -> None:
    """A pass down one column of a long matrix mostly waits for memory, and two cores can wait at once."""
    if count < _LONG:
        work(slice(None))
        return
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, (slice(count // 2), slice(count // 2, None))))


def copy_column(source: Array, target: Floats) -> Floats:
    in_halves(len(target), lambda rows: np.copyto(target[rows], source[rows]))
    return target


def _bucket(key: str, column: Column) -> int:
    return len(column.values) + zlib.crc32(key.encode()) % column.buckets if column.buckets else -1


def blanked(values: Array, sentinels: Sequence[float]) -> Floats:
    """`values`, changed in place to have NaN for infinities and for the numbers that mean missing."""
    if (infinite := np.isinf(values)).any():
        values[infinite] = np.nan
    if sentinels:
        values[np.isin(values, sentinels)] = np.nan
    return values


def encode(cells: Sequence[Cells], column: Column, advice: str = "") -> None:
    """Overwrites the cells' values with their encoding."""
    for each in cells:
        if (values := each.encoded(column, advice)) is not each.values:
            copy_column(values, each.values)
