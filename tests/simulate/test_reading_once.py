import numpy as np
import polars as pl
import pytest
from reference import assert_same

import tierfed
from tierfed.core.runs import RunFolder
from tierfed.simulate import inputs


@pytest.mark.parametrize("method", ["fedavg", "vertical"])
def test_validation_by_default_reads_once_and_trains_as_if_it_were_asked_for(method, monkeypatch, tmp_path):
    a, b = np.random.default_rng(0).standard_normal((2, 300))
    table = pl.DataFrame({"id": [f"m{n}" for n in range(300)], "a": a, "b": b, "y": a + b > 0})
    data, options = table.drop("id"), {"label": "y", "rounds": 2, "local_epochs": 1, "method": method}
    if method == "vertical":
        data, options = [table["id", "a"], table["id", "b", "y"]], options | {"id_column": "id"}
    reads, read = [], inputs.read_data
    monkeypatch.setattr(inputs, "read_data", lambda *given: reads.append(given) or read(*given))
    found = tierfed.train(data, out=tmp_path / "run", **options)
    settled = RunFolder(tmp_path / "run").job().model_dump(exclude_defaults=True, exclude={"out"})
    assert len(reads) == 1 and settled["validation"] == 0.1
    assert_same(found.model, tierfed.train(data, **settled).model, 0)
