"""Sources whose rows are arrays of one shape: images, IDX files and .npz files."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tierfed.core.arrays import Array
from tierfed.core.errors import InputError, nearest
from tierfed.data import binary
from tierfed.data.arrays import Pair, batch_rows
from tierfed.data.arrays import batches as pair_batches
from tierfed.data.corpus import Batch, Corpus, Request
from tierfed.data.images import Folder, decode, draft_shape, resized
from tierfed.data.labels import Labels, choose_task, class_numbers, classify
from tierfed.data.schema import Schema
from tierfed.data.sources import kind_of, path_of
from tierfed.data.transform import Scaled
from tierfed.data.words import fold, listing

Part = binary.Stored | Folder


@dataclass(frozen=True)
class _Opened:
    train: Part
    test: Part | None


def _open(source: Any, notices: list[str], *, split: bool = True) -> _Opened:
    path = path_of(source)
    assert isinstance(path, Path)
    if kind_of(path) == "array":
        return _Opened(*binary.read_npz(path))
    if stored := binary.read_idx(path):
        return _Opened(*stored)
    folder = Folder.scan(path, notices)
    return _Opened(*folder.split(notices)) if split else _Opened(folder, None)


def read(sources: Sequence[Any], test: Any, request: Request) -> Corpus:
    options, given, notices = request.options, request.schema, request.notices
    opened = [_open(source, notices) for source in sources]
    parts = [each.train for each in opened]
    for each in opened if test is None else [_open(test, notices)]:
        parts += [each.test] if each.test else [] if test is None else [each.train]
    parts = _without(parts, options.ignore)
    sites = len(sources)
    if request.anomaly:
        # The name of a lone folder labels nothing.
        names = {str(name) for part in parts if part.y is not None for name in np.unique(part.y)}
        has_labels = bool(given.negative if given else options.negative or len(names) > 1)
    elif has_labels := request.needs_label or all(part.y is not None for part in parts):
        parts = [part.with_labels(notices) for part in parts]

    kind = kind_of(sources[0])
    stored = [part for part in parts if isinstance(part, binary.Stored)]
    pixels = given.pixels if given else all(part.pixels for part in stored)
    if given:
        shape = given.shape
    elif stored:
        shape = stored[0].shaped().shape[1:]
        shape = (shape[0], options.image_size, options.image_size) if pixels and options.image_size else shape
    else:
        folders = [part for part in parts[:sites] if isinstance(part, Folder)]
        shape = draft_shape(folders, options.image_size, notices, private=request.private)
    schema = given or Schema(kind=kind, shape=shape, pixels=pixels, ignored_classes=options.ignore)
    xs = [_rows(part, schema)(slice(None)) for part in parts]
    if not (given or stored or request.private) and all((x[:, :1] == x).all() for x in xs[:sites]):
        # Grey pictures are often saved in colour formats.
        xs = [resized(x, (1, *shape[1:])) for x in xs]
        schema = schema.model_copy(update={"shape": xs[0].shape[1:]})
    ys: Sequence[Array] = []
    if has_labels:
        schema, ys = _encode_labels(parts, sites, schema, request)

    sizes = [len(x) for x in xs[:sites]]
    x = _stacked(xs[:sites])
    return Corpus(
        schema,
        x,
        _stacked(ys[:sites]) if ys else None,
        sizes,
        lambda: [each.train.fingerprint() for each in opened],
        test=(_stacked(xs[sites:]), _stacked(ys[sites:]) if ys else None) if xs[sites:] else None,
        facts=lambda: _facts(schema, x, sum(len(part) for part in parts[sites:]), options.ignore),
    )


def _stacked(arrays: Sequence[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _without(parts: list[Part], ignore: Sequence[str]) -> list[Part]:
    """`parts` less the rows of the classes that `ignore` names."""
    if not ignore:
        return parts
    labels = [Labels.of(part.name, np.full(len(part), "") if part.y is None else part.y) for part in parts]
    known = {fold(text): text for each in labels for text in each.texts if text}
    for name in ignore:
        if fold(name) not in known:
            raise InputError(
                f"--ignore names {name!r}, which is no class here.{nearest(name, known.values())} "
                f"The classes are {listing(known.values(), 20)}."
            )
    unwanted = set(map(fold, ignore))
    return [
        part.select(np.array([fold(text) not in unwanted for text in each.texts], bool)[each.codes])
        for part, each in zip(parts, labels, strict=True)
    ]


def _rows(part: Part, schema: Schema) -> Callable[[slice], Array]:
    """A function that gives encoded rows of `part`."""
    if isinstance(part, Folder):
        return lambda rows: decode(part, rows, schema.shape)
    x = part.shaped()
    if schema.pixels and part.pixels:
        return lambda rows: resized(x[rows], schema.shape)
    if x.shape[1:] != schema.shape or schema.pixels:
        wanted = f"{schema.shape}{' and type uint8' if schema.pixels else ''}"
        raise InputError(
            f"{part.name} has rows of shape {x.shape[1:]} and type {x.dtype}, where the model takes {wanted}. "
            "Save all arrays in the same way."
        )
    return lambda rows: np.where(np.isinf(x[rows]), np.nan, x[rows]) if x.dtype.kind == "f" else x[rows]


def _amounts(part: Part) -> Array:
    assert part.y is not None
    if part.y.dtype.kind not in "biuf":
        raise InputError(f"The labels of {part.name} are names, and a regression needs numbers. Use classes.")
    return part.y.astype(np.float64)


def _encode_labels(
    parts: Sequence[Part], sites: int, schema: Schema, request: Request
) -> tuple[Schema, Sequence[Array]]:
    values = [np.full(len(part), "") if part.y is None else part.y for part in parts]
    task = request.schema.task if request.schema else request.options.task
    numeric = schema.kind == "array" and all(y.dtype.kind in "biuf" for y in values)
    if numeric and not (request.schema or request.anomaly):
        task = choose_task([_amounts(part) for part in parts[:sites]], request.options, request.notices)
    if task == "regress":
        return schema.model_copy(update={"task": task}), [_amounts(part) for part in parts]
    labels = [Labels.of(part.name, y) for part, y in zip(parts, values, strict=True)]
    return classify(schema, labels[:sites], labels[sites:], request)


def _facts(schema: Schema, x: Array, tests: int, ignore: Sequence[str]) -> dict[str, Any]:
    shape = " x ".join(map(str, schema.shape))
    detail = (
        f"{shape}, {'grey' if schema.shape[0] == 1 else 'colour'}" if schema.pixels else f"{shape}, {x.dtype}"
    )
    column = {
        "name": "image" if schema.pixels else "x",
        "type": "image" if schema.pixels else "array",
        "missing": int(np.isnan(x).sum()) if x.dtype.kind == "f" else 0,
        "detail": detail,
    }
    return {
        "columns": [column],
        "left_out": [{"name": name, "why": "ignored"} for name in ignore],
        "read_as": [f"{tests:,} more rows are its test set"] if tests else [],
    }


def batches(source: Any, schema: Schema, *, labelled: bool) -> Iterator[Batch]:
    """Batches of a source's test set, if it has one. Every image of a folder gets a prediction, though."""
    opened = _open(source, [], split=labelled)
    part = opened.test or opened.train
    if schema.task == "anomaly":
        labelled = labelled and part.y is not None and bool(schema.negative or schema.kind == "tensor")
    if labelled and part.y is None:
        part.with_labels([])
    if schema.kind == "tensor" and isinstance(part, binary.Stored):
        y = np.empty(0) if part.y is None else part.y
        yield from pair_batches(Pair(part.x, y), schema, labelled=labelled)
        return
    targets = None
    if labelled and part.y is not None:
        regress = schema.task == "regress"
        targets = _amounts(part) if regress else class_numbers(Labels.of(part.name, part.y), schema)
    encoded, step = _rows(part, schema), batch_rows(schema.shape)
    for start in range(0, len(part), step):
        rows = slice(start, start + step)
        yield Batch(
            Scaled(encoded(rows), schema).whole(),
            None if targets is None else schema.scale_target(targets[rows]),
            {"file": part.files[rows]} if isinstance(part, Folder) else {},
        )
