import json
import sys
from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest

from tierfed.cli.main import main


@dataclass
class Done:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs the command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["tierfed", *map(str, words)])
        try:
            main()
        except SystemExit as stop:
            return Done(stop.code, *capsys.readouterr())
        return Done(0, *capsys.readouterr())

    return run


@pytest.fixture
def machines(tmp_path):
    """A table with an identifier, a category, gaps, a class to predict and a number to predict."""
    rng, rows = np.random.default_rng(0), 900
    heat, load, kind = rng.normal(300, 2, rows), rng.normal(40, 10, rows), rng.choice(["lathe", "mill"], rows)
    stress = (heat - 300) / 2 + (load - 40) / 10 + (kind == "mill")
    table = pl.DataFrame(
        {
            "id": [f"M{number:04}" for number in range(rows)],
            "kind": kind,
            "heat": heat.round(2),
            "load": load.round(2),
            "noise": pl.Series(
                np.where(rng.random(rows) < 0.1, np.nan, rng.normal(size=rows).round(3))
            ).fill_nan(None),
            "wear": (500 + 80 * stress + rng.normal(0, 5, rows)).round(1),
            "state": np.where(stress > 1.8, "broken", "fine"),
        }
    )
    table.write_csv(tmp_path / "machines.csv")
    return tmp_path / "machines.csv"
