"""Runs a plan forward."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from tierfed.core.arrays import Array, Floats
from tierfed.learn.plans.errors import PlanError
from tierfed.learn.plans.plan import Plan
from tierfed.learn.scoring import with_loss


class PlanPredictor:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._weights: Floats = np.zeros(0)

    def load(self, weights: Floats) -> Self:
        self._weights = weights.astype(self._plan.dtype)
        return self

    def outputs_and_loss(self, x: Array, y: Array) -> tuple[Floats | None, float, int]:
        """Outputs, where they are one tensor; the summed loss; and the rows in that sum."""
        manifest = self._plan.manifest
        count = None if manifest.outputs is None else math.prod(manifest.outputs)
        known = with_loss(y, count, custom=manifest.custom_loss)
        if known.all():
            return *self._run(x, y), len(y)
        outputs, _ = self._run(x, np.where(known, y, 0))
        return outputs, self._run(x[known], y[known])[1], int(known.sum())

    def _run(self, x: Array, y: Array) -> tuple[Floats | None, float]:
        plan, shape = self._plan, self._plan.manifest.outputs
        if not len(x):
            return None if shape is None else np.zeros((0, *shape), plan.dtype), 0.0
        expected: dict[str, object] = {"loss": [plan.dtype.name, []]}
        if shape is not None:
            if len(x) * math.prod(shape) * plan.dtype.itemsize > plan.limits.memory // 4:
                raise PlanError("The plan was stopped: its outputs need more memory than this device allows.")
            expected["outputs"] = [plan.dtype.name, [len(x), *shape]]
        reply = self._ask("predict", expected, **plan.batch(x, y))
        return reply.get("outputs"), float(reply["loss"]) * len(x)

    def _ask(self, do: str, expected: Mapping[str, Any] | None = None, **given: Any) -> Any:
        with self._plan.holding(self._weights, keep=True) as sandbox:
            return sandbox.ask(do, expected, **given)
