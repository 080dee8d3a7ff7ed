"""Puts readings that came at any times on an even grid. Needs only NumPy."""

import numpy as np

from tierfed.core.arrays import Floats, Ids
from tierfed.core.batches import counting
from tierfed.core.errors import InputError
from tierfed.data.schema import Schema, Signal
from tierfed.data.sources import MAX_BYTES

_BRIDGED_STEPS, _BRIDGED_SHARE = (
    4.5,
    0.1,
)  # A gap is bridged up to so many usual steps, or so much of a window.
_MOST_STRETCH = 20


def usual_step(times: Floats) -> float:
    """The time between readings, from sorted `times`; 0 if they show none."""
    steps = np.diff(times)
    steps = steps[steps > 0]
    if not len(steps):
        return 0.0
    middle = np.quantile(steps, 0.5, method="lower")
    # Rounded times make steps of 2, 3 and 3 ms out of an even 360 Hz, so the mean is truer than the median.
    return float(steps[(steps > middle * 0.45) & (steps < middle * 1.75)].mean())


def tidy_rate(step: float) -> float:
    """Readings a second, as the whole rate or the whole step that `step` is very near to, if there is one."""
    whole = max(step, 1 / step)
    whole = round(whole) if abs(whole - round(whole)) < 0.002 * whole else float(f"{whole:.4g}")
    return 1 / whole if step > 1 else float(whole)


def _bridged(step: float, signal: Signal) -> float:
    return max(_BRIDGED_STEPS * step, _BRIDGED_SHARE * signal.seconds)


def ticks(times: Floats, signal: Signal, channels: int, source: str) -> tuple[Floats, Ids]:
    """The grid over each unbroken stretch of sorted `times` that holds a window, and each stretch's size."""
    if not len(times):
        return times, np.zeros(0, np.int64)
    step = usual_step(times)
    if step * signal.rate > _MOST_STRETCH:
        raise InputError(
            f"{source} has a reading every {step:.3g} s, and the windows need one every {1 / signal.rate:.3g} s. "
            "Check the unit of its times, or train with a lower --sample-rate."
        )
    breaks = np.flatnonzero(np.diff(times) > _bridged(step, signal))
    first, last = times[np.append(0, breaks + 1)], times[np.append(breaks, -1)]
    sizes = np.floor((last - first) * signal.rate + 0.25) + 1
    long = sizes >= signal.length
    check_size(sizes[long].sum() * (channels + 1), source)
    counts = sizes[long].astype(np.int64)
    return np.repeat(first[long], counts) + counting(counts) / signal.rate, counts


def check_size(values: float, source: str) -> None:
    if 8 * values > MAX_BYTES:
        raise InputError(
            f"{source} would take {8 * values / 2**30:,.0f} GiB, over the limit of {MAX_BYTES >> 30}. "
            "Split it, or lower --sample-rate."
        )


def sampled(times: Floats, values: Floats, grid: Floats, signal: Signal) -> Floats:
    """Each channel of `values` at the times in `grid`, with NaN in the gaps that are too long to bridge."""
    out = np.empty((len(grid), values.shape[1]), values.dtype)
    for channel, column in enumerate(values.T):
        known = ~np.isnan(column)
        out[:, channel] = _channel(times[known], column[known], grid, signal) if known.any() else np.nan
    return out


def _channel(times: Floats, values: Floats, grid: Floats, signal: Signal) -> Floats:
    values = values.astype(np.float64)
    if not (new := np.append(True, np.diff(times) > 0)).all():
        places = new.cumsum() - 1
        times, values = times[new], np.bincount(places, values) / np.bincount(places)
    step, half = usual_step(times), 0.5 / signal.rate
    found: Floats = np.interp(grid, times, values)
    if 0 < step < 1.5 * half:
        # The mean over each tick, since picking from faster readings would alias them.
        parts = np.diff(times) * ((values[1:] + values[:-1]) / 2 - values[0])
        area = np.append(0, parts.cumsum())
        start, stop = (np.clip(grid + shift, times[0], times[-1]) for shift in (-half, half))
        means = (np.interp(stop, times, area) - np.interp(start, times, area)) / np.maximum(
            stop - start, half
        )
        found = np.where(stop - start >= half, means + values[0], found)
    reach = _bridged(step, signal)
    after = np.searchsorted(times, grid)
    since, until = grid - np.append(-np.inf, times)[after], np.append(times, np.inf)[after] - grid
    nearest = np.minimum(since, until)
    gap = np.where(np.isinf(since + until), nearest, since + until)
    return np.where((gap > reach) & (nearest > half), np.nan, found)


def latest(schema: Schema, times: Floats, values: Floats) -> Floats | None:
    """The encoded window that ends with the newest reading, or None if a gap or too few readings prevent it."""
    signal = schema.signal
    assert signal and signal.stride
    order = np.argsort(times, kind="stable")
    order = order[~np.isnan(values[order]).all(axis=1)]
    if not len(order):
        return None
    times, grid = times[order] - times[order[-1]], np.arange(1 - signal.length, 1) / signal.rate
    begins = int(np.searchsorted(times, grid[0] + 0.25 / signal.rate, side="right")) - 1
    if begins < 0 or np.diff(times[begins:]).max(initial=0) > _bridged(usual_step(times), signal):
        return None
    return sampled(times, values[order], grid, signal).T[None]
