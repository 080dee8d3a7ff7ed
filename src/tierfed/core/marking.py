"""A model's marks on some rows as one vector: a rule's tally, then the summed loss and the rows in it."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tierfed.core.anomalies import Anomalies
from tierfed.core.arrays import Array, Floats
from tierfed.core.metrics import Classes, Numbers, Scores, as_logits

Rule = Classes | Numbers | Anomalies | None  # None where only the loss makes sense.
_BINS = {"classes": 2048, "numbers": 240}
_PRIVATE_BINS = {"classes": 24, "numbers": 60}  # Every bin gets noise, so there must be few.
_PRIVATE_BOUND = 3.0  # In standard deviations of the label.
_LARGEST_LOSS = 1e30


def in_detail(rule: Rule, *, private: bool = False) -> Rule:
    """The same rule, with the histogram behind its curve."""
    bins = _PRIVATE_BINS if private else _BINS
    if isinstance(rule, Numbers):
        return replace(rule, bins=bins["numbers"], bound=_PRIVATE_BOUND if private else np.inf)
    return rule and replace(rule, bins=bins["classes"])


@dataclass(frozen=True)
class Marking:
    rule: Rule
    with_loss: bool = True  # A loss has no bound, so it is never released under differential privacy.

    def tally(self, outputs: Floats | None, y: Array, loss: float, rows: int) -> Floats:
        if isinstance(self.rule, Anomalies) and outputs is not None:
            normal = outputs.ravel()[y == 0].astype(np.float64)  # An anomaly is meant to be rebuilt badly.
            loss, rows = float(normal @ normal), len(normal)
        # A batch with no finite loss is left out of the mean, as such a device is left out of a round.
        sums = [loss, rows] if self.with_loss and abs(loss) < _LARGEST_LOSS else [0, 0]
        if self.rule is None or outputs is None:
            return np.array(sums, np.float64)
        if isinstance(self.rule, Classes):
            classes = np.where((y < 0) | (y > self.rule.count), self.rule.count, y).astype(np.int64)
            return np.append(self.rule.tally(as_logits(outputs), classes), sums)
        known = np.isfinite(y).all(axis=tuple(range(1, y.ndim)))
        return np.append(self.rule.tally(outputs[known], y[known]), sums)

    @property
    def nothing(self) -> Floats:
        width = self.rule.count if isinstance(self.rule, Classes) else 1
        return self.tally(np.zeros((0, width)), np.zeros(0, np.int64), 0, 0)

    def sensitivity(self, label_shape: tuple[int, ...]) -> float:
        """The L2 norm of one row's tally, at most. A row with several labels counts once for each."""
        return self.rule.sensitivity * math.prod(label_shape) if self.rule else 1.0

    def read(self, tally: Floats, noise: float = 0.0) -> Scores:
        scores = self.rule.read(tally[:-2], noise) if self.rule else Scores({}, {}, {})
        if self.with_loss and tally[-1] > 0:
            scores.metrics["loss"] = float(tally[-2] / tally[-1])
        return scores
