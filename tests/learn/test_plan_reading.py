import numpy as np
import pytest

from tierfed.core.data_options import DataOptions, ReadOptions
from tierfed.core.errors import InputError
from tierfed.data.identity import identities
from tierfed.data.load import load
from tierfed.learn.plans.reading import identity_apart, load_apart


@pytest.fixture
def table(tmp_path):
    rows = [
        f"{i},{'' if i == 7 else i * 0.37 % 5:.4},{'abc'[i % 3]},{'ny'[i * 7 % 5 < 2]}" for i in range(90)
    ]
    (tmp_path / "mill.csv").write_text("\n".join(["id,heat,kind,failed", *rows]))
    return tmp_path / "mill.csv"


@pytest.mark.parametrize("declared", [False, True])
def test_a_table_read_apart_is_the_same(table, declared, monkeypatch):
    monkeypatch.chdir(table.parent)
    options = DataOptions(label="failed", devices=1, validation=0.1 * declared, seed=3)
    settings = {"schema": load([table], options).schema, "private": True} if declared else {}
    expected, found = load([table.name], options, **settings), load_apart(table.name, options, **settings)
    for name in ("schema", "notices", "fingerprints"):
        assert getattr(found, name) == getattr(expected, name)
    for role in ("train", "validation", "holdout"):
        ours, theirs = (getattr(loaded.fleet, role) for loaded in (found, expected))
        np.testing.assert_equal(*(own and (own.x[own.of(0)], own.y[own.of(0)]) for own in (ours, theirs)))


def test_its_errors_come_back_as_they_are(table):
    with pytest.raises(InputError, match="Did you mean 'failed'"):
        load_apart(table, DataOptions(label="faild"))


def test_its_identity_is_the_same(table):
    options = ReadOptions(missing=("0",))
    assert [identity_apart(table, options)] == identities([table], options)
