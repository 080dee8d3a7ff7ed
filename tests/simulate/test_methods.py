"""Each method against its paper's equations, written out with stock PyTorch."""

import numpy as np
import pytest
import torch
from reference import assert_same, fedavg, flat, fleet, local, mlp, with_weights

import tierfed
from tierfed.protocol.rounds import invite

DATA, ROWS = fleet((40, 7, 23, 16)), np.array([40, 7, 23, 16])
LOCAL = {"batch_size": 8, "lr": 0.1}
pytestmark = pytest.mark.parametrize("executor", ["eager", "cohort"])


def trained(executor, **options):
    return tierfed.train(DATA, model=mlp(), executor=executor, **LOCAL, **options)


def update(x, device, turn, penalty=None):
    model, steps = local(with_weights(mlp(), x), DATA[device], device, turn, penalty=penalty, **LOCAL)
    return flat(model) - x, steps


def mean_update(x, turn, penalty=None):
    return np.average([update(x, d, turn, penalty)[0] for d in range(4)], axis=0, weights=ROWS)


def vector(model):
    return torch.nn.utils.parameters_to_vector(model.parameters())


def test_fedprox_minimises_the_loss_plus_a_proximal_term(executor):
    x = flat(mlp())
    for turn in range(3):
        x = x + mean_update(
            x, turn, lambda model, x=x: 0.7 / 2 * (vector(model) - torch.tensor(x)).square().sum()
        )
    np.testing.assert_allclose(
        flat(trained(executor, method="fedprox", mu=0.7, rounds=3).model), x, atol=1e-6
    )


@pytest.mark.parametrize("method", ["fedadam", "fedyogi"])
def test_adaptive_servers_follow_algorithm_2(executor, method):
    x, m, v, tau = flat(mlp()), 0, 1e-6, 1e-3
    for turn in range(4):
        delta = mean_update(x, turn)
        m = 0.9 * m + 0.1 * delta
        v = 0.99 * v + 0.01 * delta**2 if method == "fedadam" else v - 0.01 * delta**2 * np.sign(v - delta**2)
        x = x + 0.03 * m / (np.sqrt(v) + tau)
    np.testing.assert_allclose(
        flat(trained(executor, method=method, server_lr=0.03, rounds=4).model), x, atol=1e-5
    )


def test_server_momentum(executor):
    x, velocity = flat(mlp()), 0
    for turn in range(3):
        velocity = 0.5 * velocity + mean_update(x, turn)
        x = x + 0.8 * velocity
    found = trained(executor, server_momentum=0.5, server_lr=0.8, rounds=3)
    np.testing.assert_allclose(flat(found.model), x, atol=1e-6)


@pytest.mark.parametrize("count", [4, 2])
def test_scaffold_follows_option_2(executor, count):
    x = flat(mlp())
    own = np.zeros((4, len(x)))
    for turn in range(5):
        cohort, control, updates = (
            invite(0, turn, np.arange(4), count),
            np.average(own, axis=0, weights=ROWS),
            [],
        )
        for d in cohort:
            correction = torch.tensor(control - own[d])
            change, steps = update(x, d, turn, lambda model, c=correction: (c * vector(model)).sum())
            own[d] += -control - change / (steps * 0.1)
            updates.append(change)
        x = x + np.average(updates, axis=0, weights=ROWS[cohort])
    found = trained(executor, method="scaffold", devices_per_round=count, rounds=5)
    np.testing.assert_allclose(flat(found.model), x, atol=1e-5)


def test_fedbuff_applies_each_buffer_with_stale_updates_damped(executor):
    models, due, version = [flat(mlp())], ROWS / 1000, np.zeros(4, int)
    for turn in range(6):
        buffer = np.argsort(due, kind="stable")[:2]
        damped = [update(models[version[d]], d, turn)[0] / np.sqrt(1 + turn - version[d]) for d in buffer]
        weight = min(ROWS[buffer].mean() / ROWS.mean(), 1)  # 1 for equal devices, as in the paper.
        models.append(models[-1] + weight * np.average(damped, axis=0, weights=ROWS[buffer]))
        now = due[buffer].max()
        due[buffer], version[buffer] = now + ROWS[buffer] / 1000, turn + 1
    found = trained(executor, method="fedbuff", buffer_size=2, rounds=6)
    np.testing.assert_allclose(flat(found.model), models[-1], atol=1e-6)
    assert found.history[-1]["simulated_seconds"] == pytest.approx(now)


def test_pooled_is_one_device_with_every_row(executor):
    everything = tuple(torch.cat(parts) for parts in zip(*DATA, strict=True))
    result = trained(executor, method="pooled", rounds=2)
    assert_same(result.model, fedavg(mlp(), [everything], rounds=2, **LOCAL))
    assert result.summary["cost"]["bytes_up"] == 0


def test_alone_shares_nothing(executor):
    result = trained(executor, method="alone", rounds=2)
    for d, pair in enumerate(DATA):
        own = local(local(mlp(), pair, d, 0, **LOCAL)[0], pair, d, 1, **LOCAL)[0]
        assert_same(result.personal(f"device{d + 1}").module, own)


def test_personal_epochs_start_from_the_shared_model(executor):
    result, shared = trained(executor, rounds=2, personalize_epochs=3), fedavg(mlp(), DATA, rounds=2, **LOCAL)
    assert_same(result.model, shared)
    assert_same(result.personal("device3").module, local(shared, DATA[2], 2, 2, local_epochs=3, **LOCAL)[0])


def test_a_method_from_outside_the_package(executor):
    class Signs(tierfed.Method):
        def step(self, outcome):
            return 0.01 * np.sign(outcome.update)

    x = flat(mlp())
    expected = x + 0.01 * np.sign(mean_update(x, 0))
    np.testing.assert_allclose(flat(trained(executor, method=Signs, rounds=1).model), expected, atol=1e-6)
