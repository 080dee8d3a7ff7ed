"""Scores an anomaly detector, and agrees its threshold, from summed histograms of its scores."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.metrics import DROWNED, Classes, Scores, running

FALSE_ALARMS = 0.01
UNDECIDED = -1  # The prediction of a detector that has no threshold.
_TYPICAL = 0.5  # The histogram is finest near this score.
_WIDEST_TAIL = 0.3


def _log_odds(scores: Array) -> Floats:
    """Scores on the scale of a classifier's histogram. One that is not a number is the worst."""
    known = np.nan_to_num(np.asarray(scores, np.float64), nan=1e30).clip(1e-30, 1e30)
    odds: Floats = 2 * np.log(known / _TYPICAL)
    return odds


@dataclass(frozen=True)
class Anomalies:
    """A row is an anomaly when its score passes `threshold`, which is 0 until one is agreed.

    A label is 0 for a normal row and 1 for an anomaly.
    """

    threshold: float = 0.0
    false_alarms: float = FALSE_ALARMS
    bins: int = 512

    @property
    def _classes(self) -> Classes:
        return Classes(2, 1, float(_log_odds(np.array(self.threshold))), self.bins)

    def decide(self, scores: Floats) -> Ids:
        if not self.threshold:
            return np.full(len(scores), UNDECIDED)
        return (~(scores.ravel() <= self.threshold)).astype(np.int64)

    @property
    def sensitivity(self) -> float:
        return math.sqrt(2 if self.threshold else 1)

    def tally(self, scores: Floats, y: Array) -> Floats:
        odds = _log_odds(scores.ravel())
        tally = self._classes.tally(np.column_stack([np.zeros_like(odds), odds]), (y > 0).astype(np.int64))
        # Without a threshold there are no decisions to count, and the histogram alone needs less noise.
        tally[: -2 * self.bins] *= bool(self.threshold)
        return tally

    def best_threshold(self, tally: Floats, noise: float = 0.0) -> float:
        """The score that the share `false_alarms` of new normal rows will pass, or 0 if none can be told."""
        counts = tally[-2 * self.bins : -self.bins]
        counts = counts if noise else counts.round()
        rows, doubt = counts.sum(), noise * math.sqrt(self.bins / 2)
        if 2 * doubt >= _WIDEST_TAIL * rows:
            return 0.0
        # A new row is as likely to rank anywhere among these, so with few of them the cut moves up.
        share = max(self.false_alarms * (rows + 1) - 1, 0) / rows if not noise else self.false_alarms
        seen = max(share, 2 * doubt / rows)
        cut = self._cut(counts, seen * rows)
        if seen > share:  # So thin a tail is lost in the noise. Reach it from a wider one, as if log-normal.
            middle, z = self._cut(counts, rows / 2), NormalDist().inv_cdf
            cut = middle + (cut - middle) * z(share) / z(seen)
        return _TYPICAL * math.exp(min(cut, 200) / 2) if math.isfinite(cut) else 0.0

    def _cut(self, counts: Floats, wanted: float) -> float:
        """The lowest log-odds with at most `wanted` rows above it."""
        cuts, above = self._classes.cuts, counts[::-1].cumsum()[-2::-1]
        at = int(np.argmax(above <= wanted))
        if above[at] > wanted:
            return math.inf
        return float(np.interp(wanted, above[[at, at - 1]], cuts[[at, at - 1]]) if at else cuts[0])

    def read(self, tally: Floats, noise: float = 0.0) -> Scores:
        false, true = running(tally[-2 * self.bins :])
        confusion = np.maximum(tally[:4], 0).reshape(2, 2)
        normal, anomalous = confusion.sum(axis=1) if self.threshold else (false[-1], true[-1])
        rows, least = normal + anomalous, max(DROWNED * noise * (1 if self.threshold else 3), 0.5)
        if rows <= least:
            return Scores({}, {}, {})
        if min(normal, anomalous) <= least:
            alarms = confusion[int(anomalous > normal), 1] / max(normal, anomalous)
            return Scores({"alarm_rate": float(alarms)} if self.threshold else {}, {}, {"rows": round(rows)})

        if not self.threshold:  # The constant guess needs only the size of each class.
            tally = np.concatenate([[normal, 0, anomalous, 0, 0, 0], tally[6:]])
        scores = self._classes.read(tally, noise)
        kept = ("accuracy", "f1", "pr_auc") if self.threshold else ("pr_auc",)
        metrics, baseline = ({name: of[name] for name in kept} for of in (scores.metrics, scores.baseline))
        curve = (np.append(0, counts) / max(counts[-1], 1e-12) for counts in (true, false))
        metrics["roc_auc"], baseline["roc_auc"] = float(np.trapezoid(*curve)), 0.5
        if not self.threshold:
            return Scores(metrics, baseline, {"rows": round(rows)})
        rates = confusion[:, 1] / (normal, anomalous)
        metrics |= {"false_alarms": float(rates[0]), "recall": float(rates[1])}
        baseline |= dict.fromkeys(("false_alarms", "recall"), float(anomalous > normal))
        return Scores(metrics, baseline, scores.details)
