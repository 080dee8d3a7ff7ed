import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tierfed.data.write import CsvWriter


def written(*batches, delimiter=","):
    out = io.StringIO()
    writer = CsvWriter(out)
    for columns in batches:
        writer.write(columns)
    return list(csv.reader(io.StringIO(out.getvalue(), newline=""), delimiter=delimiter))


def test_one_header_and_numbers_as_they_are():
    batch = {"id": [None, 'a,"b"'], "prediction": np.array(["-1", "+2.5e3"]), "p": np.float32([-0.1, 1])}
    rows = [["", "-1", "-0.1"], ['a,"b"', "+2.5e3", "1.0"]]
    assert written(batch, batch) == [["id", "prediction", "p"], *rows, *rows]


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-1+1", "@SUM(A1)", " =1", "\uff1d1"])
def test_formulas_become_text(text):
    assert written({text: [text], "b": np.array([text], object)}) == [[f"'{text}", "b"], [f"'{text}"] * 2]


@given(st.lists(st.text('=@a;,"\t\n ', min_size=1), min_size=1), st.sampled_from(",;\t"))
def test_no_cell_starts_a_formula_whatever_a_spreadsheet_splits_at(texts, delimiter):
    rows = written({"n": list(range(len(texts))), "text": texts}, delimiter=delimiter)
    assert not [cell for row in rows for cell in row if cell.startswith(("=", "@"))]
