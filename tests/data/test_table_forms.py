"""However a table is saved, it reads the same, or the message names the cause."""

import csv
import gzip
import json
from datetime import UTC, date, datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from data.data_kit import as_text, changed, column, machines, read, ready, save, streamed
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tierfed.core.data_options import ReadOptions
from tierfed.core.errors import InputError
from tierfed.data.tables import delimited
from tierfed.data.tables.formats import open_table

ROWS = machines()
HEADER, BODY, TEXT = ROWS[0], ROWS[1:], as_text(ROWS)
COMMAS = changed(ROWS, 0, lambda cell: cell.replace(".", ","))


def dated(pattern):
    return changed(ROWS, 3, lambda cell: date.fromisoformat(cell).strftime(pattern))


def with_cell(text, row=5, place=0, rows=ROWS):
    rows = [list(each) for each in rows]
    rows[row][place] = text
    return rows


FORMS = {
    "windows": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "old mac": TEXT.replace("\n", "\r"),
    "no last line end": TEXT.rstrip(),
    "empty rows": as_text([[], HEADER, BODY[0], ["  "], [""] * 5, *BODY[1:], [], [""] * 5]),
    "tabs": as_text(ROWS, delimiter="\t"),
    "bars": as_text(ROWS, delimiter="|"),
    "spaces": as_text(ROWS, delimiter=" "),
    "quoted": as_text(ROWS, quoting=csv.QUOTE_ALL),
    "space after separator": as_text(ROWS, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "padded": as_text([[f" {cell} " for cell in row] for row in ROWS]),
    "separator line": "sep=;\n" + as_text(ROWS, delimiter=";"),
    "trailing separator": TEXT.replace("\n", ",\n"),
    "trailing separator below the header": as_text([HEADER, *([*row, ""] for row in BODY)]),
    "title": "Line 3, night shift\nExported,2024-05-01\n\n" + TEXT,
    "padded title": "Report,,,,\nRows,60,,,\n,,,,\n" + TEXT,
    "units row": as_text([HEADER, ["K", "rpm", "", "", "-"], *BODY]),
    "group row": as_text([["sensors", "sensors", "other", "other", "other"], *ROWS]),
    "names in capitals": as_text([[name.upper().replace(" ", "_") for name in HEADER], *BODY]),
    "reversed": as_text([row[::-1] for row in ROWS]),
    "categories in capitals": as_text(changed(ROWS, 2, lambda cell: cell.upper().replace(" ", "\xa0"))),
    "line break in a cell": as_text(changed(ROWS, 2, lambda cell: cell.replace(" ", "\n"))),
    "decimal commas": as_text(COMMAS, delimiter=";"),
    "quoted decimal commas": as_text(COMMAS),
    "thousands commas": as_text(changed(ROWS, 1, lambda cell: f"{int(cell):,}")),
    "thousands points": as_text(changed(COMMAS, 1, lambda c: f"{int(c):,}".replace(",", ".")), delimiter=";"),
    "thousands spaces": as_text(changed(ROWS, 1, lambda cell: f"{int(cell):,}".replace(",", "\u202f"))),
    "exponents": as_text(changed(ROWS, 0, lambda cell: f"{float(cell):E}")),
    "hexadecimal": as_text(changed(ROWS, 1, lambda cell: hex(int(cell)))),
    "units": as_text(changed(ROWS, 1, lambda cell: f"{cell} rpm")),
    "currency": as_text(changed(ROWS, 1, lambda cell: f"${int(cell):,}")),
    "day first": as_text(dated("%d.%m.%Y")),
    "month first": as_text(dated("%m/%d/%y")),
    "month names": as_text(dated("%d %b %Y")),
    "long month names": as_text(dated("%B %d, %Y")),
    "midnight": as_text(dated("%Y/%m/%d 12:00 AM")),
    "zones": as_text(dated("%Y-%m-%dT02:00:00.000+02:00")),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return read(save(tmp_path_factory.mktemp("clean") / "t.csv", TEXT), label="state")


def assert_same(loaded, clean):
    assert_array_equal(loaded.fleet.train.x, clean.fleet.train.x)
    assert_array_equal(loaded.fleet.train.y, clean.fleet.train.y)
    assert loaded.fingerprints == clean.fingerprints


def test_the_clean_file_holds_what_was_written(clean):
    assert_array_equal(column(clean, "Air temp"), [float(row[0]) for row in BODY])
    days = [datetime.fromisoformat(row[3]).replace(tzinfo=UTC).timestamp() for row in BODY]
    assert_array_equal(column(clean, "day"), days)
    assert [clean.schema.classes[y] for y in clean.fleet.train.y] == [row[4] for row in BODY]


@pytest.mark.parametrize("form", FORMS)
def test_a_form_reads_like_the_clean_file(form, clean, tmp_path):
    assert_same(read(save(tmp_path / "t [1].CSV", FORMS[form]), label="state"), clean)


def typed():
    return pl.read_csv(TEXT.encode(), try_parse_dates=True)


def workbook(path):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as book:
        book.add_worksheet("Cover").write_row(0, 0, ["Exported", "today"])
        sheet = book.add_worksheet("Data")
        for number, row in enumerate([["Report"], [], HEADER, *typed().rows()]):
            sheet.write_row(number + 1, 1, row)
    return path


def parquet(path):
    typed().write_parquet(path)
    return path


def json_lines(path):
    lines = "\n".join(json.dumps(row, default=str) for row in typed().to_dicts())
    return save(path, gzip.compress(lines.encode()))


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: save(folder / "t.txt.gz", gzip.compress(TEXT.encode())),
        lambda folder: workbook(folder / "t.xlsx"),
        lambda folder: parquet(folder / "t [1].parquet"),
        lambda folder: json_lines(folder / "t.jsonl.gz"),
        lambda folder: typed(),
        lambda folder: typed().lazy(),
        lambda folder: pd.read_csv(
            save(folder / "t.csv", TEXT), parse_dates=["day"], dtype={"kind": "category"}
        ),
    ],
    ids=["gzip", "excel", "parquet", "json lines", "polars", "lazy", "pandas"],
)
def test_a_format_reads_and_streams_like_the_clean_file(make, clean, tmp_path):
    source = make(tmp_path)
    assert_same(read(source, label="state"), clean)
    schema, fleet = ready(save(tmp_path / "clean.csv", TEXT), label="state")
    assert_array_equal(streamed(source, schema)[0], fleet.train.x)
    private = [
        read(each, label="state", private=True).fingerprints for each in (source, tmp_path / "clean.csv")
    ]
    assert private[0] == private[1]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_needs_the_option(encoding, clean, tmp_path):
    path = save(tmp_path / "t.csv", TEXT.encode(encoding))
    with pytest.raises(InputError, match="--encoding"):
        read(path, label="state")
    assert_same(read(path, label="state", encoding=encoding), clean)


@pytest.mark.parametrize("title", ["", "Night shift\n"])
def test_a_file_without_a_header_keeps_its_first_row(title, clean, tmp_path):
    loaded = read(save(tmp_path / "t.data", title + as_text(BODY)), label="column5")
    assert_array_equal(column(loaded, "column1"), column(clean, "Air temp"))


def test_a_table_of_only_text_with_and_without_a_header(tmp_path):
    rows = [[row[2], row[4]] for row in ROWS]
    assert read(save(tmp_path / "a.csv", rows), label="state").schema.features == ["kind"]
    assert len(read(save(tmp_path / "b.csv", rows[1:]), label="column2").fleet.train.y) == len(BODY)


def test_numbered_columns_are_a_header(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).random((30, 4)))
    assert read(save(tmp_path / "t.csv", frame.to_csv()), label="3").schema.features == ["0", "1", "2"]


@pytest.mark.parametrize("gap", ["", "?", "n/a", " NA ", "NaN", "inf", "#DIV/0!", "-", "None"])
@pytest.mark.parametrize("row", [1, 5])
def test_missing_numbers(gap, row, tmp_path):
    loaded = read(save(tmp_path / "t.csv", with_cell(gap, row)), label="state")
    assert np.flatnonzero(np.isnan(column(loaded, "Air temp"))).tolist() == [row - 1]
    assert "Air temp is missing" in loaded.schema.inputs


@pytest.mark.parametrize("gap", ["-999", "broken"])
def test_the_users_own_missing_values_are_remembered(gap, tmp_path):
    path = save(tmp_path / "t.csv", with_cell(gap))
    schema, fleet = ready(path, label="state", missing=gap)
    assert fleet.train.x[4, schema.inputs.index("Air temp is missing")] == 1
    assert_array_equal(streamed(path, schema)[0], fleet.train.x)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_cell("about 300"), r"row 6, column 'Air temp': 'about 300' is not a number.*--categories"),
        (with_cell("about 300", row=1), r"row 2, column 'Air temp'"),
        (with_cell("300 K"), r"row 6, column 'Air temp': '300 K'"),
        (with_cell("300,5"), r"row 6.*decimal point"),
        (with_cell("2024-02-30", place=3), r"row 6, column 'day': '2024-02-30' is not a date"),
        (changed(ROWS, 3, lambda cell: f"0{cell[-1]}/02/2024".replace("00", "01")), "--date-order"),
        ([row[1:] for row in changed(ROWS, 1, lambda cell: f"{int(cell):,}")], "--decimal"),
        ([*ROWS[:9], ROWS[9][:3], *ROWS[10:]], "Row 10 .* has 3 fields"),
        ([*ROWS[:9], [*ROWS[9], "more"], *ROWS[10:]], "Row 10 .* has 6 fields"),
        ([HEADER[1:], *BODY], "4 names"),
        (TEXT + '1,2,pump,2024-01-01,"good\n3,4\n', "quote"),
        ([HEADER], "no rows"),
        ("", "is empty"),
        (bytes(range(256)), "not utf-8 text"),
    ],
)
def test_a_message_names_the_cause(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(save(tmp_path / "t.csv", content), label="state")


@pytest.mark.parametrize("name", ["t.csv.gz", "t.parquet", "t.xlsx", "t.jsonl", "t.npz", "t.zip", "t.png"])
def test_a_file_that_is_not_what_its_name_says(name, tmp_path):
    with pytest.raises(InputError, match=name):
        read(save(tmp_path / name, TEXT), label="state")


def test_options_settle_ambiguities(tmp_path):
    rows = [
        ["size", "day", "y"],
        *([f"1,{100 + i}", f"0{i % 9 + 1}/02/2024", "ab"[i % 2]] for i in range(12)),
    ]
    path = save(tmp_path / "t.csv", rows)
    european = read(path, label="y", decimal="comma", date_order="dmy").fleet.train.x[0]
    american = read(path, label="y", decimal="point", date_order="mdy").fleet.train.x[0]
    assert european.tolist() == [datetime(2024, 2, 1, tzinfo=UTC).timestamp(), 1.1]
    assert american.tolist() == [datetime(2024, 1, 2, tzinfo=UTC).timestamp(), 1100]


def test_a_list_in_quotes_does_not_make_points_thousands_marks(tmp_path):
    rows = [["size", "tags", "y"], *([f"1.{100 + i}", f"{i % 3},5", "ab"[i % 2]] for i in range(12))]
    assert column(read(save(tmp_path / "t.csv", rows), label="y", categories="tags"), "size")[0] == 1.1


def test_a_bad_cell_far_below_the_sample_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 20_000)
    rows = [HEADER, *BODY * 100]
    assert_array_equal(
        read(save(tmp_path / "t.csv", rows), label="state").fleet.train.x,
        np.tile(read(save(tmp_path / "s.csv", ROWS), label="state").fleet.train.x, (100, 1)),
    )
    with pytest.raises(InputError, match="row 5901, column 'speed': '12o0'"):
        read(save(tmp_path / "t.csv", with_cell("12o0", 5900, 1, rows)), label="state")


def test_json_keys_may_be_nested_late_or_absent(tmp_path):
    rows = [{"y": i % 2, "motor": {"rpm": i}, "tags": [i]} | ({"late": i} if i > 5 else {}) for i in range(9)]
    loaded = read(save(tmp_path / "t.jsonl", "\n".join(map(json.dumps, rows))), label="y")
    assert loaded.schema.features == ["late", "motor.rpm"]
    assert np.isnan(column(loaded, "late")).sum() == 6


@given(
    rows=st.lists(
        st.lists(st.text('ab,;"\n é', max_size=5).map("x{}".format), min_size=3, max_size=3), min_size=1
    ),
    size=st.integers(3, 60),
    end=st.sampled_from(["\n", "\r\n"]),
)
def test_blocks_of_any_size_give_the_rows_that_were_written(rows, size, end, tmp_path_factory):
    path = save(
        tmp_path_factory.mktemp("blocks") / "t.csv", as_text([["a", "b", "c"], *rows], lineterminator=end)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "BLOCK_BYTES", size)
        chunks = list(open_table(path, "", ReadOptions(separator=",", header_row=1), None).chunks(()))
    assert [list(row) for chunk in chunks for row in chunk.frame.rows()] == rows
    assert [number for chunk in chunks for number in chunk.rows] == list(range(2, len(rows) + 2))


CELLS = [
    "1",
    "2.5",
    "1,5",
    "",
    "?",
    "x",
    "y",
    "yes",
    "id",
    '"',
    "2024-01-31",
    "1/2/2024",
    "5 kg",
    "1e999",
    "\0",
]


@given(
    rows=st.lists(st.lists(st.sampled_from(CELLS), min_size=2, max_size=3), max_size=8),
    separator=st.sampled_from(",; "),
    header=st.booleans(),
    private=st.booleans(),
)
def test_nonsense_is_read_or_refused_but_never_crashes(rows, separator, header, private, tmp_path_factory):
    text = "\n".join(separator.join([*row, "1"][:3]) for row in [["a", "id", "column3"]] * header + rows)
    path = save(tmp_path_factory.mktemp("nonsense") / "t.csv", text)
    try:
        schema, fleet = ready(path, label="column3", devices=1, private=private)
    except InputError:
        return
    assert np.isfinite(fleet.train.x).all()
    assert_array_equal(streamed(path, schema)[0], fleet.train.x)


def test_json_lines_may_hold_nan_and_a_broken_line_is_named(tmp_path):
    lines = [json.dumps({"x": x, "y": y}) for x, y in [(1.5, 0), (np.nan, 1), (2, 1)]]
    path = save(tmp_path / "t.jsonl", "\n".join(lines))
    assert_array_equal(column(read(path, label="y"), "x"), [1.5, np.nan, 2])
    with pytest.raises(InputError, match="Line 4"):
        read(save(path, "\n".join([*lines, '{"x": 1,'])), label="y")
