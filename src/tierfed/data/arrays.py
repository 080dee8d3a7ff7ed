"""Inputs and labels that are already in memory. They reach the model as they are."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tierfed.core.arrays import Array, Ids
from tierfed.core.errors import InputError
from tierfed.data import fingerprint
from tierfed.data.corpus import Batch, Corpus, Request
from tierfed.data.fleet import Inputs
from tierfed.data.schema import Schema

_MAX_CLASSES = 1_000_000
_HASHED_LAZY_ROWS = 16


@dataclass(slots=True)  # Not frozen, which would triple the time to make a million.
class Pair:
    """One device's inputs and labels. `x` may make its rows only when they are asked for."""

    x: Inputs
    y: Array
    sizes: Ids | None = None  # Where it holds many devices' rows, one device after another.


class Chained:
    """Several inputs as one, without copying any."""

    def __init__(self, parts: Sequence[Inputs]) -> None:
        self.parts = parts
        self.offsets = np.cumsum([0, *(part.shape[0] for part in parts)])
        self.shape = (int(self.offsets[-1]), *parts[0].shape[1:])

    def __getitem__(self, rows: Ids, /) -> Array:
        flat = np.ravel(rows)
        owners = np.searchsorted(self.offsets, flat, side="right") - 1
        order = np.argsort(owners, kind="stable")
        runs = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1) if len(flat) else []
        pieces = [self.parts[owners[run[0]]][flat[run] - self.offsets[owners[run[0]]]] for run in runs]
        found = np.concatenate(pieces)[np.argsort(order)] if pieces else self.parts[0][flat]
        return found.reshape(*np.shape(rows), *self.shape[1:])


def joined(parts: Sequence[Inputs]) -> Inputs:
    if len(parts) == 1:
        return parts[0]
    arrays = [part for part in parts if type(part) is np.ndarray]
    return np.concatenate(arrays) if len(arrays) == len(parts) else Chained(parts)


def read(pairs: Sequence[Pair], test: Pair | None, request: Request) -> Corpus:
    options = request.options
    if options.negative or options.ignore:
        raise InputError(
            "`negative` and `ignore` apply to files and data frames. Change the tensors instead."
        )
    if (sizes := pairs[0].sizes) is not None and (
        options.devices not in (None, len(sizes)) or options.partition != "iid"
    ):
        raise InputError("OnDemand says which device holds what. Leave out devices and partition.")
    # An empty pair has no say in shapes or types.
    filled = [pair for pair in pairs if len(pair.y)]
    if not filled:
        raise InputError("No device has any rows. Give at least one (x, y) pair that is not empty.")
    # Pairs of the same shapes pass or fail together, and a great fleet has few shapes.
    firsts: dict[object, int] = {}
    for number, pair in enumerate(pairs):
        firsts.setdefault((pair.x.shape, pair.y.shape), number)
    for number in firsts.values():
        _check(pairs[number], filled[0], f"Device {number + 1}")
    if test is not None:
        _check(test, filled[0], "The test data")
        if not len(test.y):
            raise InputError("The test data has no rows. Give some, or leave `test` out.")

    task = request.schema.task if request.schema else options.task
    y = _targets(np.concatenate([pair.y for pair in filled]) if len(filled) > 1 else filled[0].y, task)
    test_y = y[:0] if test is None else _targets(test.y, task)
    schema = Schema(kind="tensor", shape=tuple(filled[0].x.shape[1:]))
    if y.dtype.kind == "f" and task != "classify":
        schema = schema.model_copy(update={"task": "regress", "targets": math.prod(y.shape[1:])})
    else:
        count = y.shape[-1] if y.dtype.kind == "f" else int(max(y.max(), test_y.max(initial=1))) + 1
        if count > _MAX_CLASSES:
            raise InputError(
                f"The integer labels reach {count - 1:,}, too many classes. Number the classes from 0, or "
                "make the labels floats for a regression."
            )
        schema = schema.model_copy(update={"classes": tuple(map(str, range(count)))})
    if given := request.schema:
        _check_shape(schema.shape, given)
        if schema.outputs > given.outputs:
            raise InputError(
                f"The labels need {schema.outputs} outputs, and the earlier run's model has {given.outputs}. "
                "Train a new model."
            )
    return Corpus(
        given or schema,
        joined([pair.x for pair in filled]),
        y,
        [len(pair.y) for pair in pairs] if pairs[0].sizes is None else pairs[0].sizes.tolist(),
        lambda: [_fingerprint(pair) for pair in pairs],
        test=None if test is None else (test.x, test_y),
    )


def _check(pair: Pair, first: Pair, who: str) -> None:
    if not pair.x.shape or pair.x.shape[0] != len(pair.y):
        raise InputError(f"{who} has x of shape {pair.x.shape} but {len(pair.y)} labels. Give one a row.")
    if len(pair.y) and (pair.x.shape[1:], pair.y.shape[1:]) != (first.x.shape[1:], first.y.shape[1:]):
        raise InputError(
            f"{who} has rows of shape {pair.x.shape[1:]} and labels of shape {pair.y.shape[1:]}, where the "
            f"first has {first.x.shape[1:]} and {first.y.shape[1:]}. One model needs the same shapes from all."
        )


def _check_shape(shape: tuple[int, ...], schema: Schema) -> None:
    if shape != schema.input_shape:
        raise InputError(
            f"The rows have shape {shape}, but the model takes {schema.input_shape}. Reshape them."
        )


def _targets(y: Array, task: str) -> Array:
    if y.dtype.kind not in "biuf":
        raise InputError(f"Labels beside tensors must be numbers, not {y.dtype}. Number the classes from 0.")
    if y.dtype.kind != "f":
        return y.astype(np.float32 if task == "regress" else np.int64, copy=False)
    if task == "classify" and y.ndim == 1:
        if not np.isfinite(y).all() or (y != np.round(y)).any():
            raise InputError("task=classify needs whole-number labels. Round them, or use task=regress.")
        return y.astype(np.int64)
    return y


def _fingerprint(pair: Pair) -> str:
    if isinstance(pair.x, np.ndarray):
        return fingerprint.ordered([pair.y, pair.x])
    step = max(1, len(pair.y) // _HASHED_LAZY_ROWS)
    once, again = (
        fingerprint.ordered([pair.y, *fingerprint.blocks(pair.x, 0, len(pair.y), step=step)])
        for _ in range(2)
    )
    # Rows that are augmented at random would make the same data look new each time.
    return once if once == again else fingerprint.ordered([pair.y, np.array(pair.x.shape)])


def batch_rows(shape: tuple[int, ...]) -> int:
    """How many rows of `shape` make a batch of modest size."""
    return max(1, min(16_384, (1 << 20) // max(1, math.prod(shape))))


def batches(pair: Pair, schema: Schema, *, labelled: bool) -> Iterator[Batch]:
    if labelled:
        _check(pair, pair, "The data")
    _check_shape(tuple(pair.x.shape[1:]), schema)
    step = batch_rows(schema.input_shape)
    for start in range(0, pair.x.shape[0], step):
        rows = np.arange(start, min(start + step, pair.x.shape[0]))
        yield Batch(pair.x[rows], _targets(pair.y[rows], schema.task) if labelled else None, {})
