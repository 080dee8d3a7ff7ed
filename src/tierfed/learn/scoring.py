"""Tallies of a model's answers on some rows, ready to be summed over devices. Needs no PyTorch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.metrics import Classes, Numbers, Scores, as_logits
from tierfed.data.fleet import Inputs, Shards
from tierfed.data.schema import Schema

Rule = Classes | Numbers | None
_BINS = {"classes": 2048, "numbers": 240}
_PRIVATE_BINS = {"classes": 24, "numbers": 60}  # Every bin gets noise, so there must be few.
_PRIVATE_BOUND = 3.0  # In standard deviations of the label.


_VALUES = 2**17  # Input values in a piece: small enough for a CNN's activations to stay near the cache.


class Predictor(Protocol):
    def load(self, weights: Floats) -> Self: ...

    def outputs_and_loss(self, x: Array, y: Array) -> tuple[Floats | None, float, int]:
        """Outputs, where they are one tensor; the summed loss; and the rows in that sum."""


def pieces(x: Inputs, rows: Ids) -> Iterator[Ids]:
    size = min(max(_VALUES // int(np.prod(x.shape[1:])), 8), 4096)
    return (rows[start : start + size] for start in range(0, len(rows), size))


def rule_for(schema: Schema, outputs: Floats | None, y: Array) -> Rule:
    """How to score a model that gave `outputs` for labels `y`. None if only its loss makes sense."""
    if outputs is None or len(outputs) != len(y):
        return None
    if y.dtype.kind != "f":
        return Classes(as_logits(outputs).shape[1]) if y.ndim == 1 and outputs.ndim <= 2 else None
    if outputs.size != y.size:
        return None
    centre, one = schema.unscale_target(np.array([0.0, 1.0])).tolist()
    return Numbers(centre, one - centre)


def in_detail(rule: Rule, *, private: bool = False) -> Rule:
    """The same rule, with the histogram behind its curve."""
    bins = _PRIVATE_BINS if private else _BINS
    if isinstance(rule, Numbers):
        return replace(rule, bins=bins["numbers"], bound=_PRIVATE_BOUND if private else np.inf)
    return rule and replace(rule, bins=bins["classes"])


@dataclass(frozen=True)
class Scorer:
    predictor: Predictor
    rule: Rule
    with_loss: bool = True  # A loss has no bound, so it is never released under differential privacy.

    def of_batch(self, x: Array, y: Array) -> Floats:
        outputs, loss, rows = self.predictor.outputs_and_loss(x, y)
        # A batch with no finite loss is left out of the mean, as such a device is left out of a round.
        sums = [loss, rows] if self.with_loss and np.isfinite(loss) else [0, 0]
        return np.append(self._counts(outputs, y), sums)

    def _counts(self, outputs: Floats | None, y: Array) -> Floats:
        if self.rule is None or outputs is None:
            return np.zeros(0)
        if isinstance(self.rule, Classes):
            classes = np.where((y < 0) | (y > self.rule.count), self.rule.count, y).astype(np.int64)
            return self.rule.tally(as_logits(outputs), classes)
        known = np.isfinite(y).reshape(len(y), -1).all(axis=1) if len(y) else np.zeros(0, bool)
        return self.rule.tally(outputs[known], y[known])

    @property
    def nothing(self) -> Floats:
        width = self.rule.count if isinstance(self.rule, Classes) else 1
        return np.append(self._counts(np.zeros((0, width)), np.zeros(0, np.int64)), [0, 0])

    def of_rows(self, shards: Shards, rows: Ids, *, singly: bool = False) -> Floats:
        batches = rows[:, None] if singly else pieces(shards.x, rows)
        return sum((self.of_batch(shards.x[batch], shards.y[batch]) for batch in batches), start=self.nothing)

    def read(self, tally: Floats, noise: float = 0.0) -> Scores:
        scores = self.rule.read(tally[:-2], noise) if self.rule else Scores({}, {}, {})
        if self.with_loss and tally[-1] > 0:
            scores.metrics["loss"] = float(tally[-2] / tally[-1])
        return scores
