"""Holds a new plan against PyTorch, on other weights and batch sizes than it was recorded with."""

import contextlib
from typing import Any

import numpy as np
import torch

from tierfed.core.arrays import Array, Floats
from tierfed.core.seeds import derive
from tierfed.learn.dropout import seeded_dropout
from tierfed.learn.network import Network
from tierfed.learn.plans.errors import UnexportableError
from tierfed.learn.plans.export import steps
from tierfed.learn.plans.plan import Limits, Plan
from tierfed.learn.plans.predictor import PlanPredictor
from tierfed.learn.step import Objective

_ROWS = (1, 2, 11)
_TOLERANCE = 1e-2  # A ReLU that rounds to the other side of zero moves a gradient by more than rounding.


def _compare(what: str, found: Any, expected: Any, floor: float = 1e-6) -> None:
    found, expected = np.ravel(found), np.ravel(expected)
    finite = np.isfinite(expected)
    if not finite.all():
        raise UnexportableError(f"{what} is not finite on the example rows, so no plan can be checked")
    if not np.linalg.norm(found - expected) <= _TOLERANCE * np.linalg.norm(expected) + floor:
        raise UnexportableError(f"{what} comes out otherwise than in PyTorch")


def verify(bundle: bytes, network: Network, objective: Objective, x: Array, y: Array) -> None:
    random, weights = np.random.default_rng(0), network.read()
    for slot in network.parameters:  # Weights that start at zero would hide whatever lies behind them.
        part = weights[slot.span]
        part += (0.05 * part.std() or 0.02) * random.standard_normal(len(part), np.float32)
    with Plan(bundle, limits=Limits(seconds=600)) as plan:
        shift = random.standard_normal(plan.manifest.shift).astype(plan.dtype)
        for rows in _ROWS if "row" in plan.manifest.graphs else _ROWS[1:]:
            chosen = (np.arange(rows) + rows) % len(x)
            _verify_training(plan, network, objective, weights, x[chosen], y[chosen], shift)
        module = network.write(steps.replica(network, training=False), weights)
        with torch.no_grad():
            outputs = module(network.tensor(x[chosen]))
            expected = float(objective.of_batch(outputs, network.labels(y[chosen]))) * rows
        scores, loss, _ = PlanPredictor(plan).load(weights).outputs_and_loss(x[chosen], y[chosen])
        _compare("its loss in prediction", loss, expected)
        if scores is not None:
            _compare("its output", scores, steps.scores_by_row(outputs, rows))


def _verify_training(
    plan: Plan, network: Network, objective: Objective, weights: Floats, x: Array, y: Array, shift: Floats
) -> None:
    keys = derive(len(x))
    module = network.write(steps.replica(network, training=True, one_row=len(x) == 1), weights)
    with contextlib.ExitStack() as stack:
        stack.enter_context(seeded_dropout(keys))
        outputs = module(network.tensor(x))
        loss = objective.of_batch(outputs, network.labels(y), torch.from_numpy(shift) if len(shift) else None)
    parameters = [module.get_parameter(slot.name) for slot in network.parameters]
    gradients = [g.to_dense() for g in torch.autograd.grad(loss, parameters, materialize_grads=True)]

    kind = plan.dtype.name
    layout = {"loss": [kind, []], "gradient": [kind, [plan.trainable]]}
    layout |= {"buffers": [kind, [plan.size - plan.trainable]]} if plan.size > plan.trainable else {}
    with plan.holding(weights, keep=True) as sandbox:
        found = sandbox.ask("step", layout, **plan.batch(x, y), keys=keys, shift=shift)
    _compare("its loss", found["loss"], loss.item())
    floor = 1e-4 * float(torch.stack([gradient.norm() for gradient in gradients]).norm()) + 1e-6
    for slot, gradient in zip(network.parameters, gradients, strict=True):
        _compare(f"the gradient of {slot.name}", found["gradient"][slot.span], gradient.numpy(), floor)
    after = network.read(module) if network.buffers else weights
    for slot in network.buffers:
        span = slice(slot.span.start - plan.trainable, slot.span.stop - plan.trainable)
        _compare(f"the buffer {slot.name}", found["buffers"][span], after[slot.span], 1e-5)
