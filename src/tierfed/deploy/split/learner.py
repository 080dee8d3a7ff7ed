"""A device's layers of a split model. It fetches, checks and holds only those of the cut that it is given."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.pipeline import Unchanged, train_turn, turn_steps
from tierfed.core.policy import Policy
from tierfed.core.work import Assignment, Recipe, Trained
from tierfed.data.fleet import Shards
from tierfed.deploy.device.learner import limits_of
from tierfed.deploy.jobs.blobs import download
from tierfed.deploy.split import wire
from tierfed.deploy.split.tether import Line, Tether
from tierfed.learn.plans.executor import PlanExecutor
from tierfed.learn.plans.plan import Plan
from tierfed.learn.plans.predictor import PlanPredictor
from tierfed.learn.plans.stage import PlanStage
from tierfed.learn.scoring import Predictor
from tierfed.privacy.wire import digest, require
from tierfed.protocol.field.briefing import offered_job
from tierfed.protocol.field.messages import Work
from tierfed.protocol.field.splitting import Division, Piece


class SplitLearner:
    def __init__(self, line: Line, policy: Policy) -> None:
        self.line, self.job, self._limits = line, offered_job(line.offer), limits_of(policy)
        self._plans: dict[str, Plan] = {}

    @contextlib.contextmanager
    def following(self, work: Work, division: Division) -> Iterator[None]:
        """For the length of one order. Plans of other cuts are given up first, to make room."""
        wanted = {piece.digest for piece in (division.front, division.head) if piece}
        for name in self._plans.keys() - wanted:
            self._plans.pop(name).close()
        with contextlib.ExitStack() as self.stack:
            self.work, self.division, self._predictor = work, division, _Predictor(self)
            yield

    def plan(self, piece: Piece) -> Plan:
        if piece.digest not in self._plans:
            start, stop = piece.place
            most = min(stop - start, self._limits.bundle)
            bundle = bytes(download(self.line.request, f"plans/{piece.digest}", most))
            require(digest(bundle).hex() == piece.digest, "The plan is not the one that the operator signed.")
            self._plans[piece.digest] = Plan(bundle, limits=self._limits)
        return self._plans[piece.digest]

    def stages(self, weights: Floats) -> tuple[PlanStage | None, PlanStage | None]:
        """The front and the head, where there are those, each with its own of the device's `weights`."""

        def stage(piece: Piece | None, own: Floats) -> PlanStage | None:
            if piece is None:
                return None
            return self.stack.enter_context(contextlib.closing(PlanStage(self.plan(piece)))).load(own)

        front, head = self.division.front, self.division.head
        first = front.size if front else 0
        return stage(front, weights[:first]), stage(head, weights[first:])

    def inputs(self, x: Array) -> Array:
        return x[:, list(party.inputs)] if (party := self.division.party) else x

    def tether(self, rows: int, lesson: wire.Lesson | None) -> Tether:
        return self.stack.enter_context(
            Tether(self.line, self.work, rows, lesson, labelled=self.division.sends_labels)
        )

    @property
    def whole(self) -> Plan:
        assert self.division.front
        return self.plan(self.division.front)

    @property
    def predictor(self) -> Predictor:
        return self._predictor if self.division.back else PlanPredictor(self.whole)

    def executor(self, shards: Shards, recipe: Recipe, shifts: Floats | None) -> "_Executor":
        return _Executor(self, shards, recipe, shifts)

    def close(self) -> None:
        self.line.close()
        for plan in self._plans.values():
            plan.close()


@dataclass
class _Executor:
    learner: SplitLearner
    shards: Shards  # Under privacy, the noised activations.
    recipe: Recipe
    shifts: Floats | None
    name: str = "plan"

    def train(self, assignment: Assignment) -> Iterator[Trained]:
        learner, shards, recipe, division = self.learner, self.shards, self.recipe, self.learner.division
        if division.back is None:
            yield from PlanExecutor(learner.whole, shards, recipe, self.shifts).train(assignment)
            return
        start, held, lr, job = assignment.models[0], shards.of(0), assignment.lr, learner.job
        keys, rows = assignment.keys(recipe.seed, assignment.devices), min(recipe.batch_size, len(held))
        steps = turn_steps(keys, len(held), rows, assignment.epochs)
        wire.check_batch(division.cut, rows, int8=job.compress == "int8")
        shift = None if self.shifts is None else self.shifts[0]
        front, head = (None, None) if job.unit else learner.stages(start)
        own = [stage.begin(recipe, lr, shift) for stage in (front, head) if stage]
        # A shift tells the mix of classes, so it goes only where the labels do.
        told = tuple(shift.tolist()) if shift is not None and division.sends_labels else None
        tether = learner.tether(rows, wire.Lesson(recipe=recipe, lr=lr, shift=told, weight=len(held)))

        def batch(positions: Ids) -> tuple[Array, Array]:
            return learner.inputs(shards.x[held[positions]]), shards.y[held[positions]]

        loss = train_turn(steps, batch, front or Unchanged(), head, tether, job.in_flight or 1)
        with np.errstate(invalid="ignore", over="ignore"):
            update = (np.concatenate([stage.weights() for stage in own]) if own else start) - start
        yield Trained(assignment.devices, update[None], np.array([loss]), np.array([len(steps)]))


@dataclass
class _Predictor:
    """An order names one model, so all its exams share one lease."""

    learner: SplitLearner
    _loaded: Floats | None = None

    def load(self, weights: Floats) -> Self:
        if self._loaded is weights:
            return self
        require(self._loaded is None, "A split model is scored with one set of weights at a time.")
        self._loaded = weights
        require(not self.learner.job.unit, "Under privacy, no activations leave without noise.")
        cut = self.learner.division.cut
        self._rows = max(wire.SCORING_BYTES // (4 * max(cut.width, cut.back_width, cut.held // 4)), 1)
        self._front, self._head = self.learner.stages(weights)
        self._tether = self.learner.tether(self._rows, None)
        return self

    def outputs_and_loss(self, x: Array, y: Array) -> tuple[Floats | None, float, int]:
        pieces = [slice(first, first + self._rows) for first in range(0, len(x), self._rows)]
        outputs, losses, counts = zip(*(self._piece(x[rows], y[rows]) for rows in pieces), strict=True)
        return None if outputs[0] is None else np.concatenate(outputs), sum(losses), sum(counts)

    def _piece(self, x: Array, y: Array) -> tuple[Floats | None, float, int]:
        x = self.learner.inputs(x)
        found = self._tether.predict(self._front.infer(x) if self._front else x, y)
        if self._head is None:
            return found
        require(found[0] is not None, "The edge sent no activations back.")
        assert found[0] is not None
        return self._head.outputs_and_loss(found[0], y)
