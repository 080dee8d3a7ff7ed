"""Aggregation that a minority of lying parts cannot steer. A part is one device, or one masked group.

Unlike a sum, these rules need every part at once. They read the parts a block of columns at a time, so
they need little memory of their own. A part that is not finite counts as an update of zero.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias, get_args

import numpy as np

from tierfed.core.arrays import Array, Flags
from tierfed.core.errors import InputError, nearest
from tierfed.core.sums import Partial

Rule: TypeAlias = Literal["norm", "median", "trimmed", "krum"]

_BLOCK = 1 << 18  # Values read at a time.
_ABSURD = 1e100  # Norms and weights below this can be squared and summed.
_FAR = 3.0  # An outlier is this many times further from the centre than the typical part.


def combine(parts: Sequence[Partial], rule: Rule, *, liars: float, bound: float | None = None) -> Partial:
    """A partial sum whose mean withstands a share `liars` of the parts, and at least one if that is not 0.

    norm: the weighted mean of the parts' means, each clipped to `bound`, by default their median norm.
    median, trimmed: for each value, the median or the trimmed mean, with one vote a part (Yin et al. 2018).
    krum: the weighted mean without the parts furthest from their neighbours (Blanchard et al. 2017).

    Weights are capped, in the result too, so that no claim can give the liars half of the total.
    """
    needed = fewest_parts(rule, liars, bound=bound)
    if len(parts) < needed:
        raise InputError(
            f"The {rule!r} rule needs {needed} devices or masked groups to outvote {liars:.0%} of liars, but "
            f"has {len(parts)}. Add devices, use smaller groups, or tolerate fewer liars."
        )
    means = _Means(parts)
    count, bad = len(parts), _tolerated(len(parts), liars)
    weights = _capped(means.weights, bad)
    if rule == "norm":
        limit = float(np.median(means.norms)) if bound is None else bound
        shrink = np.divide(limit, means.norms, out=np.ones(count), where=means.norms > limit)
        total = means.weighted_sum(weights * shrink)
    elif rule == "krum":
        neighbours = np.sort(_squared_distances(means.gram()), axis=1)[:, 1 : count - bad - 1]
        weights[np.argsort(neighbours.sum(axis=1), kind="stable")[count - bad :]] = 0
        total = means.weighted_sum(weights)
    else:
        total = weights.sum() * means.trimmed(bad if rule == "trimmed" else (count - 1) // 2)
    return Partial(total, float(weights.sum()), np.concatenate([part.devices for part in parts]))


def fewest_parts(rule: Rule, liars: float, *, bound: float | None = None) -> int:
    """The number of parts from which on `combine` works."""
    if rule not in get_args(Rule):
        known = get_args(Rule)
        raise InputError(f"The robust rule must be one of {known}, not {rule!r}.{nearest(rule, known)}")
    if not 0 <= liars <= 0.499:
        raise InputError(f"The share of liars must be at least 0 and below a half, but it is {liars}.")
    if bound is not None and not 0 < bound < math.inf:
        raise InputError(f"The norm bound must be a positive number, but it is {bound}.")
    if rule == "norm" and bound is not None:
        return 1
    lead = 3 if rule == "krum" else 1  # By how many the honest parts must outnumber the others.
    counts = range(math.ceil(lead / (1 - 2 * liars)) + 3)
    return 1 + max(count for count in counts if count - 2 * _tolerated(count, liars) < lead)


def outliers(parts: Sequence[Partial]) -> Flags:
    """Which parts are far from the geometric median of all. Fewer than four parts give no verdict.

    An honest update grows with the device's rows, as it takes more steps, or is noisier for having few.
    A part is flagged only if neither explains its distance, so a false weight can hide a liar here, though
    not from `combine`.
    """
    if len(parts) < 4:
        return np.zeros(len(parts), bool)
    means = _Means(parts)
    # Where most parts agree closely, a small difference is still no lie.
    distances = np.maximum(_distances_from_centre(means.gram()), 0.25 * np.median(means.norms))
    adjusted = distances * means.weights ** np.array([[0.0], [-1.0], [0.5]])
    typical = np.median(adjusted, axis=1, keepdims=True)
    flags: Flags = ((adjusted > _FAR * typical) & (typical > 0)).all(axis=0) | ~means.sound
    return flags


class _Means:
    """The matrix with one part's mean in each row, which is never built whole."""

    def __init__(self, parts: Sequence[Partial]) -> None:
        self._totals = [np.asarray(part.total, np.float64) for part in parts]
        if len({total.shape for total in self._totals}) > 1:
            raise InputError("The parts have different lengths, so they are not updates of one model.")
        weights = np.array([part.weight for part in parts], np.float64)
        with np.errstate(all="ignore"):
            norms = np.sqrt([total @ total for total in self._totals]) / weights
        self.sound: Flags = (norms < _ABSURD) & (weights > 1 / _ABSURD) & (weights < _ABSURD)
        self.norms = np.where(self.sound, norms, 0.0)
        self.weights = np.where(self.sound, weights, min(weights[self.sound], default=1.0))

    def weighted_sum(self, weights: Array) -> Array:
        return np.concatenate([weights @ block for block in self._blocks()])

    def gram(self) -> Array:
        return sum((block @ block.T for block in self._blocks()), start=np.zeros(()))

    def trimmed(self, cut: int) -> Array:
        """Each column's mean without its `cut` smallest and `cut` largest values."""
        pieces = []
        for block in self._blocks():
            columns = block.T.copy()
            columns.sort()
            pieces.append(columns[:, cut : len(block) - cut].mean(axis=1))
        return np.concatenate(pieces)

    def _blocks(self) -> Iterator[Array]:
        length, rows = len(self._totals[0]), np.flatnonzero(self.sound).tolist()
        width = max(_BLOCK // len(self._totals), 1000)
        buffer = np.zeros((len(self._totals), min(width, length)))
        for start in range(0, length, width):
            block = buffer[:, : length - start]
            for row in rows:
                np.divide(self._totals[row][start : start + width], self.weights[row], out=block[row])
            yield block


def _tolerated(count: int, liars: float) -> int:
    return max(1, math.floor(count * liars + 1e-9)) if liars else 0


def _capped(weights: Array, bad: int) -> Array:
    """`weights` under the highest cap that leaves the `bad` heaviest little more than their equal share."""
    if not bad or 2 * bad >= len(weights):
        return np.minimum(weights, weights.min() if bad else np.inf)
    equal = bad / len(weights)
    share = min(1.5 * equal, (equal + 0.5) / 2)
    # The excess is linear in the cap between neighbouring weights, and negative at the lightest.
    caps = np.sort(weights)
    totals = np.cumsum(caps) + caps * np.arange(len(caps))[::-1]
    heaviest = np.minimum(caps[-bad:], caps[:, None]).sum(axis=1)
    excess = heaviest - share * totals
    if excess[-1] <= 0:
        return weights.copy()
    last = np.flatnonzero(excess <= 0)[-1]
    slope = (excess[last + 1] - excess[last]) / (caps[last + 1] - caps[last])
    capped: Array = np.minimum(weights, caps[last] - excess[last] / slope)
    return capped


def _squared_distances(gram: Array) -> Array:
    squares = np.diag(gram)
    distances: Array = np.maximum(squares[:, None] + squares - 2 * gram, 0)
    return distances


def _distances_from_centre(gram: Array) -> Array:
    """Weiszfeld's iteration for the geometric median, kept as a mixture of the parts, from the medoid."""
    between = np.sqrt(_squared_distances(gram))
    distances: Array = between[np.argmin(np.median(between, axis=1))]
    for _ in range(20):
        mixture = 1 / np.maximum(distances, max(0.1 * float(np.median(distances)), 1 / _ABSURD))
        mixture /= mixture.sum()
        towards = gram @ mixture
        distances = np.sqrt(np.maximum(np.diag(gram) - 2 * towards + mixture @ towards, 0))
    return distances
