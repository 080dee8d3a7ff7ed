"""The secret randomness of differential privacy, and the clipping that it is sized for.

Every call keys its own AES-256 stream from the operating system. Nothing is seeded and nothing is kept,
so threads and forked processes cannot repeat each other's noise.
"""

import math
import os
from collections.abc import Iterator

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.errors import InputError

_BLOCK = 1 << 15  # Values made at a time, so that the work stays in the processor's cache.
_ZEROS = memoryview(bytes(4 * _BLOCK))
_TAIL = 2.0**-8
_GRID_BITS = 6


class _Stream:
    def __init__(self) -> None:
        self._cipher = Cipher(algorithms.AES(os.urandom(32)), modes.CTR(bytes(16))).encryptor()

    def words(self, count: int) -> NDArray[np.int32]:
        """At most `_BLOCK` uniform 32-bit integers."""
        return np.frombuffer(self._cipher.update(_ZEROS[: 4 * count]), np.int32)

    def log_uniform(self, count: int) -> NDArray[np.float32]:
        """Logarithms of uniform numbers in (0, 1], with no smallest value.

        A small uniform number has few significant bits, and zero has none. Given that it is below `_TAIL`
        it is again uniform there, so it is drawn afresh, as often as it takes.
        """
        values = self.words(count).astype(np.float32)
        np.abs(values, out=values)
        values *= 2.0**-31
        small = np.flatnonzero(values < _TAIL)
        values[small] = 1
        np.log(values, out=values)
        if len(small):
            values[small] = math.log(_TAIL) + self.log_uniform(len(small))
        return values

    def normal_blocks(self, count: int, std: float) -> Iterator[tuple[slice, NDArray[np.float32]]]:
        """`count` normal values by the Box-Muller transform. Each block overwrites the last."""
        block = np.empty(min(count + 1, _BLOCK), np.float32)
        for start in range(0, count, _BLOCK):
            size = min(_BLOCK, count - start)
            pairs = (size + 1) // 2
            radius = self.log_uniform(pairs)
            radius *= -2 * std**2
            np.sqrt(radius, out=radius)
            angle = self.words(pairs).astype(np.float32)
            angle *= math.pi * 2.0**-31
            both = block[: 2 * pairs].reshape(2, pairs)
            np.cos(angle, out=both[0])
            np.sin(angle, out=both[1])
            both *= radius
            yield slice(start, start + size), block[:size]


def grid(std: float) -> float:
    """The spacing of `noised` values: the power of two in (std / 128, std / 64]."""
    if not 1e-30 <= std <= 1e30:
        raise InputError(f"The noise's standard deviation must be from 1e-30 to 1e30, but it is {std}.")
    return math.ldexp(1.0, math.frexp(std)[1] - 1 - _GRID_BITS)


def noised(values: Floats, std: float) -> Floats:
    """A new array of `values` plus secure normal noise, rounded to multiples of `grid(std)`.

    A sampler reaches only some floating-point numbers, so the low bits of a plain sum can rule out inputs
    (Mironov 2012). Here any input reaches every point of the grid. The variance grows by under 0.003%.
    """
    step = grid(std)
    result = np.empty(values.shape, np.result_type(values.dtype, np.float32))
    source, flat = values.reshape(-1), result.reshape(-1)
    for where, block in _Stream().normal_blocks(flat.size, std / step):
        steps = np.multiply(source[where], 1 / step, out=flat[where], dtype=flat.dtype)
        steps += block
        np.rint(steps, out=steps)
        steps *= step
    return result


def poisson_sample(rows: int, rate: float) -> Ids:
    """A secret sample, in order, that holds each of `rows` row numbers independently with chance `rate`."""
    if rows < 0 or not 0 <= rate <= 1:
        raise InputError(f"Cannot sample {rows} rows at a rate of {rate}: the rate must be from 0 to 1.")
    if rate in (0, 1):
        return np.arange(rows if rate else 0, dtype=np.int64)
    # The gaps between chosen rows are geometric, so the work follows the sample's size and not the table's.
    stream, found, last = _Stream(), [], -1
    count = min(int(rows * rate + 4 * math.sqrt(rows * rate)) + 4, _BLOCK // 2)
    while last < rows:
        uniform = ((stream.words(2 * count).view(np.uint64) >> 11) + 1) * 2.0**-53
        gaps = np.minimum(np.log(uniform) / min(math.log1p(-rate), -1e-300), rows).astype(np.int64)
        found.append(last + np.cumsum(gaps + 1))
        last = int(found[-1][-1])
    chosen = np.concatenate(found)
    return chosen[chosen < rows]


def clip_rows(vectors: Floats, bound: float) -> Floats:
    """A copy of `vectors` with each row shrunk to an L2 norm of at most `bound`.

    A row that is not finite becomes zero, since dropping out would itself say something about the data.
    """
    if not 0 < bound < math.inf:
        raise InputError(f"The clipping bound must be a positive number, but it is {bound}.")
    clipped = vectors.astype(np.result_type(vectors.dtype, np.float32))
    target = bound * (1 - 2 * float(np.finfo(clipped.dtype).eps))  # Rounding must not carry a row over.
    norms = _norms(clipped)
    for row in np.flatnonzero(~np.isfinite(norms)):
        peak = np.abs(clipped[row]).max()
        if np.isfinite(peak):  # Only its square overflowed.
            direction = clipped[row] / peak
            clipped[row] = direction * min(peak, target / _norms(direction[None])[0])
        else:
            clipped[row] = 0
        norms[row] = 0
    factors = np.where(norms > bound, target / np.maximum(norms, bound), 1.0)
    np.multiply(clipped, factors[:, None], out=clipped, casting="same_kind")
    return clipped


def _norms(vectors: Array) -> Array:
    norms: Array = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))
    return norms
