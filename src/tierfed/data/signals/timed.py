"""Recordings from tables with a time column, and from arrays."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from tierfed.core.arrays import Floats, Ids
from tierfed.core.data_options import SECONDS, Partition
from tierfed.core.errors import InputError
from tierfed.data import binary
from tierfed.data.corpus import Request
from tierfed.data.schema import Column, Schema, Signal
from tierfed.data.signals import grid
from tierfed.data.signals.cutting import Recording, Source, sizes
from tierfed.data.signals.stored import framed
from tierfed.data.sources import device_names, kind_of, path_of
from tierfed.data.tables import dates, draft, sites
from tierfed.data.tables.cells import Cells
from tierfed.data.tables.gather import Slot
from tierfed.data.tables.reader import Reading, groups_of
from tierfed.data.words import counted, listing, name_key

_UNIT = r" ?[\[( ](ns|us|ms|s|min|h|d)[\])]?"
_TIME_NAMES = re.compile(rf"(t|ts|time|time ?stamp|date ?time|date|seconds|elapsed)({_UNIT})?")
_SUBJECT_NAMES = re.compile(
    r"(patient|person|subject|participant|user|machine|device|asset|unit|engine|station|record|recording|series)"
    r"( ?(id|name|no|nr|number))?|(sensor )?id"
)
_EPOCHS = {"ns": 1e17, "us": 1e14, "ms": 1e11}  # Counts since 1970 are at least this large.
_WINDOW = "64"

Clock = Callable[[Floats], Any]  # Writes seconds as the table does.


def read(sources: Sequence[Any], test: Any, request: Request, *, labelled: bool) -> Source:
    options = request.options
    if options.annotator or options.beat_classes:
        raise InputError("annotator and beat_classes are for WFDB records. Leave them out.")
    names = [*device_names(sources), *["test"] * (test is not None)]
    if kind_of(sources[0]) == "array":
        return _arrays([*sources, *[test] * (test is not None)], len(sources), names, request, labelled)
    if not (request.schema or options.window or options.time_column):
        raise InputError(
            "These options are for signals. To read a table as one, give --window or --time-column."
        )
    return _tables(sources, test, names, request, labelled)


def _arrays(every: Sequence[Any], count: int, names: list[str], request: Request, labelled: bool) -> Source:
    options, given, paths = request.options, request.schema, [Path(path_of(source) or "") for source in every]
    rate = given.signal.rate if given and given.signal else options.sample_rate or 1
    parts = [framed(path, rate) for path in paths]
    frames, first = [part.frame for part in parts], parts[0]
    label = "y" if any("y" in frame.columns for frame in frames) else None
    if not label and request.needs_label and not request.anomaly:
        raise InputError(f"{paths[0]} has no labels. Add an array y, or use --task anomaly.")
    chosen = {"label": label} | {f"{n}_column": n for n in ("time", "subject") if n in first.frame.columns}
    options = options.model_copy(update=chosen | {"window": options.window or str(first.length or _WINDOW)})
    test = frames[count] if len(frames) > count else None
    source = _tables(frames[:count], test, names, replace(request, options=options), labelled)
    recordings = [
        replace(each, keys=partial(_row_keys, parts[each.source].period / rate))
        if parts[each.source].length
        else each
        for each in source.recordings
    ]
    return replace(
        source, recordings=recordings, fingerprints=lambda: list(map(binary.identity, paths[:count]))
    )


def _row_keys(period: float, starts: Floats, ends: Floats) -> dict[str, Any]:
    return {"row": (ends // period).astype(np.int64).tolist()}


def _tables(sources: Sequence[Any], test: Any, names: list[str], request: Request, labelled: bool) -> Source:
    options, given, notices = request.options, request.schema, request.notices
    inner = given and given.model_copy(update={"kind": "table", "signal": None})
    plain = options.model_copy(update={"partition": "iid"})
    reading = Reading(sources, test, replace(request, options=plain, schema=inner), labelled=labelled)
    by = Partition.parse(options.partition).column
    by = by and sites.resolve(by, "--partition", reading.names, reading.tables[0])
    time, subject = (
        (given.signal.time, given.signal.subject) if given and given.signal else _choose(reading, by)
    )
    if options.channels and not given:
        wanted = sites.resolve_all(options.channels, "--channels", reading.names, reading.tables[0])
        reading.reserved |= dict.fromkeys(set(reading.names.values()) - wanted, "ignored")
    beside = [(by, "names the devices"), (subject, "names the subjects"), (time, "the time")]
    reading.reserved |= {name: why for name, why in beside if name}
    reading.beside = [Slot(name, text=name != time) for name in dict.fromkeys((time, subject, by)) if name]
    corpus = reading.corpus()

    schema = corpus.schema
    kept = [at for at, column in enumerate(schema.columns) if column.type in ("number", "flag")]
    others = [column.name for at, column in enumerate(schema.columns) if at not in kept]
    if not kept:
        raise InputError("A signal needs a column of numbers besides its time and its label. Add one.")
    if others:
        notices.append(f"Left out {listing(others)}: a channel must hold numbers.")
    parts = [
        (np.asarray(corpus.x)[a:b], None if corpus.y is None else corpus.y[a:b])
        for a, b in pairwise(np.cumsum([0, *corpus.sizes]))
    ]
    parts += [(np.asarray(corpus.test[0]), corpus.test[1])] if corpus.test else []
    recordings: list[Recording] = []
    for number, (x, y) in enumerate(parts):
        table = [*reading.tables, *reading.tests][number]
        cells = {name: each[number] for name, each in reading.besides.items() if table.find(name)}
        if time and time not in cells:
            raise InputError(f"{table.source} lacks the time column {time!r}. Add or rename it.")
        rate = given.signal.rate if given and given.signal else options.sample_rate or 1
        times, clock = (
            _times(cells[time], notices) if time else (np.arange(len(x)) / rate, partial(_rows, rate))
        )
        if (untimed := int(np.isnan(times).sum())) and not request.private:
            notices.append(f"Warning: left out {counted(untimed, 'row')} of {table.source} with no time.")
        one = np.zeros(len(x), np.int64), [names[number]]
        (whose, subjects), (where, groups) = (
            groups_of(cells[n]) if n in cells else one for n in (subject, by)
        )
        owners = whose * len(groups) + where
        order = np.lexsort((times, owners))
        order = order[~np.isnan(times[order])]
        for rows in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1) if len(order) else []:
            name = subjects[whose[rows[0]]]
            own = times[rows] if time else np.arange(len(rows)) / rate
            keys = partial(_keys, {subject: name} if subject in cells else {}, clock)
            group = groups[where[rows[0]]] if by else None
            lots = table.lots and partial(_lots_of, table.lots, rows)
            values, labels = x[rows[:, None], kept], None if y is None else y[rows]
            recordings.append(Recording(number, name, own, values, own, labels, keys, group, lots))

    if given:
        schema = given
    else:
        signal = _draft([each for each in recordings if each.source < len(sources)], request, time, subject)
        columns = tuple(schema.columns[at].model_copy(update={"flagged": False}) for at in kept)
        shape = (len(kept), signal.length)
        schema = schema.model_copy(
            update={"kind": "signal", "signal": signal, "columns": columns, "shape": shape, "keys": ()}
        )
    _check_repeats(recordings, schema, request)

    def facts() -> dict[str, Any]:
        found = corpus.facts()
        found["left_out"] += [{"name": name, "why": "a channel must hold numbers"} for name in others]
        return found | {"columns": [column for column in found["columns"] if column["name"] not in others]}

    return Source(schema, recordings, reading.identities, facts)


def _choose(reading: Reading, by: str | None) -> tuple[str | None, str | None]:
    """The columns of the time and of the subjects: as given, or else by their names."""
    options, first, notices = reading.options, reading.tables[0], reading.request.notices
    taken = {name_key(name) for name in (options.label or "", *options.ignore, *(options.channels or ()))}
    free = [name for name in first.names if name_key(name) not in taken]
    time: str | None
    if options.time_column:
        time = sites.resolve(options.time_column, "--time-column", reading.names, first)
    else:
        named = [name for name in free if _TIME_NAMES.fullmatch(name_key(name))]
        samples = (Cells.of(first, first.sample[name], range(first.sample.height)) for name in free)
        found = named or [cells.name for cells in samples if draft.infer_type([cells])[0] == "date"]
        if len(found) > 1:
            raise InputError(f"The time could be any of {listing(found)}. Say which with --time-column.")
        time = found[0] if found else None
        notices.append(
            f"The time is taken from {time!r}."
            if time
            else "There is no time column, so rows are taken as evenly spaced. --time-column names one."
        )
    if options.subject_column:
        return time, sites.resolve(options.subject_column, "--subject-column", reading.names, first)
    for name in free:
        if (
            _SUBJECT_NAMES.fullmatch(name_key(name))
            and 4 * first.sample[name].n_unique() <= first.sample.height
        ):
            notices.append(f"Each value of {name!r} is taken as one subject. --subject-column names another.")
            return time, name
    return time, by


def _times(cells: Cells, notices: list[str]) -> tuple[Floats, Clock]:
    kind, unit = draft.infer_type([cells])
    if kind == "date":
        return cells.encoded(Column(name=cells.name, type="date")), _dates
    times = cells.numbers(unit, ". A time is a date or a number")
    if unit not in SECONDS:
        stated = re.search(rf"{_UNIT}$", name_key(cells.name))
        if not stated and dates.may_be_serials([times]):
            if "stamp" in name_key(cells.name):
                return dates.from_serials(times), _dates
            notices.append(
                f"Warning: {cells.name!r} is read as seconds. If it holds a spreadsheet's dates, name it 'date'."
            )
        largest = np.fmax.reduce(times, initial=0)
        unit = (
            stated[1] if stated else next((name for name, least in _EPOCHS.items() if largest > least), "s")
        )
    return times * SECONDS[unit], lambda seconds: (seconds / SECONDS[unit]).round(6)


def _dates(seconds: Floats) -> Any:
    moments = np.round(seconds * 1e6).astype("datetime64[us]")
    return np.datetime_as_string(moments, "auto" if (seconds % 1).any() else "s")


def _rows(rate: float, seconds: Floats) -> Ids:
    return np.round(seconds * rate).astype(np.int64) + 1


def _keys(subject: dict[str, str], clock: Clock, starts: Floats, ends: Floats) -> dict[str, Any]:
    own = {column: [name] * len(starts) for column, name in subject.items()}
    return own | {"window_start": clock(starts).tolist(), "window_end": clock(ends).tolist()}


def _lots_of(lots: Callable[[int], Floats], rows: Ids, purpose: int) -> Floats:
    return lots(purpose)[rows]


def _draft(
    recordings: Sequence[Recording], request: Request, time: str | None, subject: str | None
) -> Signal:
    options = request.options
    steps = sorted(step for each in recordings if (step := grid.usual_step(each.times)))
    if not steps:
        raise InputError(
            "No subject has readings at two different times. Check --time-column and --subject-column."
        )
    if not (time or options.sample_rate) and not f"{options.window or 0}{options.stride or 0}".isdigit():
        raise InputError("A window in units of time needs --time-column or --sample-rate. Give one.")
    rate = options.sample_rate or grid.tidy_rate(steps[len(steps) // 2])
    if steps[-1] > 1.2 * steps[0] and not request.private:
        request.notices.append(
            f"Subjects have from {1 / steps[-1]:.4g} to {1 / steps[0]:.4g} readings a second. All are resampled "
            f"to {rate:.4g}."
        )
    length, stride = sizes(options, rate, _WINDOW, private=request.private)
    averaged = options.sample_rate is not None
    return Signal(rate=rate, length=length, stride=stride, time=time, subject=subject, averaged=averaged)


def _check_repeats(recordings: Sequence[Recording], schema: Schema, request: Request) -> None:
    """A few repeated times are averaged. Many mean that the readings of several subjects are mixed."""
    assert schema.signal
    total = 0
    for each in recordings:
        again = np.flatnonzero(np.diff(each.times) == 0)
        clashes = int((np.abs(each.values[again] - each.values[again + 1]) > 0).any(axis=1).sum())
        total += clashes
        if 4 * clashes > len(each.times) and not schema.signal.averaged:
            raise InputError(
                f"Many readings of {each.subject!r} share their time with a different one. If they come from several "
                f"people or machines, give the column that names them, as --subject-column in training. "
                "To average them, train with --sample-rate."
            )
    if total and not request.private:
        request.notices.append(f"Averaged {counted(total, 'reading')} with another at the same time.")
