"""Lines readings up in rows. Training and prediction share this, so a model sees the same in both."""

from collections.abc import Sequence

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.data.collect.readings import Value, text_of
from tierfed.data.collect.settings import SECOND, Layout


def typed(times: Sequence[int], values: Sequence[Value], *, text: bool) -> tuple[Ids, Array]:
    """A column's readings as texts, or else as numbers with any texts left out."""
    moments = np.array(times, np.int64)
    if text:
        return moments, np.array([text_of(v) for v in values], object)
    try:
        return moments, np.array(values, np.float64)
    except ValueError:
        kept = np.array([not isinstance(value, str) for value in values])
        return moments[kept], np.array(values, object)[kept].astype(np.float64)


def cells(name: str, times: Ids, values: Array, ends: Ids, layout: Layout) -> dict[str, Array]:
    """The columns that one sensor gives to the rows whose windows stop just before `ends`.

    A window without readings takes the last one before it, for as long as that holds.

    >>> layout = Layout(every=1, summaries=("max", "count"))
    >>> cells("heat", np.array([1, 2]), np.array([7.0, 5.0]), np.array([1, 2, 99]) * SECOND, layout)
    {'heat_max': array([ 7.,  5., nan]), 'heat_count': array([2., 0., 0.])}
    """
    text, starts = values.dtype == object, ends - layout.step
    high = np.searchsorted(times, ends)
    last = np.full(len(ends), None if text else np.nan, values.dtype)
    if len(times):
        standing = (high > 0) & (times[high - 1] >= starts - round(layout.hold * SECOND))
        last[standing] = values[high[standing] - 1]
    if text or layout.summaries in ((), ("last",)):
        return {name: last}

    sizes = high - np.searchsorted(times, starts)
    filled = np.flatnonzero(sizes)
    counts = sizes[filled]
    firsts = np.cumsum(counts) - counts
    # Windows may overlap, so each gets a copy of its readings.
    inside = values[np.arange(counts.sum()) + np.repeat(high[filled] - counts - firsts, counts)]
    mean = np.add.reduceat(inside, firsts) / counts

    def summary(kind: str) -> Floats:
        if kind in ("last", "count"):
            return last if kind == "last" else sizes.astype(np.float64)
        if kind in ("min", "max"):
            held, found = last, (np.minimum if kind == "min" else np.maximum).reduceat(inside, firsts)
        elif kind == "mean":
            held, found = last, mean
        else:
            held, centre = (last * 0, np.repeat(mean, counts)) if kind == "std" else (np.abs(last), 0.0)
            found = np.sqrt(np.add.reduceat((inside - centre) ** 2, firsts) / counts)
        column = held.copy()
        column[filled] = found
        return column

    return {name if kind == "last" else f"{name}_{kind}": summary(kind) for kind in layout.summaries}
