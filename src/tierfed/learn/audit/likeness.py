"""Whether candidates say more about an update's rows than could be guessed without the update."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids

RECOVERED = 0.5  # A row counts as recovered below this share of the best blind guess's error.
_SIGNIFICANT = 0.002
_TRACE = 0.7  # The least chance that a row of the update is matched better than one that was not in it.


@dataclass(frozen=True)
class Rows:
    """Flat model inputs, each with its class. A regression has one class."""

    x: Floats
    classes: Ids

    def __getitem__(self, places: Any) -> "Rows":
        return Rows(self.x[places], self.classes[places])


def classes_of(y: Array) -> Ids:
    return y.astype(np.int64) if y.ndim == 1 and y.dtype.kind != "f" else np.zeros(len(y), np.int64)


def is_picture(shape: tuple[int, ...]) -> bool:
    return len(shape) in (2, 3) and min(shape[-2:]) >= 8


class Judge:
    """Half of `outside` supplies blind guesses. The rest are decoys, scored as if they were in the update.

    `pictures` are compared without their brightness and contrast, since a faint copy is still a copy.
    """

    def __init__(self, outside: Rows, *, pictures: bool) -> None:
        self._known, self._decoys, self._pictures = outside[::2], outside[1::2], pictures
        self._tiny = 1e-3 * float(np.linalg.norm(self._compared(outside.x).std(axis=0))) + 1e-30

    def _compared(self, x: Floats) -> Floats:
        if not self._pictures:
            return x
        centred = x - x.mean(axis=1, keepdims=True)
        unit: Floats = centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-30)
        return unit

    def nearest(self, rows: Floats, candidates: Floats) -> tuple[Floats, Floats]:
        """For each row, the closest candidate and its distance."""
        near, far = self._compared(rows), self._compared(candidates)
        near, far = (
            near - near[0],
            far - near[0],
        )  # Values far from zero would lose their digits when squared.
        chosen = (np.square(far).sum(axis=1) - 2 * near @ far.T).argmin(axis=1)
        return candidates[chosen], np.linalg.norm(near - far[chosen], axis=1)

    def guesses(self, rows: Rows, count: int) -> tuple[Floats, Floats]:
        """Each row's best guess, and its distance, among its class's mean and `count` other rows of it."""
        guesses, distances = np.empty_like(rows.x), np.empty(len(rows.x))
        for kind in np.unique(rows.classes):
            alike, own = self._known.x[self._known.classes == kind], rows.classes == kind
            alike = alike if len(alike) else self._known.x
            guesses[own], distances[own] = self.nearest(
                rows.x[own], np.vstack([alike.mean(axis=0), alike[:count]])
            )
        return guesses, distances

    def errors(self, rows: Rows, candidates: Floats) -> tuple[Floats, Floats]:
        """Each row's closest candidate, and its error as a share of a blind guess's with as many tries."""
        found, distances = self.nearest(rows.x, candidates)
        return found, (distances + self._tiny) / (self.guesses(rows, len(candidates))[1] + self._tiny)

    def decoys(self, rows: Rows, rng: np.random.Generator) -> Rows:
        """Distinct rows from outside with the classes of `rows`: as far as they last, eight for each."""
        kinds, counts = np.unique(rows.classes, return_counts=True)
        times = min(8, len(self._decoys.x) / len(rows.x))
        places = np.concatenate(
            [
                rng.permutation(np.flatnonzero(self._decoys.classes == kind))[: int(np.ceil(times * count))]
                for kind, count in zip(kinds, counts, strict=True)
            ]
        )
        return self._decoys[places if len(places) else slice(8 * len(rows.x))]


def verdict(errors: Floats, controls: Floats) -> dict[str, Any]:
    """Compare the errors of an update's rows with those of decoys."""
    from scipy.stats import hypergeom, mannwhitneyu

    hits, false = int((errors < RECOVERED).sum()), int((controls < RECOVERED).sum())
    by_chance = hypergeom.sf(hits - 1, len(errors) + len(controls), hits + false, len(errors))
    wins, as_close = mannwhitneyu(controls, errors, alternative="greater", method="asymptotic")
    traces = as_close < _SIGNIFICANT and wins >= _TRACE * len(errors) * len(controls)
    return {
        "verdict": "recovered" if by_chance < _SIGNIFICANT else "traces" if traces else "none found",
        "scored": len(errors),
        "recovered": hits,
        "error": float(np.median(errors)),
        "decoys": len(controls),
        "decoys_recovered": false,
        "decoy_error": float(np.median(controls)),
    }
