import subprocess
import sys
from collections import Counter

import numpy as np
import polars as pl
import pytest
from data.data_kit import Survey, everything, read, streamed
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from pydantic import ValidationError

from tierfed.core.data_options import DataOptions
from tierfed.core.errors import InputError
from tierfed.data.arrays import Pair


def pair(y):
    return Pair(np.arange(len(y), dtype=np.float32)[:, None], np.asarray(y))


def places(fleet):
    """The role and device of each row."""
    found = {}
    for role in ("train", "validation", "holdout"):
        for device in range(len(shards := getattr(fleet, role) or ())):
            for row in shards.of(device).tolist():
                assert found.setdefault(row, (role, device)) == (role, device)
    return found


PARTITIONS = st.sampled_from(["iid", "dirichlet:0.001", "dirichlet:5", "classes:2"])


@given(
    PARTITIONS, st.integers(2, 300), st.floats(0, 0.6), st.floats(0, 0.6), st.integers(0, 99), st.booleans()
)
def test_every_row_has_exactly_one_place(partition, devices, holdout, validation, seed, private):
    options = {"partition": partition, "devices": devices, "holdout": holdout, "validation": validation}
    fleet = read(pair(np.arange(300) % 4), **options, seed=seed, private=private).fleet
    assert sorted(places(fleet)) == list(range(300))
    assert sum(len(shards.rows) for shards in (fleet.train, fleet.validation, fleet.holdout) if shards) == 300
    assert len(fleet.train) == len(fleet.names) == devices
    assert places(read(pair(np.arange(300) % 4), **options, seed=seed, private=private).fleet) == places(
        fleet
    )


@pytest.mark.parametrize("seed", range(5))
def test_shares_are_exact_and_stratified(seed):
    fleet = read(pair(np.arange(3000) < 150), devices=3, holdout=0.2, validation=0.1, seed=seed).fleet
    for shards, size in ((fleet.train, 720), (fleet.validation, 80), (fleet.holdout, 200)):
        assert shards.sizes.tolist() == [size] * 3
        assert [shards.y[shards.of(device)].sum() for device in range(3)] == [size // 20] * 3


def test_the_seed_moves_the_held_out_rows_and_validation_does_not():
    def held(**options):
        return read(pair(np.arange(300) % 2), holdout=0.2, **options).fleet.holdout.rows.tolist()

    assert held() == held(validation=0.3) != held(seed=1)


@pytest.mark.parametrize("private", [False, True])
def test_skewed_partitions(private):
    def classes_held(partition):
        train = read(pair(np.arange(6000) % 10), devices=15, partition=partition, private=private).fleet.train
        return [len(set(train.y[train.of(device)])) for device in range(15)]

    assert classes_held("classes:3") == [3] * 15
    assert np.mean(classes_held("dirichlet:0.05")) < 5
    assert classes_held("dirichlet:100") == [10] * 15


@given(PARTITIONS, st.integers(0, 199), st.sampled_from([0, 1, 2, None]))
def test_under_privacy_one_label_moves_no_other_row(partition, row, label):
    def placed(y):
        data = pl.DataFrame({"x": np.arange(200.0), "y": y})
        found = places(read(data, label="y", partition=partition, validation=0.1, private=True).fleet)
        return {other: place for other, place in found.items() if other != row}

    y = [number % 3 for number in range(200)]
    assert placed(y) == placed([*y[:row], label, *y[row + 1 :]])


@given(PARTITIONS, st.integers(0, 299))
def test_under_privacy_removing_a_row_moves_no_other_even_among_equal_rows(partition, row):
    def held(data):
        fleet = read(data, label="y", partition=partition, validation=0.1, private=True).fleet
        return Counter((place, data["x"][number]) for number, place in places(fleet).items())

    data = pl.DataFrame({"x": np.arange(300) % 60 + 0.5, "y": np.arange(300) % 3})
    whole, less = held(data), held(pl.concat([data[:row], data[row + 1 :]]))
    assert less < whole and (whole - less).total() == 1


@pytest.mark.parametrize(
    "text", ["random", "dirichlet", "dirichlet:0", "dirichlet:nan", "classes:1.5", "by:"]
)
def test_a_malformed_partition(text):
    with pytest.raises(ValidationError, match="is no partition"):
        DataOptions(partition=text)


class Lazy:
    def __init__(self, x, noise=0):
        self.x, self.noise, self.shape, self.rows_made = x, noise, x.shape, 0

    def __getitem__(self, rows):
        self.rows_made += len(rows)
        return self.x[rows] + self.noise * np.random.default_rng(self.rows_made).random()


def test_pairs_reach_the_model_as_they_are():
    x = np.array([[1e9], [np.nan], [3], [4]])
    loaded = read(
        Pair(x[:3], np.array([5, 0, 2])), Pair(np.empty(0), np.empty(0)), Pair(x[3:], np.array([1]))
    )
    survey = Survey.of(loaded, 1)
    schema, fleet = loaded.scaled(survey)
    assert_array_equal(fleet.train.x[fleet.train.rows], x, strict=True)
    assert (fleet.train.y.tolist(), fleet.train.sizes.tolist()) == ([5, 0, 2, 1], [3, 0, 1])
    assert (schema.outputs, fleet.holdout, survey.asked, loaded.questions) == (6, None, [], 0)
    assert_array_equal(streamed(Pair(x, np.empty(0)), schema)[0], x)


@pytest.mark.parametrize(
    ("y", "task", "outputs"),
    [
        (np.zeros((4, 3)), "regress", 3),
        (np.zeros(4), "regress", 1),
        (np.tile([-100, 6], (4, 1)), "classify", 7),
    ],
)
def test_labels_of_any_shape_pass_through(y, task, outputs):
    loaded = read(pair(y), devices=2)
    assert (loaded.schema.task, loaded.schema.outputs) == (task, outputs)
    assert_array_equal(loaded.fleet.train.y, y, strict=True)


def test_lazy_inputs_are_read_only_when_asked():
    x = np.arange(20.0)[:, None]
    lazy = Lazy(x[5:])
    train = read(Pair(x[:5], np.zeros(5, int)), Pair(lazy, np.ones(15, int))).fleet.train
    assert lazy.rows_made == 0
    rows = np.array([[19, 0], [4, 5], [19, 7]])
    assert_array_equal(train.x[rows], x[rows])
    assert_array_equal(everything(train), x)


def test_augmented_rows_keep_their_fingerprint():
    data = Pair(Lazy(np.ones((9, 2)), noise=1), np.arange(9))
    assert read(data).fingerprints == read(data).fingerprints


def test_a_hundred_thousand_pairs():
    fleet = read(*[pair([0, 1])] * 100_000).fleet
    assert (len(set(fleet.names)), fleet.train.of(99_999).tolist()) == (100_000, [199_998, 199_999])


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ([Pair(np.zeros((3, 2)), np.zeros(2))], {}, "Device 1 has x of shape"),
        ([pair([0, 1]), Pair(np.zeros((1, 2)), np.zeros(1))], {}, "Device 2 has rows of shape"),
        ([pair(["a", "b"])], {}, "must be numbers"),
        ([pair([])], {}, "No device has any rows"),
        ([pair([0, 1])] * 2, {"devices": 3}, "is one device"),
        ([pair([0, 1])] * 2, {"partition": "classes:1"}, "splits one source"),
        ([pair([0, 1, 2])], {"devices": 2, "partition": "classes:1"}, "rows would be lost"),
        ([pair([0, 1])], {"partition": "by:site"}, "needs a table"),
        ([pair([0, 1]), pl.DataFrame({"y": [1]})], {}, "mixes"),
        ([7], {}, "of type int"),
        ([], {}, "no data"),
    ],
)
def test_bad_sources(sources, options, message):
    with pytest.raises(InputError, match=message):
        read(*sources, **options)


def test_tensors_need_no_heavy_import():
    code = "import sys, tierfed.data.describe, tierfed.data.stream, tierfed.data.write; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"polars", "PIL", "torch"} & set(modules)
