"""Opens a table of any format: text, Parquet, Excel, JSON Lines, a collector's store or a data frame."""

import io
import json
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import polars as pl

from tierfed.core.data_options import ReadOptions
from tierfed.core.errors import InputError, nearest
from tierfed.core.extras import needed
from tierfed.data.collect.readings import MACHINE, TIME
from tierfed.data.collect.store import is_store
from tierfed.data.collect.table import collected
from tierfed.data.schema import Schema
from tierfed.data.sources import check_archive, path_of, reading
from tierfed.data.tables.delimited import (
    BLOCK_BYTES,
    decoding,
    open_delimited,
    row_blocks,
    without_empty_rows,
)
from tierfed.data.tables.layout import MAX_COLUMNS, PREVIEW_ROWS, column_names, find_layout
from tierfed.data.tables.notation import Notation
from tierfed.data.tables.table import SAMPLE_ROWS, Chunk, Table
from tierfed.data.words import fold, listing, name_key, quoted

_CHUNK_CELLS = 1 << 21
_MAX_WORKBOOK_BYTES = 2 << 30
_POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)


def open_table(source: Any, name: str, options: ReadOptions, schema: Schema | None) -> Table:
    """`name` is what messages call a data frame. `schema` settles what a short file cannot show."""
    notation = Notation.start(options, schema)
    path = path_of(source)
    if path is None:
        with reading(name, *_POLARS_ERRORS):
            frame = _from_pandas(source) if hasattr(source, "iloc") else source
            return _lazy(name, frame, notation, "a data frame")
    if is_store(path):
        return _collected(path, notation)
    expected = {name_key(column.name) for column in schema.columns} if schema else set()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with reading(path, *_POLARS_ERRORS):
        if suffix in (".parquet", ".pq"):
            return _lazy(str(path), pl.scan_parquet(path.absolute(), glob=False), notation, "Parquet")
        if suffix in (".jsonl", ".ndjson", ".json"):
            return _json_lines(path, options, notation)
        if suffix in (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"):
            return _workbook(path, options, notation, expected)
        if suffix in (".tar", ".tgz", ".npy"):
            raise InputError(
                f"{path} is not a table. Unpack an archive, and save arrays with np.savez(x=x, y=y)."
            )
        return open_delimited(path, options, notation, expected)


def _from_pandas(frame: Any) -> pl.DataFrame:
    """Column by column, because Polars' own conversion needs PyArrow."""
    if frame.ndim != 2:
        raise InputError("Give a data frame with the label among its columns, not a single series.")
    columns = []
    for place, name in enumerate(column_names([str(name) for name in frame.columns])):
        column = frame.iloc[:, place]
        if column.dtype.kind in "iuf":
            whole = column.dtype.kind != "f" and not column.hasnans
            values = column.to_numpy() if whole else column.to_numpy("float64", na_value=float("nan"))
            columns.append(pl.Series(name, values, nan_to_null=True))
        elif column.dtype.kind == "m":
            columns.append(pl.Series(name, column.dt.total_seconds().to_numpy()))
        else:
            texts = [None if gap else str(value) for value, gap in zip(column, column.isna(), strict=True)]
            columns.append(
                pl.Series(name, texts, pl.Categorical if column.dtype == "category" else pl.String)
            )
    return pl.DataFrame(columns)


def _flat(frame: pl.DataFrame) -> pl.DataFrame:
    """With a column `a.b` for each field of a nested record."""
    while structs := [name for name, dtype in frame.schema.items() if dtype == pl.Struct]:
        frame = frame.unnest(structs, separator=".")
    return frame


def _is_nested(dtype: pl.DataType) -> bool:
    return dtype.is_nested() or dtype in (pl.Binary, pl.Object)


def _plain(column: pl.Series) -> pl.Series:
    """The column as numbers or as text."""
    dtype = column.dtype
    if _is_nested(dtype):
        return pl.repeat(None, len(column), dtype=pl.String, eager=True)
    if dtype == pl.Duration:
        return column.dt.total_microseconds() / 1e6
    if dtype == pl.Datetime and getattr(dtype, "time_zone", None):
        column = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    return column if dtype.is_numeric() else column.cast(pl.String)


def _typed(
    source: str,
    head: pl.DataFrame,
    frames: Callable[[], Iterator[pl.DataFrame]],
    notation: Notation,
    read_as: str,
) -> Table:
    """A table whose format names and types its columns. `head` has all of them."""
    head = _flat(head)
    if not 0 < head.width <= MAX_COLUMNS:
        raise InputError(f"{source} has {head.width:,} columns. Give a table with 1 to {MAX_COLUMNS:,}.")
    names = dict(zip(head.columns, column_names(head.columns), strict=True))

    def plain(frame: pl.DataFrame) -> pl.DataFrame:
        frame = _flat(frame)
        absent = pl.repeat(None, frame.height, dtype=pl.String, eager=True)
        return pl.DataFrame(
            {name: _plain(frame.get_column(own, default=absent)) for own, name in names.items()}
        )

    def chunks(numbers: Collection[str]) -> Iterator[Chunk]:
        first = 1
        with reading(source, *_POLARS_ERRORS):
            for frame in frames():
                yield Chunk(plain(frame), range(first, first + frame.height))
                first += frame.height

    sample = plain(head)
    notation.learn(sample)
    table = Table(source, list(names.values()), sample, chunks, notation, [read_as])
    table.categorical = [
        names[own] for own, dtype in head.schema.items() if dtype in (pl.Categorical, pl.Enum)
    ]
    table.nested = [names[own] for own, dtype in head.schema.items() if _is_nested(dtype)]
    return table


def _lazy(source: str, frame: pl.DataFrame | pl.LazyFrame, notation: Notation, read_as: str) -> Table:
    rows = max(1, _CHUNK_CELLS // max(1, len(frame.collect_schema())))
    if isinstance(frame, pl.DataFrame):
        return _typed(source, frame.head(SAMPLE_ROWS), lambda: frame.iter_slices(rows), notation, read_as)
    head = frame.head(SAMPLE_ROWS).collect()
    return _typed(source, head, lambda: iter(frame.collect_batches(chunk_size=rows)), notation, read_as)


def _collected(path: Path, notation: Notation) -> Table:
    found, notation.decimal = collected(path), "point"
    table = _lazy(str(path), found.frame, notation, f"collected readings ({found.account})")
    table.keys, table.identity, table.lots = (TIME, MACHINE), found.identity, found.lots
    return table


def _json_lines(path: Path, options: ReadOptions, notation: Notation) -> Table:
    def frames() -> Iterator[pl.DataFrame]:
        line = 1
        for block in row_blocks(path, options.encoding, BLOCK_BYTES, quotes=False):
            if block.strip():
                try:
                    frame = pl.read_ndjson(io.BytesIO(block), infer_schema_length=None)
                except _POLARS_ERRORS:
                    with decoding(path, options.encoding):
                        strict = _strict_json(path, block.decode(), line)
                    frame = pl.read_ndjson(io.BytesIO(strict), infer_schema_length=None)
                yield _flat(frame)
            line += block.count(b"\n")

    # A key may first appear on any line, so all are read once for the names.
    heads = [frame.head(0 if at else SAMPLE_ROWS) for at, frame in enumerate(frames())]
    if not heads:
        raise InputError(f"{path} is empty. Check that it was exported in full.")
    return _typed(str(path), pl.concat(heads, how="diagonal_relaxed"), frames, notation, "JSON Lines")


def _strict_json(path: Path, text: str, first: int) -> bytes:
    """With null for the NaN and Infinity that Python writes and Polars refuses. Names any line at fault."""
    lines = []
    for number, line in enumerate(text.split("\n"), first):
        if line.strip():
            record = None
            with suppress(ValueError, RecursionError):
                record = json.loads(line, parse_constant=lambda _: None)
            if not isinstance(record, dict):
                raise InputError(
                    f"Line {number} of {path} is not one JSON object: {quoted(line)}. Write a complete "
                    "object on each line, as pandas does with to_json(orient='records', lines=True)."
                )
            lines.append(json.dumps(record))
    return "\n".join(lines).encode()


def _workbook(path: Path, options: ReadOptions, notation: Notation, expected: Collection[str]) -> Table:
    with needed("excel"):
        import fastexcel

    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_archive(path, archive, _MAX_WORKBOOK_BYTES)
    with reading(path, fastexcel.FastExcelError):
        book = fastexcel.read_excel(path)
        sheets = [
            name for name in book.sheet_names if options.sheet is None or fold(name) == fold(options.sheet)
        ]
        if not sheets:
            raise InputError(
                f"{path} has no sheet {options.sheet!r}.{nearest(options.sheet or '', book.sheet_names)} "
                f"Give --sheet one of {listing(book.sheet_names)}."
            )
        # The largest, since a cover or notes often come first.
        loaded = (book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string") for name in sheets)
        largest = max(loaded, key=lambda each: each.height * each.width)
        sheet, top = largest.name, largest.to_polars()
        preview = top.head(PREVIEW_ROWS + (options.header_row or 0)).fill_null("").rows()
        layout = find_layout(str(path), preview, options.header_row, expected, notation.missing)
        body = top.slice(layout.start)
        if body.height:
            # Read again without the header, so that numbers stay numbers and keep all their digits.
            typed = book.load_sheet(sheet, header_row=None, skip_rows=layout.start, schema_sample_rows=None)
            body = typed.to_polars()
    frame = pl.DataFrame({name: _plain(column) for name, column in zip(layout.names, body, strict=True)})
    chunk = without_empty_rows(frame, layout.start + 1)
    sample = chunk.frame.head(SAMPLE_ROWS)
    notation.learn(sample)
    notices = list(layout.notices)
    if len(sheets) > 1:
        notices.append(
            f"Read the sheet {sheet!r} of {path}, which has {listing(sheets)}. --sheet picks another."
        )
    read_as = [f"sheet {sheet!r}", *layout.described()]
    named = layout.header is not None
    return Table(str(path), layout.names, sample, lambda _: iter([chunk]), notation, read_as, named, notices)
