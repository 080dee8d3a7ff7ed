"""The executor for devices without PyTorch."""

import math
import os
from collections.abc import Iterator
from dataclasses import asdict

import numpy as np

from tierfed.core.arrays import Floats, Ids
from tierfed.core.batches import plan_batches
from tierfed.core.errors import InputError
from tierfed.core.seeds import derive
from tierfed.core.work import Assignment, PrivateSteps, Recipe, Trained
from tierfed.data.fleet import Shards
from tierfed.learn.plans.descent import Descent
from tierfed.learn.plans.errors import PlanError
from tierfed.learn.plans.plan import Plan
from tierfed.learn.plans.private import private_gradients
from tierfed.privacy.noise import clip_rows

_VALUES = 2**18  # Values in one message: enough to hide its cost, and few enough for a small device.


class PlanExecutor:
    """`pinned` says that the device's policy names `plan.digest`, so the plan is trusted to keep rows apart."""

    name = "plan"

    def __init__(
        self,
        plan: Plan,
        shards: Shards,
        recipe: Recipe,
        shifts: Floats | None = None,
        *,
        pinned: bool = False,
    ) -> None:
        if recipe.private and (plan.has_batch_norm or plan.changes_buffers):
            raise InputError(
                "The model mixes rows or stores facts about them, as batch norm does, which noise would not "
                "cover. For private training, use GroupNorm or LayerNorm."
            )
        if shifts is not None and not recipe.private and shifts.shape[1] != plan.manifest.shift:
            if plan.manifest.shift or not plan.manifest.shifted:
                raise PlanError(f"The plan was not made to take a shift of {shifts.shape[1]} logits.")
            shifts = None  # The loss makes no use of them.
        self._plan, self._shards, self._recipe, self._shifts = plan, shards, recipe, shifts
        self._together = pinned and "rows" in plan.manifest.graphs
        self._row_values = max(math.prod(shards.x.shape[1:]), 1)

    def train(self, assignment: Assignment) -> Iterator[Trained]:
        for member, place in enumerate(assignment.starts):
            devices, start = assignment.devices[member : member + 1], assignment.models[place]
            drift = assignment.drift(devices)[0][: self._plan.trainable] if assignment.drift else None
            if private := self._recipe.private:
                end = self._privately(int(devices[0]), private, assignment.lr, start, drift)
                loss, steps = 0.0, private.steps
            else:
                end, losses = self._plainly(devices, assignment, start, drift)
                loss, steps = sum(losses) / max(len(losses), 1), len(losses)
            with np.errstate(invalid="ignore", over="ignore"):
                end -= start
            yield Trained(devices, end[None], np.array([loss]), np.array([steps]))

    def _plainly(
        self, devices: Ids, assignment: Assignment, start: Floats, drift: Floats | None
    ) -> tuple[Floats, list[float]]:
        plan, shards, recipe = self._plan, self._shards, self._recipe
        held, keys = shards.of(int(devices[0])), assignment.keys(recipe.seed, devices)
        width = min(recipe.batch_size, max(len(held), 1))
        batches = plan_batches(keys, shards.sizes[devices], width, assignment.epochs)
        shift = np.zeros(plan.manifest.shift) if self._shifts is None else self._shifts[devices[0]]
        losses: list[float] = []
        at_once = max(_VALUES // (width * self._row_values), 1)
        with plan.holding(start) as sandbox:
            sandbox.ask("begin", recipe=asdict(recipe), lr=float(assignment.lr), drift=drift)
            for first in range(0, len(batches.step), at_once):
                block = slice(first, first + at_once)
                sizes = batches.sizes[block]
                rows = held[batches.positions[block][np.arange(width) < sizes[:, None]]]
                reply = sandbox.ask(
                    "steps",
                    {"losses": ["float64", [len(sizes)]]},
                    len(sizes),
                    **plan.batch(shards.x[rows], shards.y[rows]),
                    sizes=sizes,
                    keys=derive(keys, batches.step[block]),
                    shift=shift.astype(plan.dtype),
                )
                losses += reply["losses"].tolist()
            return sandbox.ask("read", {"weights": [plan.dtype.name, [plan.size]]})["weights"], losses

    def _privately(
        self, device: int, private: PrivateSteps, lr: float, start: Floats, drift: Floats | None
    ) -> Floats:
        """Sampling, clipping, noise and the weights all stay in this process, out of the plan's reach."""
        plan = self._plan
        weights = start.astype(plan.dtype)
        with plan.holding(weights) as sandbox:
            sandbox.ask("rehearse")
        descent = Descent(self._recipe, lr, weights[: plan.trainable], drift)
        for gradient in private_gradients(
            self._shards.of(device), private, lambda rows: self._clipped_sum(weights, rows, private.clip)
        ):
            descent.step(gradient)
        return weights

    def _clipped_sum(self, weights: Floats, rows: Ids, clip: float) -> Floats:
        plan, shards = self._plan, self._shards
        total = np.zeros(plan.trainable, plan.dtype)
        at_once = max(_VALUES // max(plan.trainable, self._row_values), 1)
        with plan.holding(weights) as sandbox:
            for first in range(0, len(rows), at_once):
                some = rows[first : first + at_once]
                reply = sandbox.ask(
                    "gradients",
                    {"gradients": [plan.dtype.name, [len(some), plan.trainable]]},
                    len(some) + 1,
                    **plan.batch(shards.x[some], shards.y[some]),
                    # A seeded mask would tie a record's gradient to its place among the others.
                    keys=np.frombuffer(os.urandom(8 * len(some)), np.uint64),
                    together=self._together,
                )
                total += clip_rows(reply["gradients"], clip).sum(axis=0)
        return total
