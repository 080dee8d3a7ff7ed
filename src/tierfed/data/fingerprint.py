"""Hashes of what a source holds. They tell data sets apart; they are not meant to resist forgery."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache

import numpy as np

from tierfed.core.arrays import Array, Floats
from tierfed.core.batches import counting
from tierfed.core.seeds import derive, uniform
from tierfed.data.fleet import Inputs


def blocks(x: Inputs, start: int, stop: int, *, step: int = 1) -> Iterator[Array]:
    rows = step * max(1, (1 << 18) // max(1, math.prod(x.shape[1:])))
    for first in range(start, stop, rows):
        yield x[np.arange(first, min(first + rows, stop), step)]


def ordered(arrays: Iterable[Array]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array))  # type: ignore[arg-type]
    return digest.hexdigest()[:32]


def unordered(tables: Iterable[Floats]) -> str:
    """A hash of float64 rows that the order of rows and of columns does not change."""
    rows, by_row = 0, 0
    by_column: Array = np.zeros(1, np.uint64)
    for table in tables:
        # A missing value counts as zero, which adds nothing, so an empty column changes no hash.
        cells = _mix(np.where(np.isnan(table), 0.0, table + 0.0).view(np.uint64))
        by_row += int(_mix(cells.sum(axis=1)).sum())
        by_column = by_column + cells.sum(axis=0)
        rows += len(table)
    return hashlib.sha256(f"{rows}:{by_row % 2**64}:{_mix(by_column).sum()}".encode()).hexdigest()[:32]


def _mix(bits: Array) -> Array:
    """Spreads each bit over the whole word, in place."""
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        bits ^= bits >> np.uint64(31)
        bits *= np.uint64(multiplier)
    return bits


def of_each_row(*arrays: Array) -> Array:
    """A 64-bit hash of each row's bytes, across `arrays`."""
    hashes = np.zeros(len(arrays[0]), np.uint64)
    for array in arrays:
        flat = np.ascontiguousarray(array).reshape(len(array), math.prod(array.shape[1:]))
        words = flat.view(f"u{flat.itemsize}").astype(np.uint64)
        hashes = derive(hashes, _mix(words + derive(1, np.arange(flat.shape[1]))).sum(axis=1))
    return hashes


def lots(x: Inputs, y: Array, sources: Array, seed: int) -> Callable[[int], Floats]:
    """For a purpose, a number in [0, 1) for each row, which adding or removing other rows does not change.

    Equal rows are numbered in turn, so that they draw different lots. Removing one removes the last.
    """

    @cache
    def keys() -> Array:
        contents = np.concatenate([of_each_row(block) for block in blocks(x, 0, len(y))])
        hashes = derive(seed, contents, of_each_row(y, sources))
        order = np.argsort(hashes)
        hashes[order] = derive(hashes[order], counting(np.unique(hashes, return_counts=True)[1]))
        return hashes

    return lambda purpose: uniform(derive(keys(), purpose))
