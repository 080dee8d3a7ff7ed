"""Gives each row of a corpus its device, and its role: training, validation or held out."""

from collections.abc import Sequence

import numpy as np

from tierfed.core.arrays import Array, Ids
from tierfed.core.data_options import Partition
from tierfed.core.errors import InputError
from tierfed.data import fingerprint
from tierfed.data.corpus import Corpus, Request
from tierfed.data.fleet import Fleet, Inputs, Shards
from tierfed.data.labels import NO_LABEL, labelled
from tierfed.data.partition import HOLDOUT, TRAIN, VALIDATION, deal, narrow, set_aside, shuffled, sorted_by
from tierfed.data.schema import Schema
from tierfed.data.signals.holdout import UNUSED
from tierfed.data.sources import Source, device_names, numbered
from tierfed.data.words import counted, listing, number_text


def fleet_of(corpus: Corpus, sources: Sequence[Source], request: Request) -> Fleet:
    options, schema, timeline = request.options, corpus.schema, corpus.timeline
    y = np.full(corpus.x.shape[0], NO_LABEL if schema.negative else 0) if corpus.y is None else corpus.y
    tensors, unit = schema.kind == "tensor", "window" if timeline else "row"
    whole = tensors and not (options.holdout or options.validation or request.anomaly)
    if whole and len(corpus.sizes) > 1:  # Nothing is dealt, which spares a great fleet the memory for it.
        everything: Array = np.arange(len(y), dtype=np.int32 if len(y) < 2**31 else np.int64)
        held = Shards(corpus.x, y, everything, np.cumsum([0, *corpus.sizes]))
        return _fleet(_names(corpus, sources), held, None, None, corpus, request)
    if tensors or request.anomaly:
        rows = np.arange(len(y))
    else:
        rows = _labelled_rows(y, "The data", unit, request)
        if request.schema is None:
            _check_variety(y if len(rows) == len(y) else y[rows], schema)
    holdout = options.holdout if options.holdout is not None else 0 if tensors or corpus.test else 0.2
    validation, partition = options.validation or 0, Partition.parse(options.partition)

    shuffling, dealing, splitting = np.random.default_rng(options.seed).spawn(3)
    classes = narrow(np.maximum(y, 0)) if y.ndim == 1 and y.dtype.kind == "i" else None
    order = rows if request.private else shuffled(rows, partition, shuffling)
    order = order if classes is None else sorted_by(classes, order)
    source_of = np.repeat(narrow(np.arange(len(corpus.sizes))), corpus.sizes)
    lots = fingerprint.lots(corpus.x, y, source_of, options.seed) if request.private else None
    if len(corpus.sizes) > 1:
        owners, names = source_of, _names(corpus, sources)
    elif groups := _groups(corpus, request):
        owners, names = groups
    else:
        devices = options.devices or (1 if tensors else 3)
        if devices > len(rows):
            raise InputError(
                f"There are more devices ({devices:,}) than rows ({len(rows):,}). Lower --devices, or add rows."
            )
        if classes is None and partition.kind != "iid":
            raise InputError(
                f"{options.partition} deals rows by class, and this label has no class for each row. "
                "Use iid or by:COLUMN."
            )
        owners = deal(
            partition,
            devices,
            np.zeros(len(y), np.uint8) if classes is None else classes,
            order,
            dealing,
            lots,
        )
        names = numbered(devices)
    if timeline and schema.signal:
        # Classes often come one after another, and then the end of a recording would hold only the last.
        strata = classes if classes is not None and schema.signal.stride else np.zeros(len(y), np.uint8)
        shares = holdout, validation
        roles = timeline.roles(
            rows, strata.astype(np.int64), shares, options.holdout_by, options.seed, private=request.private
        )
    else:
        roles = set_aside(owners, order, holdout, validation, splitting, corpus.lots or lots)
    del order, classes
    if request.anomaly:
        y = _normal_only(y, roles, request)
    if (timeline or request.anomaly) and not request.private:
        owners, names = _without_idle(owners, names, roles, request.notices)

    def shards(role: int) -> Shards | None:
        own = np.flatnonzero(roles == role) if len(rows) == len(y) else rows[roles[rows] == role]
        offsets = np.concatenate([[0], np.cumsum(np.bincount(owners[own], minlength=len(names)))])
        return Shards(corpus.x, y, sorted_by(owners, own), offsets) if len(own) else None

    train = shards(TRAIN)
    if train is None:
        normal = "normal " * request.anomaly
        raise InputError(
            f"No {normal}{unit}s are left to train on. Lower --holdout and --validation, or add rows."
        )
    return _fleet(names, train, shards(VALIDATION), shards(HOLDOUT), corpus, request)


def _names(corpus: Corpus, sources: Sequence[Source]) -> list[str]:
    return device_names(sources) if len(sources) > 1 else numbered(len(corpus.sizes))


def _fleet(
    names: list[str],
    train: Shards,
    validation: Shards | None,
    holdout: Shards | None,
    corpus: Corpus,
    request: Request,
) -> Fleet:
    tensors, unit = corpus.schema.kind == "tensor", "window" if corpus.timeline else "row"
    if (idle := int((train.sizes == 0).sum())) and not request.private:
        request.notices.append(f"{idle:,} of the {len(names):,} devices have no rows to train on.")
    test = _test(*corpus.test, tensors, unit, request) if corpus.test else None
    return Fleet(names, train, validation, holdout, test)


def _groups(corpus: Corpus, request: Request) -> tuple[Ids, list[str]] | None:
    """Each row's device and the devices' names, where one source says who holds what."""
    options, groups = request.options, corpus.groups
    kind = Partition.parse(options.partition).kind
    if corpus.timeline and not groups and kind in ("iid", "by"):
        groups = subjects, names = corpus.timeline.subjects
        if kind == "iid" and len(names) < (options.devices or 2):
            return None
        if kind == "iid" and options.devices and options.devices < len(names):
            return subjects % options.devices, numbered(options.devices)
    if groups and options.devices not in (None, len(groups[1])):
        raise InputError(
            f"{options.partition} makes {counted(len(groups[1]), 'device')}, not {options.devices}. "
            "Leave `devices` out."
        )
    return groups


def _normal_only(y: Array, roles: Array, request: Request) -> Array:
    """An anomaly is never trained on. A row with no label is taken as normal, but is never scored."""
    unknown = y == NO_LABEL
    if unknown.any() and not request.private:
        request.notices.append(
            f"Rows with no label ({unknown.sum():,}) are trained on as normal, and not scored."
        )
    roles[np.where(roles == HOLDOUT, unknown, y > 0)] = UNUSED
    return (y > 0).astype(np.float32)


def _without_idle(
    owners: Array, names: list[str], roles: Array, notices: list[str]
) -> tuple[Array, list[str]]:
    """A holder that trains on nothing is no device. Another scores what it holds, so that no row goes unscored."""
    trains = np.bincount(owners[roles == TRAIN], minlength=len(names)) > 0
    if trains.all() or not trains.any():
        return owners, names
    idle = listing(names[device] for device in np.flatnonzero(~trains))
    notices.append(f"Not trained on, and so not among the devices: {idle}.")
    places = np.where(trains, trains.cumsum() - 1, (~trains).cumsum() % trains.sum())
    return places[owners], [name for name, kept in zip(names, trains, strict=True) if kept]


def _test(x: Inputs, y: Array | None, tensors: bool, unit: str, request: Request) -> Shards:
    if y is None or (request.anomaly and not labelled(y).any()):
        y = np.zeros(x.shape[0], np.int64)
    rows = np.arange(len(y)) if tensors else _labelled_rows(y, "The test data", unit, request)
    return Shards(x, (y > 0).astype(np.float32) if request.anomaly else y, rows, np.array([0, len(rows)]))


def _labelled_rows(y: Array, what: str, unit: str, request: Request) -> Ids:
    rows = np.flatnonzero(labelled(y))
    if not len(rows):
        raise InputError(
            f"{what} has no {unit}s with a label. Check the file, and that --label names the right column."
        )
    if len(rows) < len(y) and not request.private:
        request.notices.append(
            f"Warning: left out {counted(len(y) - len(rows), unit)} of {what.lower()} with no label."
        )
    return rows


def _check_variety(y: Array, schema: Schema) -> None:
    if y.min() == y.max():
        classify = schema.task == "classify"
        only = schema.classes[y[0]] if classify else number_text(float(y[0]))
        raise InputError(
            f"The label has only one {'class' if classify else 'value'}, {only!r}, so there is nothing to learn. "
            f"Add rows with another, or {'change --negative' if schema.negative else 'choose another label'}."
        )
