"""Recordings from WFDB records and their beat annotations: one record, a folder or an archive."""

import hashlib
import tarfile
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tierfed.core.arrays import Array, Floats
from tierfed.core.data_options import Partition
from tierfed.core.errors import InputError, nearest
from tierfed.core.extras import needed
from tierfed.data.corpus import Request
from tierfed.data.labels import Labels, as_anomaly, classify
from tierfed.data.schema import Column, Schema, Signal
from tierfed.data.signals import grid
from tierfed.data.signals.cutting import CONTEXT, Recording, Source, sizes
from tierfed.data.sources import check_archive, check_unpacked, header_of, path_of, reading, unique
from tierfed.data.words import fold, listing, natural

# The grouping of ANSI/AAMI EC57. Any symbol that is not here marks no beat.
AAMI = {"N": "NLRBejn", "S": "AaJS", "V": "VEr", "F": "F", "Q": "/fQ?"}
_CLASS_OF = {symbol: name for name, symbols in AAMI.items() for symbol in symbols}
_VOLTS = {"v": 1.0, "mv": 1e-3, "uv": 1e-6, "nv": 1e-9}
_BEAT_RATE = 128.0  # Enough for the shape of a beat.
_MOST_FILES = 200_000
# The library reports a damaged file with whatever its parser trips over.
_DAMAGE = (Exception,)


@dataclass(frozen=True)
class _Record:
    source: int
    name: str
    rate: float
    leads: dict[str, tuple[str, str, Floats]]  # By folded name: its own name, its unit and its readings.
    length: int
    beats: tuple[Array, Array] | None  # Their seconds and symbols.


def read(sources: Sequence[Any], test: Any, request: Request, *, labelled: bool) -> Source:
    options, given = request.options, request.schema
    if options.label or options.time_column or options.subject_column or options.task == "regress":
        raise InputError(
            "A WFDB record is one subject, with its own times, and its beats are classes. Leave out label, "
            "time_column, subject_column and task regress."
        )
    if (by := Partition.parse(options.partition).column) and fold(by) not in ("record", "subject"):
        raise InputError(f"WFDB records have no column {by!r}. Use by:record, or leave out partition.")
    annotator = given.signal.annotator if given and given.signal else options.annotator or "atr"
    every = [*sources, *[test] * (test is not None)]
    records = [
        record for number, source in enumerate(every) for record in _records(number, source, annotator)
    ]
    trained = [record for record in records if record.source < len(sources)]
    tested = set(map(fold, options.test_subjects or ()))
    schema = given or _draft(
        [r for r in trained if fold(r.name) not in tested] or trained, annotator, request
    )
    assert schema.signal
    if schema.signal.relative and _hides_records(request):
        raise InputError(
            "This schema takes each beat relative to its subject's typical one, so one beat would show in every "
            "record. Use privacy_unit device, or draft the schema in this private job, from a sample."
        )

    bare = [record.name for record in records if record.beats is None]
    if bare and labelled and (request.needs_label or given) and not request.anomaly:
        raise InputError(
            f"There is no .{annotator} file for {listing(bare)}. Add the annotations, name their suffix with "
            "--annotator, or use --task anomaly."
        )
    ys: Sequence[Array | None] = [None] * len(records)
    if labelled and len(bare) < len(records) and not (given and request.anomaly and not given.negative):
        schema, ys = _labels(records, len(trained), schema, request)
    recordings = [_recording(record, y, schema, request) for record, y in zip(records, ys, strict=True)]
    prints = [_fingerprint([r for r in records if r.source == number]) for number in range(len(sources))]
    return Source(schema, recordings, prints.copy, partial(_facts, schema, trained, recordings))


def _hides_records(request: Request) -> bool:
    return request.private and getattr(request.options, "privacy_unit", None) != "device"


@contextmanager
def _headers(path: Path) -> Iterator[list[Path]]:
    if header := header_of(path):
        yield [header]
    elif path.is_dir():
        yield _found(path)
    else:
        with tempfile.TemporaryDirectory() as folder:
            with reading(path, tarfile.TarError, RuntimeError):
                _unpack(path, folder)
            yield _found(Path(folder))


def _found(folder: Path) -> list[Path]:
    shown = (p for p in folder.rglob("*.hea") if not any(n[0] == "." for n in p.relative_to(folder).parts))
    return sorted(shown, key=lambda path: natural(str(path.relative_to(folder))))


def _unpack(path: Path, folder: str) -> None:
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            check_archive(path, archive)
            archive.extractall(folder)
        return
    with tarfile.open(path) as tar:
        size = 0
        for count, member in enumerate(tar):
            check_unpacked(path, size := size + member.size)
            if count > _MOST_FILES:
                raise InputError(f"{path} holds over {_MOST_FILES:,} files. Split it.")
            if member.isfile():
                tar.extract(member, folder, set_attrs=False, filter="data")


def _records(number: int, source: Any, annotator: str) -> list[_Record]:
    with needed("wfdb"):
        import wfdb
    path = path_of(source)
    assert path
    with _headers(path) as found:
        headers = {}
        for file in found:
            if "::" in str(file.absolute()):  # The library would take it for a chain of URLs.
                raise InputError(f"The path of {file.name} in {path} has '::' in it. Rename it.")
            with reading(f"{file.name} in {path}", *_DAMAGE):
                headers[file] = wfdb.read_header(file.absolute())
        # The segments of a long record have headers of their own.
        parts = {
            file.parent / f"{part.name}.hea"
            for file, h in headers.items()
            for part in getattr(h, "segments", ())
        }
        whole = [file for file in found if file not in parts]
        grid.check_size(sum((headers[f].n_frames or 0) * headers[f].n_signals for f in whole), str(path))
        records = []
        for file, name in zip(whole, unique([file.stem for file in whole]), strict=True):
            with reading(f"record {name} in {path}", *_DAMAGE):
                records.append(_record(wfdb, number, name, file, annotator))
    if not records:
        raise InputError(f"{path} holds no WFDB record. Give the .hea files with their signal files.")
    return records


def _record(wfdb: Any, number: int, name: str, header: Path, annotator: str) -> _Record:
    stem = str(header.absolute().with_suffix(""))
    record = wfdb.read_record(stem, layout="uniform", resolution=32).to_legacy_record()
    if record.p_signal is None or len(record.p_signal) < 2 or not record.fs > 0:
        raise ValueError("it holds no signal")
    names = unique([lead or f"signal{at}" for at, lead in enumerate(record.sig_name, 1)], fold)
    leads = {
        fold(lead): (lead, unit or "", values)
        for lead, unit, values in zip(names, record.units, record.p_signal.T, strict=True)
    }
    length, beats = len(record.p_signal), None
    if header.with_suffix(f".{annotator}").is_file():
        marks = wfdb.read_annotations(stem, annotator=annotator)
        seconds, symbols = marks.sample / (marks.fs or record.fs), np.array(marks.symbol, str)
        kept = np.flatnonzero(
            np.isin(symbols, list(_CLASS_OF)) & (seconds >= 0) & (seconds * record.fs < length)
        )
        kept = kept[np.argsort(seconds[kept], kind="stable")]
        beats = seconds[kept], symbols[kept]
    return _Record(number, name, float(record.fs), leads, length, beats)


def _draft(records: Sequence[_Record], annotator: str, request: Request) -> Schema:
    options = request.options
    holders = Counter(key for record in records for key in record.leads)
    spelled = {key: lead[:2] for record in reversed(records) for key, lead in record.leads.items()}
    names = [name for name, _ in spelled.values()]
    symbols = options.beat_classes == "symbols"
    classes = {fold(name) for name in (_CLASS_OF if symbols else AAMI)}
    for name in [*(options.channels or ()), *(name for name in options.ignore if fold(name) not in classes)]:
        if fold(name) not in holders:
            raise InputError(
                f"No record has a lead {name!r}.{nearest(name, names)} They have {listing(names, 20)}."
            )
    beats = not options.stride and any(record.beats for record in records)
    free = [key for key in holders if key not in map(fold, options.ignore)]
    shared = [key for key in free if holders[key] == len(records)]
    # A second lead differs so much between people that beats are told apart better without it.
    wanted = set(map(fold, options.channels or ())) or set(shared[:1] if beats else shared)
    if not wanted and request.needs_label:
        raise InputError(f"The records share no lead. Choose among {listing(names, 20)} with --channels.")
    leads = [spelled[key] for key in sorted(wanted or holders, key=natural)]
    if not options.channels and wanted and (rest := [spelled[key][0] for key in free if key not in wanted]):
        used = listing(name for name, _ in leads)
        request.notices.append(f"Reading {used}, which every record has. --channels can add {listing(rest)}.")

    slowest = min(record.rate for record in records)
    rate = options.sample_rate or (min(slowest, _BEAT_RATE) if beats else slowest)
    length, stride = sizes(options, rate, "1s" if beats else "256", private=request.private)
    grouping = options.beat_classes or "aami"
    signal = Signal(rate=rate, length=length, stride=stride, annotator=annotator, beat_classes=grouping)
    if beats:
        signal = signal.model_copy(update={"stride": 0, "relative": not _hides_records(request)})
    return Schema(
        kind="signal",
        signal=signal,
        columns=tuple(Column(name=name, type="number", unit=unit) for name, unit in leads),
        shape=(len(leads) + len(CONTEXT) * beats, length),
        ignored_classes=tuple(name for name in options.ignore if fold(name) not in holders),
    )


def _labels(
    records: Sequence[_Record], trained: int, schema: Schema, request: Request
) -> tuple[Schema, Sequence[Array]]:
    options = request.options
    # Labels match whatever their case, so the symbols that differ only by it are spelled out.
    names = (
        _CLASS_OF if schema.standard_classes else {s: f"{s} (small)" if s.islower() else s for s in _CLASS_OF}
    )
    parts = [
        Labels.of(f"Record {r.name}", np.array([names[s] for s in (r.beats[1] if r.beats else ())], str))
        for r in records
    ]
    if request.anomaly and not (request.schema or options.negative):
        schema = as_anomaly(schema).model_copy(update={"negative": ("N",)})
    elif schema.standard_classes and not (request.schema or options.negative):
        left_out = set(map(fold, schema.ignored_classes))
        schema = schema.model_copy(
            update={"classes": tuple(name for name in AAMI if fold(name) not in left_out)}
        )
    # Most people lack some kind of beat, so that is no news.
    quiet = Request(options, True, schema if schema.classes else None, request.needs_label, request.notices)
    return classify(schema, parts[:trained], parts[trained:], quiet)


def _recording(record: _Record, labels: Array | None, schema: Schema, request: Request) -> Recording:
    assert schema.signal
    values = np.full((record.length, len(schema.columns)), np.nan, np.float32)
    absent = [column.name for column in schema.columns if fold(column.name) not in record.leads]
    if len(absent) == len(schema.columns) and (request.needs_label or request.schema):
        raise InputError(
            f"Record {record.name} has the leads {listing(lead[0] for lead in record.leads.values())}, and the "
            f"model reads {listing(absent)}. Rename its leads in its header, or leave it out."
        )
    if absent:
        request.notices.append(
            f"Warning: record {record.name} lacks {listing(absent)}; read as missing there."
        )
    for at, column in enumerate(schema.columns):
        if column.name not in absent:
            _, unit, readings = record.leads[fold(column.name)]
            values[:, at] = readings * _factor(unit, column, record.name)
    marks = record.beats[0] if record.beats else np.zeros(0)
    if record.beats is None and not schema.signal.stride:
        marks = _detected(values, record)
        labels = None
    keys = partial(_keys, record, schema.signal)
    return Recording(
        record.source, record.name, np.arange(record.length) / record.rate, values, marks, labels, keys
    )


def _factor(unit: str, column: Column, record: str) -> float:
    own, wanted = fold(unit), fold(column.unit)
    if own == wanted:
        return 1.0
    if own in _VOLTS and wanted in _VOLTS:
        return _VOLTS[own] / _VOLTS[wanted]
    raise InputError(
        f"Record {record} has {column.name} in {unit!r}, and the others in {column.unit!r}. Convert it."
    )


def _detected(values: Floats, record: _Record) -> Floats:
    """The times of the beats in a record that has no annotations, from its first lead."""
    from wfdb.processing import xqrs_detect

    lead = values[:, np.isnan(values).mean(axis=0).argmin()].astype(np.float64)
    with reading(f"the beats of record {record.name}", *_DAMAGE):
        samples = xqrs_detect(np.nan_to_num(lead), record.rate, verbose=False)
    return np.array(samples / record.rate, np.float64)


def _keys(record: _Record, signal: Signal, starts: Floats, ends: Floats) -> dict[str, Any]:
    own = {"record": [record.name] * len(starts)}
    if signal.stride:
        return own | {"window_start": starts.round(6).tolist(), "window_end": ends.round(6).tolist()}
    seconds = starts + signal.length // 2 / signal.rate
    samples = np.round(seconds * record.rate).astype(np.int64)
    return own | {"sample": samples.tolist(), "seconds": seconds.round(3).tolist()}


def _fingerprint(records: Sequence[_Record]) -> str:
    """Of the readings alone, so that new names, annotations or options leave it one data set."""
    leads = (values for record in records for _, _, values in record.leads.values())
    digests = sorted(hashlib.sha256(values.tobytes()).digest() for values in leads)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:32]


def _facts(schema: Schema, records: Sequence[_Record], recordings: Sequence[Recording]) -> dict[str, Any]:
    columns = []
    for at, column in enumerate(schema.columns):
        values = np.concatenate([recording.values[:, at] for recording in recordings])
        detail = f"{np.fmin.reduce(values):g} to {np.fmax.reduce(values):g} {column.unit}".strip()
        columns.append(
            {"name": column.name, "type": "lead", "missing": int(np.isnan(values).sum()), "detail": detail}
        )
    used = {fold(column.name) for column in schema.columns}
    unused = {lead[0] for record in records for key, lead in record.leads.items() if key not in used}
    return {
        "columns": columns,
        "left_out": [{"name": name, "why": "not among the channels"} for name in sorted(unused)],
        "read_as": [f"WFDB at {', '.join(f'{rate:g}' for rate in sorted({r.rate for r in records}))} Hz"],
    }
