"""Text tables, read a block at a time so that memory does not grow with the file.

Polars parses the blocks. It pads short rows without a word, so a block that may hold one, or that Polars
refuses, goes to the standard library's slower parser, which can name the row at fault.
"""

import codecs
import csv
import io
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl

from tierfed.core.data_options import ReadOptions
from tierfed.core.errors import InputError
from tierfed.data.sources import open_bytes, reading
from tierfed.data.tables.layout import PREVIEW_ROWS, Layout, find_layout, is_figure
from tierfed.data.tables.notation import Notation
from tierfed.data.tables.table import SAMPLE_ROWS, Chunk, Table
from tierfed.data.words import counted

BLOCK_CHARACTERS = 8 << 20
MAX_ROW_CHARACTERS = 4 << 20
_SAMPLE_CHARACTERS = 1 << 20
# In order of preference: commas also turn up inside numbers and prose.
_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars", ",": "commas", " ": "spaces"}
_COMMON_GAPS = ["?", "NA", "N/A", "n/a", "null", "NULL"]


def text_blocks(path: Path, encoding: str, size: int, *, quotes: bool = True) -> Iterator[str]:
    """The file's text in pieces of about `size` that end with a row."""
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    try:
        with reading(path), io.TextIOWrapper(open_bytes(path), encoding=codec) as file:
            while block := file.read(size):
                lines = [file.readline(MAX_ROW_CHARACTERS)]
                inside = quotes and (('"' in block and block.count('"')) + lines[0].count('"')) % 2
                # A quoted field may span lines. A lone quote, as in 5" bolt, must not swallow the file.
                while inside and lines[-1] and len(lines) < 1000:
                    lines.append(file.readline(MAX_ROW_CHARACTERS))
                    inside = (inside + lines[-1].count('"')) % 2
                if max(map(len, lines)) == MAX_ROW_CHARACTERS:
                    raise InputError(
                        f"{path} has a line of over {MAX_ROW_CHARACTERS:,} characters. Is it a table?"
                    )
                yield "".join([block, *lines])
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding} text. If it is a table, give its encoding, such as --encoding cp1252 or "
            "--encoding utf-16, or save it as UTF-8."
        ) from error


def _records(text: str, separator: str) -> Iterator[list[str]]:
    lines = io.StringIO(text, newline="\n")
    stripped = (line.strip() + "\n" for line in lines) if separator == " " else lines
    return csv.reader(stripped, delimiter=separator, skipinitialspace=True)


def _separator(text: str) -> str:
    """The character that splits most rows into the same number of fields."""

    def score(separator: str) -> float:
        with suppress(csv.Error):
            rows = [row for row in islice(_records(text, separator), PREVIEW_ROWS) if "".join(row).strip()]
            widths = Counter(len(row) for row in rows if len(row) > 1)
            if separator == " " and 2 * sum(is_figure(row[-1]) + is_figure(row[0]) for row in rows) < len(
                rows
            ):
                return 0
            if 3 * widths.total() > len(rows):
                return max(widths.values()) / len(rows)
        return 0

    scores = {separator: score(separator) for separator in _SEPARATORS if separator != " "}
    best = max(scores, key=scores.__getitem__)
    return best if scores[best] else " " if score(" ") > 0.8 else ","


@dataclass(frozen=True)
class _Parser:
    path: Path
    encoding: str
    separator: str
    layout: Layout
    notation: Notation

    def chunks(self, numbers: Collection[str], size: int | None = None) -> Iterator[Chunk]:
        done = 0
        for block in text_blocks(self.path, self.encoding, size or BLOCK_CHARACTERS):
            if not done and self.layout.start:
                reader = csv.reader(lines := io.StringIO(block, newline="\n"), delimiter=self.separator)
                done = len(list(islice(reader, self.layout.start)))
                block = lines.read()
            frame = self._quickly(block, numbers) if numbers else None
            if frame is None:
                frame = self._quickly(block, ())
            if frame is None:
                frame = self._carefully(block, done)
            yield without_empty_rows(frame, done + 1)
            done += frame.height

    def _quickly(self, block: str, numbers: Collection[str]) -> pl.DataFrame | None:
        names, comma = self.layout.names, self.notation.decimal == "comma"
        # With decimal commas Polars would take 1.234 for a fraction. It keeps quotes that follow a space.
        if self.separator == " " or (numbers and comma and "." in block):
            return None
        if (quotes := '"' in block) and f'{self.separator} "' in block:
            return None
        try:
            frame = pl.read_csv(
                block.encode(),
                has_header=False,
                separator=self.separator,
                schema={name: pl.Float64 if name in numbers else pl.String for name in names},
                null_values=_COMMON_GAPS if numbers and self.notation.has_gaps else None,
                decimal_comma=comma and self.separator != ",",
            )
        except pl.exceptions.PolarsError:
            return None
        if frame[names[-1]].has_nulls():
            separators = block.count(self.separator)
            if quotes:
                inner = pl.col(pl.String).str.count_matches(self.separator, literal=True).sum()
                separators -= int(frame.select(inner).to_numpy().sum())
            if separators != frame.height * (len(names) - 1):
                return None
            # A row of question marks is a row, and a row of bare separators is not. Only text tells them apart.
            if numbers and frame.select(pl.all_horizontal(pl.all().is_null()).any()).item():
                return None
        return frame

    def _carefully(self, block: str, done: int) -> pl.DataFrame:
        names = self.layout.names
        width = len(names)
        needed = max((at for at, name in enumerate(names, 1) if name != f"column{at}"), default=width)
        rows: list[list[str]] = []
        try:
            for row in _records(block, self.separator):
                if len(row) != width:
                    if "".join(row[width:] if len(row) >= needed else row).strip():
                        raise InputError(
                            f"Row {done + len(rows) + 1} of {self.path} has {counted(len(row), 'field')}, where the "
                            f"table has {width}; it starts with {row[0][:30]!r}. Mend or remove the row. A field "
                            f"that holds {self.separator!r} must be in quotes."
                        )
                    row = (row + [""] * width)[:width]
                rows.append(row)
            if rows and rows[-1][-1].endswith("\n") and block.count('"') % 2:
                raise csv.Error("a quote is never closed")
        except csv.Error as error:
            raise InputError(
                f"Cannot read {self.path} near row {done + len(rows)}: {error}. Look for an unmatched quote."
            ) from error
        columns = zip(*rows, strict=True) if rows else [()] * width
        return pl.DataFrame([pl.Series(n, cells, pl.String) for n, cells in zip(names, columns, strict=True)])


def without_empty_rows(frame: pl.DataFrame, first: int) -> Chunk:
    """The rows that hold anything, numbered from `first`."""
    rows = range(first, first + frame.height)
    empty = pl.repeat(True, frame.height, eager=True)
    for column in sorted(frame, key=lambda column: (column.dtype == pl.String, column.null_count())):
        text = column.dtype == pl.String
        empty &= (column.str.strip_chars() == "").fill_null(True) if text else column.is_null()
        if not empty.any():
            return Chunk(frame, rows)
    return Chunk(frame.filter(~empty), np.flatnonzero(~empty.to_numpy()) + first)


def open_delimited(path: Path, options: ReadOptions, notation: Notation, expected: Collection[str]) -> Table:
    text = next(text_blocks(path, options.encoding, _SAMPLE_CHARACTERS), "")
    if text.count("\0") > len(text) / 8:
        raise InputError(
            f"{path} is not {options.encoding} text. Give a CSV, Parquet, Excel or JSON Lines file, unpack it if "
            "it is an archive, or try --encoding utf-16."
        )
    separator = options.separator or _separator(text)
    with reading(path, csv.Error):
        preview = list(islice(_records(text, separator), PREVIEW_ROWS + (options.header_row or 0)))
    layout = find_layout(str(path), preview, options.header_row, expected, notation.missing)
    parser = _Parser(path, options.encoding, separator, layout, notation)
    sample = next(parser.chunks((), _SAMPLE_CHARACTERS)).frame.head(SAMPLE_ROWS)
    notation.learn(sample, separator)
    read_as = [f"separated by {_SEPARATORS.get(separator, repr(separator))}", *layout.described()]
    return Table(
        str(path),
        layout.names,
        sample,
        parser.chunks,
        notation,
        read_as,
        layout.header is not None,
        layout.notices,
    )
