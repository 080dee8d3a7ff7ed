"""Scores from tallies. A tally is a sum over rows, so devices' tallies add up under any protection."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids

# Past this many classes a confusion matrix is unreadable, and too long to send.
MOST_CONFUSED = 64
DROWNED = 5  # With fewer rows than this many times the privacy noise, scores would be noise alone.


def probabilities(logits: Floats) -> Floats:
    scaled = np.exp(logits - logits.max(axis=1, keepdims=True))
    shares: Floats = scaled / scaled.sum(axis=1, keepdims=True)
    return shares


def as_logits(outputs: Floats) -> Floats:
    """A column for each class, also from a model that gives one logit for two classes."""
    columns = outputs[:, None] if outputs.ndim == 1 else outputs
    return columns if columns.shape[1] > 1 else np.concatenate([np.zeros_like(columns), columns], axis=1)


def running(histograms: Floats) -> Floats:
    """For each of two classes, its rows in the top bin, the top two, and so on."""
    counts = histograms.reshape(2, -1)[:, ::-1]
    # Noise cancels in a running sum, which is then made to rise. Clamping each bin would add bias.
    return np.maximum.accumulate(np.maximum(counts.cumsum(axis=1), 0), axis=1)


def _ratio(top: Any, bottom: Any) -> Any:
    return top / np.maximum(bottom, 1e-12)


@dataclass(frozen=True)
class Classes:
    """Scores a classifier. With two classes, `rare` is chosen when its log-odds pass `threshold`."""

    count: int
    rare: int = 1
    threshold: float = 0.0
    bins: int = 0  # In the histogram of log-odds behind the precision-recall curve; 0 for no curve.

    def _odds(self, logits: Floats) -> Floats:
        odds: Floats = logits[:, self.rare] - logits[:, 1 - self.rare]
        return odds

    def decide(self, logits: Floats) -> Ids:
        if self.count == 2:
            return np.where(self._odds(logits) > self.threshold, self.rare, 1 - self.rare)
        chosen: Ids = logits.argmax(axis=1)
        return chosen

    @property
    def cuts(self) -> Floats:
        """Finest near even odds, where most decisions fall, and still apart at odds of e^70."""
        reach = 5 if self.bins > 100 else 2.5
        return np.sinh(np.linspace(-reach, reach, self.bins - 1))

    @property
    def _curved(self) -> bool:
        return self.count == 2 and self.bins > 0

    @property
    def sensitivity(self) -> float:
        return float(np.sqrt((1 if self.count <= MOST_CONFUSED else 3) + self._curved))

    def tally(self, logits: Floats, y: Array) -> Floats:
        """A label of `count` stands for any class that training never saw."""
        guess, kinds = self.decide(logits), self.count + 1
        if self.count <= MOST_CONFUSED:
            parts = [np.bincount(y * self.count + guess, minlength=kinds * self.count)]
        else:
            parts = [np.bincount(values, minlength=kinds) for values in (y[y == guess], y, guess)]
        if self._curved:
            place = np.searchsorted(self.cuts, self._odds(logits))
            parts.append(np.bincount((y == self.rare) * self.bins + place, minlength=2 * self.bins))
        return np.concatenate(parts).astype(np.float64)

    def _curve(self, tally: Floats, noise: float) -> tuple[Floats, Floats]:
        """Precision and recall on taking the top bin, the top two, and so on."""
        false, true = running(tally[-2 * self.bins :])
        return _ratio(true, true + false + noise), _ratio(true, true[-1])

    def best_threshold(self, tally: Floats, noise: float = 0.0) -> float:
        """The threshold with the best F1 on the rare class; of those near the best, the nearest to 0."""
        if tally[-self.bins :].sum() <= 2 * noise * np.sqrt(self.bins):
            return 0.0  # The rare class is lost in the noise, and any threshold would be chance.
        precision, recall = self._curve(tally, noise)
        f1 = _ratio(2 * precision * recall, precision + recall)[-2::-1]
        good = self.cuts[f1 >= 0.98 * f1.max()]
        return float(good[np.abs(good).argmin()])

    def read(self, tally: Floats, noise: float = 0.0) -> "Scores":
        details: dict[str, Any] = {}
        counts = np.maximum(tally, 0)
        if self.count <= MOST_CONFUSED:
            confusion = counts[: (self.count + 1) * self.count].reshape(-1, self.count)
            # Cells that are likely empty, each clamped at zero, would add up to false mistakes.
            doubtful = confusion if self.count > 2 else confusion[-1:]
            doubtful[doubtful < (2 if self.count > 2 else 4) * noise] = 0
            confusion[-1] *= confusion[-1].max() >= 4 * noise
            right, guessed = np.append(np.diag(confusion), 0), np.append(confusion.sum(axis=0), 0)
            actual = confusion.sum(axis=1)
            details["confusion"] = confusion.round(2).tolist()
        else:
            right, actual, guessed = counts[: 3 * (self.count + 1)].reshape(3, -1)
        if actual.sum() <= DROWNED * noise:
            return Scores({}, {}, {})
        constant = np.eye(1, len(actual), int(actual[:-1].argmax()))[0]
        metrics = self._of(right, actual, guessed)
        baseline = self._of(constant * actual, actual, constant * actual.sum())
        if self._curved:
            precision, recall = self._curve(tally, noise)
            metrics["pr_auc"] = float(np.sum(np.diff(recall, prepend=0) * precision))
            baseline["pr_auc"] = float(actual[self.rare] / actual.sum())
            rises = np.flatnonzero(np.diff(recall, prepend=0))
            shown = rises[:: len(rises) // 100 + 1]
            details["curve"] = np.stack([recall[shown], precision[shown]], axis=1).round(4).tolist()
        return Scores(metrics, baseline, details | {"rows": round(actual.sum())})

    def _of(self, right: Floats, actual: Floats, guessed: Floats) -> dict[str, float]:
        f1 = np.minimum(_ratio(2 * right, actual + guessed), 1)
        scores = {"accuracy": min(right.sum() / actual.sum(), 1), "macro_f1": f1[actual + guessed > 0].mean()}
        if self.count == 2:
            scores["f1"] = f1[self.rare]
        return {name: float(score) for name, score in scores.items()}


def by_class(names: list[str], confusion: list[list[float]]) -> dict[str, dict[str, float]]:
    """Each class's own scores, from a confusion matrix whose last row is for classes never seen."""
    matrix = np.array(confusion)
    right, actual, guessed = np.diag(matrix), matrix.sum(axis=1)[:-1], matrix.sum(axis=0)
    scores = {"precision": _ratio(right, guessed), "recall": _ratio(right, actual)}
    scores["f1"] = _ratio(2 * right, actual + guessed)
    return {
        name: {"rows": round(actual[at])} | {key: float(values[at]) for key, values in scores.items()}
        for at, name in enumerate(names)
    }


@dataclass(frozen=True)
class Numbers:
    """Scores a regression. Labels and outputs are (value - `centre`) / `scale`."""

    centre: float = 0.0
    scale: float = 1.0
    bins: int = 0  # In the histogram of residuals; 0 for none.
    bound: float = np.inf  # On labels and errors, which privacy needs.

    @classmethod
    def of(cls, unscale: Callable[[Array], Array]) -> "Numbers":
        centre, one = unscale(np.array([0.0, 1.0])).tolist()
        return cls(centre, one - centre)

    @property
    def _cuts(self) -> Floats:
        return np.sinh(np.linspace(-12, 12, self.bins - 1)) / 1000

    @property
    def _unit(self) -> float:
        return self.bound if np.isfinite(self.bound) else 1.0

    @property
    def sensitivity(self) -> float:
        return float(np.sqrt(6 + (self.bins > 0)))

    def tally(self, outputs: Floats, y: Array) -> Floats:
        truth = y.astype(np.float64).ravel()
        error = np.nan_to_num(outputs.ravel() - truth, nan=1e30)
        y_, e = (np.clip(values, -self.bound, self.bound) / self._unit for values in (truth, error))
        sums = np.array([len(e), y_.sum(), (y_ * y_).sum(), np.abs(y_).sum(), (e * e).sum(), np.abs(e).sum()])
        if not self.bins:
            return sums
        return np.concatenate([sums, np.bincount(np.searchsorted(self._cuts, error), minlength=self.bins)])

    def read(self, tally: Floats, noise: float = 0.0) -> "Scores":
        if tally[0] <= DROWNED * noise:
            return Scores({}, {}, {})
        mean = tally[1] / tally[0]
        square, size, squared_error, error = (
            np.maximum(tally[2:6], noise) / tally[0]
        )  # Noise must not pass for no error.
        variance, unit = max(square - mean**2, 0), self._unit * self.scale

        def scores(squared: float, absolute: float) -> dict[str, float]:
            r2 = 1 - squared / variance if variance > 1e-12 * square else 0.0
            return {"rmse": float(np.sqrt(squared) * unit), "mae": float(absolute * unit), "r2": float(r2)}

        details: dict[str, Any] = {"rows": round(tally[0])}
        if self.bins:
            counts = np.where(tally[6:] > 2 * noise, tally[6:], 0)
            details["residuals"] = {"cuts": (self._cuts * self.scale).tolist(), "counts": counts.tolist()}
        # The constant guess is `centre`, which is 0 on this scale.
        return Scores(scores(squared_error, error), scores(square, size), details)


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    baseline: dict[str, float]  # The same scores for the constant guess.
    details: dict[str, Any]
