"""Reads any source of signals as windows, to train on or to predict."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tierfed.core.data_options import DataOptions, ReadOptions
from tierfed.core.errors import InputError, nearest
from tierfed.data.arrays import batch_rows
from tierfed.data.corpus import Batch, Corpus, Request
from tierfed.data.schema import Schema
from tierfed.data.signals.cutting import Cut, Source, cut
from tierfed.data.signals.holdout import Timeline
from tierfed.data.sources import kind_of
from tierfed.data.transform import Scaled
from tierfed.data.words import counted, fold, listing


def _open(sources: Sequence[Any], test: Any, request: Request, *, labelled: bool) -> Source:
    kind, given = kind_of(sources[0]), request.schema
    if given and given.signal and (kind == "signal") != bool(given.signal.beat_classes):
        trained = "WFDB records" if given.signal.beat_classes else "tables or arrays"
        raise InputError(f"The model was trained on signals from {trained}. Give the same kind of data.")
    if kind == "signal":
        from tierfed.data.signals import records

        return records.read(sources, test, request, labelled=labelled)
    if kind not in ("table", "array"):
        raise InputError(
            "Only tables, .npz files and WFDB records are cut into windows. Leave out the options for signals."
        )
    from tierfed.data.signals import timed

    return timed.read(sources, test, request, labelled=labelled)


def _cut(source: Source, places: Sequence[int], what: str) -> Cut:
    signal = source.schema.signal
    assert signal
    made = cut([source.recordings[place] for place in places], source.schema) if places else None
    if made is None or not len(made.spans):
        raise InputError(
            f"{what} has no unbroken stretch of {signal.length:,} readings at {signal.rate:.4g} a second. "
            "Check its times, or train with a shorter --window."
            if signal.stride
            else f"{what} has no beats. Check its annotations, or give --stride for windows all along it."
        )
    return made


def read(sources: Sequence[Any], test: Any, request: Request) -> Corpus:
    source = _open(sources, test, request, labelled=True)
    schema, signal, notices = source.schema, source.schema.signal, request.notices
    assert signal
    subjects = [recording.subject for recording in source.recordings]
    tested = set(map(fold, request.options.test_subjects or ()))
    for name in request.options.test_subjects or ():
        if fold(name) not in map(fold, subjects) and not request.schema:
            raise InputError(
                f"There is no subject {name!r}.{nearest(name, subjects)} There are {listing(subjects)}."
            )
    testing = [each.source == len(sources) or fold(each.subject) in tested for each in source.recordings]
    own, tests = ([at for at, flag in enumerate(testing) if flag == wanted] for wanted in (False, True))
    if tests and not own:
        raise InputError("Every subject is a test subject, so none is left to train on. Name fewer.")
    made, held = _cut(source, own, "The data"), _cut(source, tests, "The test data") if tests else None
    recordings = [source.recordings[place] for place in own]

    if signal.beat_classes and (both := {subjects[at] for at in own} & {subjects[at] for at in tests}):
        notices.append(
            f"Warning: {listing(sorted(both))} is in the test data too, so scores will look too good."
        )
    if request.private:
        shared = signal.stride < signal.length
        notices += ["A record is one window, and windows overlap: a reading is in several records."] * shared
    elif idle := sorted(set(range(len(own))) - set(made.x.recordings.tolist())):
        notices.append(f"Warning: {listing(recordings[at].subject for at in idle)} gave no window.")
    if schema.task == "classify" and made.y is not None and signal.stride and not request.private:
        read = set().union(*(np.unique(each.labels) for each in recordings if each.labels is not None))
        if lost := [schema.classes[label] for label in sorted(read - set(np.unique(made.y))) if label >= 0]:
            notices.append(
                f"Warning: {listing(lost)} is the commonest label of no window. Use a shorter --window, or "
                "--negative, under which one reading marks a window."
            )
    timeline = Timeline(made.x, recordings, made.spans)
    by = [recording.group for recording in recordings if recording.group is not None]

    def facts() -> dict[str, Any]:
        found = source.facts()
        where = f"every {signal.stride:,}" if signal.stride else "around each beat"
        found["read_as"] += [
            counted(len(timeline.subjects[1]), "subject"),
            f"windows of {signal.length:,} readings at {signal.rate:.4g} a second, {where}",
        ]
        return found

    origins = np.array([recording.source for recording in recordings])[made.x.recordings]
    return Corpus(
        schema,
        made.x,
        made.y,
        np.bincount(origins, minlength=len(sources)).tolist(),
        source.fingerprints,
        test=(held.x, held.y) if held else None,
        groups=timeline.named(by) if by else None,
        facts=facts,
        timeline=timeline,
    )


def batches(data: Any, schema: Schema, options: ReadOptions, *, labelled: bool) -> Iterator[Batch]:
    """A row for each window: by subject, and then in the order of time."""
    request = Request(DataOptions(**dict(options)), schema=schema, needs_label=False)
    source = _open([data], None, request, labelled=labelled)
    made = _cut(source, range(len(source.recordings)), "The data")
    for notice in request.notices:
        if notice.startswith("Warning"):
            logging.getLogger("tierfed").warning("%s", notice)
    x, step = Scaled(made.x, schema), batch_rows(schema.shape)
    bounds = np.searchsorted(made.x.recordings, np.arange(len(source.recordings) + 1))
    for recording, first, stop in zip(source.recordings, bounds, bounds[1:], strict=False):
        for start in range(first, stop, step):
            rows = np.arange(start, min(start + step, stop))
            y = None if made.y is None else schema.scale_target(made.y[rows])
            yield Batch(x[rows], y, recording.keys(*made.spans[rows].T))
