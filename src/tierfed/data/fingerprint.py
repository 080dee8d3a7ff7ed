"""Hashes of what a source holds. They tell data sets apart; they are not meant to resist forgery."""

import hashlib
import math
from collections.abc import Iterable, Iterator

import numpy as np

from tierfed.core.arrays import Array, Floats
from tierfed.data.fleet import Inputs


def blocks(x: Inputs, start: int, stop: int, *, step: int = 1) -> Iterator[Array]:
    rows = step * max(1, (1 << 18) // max(1, math.prod(x.shape[1:])))
    for first in range(start, stop, rows):
        yield x[np.arange(first, min(first + rows, stop), step)]


def ordered(arrays: Iterable[Array]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).tobytes())
    return digest.hexdigest()[:32]


def unordered(tables: Iterable[Floats]) -> str:
    """A hash of float64 rows that the order of rows and of columns does not change."""
    rows, total = 0, 0
    for table in tables:
        # Adding zero turns -0.0 into 0.0, and every missing value gets the same bits.
        cells = np.where(np.isnan(table), np.inf, table + 0.0)
        total += int(_mix(_mix(cells.view(np.uint64)).sum(axis=1)).sum())
        rows += len(table)
    return hashlib.sha256(f"{rows}:{total % 2**64}".encode()).hexdigest()[:32]


def _mix(bits: Array) -> Array:
    """Spreads each bit over the whole word, in place."""
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        bits ^= bits >> np.uint64(31)
        bits *= np.uint64(multiplier)
    return bits
