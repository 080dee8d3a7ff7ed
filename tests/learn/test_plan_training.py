"""A plan against eager PyTorch, over everything that a recipe and an assignment can ask for."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tierfed.core.errors import InputError
from tierfed.core.work import Assignment, PrivateSteps, Recipe
from tierfed.data.fleet import Shards
from tierfed.data.labels import UNSEEN
from tierfed.learn.eager import Eager, Traits
from tierfed.learn.inference import TorchPredictor
from tierfed.learn.network import Network
from tierfed.learn.plans.errors import PlanError
from tierfed.learn.plans.executor import PlanExecutor
from tierfed.learn.plans.export import export_plan
from tierfed.learn.plans.plan import Plan
from tierfed.learn.plans.predictor import PlanPredictor
from tierfed.learn.setting import Setting, seeded
from tierfed.learn.step import Objective

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((60, 5), np.float32), RANDOM.integers(0, 3, 60)
MODELS = {
    "plain": lambda: [nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)],
    "dropout": lambda: [nn.Linear(5, 7), nn.Dropout(0.3), nn.SiLU(), nn.Dropout(0.5), nn.Linear(7, 3)],
    "batch norm": lambda: [nn.Linear(5, 7, bias=False), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 3)],
}


@cache
def exported(name, shift=True):
    with seeded(0):
        network = Network(nn.Sequential(*MODELS[name]()))
    return network, Plan(export_plan(network, Objective(), X[:4], Y[:4], shift=shift))


def shards_of(sizes, x=X, y=Y):
    return Shards(x, y, np.arange(sum(sizes))[::-1], np.cumsum([0, *sizes]))


def alone(executor, network, lr=1.0):
    only = np.zeros(1, np.int64)
    (trained,) = executor.train(Assignment(only, network.read()[None], only, 0, 1, lr))
    return trained


@pytest.mark.parametrize("name", MODELS)
@given(
    sizes=st.lists(st.integers(0, 17), min_size=1, max_size=3),
    recipe=st.builds(
        Recipe,
        seed=st.integers(0, 99),
        batch_size=st.sampled_from([1, 4, 8, 10**6]),
        optimizer=st.sampled_from(["sgd", "adam"]),
        momentum=st.sampled_from([0, 0.9]),
        weight_decay=st.sampled_from([0, 0.1]),
        pull=st.sampled_from([0, 0.5]),
    ),
    epochs=st.sampled_from([0.4, 1, 1.5]),
    drifts=st.booleans(),
    shifted=st.booleans(),
)
def test_training_equals_eager(name, sizes, recipe, epochs, drifts, shifted):
    network, plan = exported(name)
    random, shards, devices = np.random.default_rng(1), shards_of(sizes), np.arange(len(sizes))[::-1]
    shifts = random.standard_normal((len(sizes), 3), np.float32) if shifted else None
    drift = random.standard_normal((len(sizes), network.trainable), np.float32) / 10
    models = np.stack([network.read()] * 2)
    models[1, : network.trainable] *= 0.5
    work = Assignment(devices, models, devices % 2, 3, epochs, 0.01, drift.__getitem__ if drifts else None)

    eager = Eager(Setting(network, Objective(), shards, recipe, shifts), Traits(dropout=True))
    ours = PlanExecutor(plan, shards, recipe, shifts)
    for expected, found in zip(eager.train(work), ours.train(work), strict=True):
        assert (found.devices, found.steps) == (expected.devices, expected.steps)
        assert found.updates.dtype == expected.updates.dtype
        np.testing.assert_allclose(found.updates, expected.updates, atol=2e-5)
        np.testing.assert_allclose(found.losses, expected.losses, atol=1e-5)


def test_long_turns_and_wide_models_go_in_pieces(monkeypatch):
    network, plan = exported("dropout")
    recipe = Recipe(0, 4, momentum=0.5)
    whole = alone(PlanExecutor(plan, shards_of([59]), recipe), network, 0.1)
    monkeypatch.setattr("tierfed.learn.plans.executor._VALUES", 45)
    pieces = alone(PlanExecutor(plan, shards_of([59]), recipe), network, 0.1)
    np.testing.assert_array_equal(pieces.updates, whole.updates)


@pytest.mark.parametrize("name", MODELS)
@given(labels=st.lists(st.sampled_from([0, 1, 2, 3, UNSEEN]), min_size=1, max_size=9))
def test_prediction_equals_pytorch(name, labels):
    network, plan = exported(name)
    weights, x, y = network.read() * 1.5, X[: len(labels)], np.array(labels)
    expected = TorchPredictor(network, Objective()).load(weights).outputs_and_loss(x, y)
    outputs, loss, rows = PlanPredictor(plan).load(weights).outputs_and_loss(x, y)
    np.testing.assert_allclose(outputs, expected[0], atol=1e-5)
    assert rows == expected[2]
    assert loss == pytest.approx(expected[1] if rows else 0, abs=1e-4)


def test_predictors_and_training_share_a_plan_and_survive_its_closing():
    network, plan = exported("plain")
    first, second = PlanPredictor(plan).load(network.read()), PlanPredictor(plan).load(network.read() * 0)
    before = first.outputs_and_loss(X, Y)[0]
    assert not second.outputs_and_loss(X, Y)[0].any()
    np.testing.assert_array_equal(first.outputs_and_loss(X, Y)[0], before)
    alone(PlanExecutor(plan, shards_of([20]), Recipe(0, 4)), network)
    np.testing.assert_array_equal(first.outputs_and_loss(X, Y)[0], before)
    plan.close()
    np.testing.assert_array_equal(first.outputs_and_loss(X, Y)[0], before)
    assert first.outputs_and_loss(X[:0], Y[:0])[0].shape == (0, 3)


def test_data_weights_and_shifts_that_do_not_fit_are_refused():
    network, plan = exported("plain", shift=False)
    with pytest.raises(InputError, match=r"shape \[5\]"):
        alone(PlanExecutor(plan, shards_of([9], x=X[:, :4]), Recipe(0, 4)), network)
    with pytest.raises(PlanError, match="outside the range"):
        alone(PlanExecutor(plan, shards_of([9], y=Y + 3), Recipe(0, 4)), network)
    with pytest.raises(PlanError, match="weights"):
        PlanPredictor(plan).load(np.zeros(3)).outputs_and_loss(X, Y)
    with pytest.raises(PlanError, match="shift"):
        PlanExecutor(plan, shards_of([9]), Recipe(0, 4), np.zeros((1, 3)))


def private(**changes):
    steps = {"rate": 1.0, "steps": 1, "clip": 0.5, "noise": 1e-7, "divisor": 4.0} | changes
    return Recipe(0, 4, private=PrivateSteps(**steps))


def clipped_sum(network, x, y, clip):
    module, total = network.replica(training=True), 0
    for row, label in zip(torch.from_numpy(x), torch.from_numpy(y), strict=True):
        loss = nn.functional.cross_entropy(module(row[None]), label[None])
        gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(module.parameters()))])
        total += gradient * min(1, clip / gradient.norm())
    return total.numpy()


@pytest.mark.parametrize("pinned", [False, True])
def test_a_private_step_sums_clipped_gradients_and_counts_bad_records_as_zero(pinned):
    network, plan = exported("plain")
    x, y = X.copy(), Y.copy()
    x[20], y[21] = np.nan, 7
    for rows in (20, 21, 22):
        trained = alone(
            PlanExecutor(plan, shards_of([rows], x, y), private(clip=1.5), pinned=pinned), network
        )
        expected = -clipped_sum(network, X[:20], Y[:20], 1.5) / 4
        np.testing.assert_allclose(trained.updates[0], expected, atol=1e-5)
        assert (trained.losses, trained.steps) == (0, 1)


def test_private_steps_add_fresh_noise_even_with_no_rows():
    network, plan = exported("dropout")
    executor = PlanExecutor(plan, shards_of([0]), private(noise=2.0, steps=4))
    updates = np.concatenate([alone(executor, network).updates for _ in range(40)])
    assert updates.std() == pytest.approx(2.0 * 0.5 / 4 * 4**0.5, rel=0.1)
    assert len(np.unique(updates, axis=0)) == 40


def test_private_samples_are_poisson():
    network, plan = exported("plain")
    same = shards_of([40], X[[0] * 40], Y[[0] * 40])
    executor = PlanExecutor(plan, same, private(rate=0.5, clip=0.01, divisor=0.01))
    sizes = [np.linalg.norm(alone(executor, network).updates) for _ in range(100)]
    assert np.mean(sizes) == pytest.approx(20, abs=2.5)
    assert 1.5 < np.std(sizes) < 5


def test_batch_norm_is_refused_under_privacy():
    _, plan = exported("batch norm")
    assert plan.has_batch_norm and plan.changes_buffers
    with pytest.raises(InputError, match="GroupNorm"):
        PlanExecutor(plan, shards_of([9]), private())
