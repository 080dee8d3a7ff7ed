"""The quick paths for dates and for a table's identity give what the plain readings do."""

import zlib
from datetime import UTC, datetime

import numpy as np
import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st

from tierfed.core.data_options import ReadOptions
from tierfed.data.tables import dates
from tierfed.data.tables.formats import open_table
from tierfed.data.tables.notation import cleaned
from tierfed.data.tables.summary import every_cell
from tierfed.data.words import TRUTH, fold

QUICK = settings(max_examples=60, deadline=None, derandomize=True)
FORMS = [
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%dT%H:%M:%S",
    "%Y-%m-%dT%H:%M:%SZ",
    "%d/%m/%Y %H:%M:%S",
    "%Y.%m.%d %H:%M:%S",
]
MOMENTS = st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1)).map(lambda at: at.replace(microsecond=0))
ODD = ["Yes", "NO", "\uff54rue", "a  b", "a\tb", "1,00", "Straße", "\x1b[0mx", "2024-02-30 10:00:00", "?"]


@QUICK
@given(st.lists(st.tuples(MOMENTS, st.sampled_from([*FORMS, "text", "%Y-02-30 %H:%M:%S"])), max_size=8))
def test_dates_in_mixed_spellings_keep_their_places(written):
    cells = cleaned(pl.Series([at.strftime(form) for at, form in written], dtype=pl.String))
    expected = [at.replace(tzinfo=UTC).timestamp() if form in FORMS else None for at, form in written]
    assert dates.seconds(cells, "dmy").to_list() == expected


@QUICK
@given(
    st.lists(
        st.text("aB 01.,é\t", max_size=5) | st.sampled_from(ODD) | MOMENTS.map(datetime.isoformat), max_size=8
    )
)
def test_each_text_is_hashed_as_its_number_or_date_or_else_its_folded_spelling(texts):
    texts = ["word", *texts]
    table = open_table(pl.DataFrame({"a": texts}), "frame", ReadOptions(), None)

    def plainly(text):
        cell = cleaned(pl.Series([text]))
        if table.notation.is_gap(cell)[0]:
            return np.nan
        key = fold(cell[0])
        readings = table.notation.numbers(cell)[0], dates.seconds(cell, "dmy")[0], TRUTH.get(key)
        return next((value for value in readings if value is not None), zlib.crc32(key.encode()))

    np.testing.assert_array_equal(np.concatenate(list(every_cell(table)))[:, 0], list(map(plainly, texts)))
