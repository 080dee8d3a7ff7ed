"""Text tables, read a block at a time so that memory does not grow with the file.

Polars parses the blocks. It pads short rows without a word, so a block that may hold one, or that Polars
refuses, goes to the standard library's slower parser, which can name the row at fault.
"""

import codecs
import csv
import io
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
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

BLOCK_BYTES = 4 << 20
MAX_ROW_BYTES = 4 << 20
_SAMPLE_BYTES = 1 << 20
_MAX_FIELD_LINES = 1000
# In order of preference: commas also turn up inside numbers and prose.
_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars", ",": "commas", " ": "spaces"}
_COMMON_GAPS = ["?", "NA", "N/A", "n/a", "null", "NULL"]
_Parsed = tuple[bytes, pl.DataFrame | None]  # A block, and its rows unless it needs the careful parser.


@contextmanager
def decoding(path: Path, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding} text. If it is a table, give its encoding, such as --encoding cp1252 "
            "or --encoding utf-16, or save it as UTF-8."
        ) from error


def row_blocks(path: Path, encoding: str, size: int, *, quotes: bool = True) -> Iterator[bytes]:
    """The file as UTF-8 with Unix line ends, in pieces of about `size` that end with a row."""
    with reading(path), decoding(path, encoding), open_bytes(path) as file:
        pieces: Iterator[bytes] = iter(lambda: file.read(size), b"")
        if codecs.lookup(encoding).name != "utf-8":
            pieces = map(str.encode, codecs.iterdecode(pieces, encoding))
        rest = next(pieces, b"").removeprefix(codecs.BOM_UTF8)
        for piece in pieces:
            # A carriage return at the very end may be half of a pair.
            text, rest = (rest[:-1], b"\r") if rest.endswith(b"\r") else (rest, b"")
            text = _unix(text)
            end = _last_row_end(text) if quotes and b'"' in text else text.rfind(b"\n") + 1
            if end:
                yield text[:end]
            elif len(text) > MAX_ROW_BYTES:
                raise InputError(
                    f"{path} has a row of over {MAX_ROW_BYTES >> 20} MiB. Check that it is a table, and look "
                    "for an unmatched quote."
                )
            rest = text[end:] + rest + piece
        if rest:
            yield _unix(rest)


def _unix(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text


def _last_row_end(text: bytes) -> int:
    """The end of the last line that is not inside a quoted field, or 0."""
    last = end = text.rfind(b"\n") + 1
    inside = text.count(b'"', 0, end) % 2
    for _ in range(_MAX_FIELD_LINES):
        if not inside:
            return end
        start = text.rfind(b"\n", 0, end - 1) + 1
        inside, end = (inside + text.count(b'"', start, end)) % 2, start
    return last  # The quote is a lone one, as in 5" bolt.


def _ahead(parse: Callable[[bytes], _Parsed], blocks: Iterable[bytes]) -> Iterator[_Parsed]:
    """Parses the next blocks while the caller works on this one. Two at once leave no core idle between them."""
    with ThreadPoolExecutor(2) as pool:
        pending: deque[Future[_Parsed]] = deque()
        for block in blocks:
            pending.append(pool.submit(parse, block))
            if len(pending) > 3:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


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
    comma: bool = False  # The decimal mark is a comma.
    has_gaps: bool = False

    def chunks(self, numbers: Collection[str], size: int | None = None) -> Iterator[Chunk]:
        def parse(block: bytes) -> _Parsed:
            frame = self._quickly(block, numbers) if numbers else None
            return block, self._quickly(block, ()) if frame is None else frame

        done = self.layout.start
        with decoding(self.path, self.encoding):
            for block, frame in (map if size else _ahead)(parse, self._bodies(size or BLOCK_BYTES)):
                frame = self._carefully(block.decode(), done) if frame is None else frame
                yield without_empty_rows(frame, done + 1)
                done += frame.height

    def _bodies(self, size: int) -> Iterator[bytes]:
        """The file's blocks, less the rows above the data."""
        above = self.layout.start
        for block in row_blocks(self.path, self.encoding, size):
            if above:
                reader = csv.reader(lines := io.StringIO(block.decode()), delimiter=self.separator)
                above -= len(list(islice(reader, above)))
                block = lines.read().encode()
            yield block

    def _quickly(self, block: bytes, numbers: Collection[str]) -> pl.DataFrame | None:
        names, comma = self.layout.names, self.comma
        # With decimal commas Polars would take 1.234 for a fraction. It keeps quotes that follow a space.
        if self.separator == " " or (numbers and comma and b"." in block):
            return None
        if (quotes := b'"' in block) and f'{self.separator} "'.encode() in block:
            return None
        try:
            frame = pl.read_csv(
                block,
                has_header=False,
                separator=self.separator,
                schema={name: pl.Float64 if name in numbers else pl.String for name in names},
                null_values=_COMMON_GAPS if numbers and self.has_gaps else None,
                decimal_comma=comma and self.separator != ",",
            )
        except pl.exceptions.PolarsError:
            return None
        if frame[names[-1]].has_nulls():
            separators = block.count(self.separator.encode())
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
    with decoding(path, options.encoding):
        text = next(row_blocks(path, options.encoding, _SAMPLE_BYTES), b"").decode()
    if text.count("\0") > len(text) / 8:
        raise InputError(
            f"{path} is not {options.encoding} text. Give a CSV, Parquet, Excel or JSON Lines file, unpack it if "
            "it is an archive, or try --encoding utf-16."
        )
    separator = options.separator or _separator(text)
    with reading(path, csv.Error):
        preview = list(islice(_records(text, separator), PREVIEW_ROWS + (options.header_row or 0)))
    layout = find_layout(str(path), preview, options.header_row, expected, notation.missing)
    parser = _Parser(path, options.encoding, separator, layout)
    head = next(parser.chunks((), _SAMPLE_BYTES)).frame
    sample = head.head(SAMPLE_ROWS)
    notation.learn(sample, separator)
    parser = replace(
        parser, comma=notation.decimal == "comma", has_gaps=any(gap in text for gap in _COMMON_GAPS)
    )
    return Table(
        str(path),
        layout.names,
        sample,
        parser.chunks,
        notation,
        [f"separated by {_SEPARATORS.get(separator, repr(separator))}", *layout.described()],
        named=layout.header is not None,
        notices=layout.notices,
        expected_rows=head.height * path.stat().st_size // len(text),
    )
