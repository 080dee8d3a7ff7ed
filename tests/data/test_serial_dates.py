import numpy as np
import polars as pl
import pytest

from tierfed.core.data_options import DataOptions
from tierfed.core.errors import InputError
from tierfed.data.load import load

DAYS = 45_000 + np.arange(40) * 7.25
WRITTEN = (np.datetime64("1899-12-30") + (DAYS * 86_400).astype("timedelta64[s]")).astype(str)


def read(name, values, schema=None):
    return load([pl.DataFrame({name: values, "y": np.arange(40) % 2})], DataOptions(label="y"), schema=schema)


@pytest.mark.parametrize("serials", [DAYS, DAYS.astype(str), [*WRITTEN[:30], *DAYS[30:].astype(str)]])
def test_serial_numbers_are_the_dates_that_they_stand_for(serials):
    dated = read("sold", WRITTEN)
    for found in (read("sold", serials, dated.schema), read("SaleDate", serials)):
        assert found.schema.columns[0].cycles == dated.schema.columns[0].cycles
        np.testing.assert_array_equal(found.fleet.train.x, dated.fleet.train.x)


def test_other_numbers_are_not_taken_for_dates():
    for name in ("price", "sales to date"):
        found = read(name, DAYS)
        assert found.schema.columns[0].type == "number" and "spreadsheet's dates" in found.notices[0]
    assert read("date", DAYS - 44_000).schema.columns[0].type == "number"
    with pytest.raises(InputError, match=r"row 1, column 'sold': .* is not a date"):
        read("sold", DAYS + 20_000_000, read("sold", WRITTEN).schema)
