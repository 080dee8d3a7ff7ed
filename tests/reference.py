"""Slow, obviously right federated learning, from stock PyTorch parts, and small fleets to try it on."""

import copy

import numpy as np
import torch
from torch import nn

from tierfed.core.batches import plan_batches
from tierfed.core.seeds import Purpose, derive


def fleet(sizes=(40, 7, 23), shape=(5,), classes=3, seed=0, dtype=torch.float32):
    rng = torch.Generator().manual_seed(seed)
    rule = torch.randn(int(np.prod(shape)), classes, generator=rng)
    rows = [torch.randn(size, *shape, generator=rng) for size in sizes]
    return [(x.to(dtype), (x.flatten(1) @ rule).argmax(1)) for x in rows]


def mlp(inputs=5, outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def flat(module):
    return torch.cat([p.detach().double().ravel() for p in module.parameters()]).numpy()


def with_weights(module, vector):
    module = copy.deepcopy(module)
    like = next(module.parameters())
    nn.utils.vector_to_parameters(torch.tensor(vector).to(like), module.parameters())
    return module


def batches(rows, device, turn, batch_size, epochs, seed=0):
    plan = plan_batches(
        derive(seed, Purpose.TRAINING, turn, np.array([device])), np.array([rows]), batch_size, epochs
    )
    return [positions[:size] for positions, size in zip(plan.positions, plan.sizes, strict=True)]


def local(
    model,
    pair,
    device,
    turn,
    *,
    batch_size,
    lr,
    local_epochs=1,
    optimizer="sgd",
    loss=None,
    penalty=None,
    **more,
):
    """A trained copy of `model`, and the steps that it took."""
    model, (x, y) = copy.deepcopy(model).train(), pair
    if optimizer == "adam":
        stepper = torch.optim.AdamW(model.parameters(), lr=lr, **({"weight_decay": 0} | more))
    else:
        stepper = torch.optim.SGD(model.parameters(), lr=lr, **more)
    steps = batches(len(y), device, turn, batch_size, local_epochs)
    for rows in steps:
        stepper.zero_grad()
        value = (loss or nn.functional.cross_entropy)(model(x[rows]), y[rows])
        (value + (penalty(model) if penalty else 0)).backward()
        stepper.step()
    return model, len(steps)


def averaged(models, weights):
    mean, states = copy.deepcopy(models[0]), [model.state_dict() for model in models]
    for name, value in mean.state_dict().items():
        total = sum(state[name].double() * w for state, w in zip(states, weights, strict=True)) / sum(weights)
        value.copy_(total if value.is_floating_point() else total.round())
    return mean


def fedavg(model, data, *, rounds, edges=1, edge_rounds=1, **options):
    teams = [[d for d in range(len(data)) if d * edges // len(data) == edge] for edge in range(edges)]
    teams = [team for members in teams if (team := [d for d in members if len(data[d][1])])]
    for round_ in range(rounds):
        edge_models = []
        for team in teams:
            own = model
            for turn in range(round_ * edge_rounds, (round_ + 1) * edge_rounds):
                trained = [local(own, data[d], d, turn, **options)[0] for d in team]
                own = averaged(trained, [len(data[d][1]) for d in team])
            edge_models.append(own)
        model = averaged(edge_models, [sum(len(data[d][1]) for d in team) for team in teams])
    return model


def assert_same(found, expected, tolerance=2e-6):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=tolerance, rtol=tolerance)
