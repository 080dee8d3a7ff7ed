"""Runs a model over rows to mark it. Needs no PyTorch."""

from collections.abc import Iterator
from typing import Protocol, Self

import numpy as np

from tierfed.core.arrays import Array, Flags, Floats, Ids
from tierfed.core.marking import Marking
from tierfed.data.fleet import Inputs, Shards
from tierfed.data.labels import UNSEEN

_VALUES = 2**17  # Input values in a piece: small enough for a CNN's activations to stay near the cache.


class Predictor(Protocol):
    def load(self, weights: Floats) -> Self: ...

    def outputs_and_loss(self, x: Array, y: Array) -> tuple[Floats | None, float, int]:
        """Outputs, where they are one tensor; the summed loss; and the rows in that sum."""


def pieces(x: Inputs, rows: Ids) -> Iterator[Ids]:
    size = min(max(_VALUES // int(np.prod(x.shape[1:])), 8), 4096)
    return (rows[start : start + size] for start in range(0, len(rows), size))


def with_loss(y: Array, outputs: int | None, *, custom: bool) -> Flags:
    """Which rows have a loss, given a row's count of `outputs`. A class that training never saw has none."""
    if outputs is None or y.ndim != 1 or y.dtype.kind == "f":
        return np.ones(len(y), bool)
    known: Flags = y != UNSEEN if custom else (y >= 0) & (y < max(outputs, 2))
    return known


def tally_batch(predictor: Predictor, marking: Marking, x: Array, y: Array) -> Floats:
    outputs, loss, rows = predictor.outputs_and_loss(x, y)
    return marking.tally(outputs, y, loss, rows)


def tally_rows(
    predictor: Predictor, marking: Marking, shards: Shards, rows: Ids, *, singly: bool = False
) -> Floats:
    batches = rows[:, None] if singly else pieces(shards.x, rows)
    return sum(
        (tally_batch(predictor, marking, shards.x[b], shards.y[b]) for b in batches), start=marking.nothing
    )
