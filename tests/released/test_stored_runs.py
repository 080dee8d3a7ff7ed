"""What each release stored opens whole. `record.py` makes the archives."""

import json
import tarfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import tierfed


@pytest.fixture(params=sorted(Path(__file__).parent.glob("runs-*.tar.xz")), ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TIERFED_HOME", str(tmp_path / "home"))
    return json.loads(Path("expected.json").read_text())


def assert_same(found, columns):
    assert_frame_equal(found, pl.DataFrame(columns), check_dtypes=False, abs_tol=1e-4)


@pytest.mark.parametrize("run", ["classes", "numbers", "private", "images", "waves"])
def test_a_run_predicts_as_it_did(expected, run):
    data = "capped.csv" if run == "private" else "table.csv"
    if Path(f"{run}.npz").exists():
        with np.load(f"{run}.npz") as file:
            data = file["x"].astype(np.float32) / 255, file["y"]
    assert_same(tierfed.predict(run, data), expected[run])


def test_a_personal_model_predicts_as_it_did(expected):
    assert_same(tierfed.predict("classes", "table.csv", device="device2"), expected["personal"])


def test_an_unfinished_run_goes_on_to_the_same_model(expected):
    table = pl.read_csv("table.csv")
    assert_same(tierfed.train(table, resume="unfinished").predict(table), expected["unfinished"])


def test_a_run_is_still_a_starting_point(expected):
    more = tierfed.train("table.csv", init_from="numbers", rounds=1, lr=1e-9)
    assert_same(more.predict("table.csv"), expected["numbers"])


def test_a_ledger_still_knows_its_data_and_holds_it_to_its_budget(expected):
    assert tierfed.budget("capped.csv") == expected["budget"]
    with pytest.raises(tierfed.InputError, match="budget"):
        tierfed.train("capped.csv", label="state", epsilon=2.9, rounds=3)
