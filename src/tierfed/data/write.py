"""Writes predictions as CSV that is safe to open in a spreadsheet."""

from collections.abc import Mapping, Sequence
from typing import Any, TextIO

import numpy as np

from tierfed.core.arrays import Array

_FORMULA = r"^([\t\r]|\s*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}])"
_NUMBER = r"^[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?$"
# A spreadsheet that splits at semicolons or tabs would start a new cell after one.
_INNER_FORMULA = r"([;\t\r\n])([ \x22]*[=+\-@])"


class CsvWriter:
    """Appends columns of equal length to `file`, with the header before the first.

    Text that a spreadsheet would run as a formula gets an apostrophe in front. Numbers stay as they are.
    """

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.started = False

    def write(self, columns: Mapping[str, Sequence[Any] | Array]) -> None:
        import polars as pl

        def as_csv(values: Sequence[Sequence[Any] | Array]) -> str:
            series = [
                pl.Series(
                    str(at),
                    v.tolist() if isinstance(v, np.ndarray) and v.dtype.kind in "OU" else v,
                    strict=False,
                )
                for at, v in enumerate(values)
            ]
            text = pl.col(pl.String)
            risky = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
            safe = pl.when(risky).then(text.str.replace("^", "'")).otherwise(text)
            frame = pl.DataFrame(series).with_columns(safe.str.replace_all(_INNER_FORMULA, "${1}'${2}"))
            return frame.write_csv(include_header=False)

        if not self.started:
            self.file.write(as_csv([[name] for name in columns]))
            self.started = True
        self.file.write(as_csv(list(columns.values())))
