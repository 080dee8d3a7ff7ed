"""How one file writes numbers and missing values, and the reading of numbers written that way."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from tierfed.core.data_options import ReadOptions
from tierfed.data.schema import Schema
from tierfed.data.words import NO_NUMBER, fold

Mark = Literal["point", "comma"]

_EXPONENT = r"(e[+-]?[0-9]+)?"
_STYLES: dict[Mark, str] = {
    "point": rf"^[+-]?(([0-9]+|[1-9][0-9]{{0,2}}([, '][0-9]{{3}})+)(\.[0-9]*)?|\.[0-9]+){_EXPONENT}$",
    "comma": rf"^[+-]?(([0-9]+|[1-9][0-9]{{0,2}}([. '][0-9]{{3}})+)(,[0-9]*)?|,[0-9]+){_EXPONENT}$",
}
_SPECIAL = r"^([+-]?inf(inity)?|0x[0-9a-f]{1,15})$"
_ADDRESS = r"^((25[0-5]|2[0-4][0-9]|1?[0-9]{1,2})\.){3}(25[0-5]|2[0-4][0-9]|1?[0-9]{1,2})$"
_WITH_UNIT = (
    r"^(?<sign>[+-]?)(?<before>[$€£¥]?) ?(?<number>[+-]?[0-9.,' ]*[0-9]) ?"
    r"(?<after>[^0-9.,:+-][^0-9]{0,9}[23]?)?$"
)


@dataclass
class Notation:
    """`decimal` and `date_order` are None until an option or the file's own cells settle them."""

    missing: tuple[str, ...] = ()
    decimal: Mark | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    # What training used. It decides only where this file is ambiguous.
    usual_decimal: Mark | None = None
    usual_date_order: Literal["dmy", "mdy"] | None = None
    doubtful: str = ","  # The marks that leave a number such as 1,234 ambiguous while `decimal` is unknown.

    @classmethod
    def start(cls, options: ReadOptions, schema: Schema | None) -> "Notation":
        missing = {fold(text) for text in (*options.missing, *(schema.missing if schema else ()))}
        notation = cls(tuple(sorted(missing)), options.decimal, options.date_order)
        if schema:
            notation.usual_decimal, notation.usual_date_order = schema.decimal, schema.date_order
        return notation

    def learn(self, sample: pl.DataFrame, separator: str = "") -> None:
        """Settle the decimal mark by the cells that only one mark can explain."""
        self.doubtful = ",." if separator == ";" else ","
        stated = self.decimal
        texts = [column for column in sample if column.dtype == pl.String]
        if texts:
            cells = pl.concat(texts).drop_nulls()
            marked = cleaned(cells.filter(cells.str.contains(r"[.,]")).unique())
            self._settle(marked)
            # Between commas, a quoted "1,2" may be a list, and is too little to turn 1.234 into 1234.
            if separator == "," and not stated and marked.str.contains(r"^[+-]?[0-9]+\.[0-9]{3}$").any():
                self.decimal = "point"

    def _settle(self, cells: pl.Series) -> None:
        if self.decimal is None:
            point, comma = (cells.str.contains(style) for style in _STYLES.values())
            points, commas = (point & ~comma).sum(), (comma & ~point & is_number(cells)).sum()
            self.decimal = "point" if points > commas else "comma" if commas > points else None

    def is_gap(self, cells: pl.Series) -> pl.Series:
        """Which cleaned cells stand for a missing number or date."""
        return cells.is_in([*NO_NUMBER, *self.missing]).fill_null(True)

    @property
    def sentinels(self) -> list[float]:
        """The numbers that stand for a missing value."""
        return [float(text) for text in self.missing if re.fullmatch(r"[+-]?[0-9]*\.?[0-9]+", text)]

    def is_plain(self, column: pl.Series) -> bool:
        """Whether a sampled column holds numbers that need no more than a cast."""
        if column.dtype != pl.String:
            return True
        cells = column.drop_nulls()
        if (
            self.decimal != "point"
            and cells.str.contains("." if self.decimal else "[.,]", literal=bool(self.decimal)).any()
        ):
            return self.decimal is None and self.doubtful == "," and self._casts(cells)
        return self._casts(cells.str.replace(",", ".", literal=True) if self.decimal == "comma" else cells)

    def _casts(self, cells: pl.Series) -> bool:
        if (numbers := cells.cast(pl.Float64, strict=False)).has_nulls():
            numbers = cells.str.strip_chars().cast(pl.Float64, strict=False)
        if not np.isfinite(numbers.to_numpy()).any():
            return False
        return not numbers.has_nulls() or self.is_gap(cleaned(cells.filter(numbers.is_null()))).all()

    def ambiguous(self, cells: pl.Series) -> pl.Series:
        """Which cleaned cells could mean two different numbers."""
        self._settle(cells)
        if self.decimal or self.usual_decimal:
            return pl.repeat(False, len(cells), eager=True)
        return cells.str.contains(rf"^[+-]?[1-9][0-9]{{0,2}}[{self.doubtful}][0-9]{{3}}$")

    def numbers(self, cells: pl.Series) -> pl.Series:
        """Cleaned cells as numbers, with null for those that are none."""
        mark = self.decimal or self.usual_decimal or "point"
        digits = cells.str.replace_all("[, ']" if mark == "point" else "[. ']", "").str.replace(",", ".")
        valid = cells.str.contains(_STYLES[mark]) | cells.str.contains(_SPECIAL)
        hexadecimal = cells.str.extract(r"^0x([0-9a-f]+)$").str.to_integer(base=16, strict=False)
        value = pl.coalesce(digits.cast(pl.Float64, strict=False), hexadecimal.cast(pl.Float64))
        return pl.select(pl.when(valid).then(value)).to_series()


def shared_notation(sources: Sequence[Notation | Schema]) -> dict[str, str | None]:
    """The decimal mark and the order of dates, where all that have one agree."""
    found = {name: {getattr(each, name) for each in sources} - {None} for name in ("decimal", "date_order")}
    return {name: choices.pop() if len(choices) == 1 else None for name, choices in found.items()}


def cleaned(cells: pl.Series) -> pl.Series:
    """In lower case, with ordinary digits, spaces and minus signs."""
    if cells.str.contains(r"[^ -~]").any():
        cells = cells.str.normalize("NFKC").str.replace_all("\u2212", "-").str.replace_all("\u2019", "'")
        cells = cells.str.replace_all(r"[\x00\u200b\ufeff]", "")
    return cells.str.strip_chars().str.to_lowercase()


def is_number(cells: pl.Series) -> pl.Series:
    """Which cleaned cells are numbers in some notation. 192.168.100.150 is taken for an address."""
    return cells.str.contains("|".join([*_STYLES.values(), _SPECIAL])) & ~cells.str.contains(_ADDRESS)


def split_units(cells: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Cleaned cells without the unit beside their number, and that unit or the empty text."""
    pieces = cells.str.extract_groups(_WITH_UNIT).struct.unnest()
    number, unit = pl.col("sign") + pl.col("number"), pl.col("before") + pl.col("after").fill_null("")
    found = pl.col("number").is_not_null() & ~pl.lit(is_number(cells))
    split = pieces.select(
        bare=pl.when(found).then(number).otherwise(pl.lit(cells)),
        unit=pl.when(found).then(unit).otherwise(pl.lit("")),
    )
    return split["bare"], split["unit"]
