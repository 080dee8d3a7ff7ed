"""Holds a new plan against PyTorch, on other weights and batch sizes than it was recorded with."""

from typing import Any

import numpy as np
import torch

from tierfed.core.arrays import Array, Floats
from tierfed.core.seeds import derive
from tierfed.learn.network import Network
from tierfed.learn.plans.errors import UnexportableError
from tierfed.learn.plans.export import steps
from tierfed.learn.plans.export.randomness import given_masks
from tierfed.learn.plans.plan import Limits, Plan
from tierfed.learn.plans.predictor import PlanPredictor
from tierfed.learn.step import Objective

_ROWS = (1, 17)
_TOLERANCE = 1e-2  # A ReLU that rounds to the other side of zero moves a gradient by more than rounding.


def _compare(what: str, found: Any, expected: Any, floor: float = 1e-6) -> None:
    found, expected = np.ravel(found), np.ravel(expected)
    finite = np.isfinite(expected)
    if not finite.all():
        raise UnexportableError(f"{what} is not finite on the example rows, so no plan can be checked")
    if not np.linalg.norm(found - expected) <= _TOLERANCE * np.linalg.norm(expected) + floor:
        raise UnexportableError(f"{what} comes out otherwise than in PyTorch")


def verify(bundle: bytes, network: Network, objective: Objective, x: Array, y: Array) -> bool:
    """Raises UnexportableError if the plan is wrong. False if only its optional `rows` graph is."""
    random, weights = np.random.default_rng(0), network.read()
    for slot in network.parameters:  # Weights that start at zero would hide whatever lies behind them.
        part = weights[slot.span]
        part += (0.05 * part.std() or 0.02) * random.standard_normal(len(part), np.float32)
    chosen = np.arange(max(_ROWS)) % len(x)
    x, y = x[chosen], y[chosen]
    if x.dtype.kind == "f":  # Equal rows would leave batch norm nothing but rounding to divide by.
        x = x + random.uniform(0, 0.4, x.shape).astype(x.dtype)
    with Plan(bundle, limits=Limits(seconds=600)) as plan:
        shift = random.standard_normal(plan.manifest.shift).astype(plan.dtype)
        for rows in _ROWS if "row" in plan.manifest.graphs else _ROWS[1:]:
            _verify_training(plan, network, objective, weights, x[:rows], y[:rows], shift)
        module = network.write(steps.replica(network, training=False), weights)
        with torch.no_grad():
            outputs = module(network.tensor(x))
            expected = float(objective.of_batch(outputs, network.labels(y))) * rows
        scores, loss, _ = PlanPredictor(plan).load(weights).outputs_and_loss(x, y)
        _compare("its loss in prediction", loss, expected)
        if scores is not None:
            _compare("its output", scores, steps.scores_by_row(outputs, rows))
        return "rows" not in plan.manifest.graphs or _row_gradients_agree(plan, network, weights, x, y)


def _row_gradients_agree(plan: Plan, network: Network, weights: Floats, x: Array, y: Array) -> bool:
    layout = {"gradients": [plan.dtype.name, [len(x), plan.trainable]]}
    given = plan.batch(x, y) | {"keys": derive(0, np.arange(len(x)))}
    with plan.holding(weights, keep=True) as sandbox:
        found, expected = (sandbox.ask("gradients", layout, together=way, **given) for way in (True, False))
    errors, sizes = found["gradients"] - expected["gradients"], expected["gradients"]
    return all(
        np.linalg.norm(errors[:, slot.span]) <= 1e-3 * np.linalg.norm(sizes[:, slot.span]) + 1e-6
        for slot in network.parameters
    )


def _verify_training(
    plan: Plan, network: Network, objective: Objective, weights: Floats, x: Array, y: Array, shift: Floats
) -> None:
    keys = derive(len(x))
    module = network.write(steps.replica(network, training=True, one_row=len(x) == 1), weights)
    with given_masks(lambda site: site.masks(keys)[0]):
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
