import numpy as np
import pytest
from reference import flat, fleet, mlp

import tierfed
from tierfed.core.personal import personal_change, personal_file
from tierfed.core.stored import store


def test_real_devices_make_the_personal_models_of_one_process(tmp_path):
    data = fleet((40, 30, 50))
    options = {"model": mlp(), "rounds": 2, "lr": 0.1, "holdout": 0.2, "personalize_epochs": 3}
    here, there = (
        tierfed.train(data, **options),
        tierfed.train(data, **options, engine="processes", out=tmp_path / "run"),
    )
    assert there.summary["personalized"] == pytest.approx(here.summary["personalized"], abs=1e-4)
    for name in ("device1", "device3"):
        stored = flat(tierfed.load(tmp_path / "run", model=mlp(), device=name).module)
        np.testing.assert_allclose(stored, flat(here.personal(name).module), atol=1e-5)
        assert np.abs(stored - flat(there.model)).max() > 0.01

    (file := personal_file(tmp_path / "home", there.summary["job"])).parent.mkdir(parents=True)
    store(file, {"changes": np.array([[1.0, 2.0]])}, {})
    assert personal_change(tmp_path / "run", str(tmp_path / "home")).tolist() == [1, 2]
    with pytest.raises(tierfed.InputError, match="has no device"):
        personal_change(tmp_path / "run", str(tmp_path / "elsewhere"))
