import numpy as np
import polars as pl
import pytest
import torch
from data.data_kit import Survey, everything, machines, read, ready, save
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tierfed.data import scaling, transform

RNG, COUNT = np.random.default_rng(0), 8000
COLUMNS = {
    "temperature": RNG.normal(300, 2, COUNT),
    "clock": RNG.normal(1.5e9, 1000, COUNT),
    "depth": RNG.normal(-512, 5, COUNT),
    "tiny": RNG.normal(0, 1e-3, COUNT),
    "wear": RNG.integers(250, size=COUNT),
    "bytes": RNG.lognormal(6, 3, COUNT).round(),
    "grade": 1 + (RNG.random(COUNT) < 0.15),
}


def scaled(multiplier=0.0, **columns):
    loaded = read(pl.DataFrame({"y": np.arange(COUNT) % 2, **columns}), label="y", private=multiplier > 0)
    schema, fleet = loaded.scaled(Survey.of(loaded, multiplier))
    return dict(zip(schema.inputs, fleet.train.x.T, strict=True))


@pytest.mark.parametrize(("multiplier", "slack"), [(0, 0.06), (12, 0.4)])
def test_columns_of_every_kind_come_out_standard(multiplier, slack):
    inputs = scaled(multiplier, **COLUMNS)
    for name, values in COLUMNS.items():
        assert abs(inputs[name].mean()) < slack, name
        assert abs(inputs[name].std() - 1) < slack, name
        wanted = np.log1p(values) if name == "bytes" else values
        assert np.corrcoef(inputs[name], wanted)[0, 1] > 0.98, name


@pytest.mark.parametrize("name", ["temperature", "clock", "wear"])
@pytest.mark.parametrize("outlier", [-999, 1e30])
def test_outliers_do_not_flatten_the_rest(name, outlier):
    values = COLUMNS[name].astype(float)
    values[:20] = outlier
    inputs = scaled(x=values)["x"]
    assert 0.7 < inputs[20:].std() < 1.3
    assert 4 < abs(inputs[0]) <= transform.LARGEST_INPUT


def test_a_missing_number_is_the_centre_and_a_flag():
    inputs = scaled(x=np.where(np.arange(COUNT) < 400, np.nan, COLUMNS["temperature"]))
    assert (inputs["x"][:400] == 0).all()
    assert inputs["x is missing"].tolist() == [1] * 400 + [0] * (COUNT - 400)


def test_overwhelming_noise_still_leaves_the_order_of_values():
    inputs = scaled(1e5, x=COLUMNS["temperature"])["x"]
    assert np.corrcoef(inputs, COLUMNS["temperature"])[0, 1] > 0.99


@pytest.mark.parametrize("multiplier", [0, 12])
@pytest.mark.parametrize("name", ["temperature", "clock", "tiny", "wear"])
def test_a_regression_label_is_standardised_and_comes_back(name, multiplier):
    loaded = read(
        pl.DataFrame({"x": COLUMNS["depth"], "y": COLUMNS[name]}), label="y", private=multiplier > 0
    )
    survey = Survey.of(loaded, multiplier)
    schema, fleet = loaded.scaled(survey)
    y = fleet.train.y
    assert (y.dtype, len(survey.asked), loaded.questions) == (np.float32, 2, 2)
    assert_allclose([y.mean(), y.std()], [0, 1], atol=0.3 if multiplier else 0.05)
    assert_allclose(schema.unscale_target(y), COLUMNS[name], rtol=0, atol=1e-5 * COLUMNS[name].std())


def test_held_out_rows_have_no_say():
    loaded = read(pl.DataFrame({"x": COLUMNS["tiny"], "y": COLUMNS["depth"]}), label="y")
    before, _ = loaded.scaled(Survey.of(loaded))
    loaded.fleet.train.x[loaded.fleet.holdout.rows] = loaded.fleet.train.y[loaded.fleet.holdout.rows[0]] = 1e6
    assert loaded.scaled(Survey.of(loaded))[0] == before


@given(st.lists(st.floats(allow_infinity=False), min_size=len(COLUMNS), max_size=len(COLUMNS)))
def test_no_row_exceeds_the_stated_sensitivity(row):
    table = np.vstack([row, np.column_stack(list(COLUMNS.values()))[:500]])
    survey = Survey([np.arange(1, 501), np.arange(0)], multiplier=0.5)
    scaling.fit(lambda rows: table[rows], [False] * 6 + [True], survey)
    for tally, sensitivity in survey.asked:
        with np.errstate(all="ignore"):
            assert np.linalg.norm(tally(np.array([0]))) <= sensitivity * (1 + 1e-6)
            assert_allclose(tally(np.arange(3)), sum(tally(np.array([row])) for row in range(3)), atol=1e-9)


def test_torch_numpy_and_the_lazy_view_agree(tmp_path, monkeypatch):
    rows = machines()
    rows[2][0] = rows[3][2] = rows[4][3] = ""
    path = save(tmp_path / "t.csv", rows)
    schema, fleet = ready(path, label="state")
    encoded = torch.from_numpy(read(path, label="state").fleet.train.x.copy())
    constants = {name: torch.from_numpy(value) for name, value in schema.preprocessing().items()}
    assert_allclose(transform.model_inputs(torch, encoded, constants), fleet.train.x, atol=1e-6)
    assert fleet.train.x.shape == (60, *schema.input_shape)

    monkeypatch.setattr(transform, "EAGER_BYTES", 0)
    lazy = ready(path, label="state")[1].train
    assert not isinstance(lazy.x, np.ndarray)
    assert_array_equal(everything(lazy), fleet.train.x)


def test_dates_give_the_time_of_day_and_week():
    times = [f"2024-03-{day:02} {hour:02}:00" for day in range(1, 29) for hour in (6, 18)]
    schema, fleet = ready(pl.DataFrame({"at": times, "y": [0, 1] * 28}), label="y")
    inputs = dict(zip(schema.inputs, fleet.train.x.T, strict=True))
    assert_allclose(inputs["at: sin of day"], [1, -1] * 28, atol=1e-5)
    assert_allclose(inputs["at: cos of week"][14:], inputs["at: cos of week"][:-14], atol=1e-5)
