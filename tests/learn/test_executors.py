"""Every executor equals a plain loop of stock PyTorch."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_same, fedavg, flat, fleet, mlp
from torch import nn

import tierfed
from tierfed.learn import cohort
from tierfed.learn.setting import threads

EXECUTORS = ["eager", "cohort"]
OPTIMISERS = [
    {"lr": 0.1},
    {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01},
    {"lr": 0.01, "optimizer": "adam"},
    {"lr": 0.01, "optimizer": "adam", "weight_decay": 0.1},
]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.head = nn.Linear(5, 6), nn.Linear(5, 6, bias=False), nn.Linear(12, 3)
        self.norm, self.gain, self.unused = nn.LayerNorm(6), nn.Parameter(torch.ones(6)), nn.Linear(2, 2)

    def forward(self, x):
        hidden = self.norm(nn.functional.gelu(self.left(x)))
        hidden = hidden + self.gain * self.right(x).sigmoid()
        return self.head(torch.cat([hidden, hidden.relu()], 1).view(x.size(0), -1))


def cnn():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 32, 5), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 16, 3))


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("optimiser", OPTIMISERS, ids=str)
def test_unequal_devices_train_as_the_loop_does(executor, optimiser):
    data, options = (
        fleet((40, 7, 0, 23, 1, 8)),
        {"rounds": 2, "batch_size": 8, "local_epochs": 1.5, **optimiser},
    )
    result = tierfed.train(data, model=mlp(), executor=executor, **options)
    assert result.summary["executor"] == executor
    assert_same(result.model, fedavg(mlp(), data, **options), 1e-5)


@settings(max_examples=12)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=9), st.integers(1, 40), st.integers(1, 3), st.data())
def test_any_tree_of_devices_and_edges_trains_as_the_loop_does(sizes, batch_size, edge_rounds, draw):
    data, edges = fleet(sizes), draw.draw(st.integers(1, len(sizes)))
    options = {"rounds": 2, "batch_size": batch_size, "lr": 0.1, "edges": edges, "edge_rounds": edge_rounds}
    assert_same(tierfed.train(data, model=mlp(), **options).model, fedavg(mlp(), data, **options), 1e-5)


def test_a_cohort_cut_into_stacks_and_blocks_gives_the_same_model(monkeypatch):
    monkeypatch.setitem(cohort._STACKED, "cpu", 1)
    monkeypatch.setattr(cohort, "_GATHERED", 50)
    data, options = fleet(range(3, 40, 3)), {"rounds": 2, "batch_size": 4, "lr": 0.05}
    assert_same(
        tierfed.train(data, model=mlp(), executor="cohort", **options).model, fedavg(mlp(), data, **options)
    )


def test_adam_and_a_model_that_is_no_sequential_stay_on_the_fast_path():
    data, net, options = fleet(), Branching(), {"rounds": 1, "batch_size": 8, "lr": 0.01, "optimizer": "adam"}
    result = tierfed.train(data, model=net, **options)
    assert result.summary["executor"] == "cohort"
    assert_same(result.model, fedavg(net, data, **options), 1e-4)


@pytest.mark.parametrize("executor", ["auto", "cohort"])
def test_a_cnn_trains_as_the_loop_does(executor):
    data, options = fleet((20, 9, 33), (1, 16, 16)), {"rounds": 1, "batch_size": 16, "lr": 0.02}
    with threads(2):
        result = tierfed.train(data, model=cnn(), executor=executor, **options)
        assert torch.get_num_threads() == 2
    assert result.summary["executor"] == ("eager" if executor == "auto" else executor)
    assert_same(result.model, fedavg(cnn(), data, **options), 1e-5)


def test_workers_side_by_side_repeat_to_the_bit_even_with_dropout():
    net, data = nn.Sequential(cnn()[:3], nn.Dropout2d(0.3), cnn()[3:]), fleet((20, 9, 33, 18), (1, 16, 16))
    with threads(2):
        first, second = (flat(tierfed.train(data, model=net, rounds=2, lr=0.02).model) for _ in range(2))
    assert first.tobytes() == second.tobytes()


def test_a_cnn_that_views_its_activations_still_trains():
    class Viewing(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv2d(3, 4, 3), nn.Linear(4 * 36, 3)

        def forward(self, x):
            return self.head(self.conv(x).view(len(x), -1))

    data, net, options = fleet(shape=(3, 8, 8)), Viewing(), {"rounds": 1, "batch_size": 8, "lr": 0.02}
    assert_same(tierfed.train(data, model=net, **options).model, fedavg(net, data, **options))


def test_executors_draw_the_same_dropout_and_it_matters():
    def trained(rate, executor):
        net = nn.Sequential(mlp()[:2], nn.Dropout(rate), mlp()[2:])
        return flat(
            tierfed.train(fleet(), model=net, rounds=2, batch_size=8, lr=0.1, executor=executor).model
        )

    np.testing.assert_allclose(trained(0.4, "cohort"), trained(0.4, "eager"), atol=1e-6)
    assert np.abs(trained(0.4, "eager") - trained(0.0, "eager")).max() > 1e-3


class MixesRows(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class LooksAtValues(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


@pytest.mark.parametrize(
    ("model", "loss"),
    [
        (MixesRows, None),
        (LooksAtValues, None),
        (nn.Linear, nn.CrossEntropyLoss(weight=torch.tensor([1.0, 1.02, 1.0]))),
        (nn.Linear, nn.CrossEntropyLoss(weight=torch.tensor([1.0, 9.0, 0.2]))),
        (nn.Linear, nn.CrossEntropyLoss(reduction="sum")),
    ],
)
def test_what_batching_would_get_wrong_runs_eagerly(model, loss):
    data, net, options = fleet(), model(5, 3), {"rounds": 2, "batch_size": 8, "lr": 0.02, "loss": loss}
    assert_same(tierfed.train(data, model=net, **options).model, fedavg(net, data, **options))
    with pytest.raises(tierfed.InputError, match="cannot train as a cohort"):
        tierfed.train(data, model=net, executor="cohort", **options)


def test_training_leaves_the_users_model_and_generator_alone():
    net, data = nn.Sequential(mlp(), nn.RReLU()), fleet()
    before, generator = flat(net), torch.get_rng_state()
    first = flat(tierfed.train(data, model=net, rounds=2, lr=0.1).model)
    assert flat(net).tolist() == before.tolist()
    assert torch.equal(torch.get_rng_state(), generator)
    torch.manual_seed(99)
    assert flat(tierfed.train(data, model=net, rounds=2, lr=0.1).model).tolist() == first.tolist()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("executor", EXECUTORS)
def test_cuda_trains_as_the_loop_does(executor):
    options = {"rounds": 2, "batch_size": 8, "lr": 0.1}
    result = tierfed.train(fleet(), model=mlp(), executor=executor, accelerator="cuda", **options)
    assert_same(result.model, fedavg(mlp(), fleet(), **options), 1e-4)
