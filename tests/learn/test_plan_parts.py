"""The parts of a cut model, as plans, step as they do in PyTorch."""

import numpy as np
import pytest
import torch
from resnet18 import ResNet18
from torch import nn
from torch.nn import functional

from tierfed.core.seeds import derive
from tierfed.core.work import Recipe
from tierfed.learn.network import Network
from tierfed.learn.plans.errors import PlanError, PlanLost
from tierfed.learn.plans.export.parts import export_part
from tierfed.learn.plans.plan import Plan
from tierfed.learn.plans.stage import PlanStage
from tierfed.learn.split.cutting import Cutter
from tierfed.learn.split.stage import Stage
from tierfed.learn.step import Objective

RECIPE, LABELS = Recipe(0, 6, "sgd", 0.9, 0.01), np.arange(6) % 2


class FrozenFront(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 8).requires_grad_(False), nn.Linear(8, 2)

    def forward(self, x):
        return self.last(functional.dropout(self.first(x), 0.5, self.training))


def planned(module, shape, cut):
    x, network = np.random.default_rng(0).standard_normal((6, *shape), np.float32), Network(module)
    parts, at_rest = (Cutter(network, x, training=mode).parts(cut) for mode in (True, False))
    plans = [
        Plan(export_part(*pair, Objective(), x, LABELS, shift=False))
        for pair in zip(parts, at_rest, strict=True)
    ]
    return x, network.read(), parts, plans


@pytest.mark.parametrize(
    ("make", "shape", "cut"),
    [
        (lambda: ResNet18((3, 16, 16), 2, 2, True), (3, 16, 16), "layer1.0.conv1"),
        (FrozenFront, (5,), "first"),
    ],
    ids=["within a residual block", "after frozen layers"],
)
def test_parts_step_as_in_pytorch_and_predict_as_the_whole_model(make, shape, cut):
    torch.manual_seed(0)
    x, start, parts, plans = planned(module := make(), shape, cut)
    ours = [PlanStage(plan).load(start[part.places]) for part, plan in zip(parts, plans, strict=True)]
    outputs = ours[1].outputs_and_loss(ours[0].infer(x), LABELS)[0]
    np.testing.assert_allclose(outputs, module.eval()(torch.from_numpy(x)).detach(), atol=1e-5)
    theirs = [Stage(part, RECIPE) for part in parts]
    for own, other in zip(ours, theirs, strict=True):
        own.begin(RECIPE, 0.001)
        other.begin(start[other.part.places], 0.001)
    for step, rows in enumerate((6, 1, 4)):
        for front, back in (ours, theirs):
            gradient = back.learn(front.forward(x[:rows], key := derive(step)), LABELS[:rows], key)[1]
            front.backward(x[:rows], gradient, key)
    for own, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(own.weights(), other.weights(), atol=2e-4)
    assert not np.allclose(ours[1].weights(), start[parts[1].places], atol=2e-4)


def test_stages_share_a_process_without_harming_each_other_and_know_when_it_has_ended():
    _, start, (_, back), (_, plan) = planned(FrozenFront(), (5,), "first")
    values, adam = np.ones((6, 8), np.float32), Recipe(0, 6, "adam")
    first, second, moved = (PlanStage(plan).load(start[back.places]).begin(adam, 0.1) for _ in range(3))
    first.learn(values, LABELS, derive(0))
    with pytest.raises(PlanError, match="outside the range"):
        second.learn(values, LABELS + 7, derive(0))
    moved.load((state := first.state())["weights"]).begin(adam, 0.1).restore(state)
    for stage in (first, moved):
        stage.learn(values, LABELS, derive(1))
    assert np.array_equal(first.weights(), moved.weights())
    plan.close()
    with pytest.raises(PlanLost):
        first.weights()
