"""Each cell of the manual's table of method, aggregation, privacy and engine runs, or is refused with its reason."""

import os
import re
import runpy
from pathlib import Path

import polars as pl
import pytest
import torch
from rays import run_sealed
from reference import fleet
from torch import nn

import tierfed
from tierfed.core.combinations import refusals

TABLE = runpy.run_path(str(Path(__file__).parents[2] / "docs/generate.py"))


def unit(cell):
    return tierfed.Job(**cell).unit or "none"


def name(cell):
    return "-".join([cell["method"], cell["aggregation"], unit(cell)])


def allowed(engine):
    return [cell for cell in TABLE["cells"](engine) if not refusals(tierfed.Job(**cell))]


def covering(cells):
    """Few enough for every test run: each method once, taking its forms of protection in turn."""
    methods = list(dict.fromkeys(cell["method"] for cell in cells))
    own = [[cell for cell in cells if cell["method"] == method] for method in methods]
    return [forms[-1 - 2 * number % len(forms)] for number, forms in enumerate(own)]


def run(cell):
    torch.manual_seed(0)
    data, options = fleet(), {"rounds": 2, "executor": "eager"}
    options["model"] = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))
    if cell["aggregation"] == "paillier":
        options["key_bits"] = 2048
    if cell["method"] == "vertical":
        x, y = (tensor.numpy() for tensor in data[0])
        ids = {"id": [f"row{number}" for number in range(len(y))]}
        data = [pl.DataFrame(ids | {"a": x[:, 0], "y": y}), pl.DataFrame(ids | {"b": x[:, 1]})]
        options |= {"model": "mlp", "label": "y", "id_column": "id"}
    result = tierfed.train(data, **cell, **options)
    assert result.summary["aggregation"] == cell["aggregation"], cell
    assert (result.summary["privacy"] or {"unit": "none"})["unit"] == unit(cell), cell
    assert [record["devices"] > 0 for record in result.history] == [True, True], cell


@pytest.mark.parametrize("engine", TABLE["ENGINES"])
def test_a_refused_cell_gives_its_reason_and_a_way_out(engine):
    refused = [cell for cell in TABLE["cells"](engine) if cell not in allowed(engine)]
    assert refused
    for cell in refused:
        first = refusals(tierfed.Job(**cell))[0]
        with pytest.raises(tierfed.InputError, match=re.escape(f"{first.why}. {first.way_out}")):
            tierfed.train(fleet(), **cell)


@pytest.mark.parametrize("cell", allowed("local"), ids=name)
def test_a_cell_runs_in_one_process(cell):
    run(cell)


@pytest.mark.parametrize(
    "cell", (list if os.environ.get("TIERFED_EVERY_CELL") else covering)(allowed("processes")), ids=name
)
def test_a_cell_runs_as_real_processes(cell):
    run(cell)


def test_every_cell_runs_on_ray(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    assert run_sealed(__file__).count("ran ") == len(allowed("ray"))


if __name__ == "__main__":
    import ray

    ray.init("local", num_cpus=1, include_dashboard=False)
    for each in allowed("ray"):
        run(each)
        print("ran", name(each))
