"""Fits scales from two sums over devices, with or without privacy noise.

The first sum is a histogram over fixed signed powers of two, which finds each column's range and tails.
The second gives moments within that range. For readings far from zero, such as 300 +- 2, it also gives the
mean of exp(2 pi i x / period) over a ladder of ever shorter periods: the phases locate the centre, and
the period at which the values stop agreeing is their spread. Every term is bounded, as privacy needs.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tierfed.core.arrays import Array, Flags, Floats, Ids
from tierfed.core.errors import InputError
from tierfed.core.survey import Survey
from tierfed.data.schema import Scale
from tierfed.data.transform import squash

QUESTIONS = 2
_BLOCK_ROWS = 4096
_TRIM = 0.01
_SIGNIFICANT = 4.5  # Standard deviations of noise that a count must exceed to be believed.
_LADDER_WEIGHT = 0.5
_RESOLUTION = 1e-13  # The least variance that float64 sums of squares can show, in squared half-ranges.


@dataclass(frozen=True)
class _Plan:
    """What the histogram says of one column. `low` and `high` bound its values, after any logarithm."""

    low: float
    high: float
    log_unit: float = 0.0  # Zero for a column that is scaled linearly.
    mostly_zero: bool = False
    core: tuple[float, float] | None = None  # The range of most values, where they are far from zero.


def fit(
    values: Callable[[Ids], Floats], linear: Sequence[bool], survey: Survey, *, waves: bool = False
) -> list[Scale]:
    """A scale for each column of `values(rows)`, in which NaN is missing.

    Under privacy `values` must give one row for each row asked for. A `linear` column, such as a regression's
    label, gets only a pivot and a unit. With `waves`, a column that swings about zero gets no logarithm, which
    would magnify the noise between its peaks.
    """

    def ask(terms: Callable[[Floats], Floats], sensitivity: float) -> tuple[Floats, float]:
        @np.errstate(over="ignore", divide="ignore", invalid="ignore")
        def tally(rows: Ids) -> Floats:
            total = terms(values(rows[:_BLOCK_ROWS]))
            for start in range(_BLOCK_ROWS, len(rows), _BLOCK_ROWS):
                total += terms(values(rows[start : start + _BLOCK_ROWS]))
            return total

        return survey.ask(tally, sensitivity=sensitivity)

    # Each empty bin is a chance for noise to pass as data, so a private survey has fewer.
    powers = np.arange(-20, 45) if survey.private else np.arange(-100, 101)
    counts, noise = ask(lambda block: _histogram(block, powers), math.sqrt(len(linear)))
    rows = zip(counts.reshape(len(linear), -1), linear, strict=True)
    plans = [_plan(row, noise, powers, straight, waves) for row, straight in rows]

    moments = _Moments(plans, rungs=12 if survey.private else 20)
    sums, noise = ask(moments.terms, moments.sensitivity)
    return moments.scales(sums, noise, linear)


def _histogram(block: Floats, powers: Ids) -> Floats:
    """For each column: counts of negative values by falling size, of zeros, and of positive values."""
    width, columns = 2 * len(powers) + 1, block.shape[1]
    size = np.clip(np.ceil(np.log2(np.abs(block))), powers[0], powers[-1]) - powers[0] + 1
    bins = np.sign(block) * size + (len(powers) + width * np.arange(columns))
    return np.bincount(bins[~np.isnan(bins)].astype(np.intp), minlength=width * columns).astype(np.float64)


def _believed(counts: Floats, noise: float) -> Floats:
    """`counts` with zero in the bins that may hold only noise."""
    middle = len(counts) // 2
    keep = counts > _SIGNIFICANT * noise
    runs = []
    for side in (slice(0, middle), slice(middle + 1, len(counts))):
        # Bins too faint alone can stand out together: take the run with the most excess over the noise.
        excess = np.concatenate([[0], np.cumsum(counts[side] - 1.5 * noise)])
        stop = max(1, int(np.argmax(excess - np.minimum.accumulate(excess))))
        run = slice(side.start + int(np.argmin(excess[:stop])), side.start + stop)
        runs.append((counts[run].sum() / math.sqrt(run.stop - run.start), run))
    for strength, run in runs:
        keep[run] |= strength > _SIGNIFICANT * noise
    return np.where(keep, np.maximum(counts, 0), 0)


def _quantile(counts: Floats, share: float) -> int:
    return int(np.searchsorted(np.cumsum(counts), counts.sum() * min(max(share, 1e-12), 1 - 1e-12)))


def _plan(counts: Floats, noise: float, powers: Ids, linear: bool, waves: bool) -> _Plan:
    counts = _believed(counts, noise) if noise else np.round(counts)
    if noise and linear and not counts.any():
        raise InputError(
            "The privacy noise hides even the size of the label, so predictions would be meaningless. Raise "
            "epsilon, add data, or with device privacy use masked aggregation, which needs far less noise."
        )
    middle, tops = len(powers), 2.0**powers
    lower = np.concatenate([-tops[::-1], [0], tops / 2])
    upper = np.concatenate([-tops[::-1] / 2, [0], tops])
    nonzero = np.where(np.arange(len(counts)) == middle, 0, counts)
    if not nonzero.any():
        # Noise may hide values of any size, and a logarithm suits them all.
        return _Plan(-8, 8, log_unit=1) if noise and not linear else _Plan(-1, 1)

    trim = 0 if linear or nonzero.sum() < 20 else max(_TRIM, 0 if noise else 1.5 / nonzero.sum())
    low, high = lower[_quantile(nonzero, trim)], upper[_quantile(nonzero, 1 - trim)]
    zeros = counts[middle] / counts.sum()
    if zeros > trim:
        low, high = min(low, 0), max(high, 0)
    plan = _Plan(float(low), float(high), mostly_zero=bool(zeros > 0.5) and not linear)

    sizes = counts[middle + 1 :] + counts[middle - 1 :: -1]
    small, typical, large = (_quantile(sizes, share) for share in (0.1, 0.5, 1 - trim))
    near, far = lower[_quantile(counts, 0.1)], upper[_quantile(counts, 0.9)]
    heavy = large - typical >= 5 or typical - small >= 6
    if heavy and not (linear or (waves and low < 0 < high)):
        unit = float(tops[small] / 2)
        low, high = squash(np, np.array([low, high]) / unit, 0)
        return replace(plan, low=float(low), high=float(high), log_unit=unit)
    if near * far > 0 and 0.25 <= near / far <= 4:
        return replace(plan, core=(float(near), float(far)))
    return plan


class _Moments:
    """The second question, and what its answer means."""

    def __init__(self, plans: Sequence[_Plan], rungs: int) -> None:
        self.plans = plans
        self.middle = np.array([(plan.low + plan.high) / 2 for plan in plans])
        self.half = np.array([(plan.high - plan.low) / 2 for plan in plans])
        self.logged: Flags = np.array([plan.log_unit > 0 for plan in plans])
        self.log_units = np.array([plan.log_unit for plan in plans])[self.logged]
        self.narrow = [place for place, plan in enumerate(plans) if plan.core]
        cores = np.array([plan.core for plan in plans if plan.core]).reshape(-1, 2)
        self.origins = cores.mean(axis=1)
        # An irrational factor keeps the periods out of step with values that lie on a grid.
        self.periods = np.diff(cores, axis=1) * math.sqrt(5) / 4.0 ** np.arange(rungs)
        self.sensitivity = math.sqrt(3 * len(plans) + _LADDER_WEIGHT**2 * self.periods.size)

    def terms(self, block: Floats) -> Floats:
        present = ~np.isnan(block)
        values = block.astype(np.float64)
        if self.log_units.size:
            values[:, self.logged] = squash(
                np, np.clip(values[:, self.logged] / self.log_units, -1e30, 1e30), 0
            )
        t = np.where(present, np.clip((values - self.middle) / self.half, -1, 1), 0)
        count = present.sum(axis=0)
        sums = [count, t.sum(axis=0), 2 * (t * t).sum(axis=0) - count]
        if self.narrow:
            turns = (values[:, self.narrow] - self.origins)[..., None] / self.periods
            angles = (turns - np.floor(turns)).astype(np.float32) * math.tau
            for wave in (np.cos, np.sin):
                sums.append(_LADDER_WEIGHT * np.nansum(wave(angles), axis=0, dtype=np.float64).ravel())
        return np.concatenate(sums)

    def scales(self, sums: Floats, noise: float, linear: Sequence[bool]) -> list[Scale]:
        count, first, second = sums[: 3 * len(self.plans)].reshape(3, -1)
        cosines, sines = sums[3 * len(self.plans) :].reshape(2, *self.periods.shape) / _LADDER_WEIGHT
        scales = []
        for at, plan in enumerate(self.plans):
            mean, variance, error = 0.0, 1 / 3, math.inf
            if count[at] > max(3 * noise, 0 if noise else 0.5):
                error = noise / count[at]
                mean = float(np.clip(first[at] / count[at], -1, 1))
                variance = min((second[at] / count[at] + 1) / 2 - mean**2, 1)
            flat = not noise and variance < _RESOLUTION
            floor = max(min(error, 1 / 3) if noise else 0, 1 / 16 if plan.mostly_zero else 0)
            centre = self.middle[at] + self.half[at] * mean
            spread = self.half[at] * (1 if flat else math.sqrt(max(variance, floor)))
            # An exact sum has already measured a linear column, outliers and all.
            if plan.core and error < 0.1 and (noise or flat or not linear[at]):
                k = self.narrow.index(at)
                waves = (cosines[k] + 1j * sines[k]) / count[at]
                found = _descend(waves, self.periods[k], error / _LADDER_WEIGHT)
                if found and found[1] < spread / 2:
                    centre, spread = self.origins[k] + found[0], found[1]
            if plan.log_unit:
                scales.append(Scale(unit=plan.log_unit, knee=0, mean=centre, spread=spread))
            else:
                scales.append(Scale(pivot=centre, unit=spread))
        return scales


def _descend(waves: Array, periods: Floats, error: float) -> tuple[float, float] | None:
    """The centre and spread of values whose mean waves these are, unless a few exact values dominate."""
    centre, agreement = 0.0, np.abs(waves)
    for rung, period in enumerate(periods):
        if agreement[rung] > 0.3 + 2 * error:
            centre += (
                period / math.tau * float(np.angle(waves[rung] * np.exp(-1j * math.tau * centre / period)))
            )
        if agreement[rung] < 0.8 - 2 * error:
            if agreement[rung : rung + 3].min() > 0.4 + error:
                return None
            # A normal distribution has agreement exp(-(2 pi spread / period)^2 / 2).
            return centre, period / math.tau * math.sqrt(-2 * math.log(max(agreement[rung], 0.05)))
    return None
