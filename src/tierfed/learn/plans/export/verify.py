"""Holds a new plan against PyTorch, on other weights and batch sizes than it was recorded with."""

from dataclasses import dataclass, replace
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
from tierfed.learn.step import Objective, scores_of

_ROWS = 17
_DRAWN = 65521  # Random numbers for a layer, repeated if it is larger. A prime, so that rows still differ.
_TOLERANCE = 1e-3
# A ReLU that rounds to the other side of zero can move a deep model's gradient by a percent. So after a
# miss, other weights are tried, and a result may be off by as much as PyTorch's own is when they are nudged.
_NUDGES = (0, 1e-5, 1e-5)
_INWARD, _ONWARD = "the gradient of its input", "its output in training"

Results = dict[str, Any]


def verify(
    bundle: bytes, network: Network, predicting: Network, objective: Objective, x: Array, y: Array
) -> bool:
    """Raises UnexportableError if the plan is wrong. False if only its optional `rows` graph is."""
    random, chosen = np.random.default_rng(0), np.arange(_ROWS) % len(x)
    x, y = x[chosen], y[chosen]
    if x.dtype.kind == "f":  # Equal rows would leave batch norm nothing but rounding to divide by.
        x = x + random.uniform(0, 0.4, x.shape).astype(x.dtype)
    with Plan(bundle, limits=Limits(seconds=600)) as plan:
        shift = random.standard_normal(plan.manifest.shift).astype(plan.dtype)
        trial = _Trial(plan, network, predicting, objective, x, y, shift)
        for nudge in _NUDGES:
            # Weights that start at zero would hide whatever lies behind them.
            weights = _moved(network, network.read(), 0.05, random)
            miss = trial.miss(weights, _moved(network, weights.copy(), nudge, random) if nudge else None)
            if miss is None:
                return "rows" not in plan.manifest.graphs or trial.row_gradients_agree(weights)
    raise UnexportableError(str(miss))


def _moved(network: Network, weights: Floats, share: float, random: np.random.Generator) -> Floats:
    for slot in network.parameters:
        part = weights[slot.span]
        noise = (
            share * (part[:_DRAWN].std() or 0.4) * random.standard_normal(min(len(part), _DRAWN), np.float32)
        )
        part += np.resize(noise, len(part))
    return weights


def _distance(a: Any, b: Any = None) -> float:
    return float(np.linalg.norm(np.ravel(a) if b is None else np.ravel(a) - np.ravel(b)))


@dataclass(frozen=True)
class _Trial:
    plan: Plan
    network: Network
    predicting: Network
    objective: Objective
    x: Array
    y: Array
    shift: Floats

    def miss(self, weights: Floats, nudged: Floats | None) -> str | None:
        """What the plan gets wrong, if anything."""
        checks: list[tuple[Any, ...]] = [(self._step, self._true_step, _ROWS)]
        checks += [(self._step, self._true_step, 1)] if "row" in self.plan.manifest.graphs else []
        for ours, theirs, *rows in [*checks, (self._prediction, self._true_prediction)]:
            found, expected = ours(weights, *rows), theirs(weights, *rows)
            near = expected if nudged is None else theirs(nudged, *rows)
            sizes = {what: _distance(values) for what, values in expected.items()}
            # A gradient that should be zero, as of a bias before a norm, holds the others' rounding.
            floor = 1e-6 + 1e-5 * max((s for what, s in sizes.items() if "gradient" in what), default=0)
            for what, values in expected.items():
                if not np.isfinite(sizes[what]):
                    return f"{what} is not finite on the example rows, so no plan can be checked"
                allowed = (
                    _TOLERANCE * sizes[what]
                    + floor
                    + (nudged is not None and 2 * _distance(near[what], values))
                )
                if not _distance(found[what], values) <= allowed:
                    return f"{what} comes out otherwise than in PyTorch"
        return None

    def _named(self, loss: Any, gradients: list[Any], buffers: Any) -> Results:
        network, start = self.network, self.network.trainable
        return {
            "its loss": loss,
            **{f"the gradient of {s.name}": g for s, g in zip(network.parameters, gradients, strict=True)},
            **{
                f"the buffer {s.name}": buffers[s.span.start - start : s.span.stop - start]
                for s in network.buffers
            },
        }

    def _step(self, weights: Floats, rows: int) -> Results:
        plan, kind = self.plan, self.plan.dtype.name
        buffers = {"buffers": [kind, [plan.size - plan.trainable]]} if plan.size > plan.trainable else {}
        layout = {"loss": [kind, []]} | buffers
        layout |= {"gradient": [kind, [plan.trainable]]} if plan.trainable else {}
        layout |= {"inward": [kind, [rows, *self.x.shape[1:]]]} if plan.manifest.inward else {}
        with plan.holding(weights, keep=True) as sandbox:
            batch = plan.batch(self.x[:rows], self.y[:rows])
            found = sandbox.ask("step", layout, **batch, keys=derive(rows), shift=self.shift)
            more = {_INWARD: found["inward"]} if plan.manifest.inward else {}
            if "forward" in plan.manifest.graphs:
                layout = {"outputs": [kind, [rows, *self.y.shape[1:]]]}
                more[_ONWARD] = sandbox.ask("forward", layout, x=batch["x"], keys=derive(rows))["outputs"]
        gradients = [found["gradient"][slot.span] for slot in self.network.parameters]
        return self._named(found["loss"], gradients, found.get("buffers")) | more

    def _true_step(self, weights: Floats, rows: int) -> Results:
        network, shift = self.network, torch.from_numpy(self.shift) if len(self.shift) else None
        module = network.write(steps.replica(network, training=True, one_row=rows == 1), weights)
        manifest, x = self.plan.manifest, network.tensor(self.x[:rows])
        first, keys = manifest.first_mask, derive(rows)
        with given_masks(lambda site: replace(site, number=first + site.number).masks(keys)[0]):
            outputs = module(x.requires_grad_(manifest.inward))
            loss = self.objective.of_batch(outputs, network.labels(self.y[:rows]), shift)
        parameters = [module.get_parameter(slot.name) for slot in network.parameters]
        gradients = steps.gradients_of(loss, [*parameters, *[x] * manifest.inward])
        more = {_INWARD: gradients.pop().numpy()} if manifest.inward else {}
        more |= {_ONWARD: scores_of(outputs).detach().numpy()} if "forward" in manifest.graphs else {}
        buffers = network.read(module)[network.trainable :] if network.buffers else None
        return (
            self._named(loss.item(), [gradient.to_dense().numpy() for gradient in gradients], buffers) | more
        )

    def _prediction(self, weights: Floats) -> Results:
        scores, loss, _ = PlanPredictor(self.plan).load(weights).outputs_and_loss(self.x, self.y)
        return {"its loss in prediction": loss / _ROWS, "its output": scores}

    @torch.no_grad()
    def _true_prediction(self, weights: Floats) -> Results:
        network = self.predicting
        outputs = network.write(steps.replica(network, training=False), weights)(network.tensor(self.x))
        results = {"its loss in prediction": self.objective.of_batch(outputs, network.labels(self.y)).item()}
        scores = steps.scores_by_row(outputs, _ROWS)
        return results if scores is None else results | {"its output": scores.numpy()}

    def row_gradients_agree(self, weights: Floats) -> bool:
        plan = self.plan
        layout = {"gradients": [plan.dtype.name, [_ROWS, plan.trainable]]}
        given: dict[str, Any] = plan.batch(self.x, self.y) | {"keys": derive(0, np.arange(_ROWS))}
        with plan.holding(weights, keep=True) as sandbox:
            together, alone = (
                sandbox.ask("gradients", layout, together=way, **given)["gradients"] for way in (True, False)
            )
        return all(
            _distance(together[:, span], alone[:, span]) <= _TOLERANCE * _distance(alone[:, span]) + 1e-6
            for span in (slot.span for slot in self.network.parameters)
        )
