"""Cuts recordings into windows, and gives each window its label."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tierfed.core.arrays import Array, Floats
from tierfed.core.batches import counting
from tierfed.core.data_options import DataOptions, Span
from tierfed.core.errors import InputError
from tierfed.data.arrays import batch_rows
from tierfed.data.labels import NO_LABEL, labelled
from tierfed.data.schema import MAX_WINDOW, Schema
from tierfed.data.signals import grid
from tierfed.data.windows import Windows
from tierfed.data.words import TRUTH, fold

CONTEXT = ("interval before", "interval after")  # The channels that a window around a beat gains.
_RECENT_BEATS, _TYPICAL_BEATS = 32, 300


@dataclass(frozen=True)
class Recording:
    """One subject's readings in one source, in the order of time."""

    source: int  # Its place among the sources. The test data comes after them.
    subject: str
    times: Floats  # In seconds.
    values: Floats  # [readings, channels]
    marks: Floats  # The times of its labels, or of its beats.
    labels: Array | None
    keys: Callable[
        [Floats, Floats], dict[str, Any]
    ]  # What to show of windows that begin and end at these times.
    group: str | None = None  # Its device under by:COLUMN.
    lots: Callable[[int], Floats] | None = None  # For each reading of a table that grows.


@dataclass(frozen=True)
class Source:
    """What a reader of signals hands back. See `Corpus` for the last two."""

    schema: Schema
    recordings: list[Recording]
    fingerprints: Callable[[], list[str]]
    facts: Callable[[], dict[str, Any]]


@dataclass(frozen=True)
class Cut:
    x: Windows
    y: Array | None
    spans: Floats  # [windows, 2]: the times of its first and last tick.


def sizes(options: DataOptions, rate: float, usual: str, *, private: bool) -> tuple[int, int]:
    """A window's length and stride, in readings."""
    length = Span.parse(options.window or usual).readings(rate)
    if not 2 <= length <= MAX_WINDOW:
        raise InputError(
            f"At {rate:.4g} readings a second, a window of {options.window or usual} holds {length:,}, and it must "
            f"hold 2 to {MAX_WINDOW:,}. Change --window or --sample-rate."
        )
    # Under privacy, overlap would put one reading in several records.
    stride = Span.parse(options.stride).readings(rate) if options.stride else length // (1 if private else 4)
    return length, max(stride, 1)


def cut(recordings: Sequence[Recording], schema: Schema) -> Cut:
    assert schema.signal
    parts = [(_sliding if schema.signal.stride else _around_beats)(each, schema) for each in recordings]
    ys = [np.full(len(spans), NO_LABEL) if y is None else y for _, y, spans in parts]
    return Cut(
        Windows.joined([x for x, _, _ in parts]),
        None if all(y is None for _, y, _ in parts) else np.concatenate(ys),
        np.concatenate([spans for _, _, spans in parts]),
    )


def _sliding(recording: Recording, schema: Schema) -> tuple[Windows, Array | None, Floats]:
    signal, values = schema.signal, recording.values
    assert signal
    times = recording.times[~np.isnan(values).all(axis=1)]
    ticks, stretches = grid.ticks(times, signal, values.shape[1], recording.subject)
    counts = (stretches - signal.length) // signal.stride + 1
    starts = np.repeat(np.cumsum(stretches) - stretches, counts) + counting(counts) * signal.stride
    spans = np.column_stack([ticks[starts], ticks[starts + signal.length - 1]])
    x = Windows.plain(grid.sampled(recording.times, values, ticks, signal), starts, signal.length)
    if recording.labels is None:
        return x, None, spans
    known, half = labelled(recording.labels), 0.5 / signal.rate
    return (
        x,
        _labels(recording.marks[known], recording.labels[known], spans + np.array([-half, half]), schema),
        spans,
    )


def _labels(times: Floats, labels: Array, spans: Floats, schema: Schema) -> Array:
    """A window's last amount; or yes if any reading says yes; or else its commonest class."""
    if schema.task == "regress":
        start, stop = np.searchsorted(times, spans).T
        return np.where(stop > start, np.append(np.nan, labels)[stop], np.nan)
    alarming = schema.negative or all(fold(name) in TRUTH for name in schema.classes)
    chosen, most = np.full(len(spans), NO_LABEL), np.zeros(len(spans), np.int64)
    for label in np.unique(labels):
        counts = np.diff(np.searchsorted(times[labels == label], spans))[:, 0]
        wins = counts > (0 if alarming and label == 1 else most)
        chosen[wins], most[wins] = label, counts[wins]
    return chosen


def _around_beats(recording: Recording, schema: Schema) -> tuple[Windows, Array | None, Floats]:
    signal, times, beats = schema.signal, recording.times, recording.marks
    assert signal
    count, before = int(times[-1] * signal.rate) + 2 + signal.length, signal.length // 2
    grid.check_size(count * (recording.values.shape[1] + 1), recording.subject)
    # The first and last readings are held, so that a beat at either end has its window too.
    ticks = np.clip((np.arange(count) - before) / signal.rate, 0, times[-1])
    readings = grid.sampled(times, recording.values, ticks, signal)
    x = Windows.plain(readings, np.round(beats * signal.rate).astype(np.int64), signal.length)
    pieces = np.array_split(np.arange(len(beats)), len(beats) // batch_rows(x.shape[1:]) + 1)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A lead may be missing.
        # A lead's baseline wanders, and says nothing of the beat.
        x = replace(x, levels=np.concatenate([np.nanmedian(x[rows], axis=2) for rows in pieces]))
        x = _relative(x) if signal.relative else x
    spans = beats[:, None] + np.array([-before, signal.length - 1 - before]) / signal.rate
    return replace(x, context=_intervals(beats).astype(readings.dtype)), recording.labels, spans


def _relative(x: Windows) -> Windows:
    """As differences from the subject's typical beat, in units of its height. People differ more than beats do."""
    early = np.arange(min(-(-len(x.starts) // 2), _TYPICAL_BEATS))  # Later ones may be held out.
    typical = np.nan_to_num(np.nanmedian(x[early], axis=0))
    height = np.ptp(typical, axis=1)
    height[height == 0] = 1
    shapes = (typical / height[:, None])[None]
    return replace(x, readings=x.readings / height, levels=x.levels / height, shapes=shapes)


def _intervals(beats: Floats) -> Floats:
    """The logarithms of the times to the neighbouring beats, over the recent mean, so that any pulse reads alike."""
    if len(beats) < 2:
        return np.zeros((len(beats), len(CONTEXT)))
    stop = np.maximum(np.arange(len(beats)), min(_RECENT_BEATS, len(beats) - 1))
    start = np.maximum(stop - _RECENT_BEATS, 0)
    usual = np.maximum((beats[stop] - beats[start]) / (stop - start), 1e-9)
    gaps = np.column_stack(
        [np.diff(beats, prepend=beats[0] - usual[0]), np.diff(beats, append=beats[-1] + usual[-1])]
    )
    context: Floats = np.log(np.clip(gaps / usual[:, None], 0.25, 4))
    return context
