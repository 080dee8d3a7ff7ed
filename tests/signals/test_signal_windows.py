"""Tables and arrays become the windows that a slow, plain reading would give, and no reading is on both sides."""

import tracemalloc

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tierfed
from tierfed.core.data_options import DataOptions
from tierfed.core.errors import InputError
from tierfed.data.identity import identities
from tierfed.data.load import load
from tierfed.data.signals.grid import latest
from tierfed.data.windows import packed, unpacked


def read(source, *, private=False, **options):
    sources = source if isinstance(source, list) else [source]
    return load(sources, DataOptions(**{"label": "state"} | options), private=private)


def everything(loaded):
    train = loaded.fleet.train
    return train.x[np.arange(len(train.y))], train.y


def ramp(subjects=2, readings=120, run=25):
    """Each value says whose reading it is, and which."""
    whose, tick = np.repeat(np.arange(subjects), readings), np.tile(np.arange(readings), subjects)
    state = np.array(["rest", "run", "walk"])[tick // run % 3]
    names = [f"m{number}" for number in whose]
    return pl.DataFrame({"machine": names, "time": tick / 10, "a": whose * 10_000.0 + tick, "state": state})


def test_windows_and_labels_are_those_of_a_plain_loop():
    table = ramp()
    x, y = everything(loaded := read(table, window=9, stride=4))
    parts = [own.slice(at, 9) for own in table.partition_by("machine") for at in range(0, own.height - 8, 4)]
    np.testing.assert_allclose(x[:, 0], [part["a"] for part in parts], atol=1e-6)
    assert [loaded.schema.classes[k] for k in y] == [part["state"].mode()[0] for part in parts]
    assert loaded.fleet.names == ["m0", "m1"] and loaded.schema.signal.rate == 10


def test_one_yes_marks_a_window_and_an_amount_is_the_last():
    table = ramp(1).with_columns(state=(pl.col("a") == 42).cast(int), level=pl.col("a") * 0.5)
    x, y = everything(read(table, window=10, stride=5, ignore="level"))
    assert x[y == 1, 0, 0].round().tolist() == [35, 40]
    x, y = everything(read(table, window=10, label="level", ignore="state"))
    np.testing.assert_allclose(y, x[:, 0, -1] * 0.5)


EPOCH = 1_700_000_000
FORMS = {
    "shuffled": lambda t: t.sample(fraction=1, shuffle=True, seed=0),
    "doubled": lambda t: pl.concat([t, t]),
    "a reading lost": lambda t: t.filter(pl.col("a") != 12),
    "a cell empty": lambda t: t.with_columns(a=pl.when(pl.col("a") != 12).then("a")),
    "milliseconds since 1970": lambda t: t.with_columns((pl.col("time") * 1000 + EPOCH * 1000).round()),
    "a unit in the name": lambda t: t.with_columns(pl.col("time") * 1000).rename({"time": "time [ms]"}),
    "a spreadsheet's dates": lambda t: t.with_columns(timestamp=45_000 + pl.col("time") / 86_400).drop(
        "time"
    ),
    "dates": lambda t: t.with_columns((pl.col("time") * 1e6 + EPOCH * 1e6).round().cast(pl.Datetime("us"))),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_of_a_log_give_the_same_windows(form, tmp_path):
    FORMS[form](ramp()).write_csv(tmp_path / "log.csv")
    (x, y), (found, labels) = (everything(read(t, window="0.9s")) for t in (ramp(), tmp_path / "log.csv"))
    np.testing.assert_allclose(found, x, atol=1e-3)
    assert labels.tolist() == y.tolist()


def test_no_window_spans_a_gap_and_a_dead_channel_is_missing():
    table = ramp(1).filter(~pl.col("a").is_between(50, 69))
    x, _ = everything(read(table.with_columns(b=pl.when(pl.col("a") < 90).then(-pl.col("a"))), window=10))
    np.testing.assert_allclose(np.diff(x[:, 0]), 1, atol=1e-6)
    assert np.isnan(x[:, 1][x[:, 0] > 95]).all() and not np.isnan(x[:, 1][x[:, 0] < 90]).any()


def test_a_faster_site_is_averaged_and_not_aliased():
    def site(rate):
        time = np.arange(20 * rate) / rate
        hum = np.cos(2 * np.pi * 100 * time) * (rate > 100)
        return pl.DataFrame({"time": time, "a": np.sin(time) + hum, "state": time // 5 % 2})

    x, _ = everything(read([site(50), site(50), site(1000)], window=50, stride=50))
    np.testing.assert_allclose(x[40:].ravel()[1:], x[:20].ravel()[1:], atol=0.01)


def test_an_array_is_read_as_the_table_is(tmp_path):
    table = ramp().with_columns(b=-pl.col("a"))
    arrays = {"y": table["state"].to_list(), "subject": table["machine"].to_list()}
    np.savez(tmp_path / "s.npz", x=table["a", "b"].to_numpy().T, **arrays)
    found = everything(read(tmp_path / "s.npz", label=None, window="1s", sample_rate=10))
    np.testing.assert_allclose(found[0], everything(read(table, window=10))[0], atol=1e-6)


def test_windows_that_are_cut_already_are_held_out_by_subject(tmp_path):
    x = np.random.default_rng(0).normal(size=(50, 2, 12))
    np.savez(path := tmp_path / "s.npz", x=x, y=np.arange(50) % 2, subject=np.arange(50) // 10)
    loaded = read(path, label=None, holdout_by="subject", sample_rate=50)
    np.testing.assert_allclose(everything(loaded)[0], x, atol=1e-9)
    assert len(loaded.fleet.holdout.rows) == 10 and len(set(loaded.fleet.holdout.rows // 10)) == 1
    assert loaded.fingerprints == identities([path], DataOptions())


@given(
    subjects=st.integers(2, 5),
    window=st.integers(2, 12),
    stride=st.integers(1, 14),
    run=st.integers(15, 200),
    by=st.sampled_from(["time", "subject"]),
    partition=st.sampled_from([{}, {"devices": 2}, {"devices": 7}, {"partition": "dirichlet:1"}]),
    task=st.sampled_from([{}, {"task": "anomaly", "negative": "rest,run"}]),
    private=st.booleans(),
    seed=st.integers(0, 99),
)
def test_no_reading_has_two_roles(subjects, window, stride, run, by, partition, task, private, seed):
    options = {"window": window, "stride": stride, "holdout_by": by, "seed": seed, "private": private}
    table, options = ramp(subjects, 620, run), options | partition | task
    try:
        fleet = read(table, validation=0.2, **options).fleet
    except InputError as error:
        assert private and "left to train on" in str(error)  # Every subject drew a lot to be held out.
        return

    def readings(shards):
        return set(shards.x[shards.rows].round().ravel().tolist()) if shards else set()

    train, validation, held = map(readings, (fleet.train, fleet.validation, fleet.holdout))
    assert not (train & validation or train & held or validation & held)
    assert private or (validation and held)
    assert readings(read(table, validation=0, **options).fleet.holdout) == held
    if by == "subject":
        assert not {value // 10_000 for value in held} & {value // 10_000 for value in train | validation}


def test_the_end_of_each_class_is_held_out():
    fleet = read(ramp(1, 900, 300), window=10, stride=10).fleet
    assert (fleet.holdout.x[np.sort(fleet.holdout.rows)][::6, 0, 0]).round().tolist() == [240, 540, 840]


def test_under_privacy_a_window_keeps_its_role_whatever_else_there_is():
    def held(table):
        shards = read(table, window=4, private=True).fleet.holdout
        return set(shards.x[shards.rows][:, 0, 0].round().tolist())

    whole, part = held(ramp(1, 4000)), held(ramp(1, 2000))
    assert part and part == {start for start in whole if start < 1997}


def test_memory_does_not_grow_with_overlap(tmp_path):
    table, peaks = ramp(1, 20_000, 3000), []
    for stride in (512, 1):
        tracemalloc.start()
        train = read(table, window=512, stride=stride, devices=1).fleet.train
        arrays = packed(train.x, train.rows)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 0.05 * 8 * 512 * len(train.y)
    np.testing.assert_array_equal(unpacked(arrays)[np.arange(50)], train.x[train.rows[:50]])
    assert len(arrays["x readings"]) < 20_000


def test_the_newest_readings_give_the_window_that_training_would():
    loaded, table = read(ramp(1), window=10, stride=10), ramp(1)
    times, values = table["time"].to_numpy(), table["a"].to_numpy()[:, None]
    np.testing.assert_allclose(latest(loaded.schema, times[:30], values[:30]), everything(loaded)[0][2:3])
    assert latest(loaded.schema, times[:9], values[:9]) is None
    assert latest(loaded.schema, times[[*range(20), 40, 41]], values[:22]) is None


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: t.rename({"machine": "what"}), {}, "--subject-column"),
        (lambda t: t, {"window": 500}, "shorter --window"),
        (lambda t: t, {"window": "9d"}, "must hold 2 to"),
        (lambda t: t, {"window": "soon"}, "whole number of readings"),
        (lambda t: t, {"sample_rate": 1e6}, "lower --sample-rate"),
        (lambda t: t, {"time_column": "tme"}, "time"),
        (lambda t: t, {"test_subjects": "m7"}, "no subject 'm7'"),
        (lambda t: t, {"test_subjects": "m0,m1"}, "none is left"),
        (lambda t: t.drop("time"), {"window": "2s"}, "needs --time-column or --sample-rate"),
        (lambda t: t.with_columns(date=pl.col("time")), {}, "Say which with --time-column"),
        (lambda t: t.with_columns(a=pl.col("machine")), {}, "needs a column of numbers"),
        (lambda t: t.head(120), {"holdout_by": "subject"}, "needs two"),
    ],
)
def test_bad_input_is_refused_with_a_way_out(change, options, message):
    with pytest.raises(InputError, match=message):
        tierfed.train(change(ramp()), label="state", **{"window": 8} | options)
