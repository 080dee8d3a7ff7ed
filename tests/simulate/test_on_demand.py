import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tierfed
from tierfed.data import on_demand


def rows(device):
    rng = np.random.default_rng(device)
    x = rng.standard_normal((device * 5 % 23, 4), np.float32)
    return x, (x[:, 0] > 0).astype(np.int64)


@pytest.mark.parametrize(
    "options", [{}, {"executor": "eager"}, {"holdout": 0.2, "aggregation": "masked", "method": "scaffold"}]
)
def test_it_trains_the_model_that_the_same_devices_in_a_list_do(options):
    options = options | {"model": "mlp", "rounds": 4, "lr": 0.1, "devices_per_round": 9, "edges": 2}
    listed = tierfed.train([rows(device) for device in range(30)], **options)
    made = tierfed.train(tierfed.OnDemand(rows, 30), **options)
    torch.testing.assert_close(made.model.state_dict(), listed.model.state_dict(), rtol=0, atol=0)
    assert (made.summary["devices"], made.summary["metrics"]) == (30, listed.summary["metrics"])


@given(st.lists(st.integers(0, 6), min_size=1, max_size=12).filter(any), st.integers(1, 5), st.data())
def test_any_rows_are_those_of_the_devices_end_to_end(sizes, block, data):
    parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(on_demand, "_BLOCK", block)
        fleet = tierfed.OnDemand(lambda d: (parts[d][:, None] * 2.0, parts[d]), len(sizes))
        pair = on_demand.surveyed(fleet, np.asarray)
    wanted = np.array(data.draw(st.lists(st.integers(0, sum(sizes) - 1))), np.int64)
    assert (pair.y.tolist(), pair.sizes.tolist()) == (list(range(sum(sizes))), sizes)
    assert pair.x[wanted][:, 0].tolist() == (wanted * 2).tolist()


@pytest.mark.parametrize(
    ("load", "options", "words"),
    [
        (lambda d: (np.ones((64, 4)), np.random.default_rng().integers(2, size=64)), {}, "other labels"),
        (lambda d: np.ones((4, 4)), {}, r"must return \(x, y\)"),
        (lambda d: (np.ones((4, 2 + d)), np.arange(4)), {}, "Device 1's rows"),
        (lambda d: (np.ones((4, 2)), np.arange(3)), {}, "a label a row"),
        (lambda d: (np.ones((0, 2)), np.arange(0)), {}, "No device has any rows"),
        (rows, {"devices": 2}, "Leave out devices"),
    ],
)
def test_a_faulty_function_is_named(load, options, words):
    with pytest.raises(tierfed.InputError, match=words):
        tierfed.train(tierfed.OnDemand(load, 5), rounds=1, **options)
