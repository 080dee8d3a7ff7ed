"""Weighted vectors as 64-bit words that can be added without overflow, under masks or encryption.

A value becomes the integer round(weight * value * 2**fraction_bits), cut into signed limbs. Each limb leaves
enough bits free for the carries of all members. Low limbs take a word each; the short top limbs of several
values share one. The last two words are the weight and the number 1, so a sum counts its own terms.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tierfed.core.arrays import Floats
from tierfed.core.errors import TierfedError

Words: TypeAlias = NDArray[np.int64]

MAX_WEIGHT = 2**30
MAX_MEMBERS = 2**30 - 1
_BLOCK = 1 << 15  # Values handled at a time, so that temporaries stay in the processor's cache.


class OutOfRange(TierfedError):
    """A vector or weight that a sum cannot carry. Its device drops out; nothing is clipped."""


class ImplausibleSum(TierfedError):
    """A sum that honest devices cannot have made."""


@dataclass(frozen=True)
class Encoding:
    """How up to `members` vectors of `length` are written as words.

    >>> encoding = Encoding(length=2, members=3)
    >>> words = encoding.encode(np.array([0.5, -1.0]), 10) + encoding.encode(np.array([1.0, 2.0]), 1)
    >>> encoding.decode(words, terms=2)
    (array([ 6., -8.]), 11)
    """

    length: int
    members: int
    statistics: bool = False

    def __post_init__(self) -> None:
        if self.length < 0 or not 1 <= self.members <= MAX_MEMBERS:
            raise ValueError(f"No sum has {self.members} members and vectors of length {self.length}.")

    @property
    def fraction_bits(self) -> int:
        return 160 if self.statistics else 24

    @property
    def integer_bits(self) -> int:
        return 187 if self.statistics else 43

    @property
    def limit(self) -> float:
        """The largest magnitude of weight * value."""
        return 2.0**self.integer_bits

    @property
    def words(self) -> int:
        return self._low_limbs * self.length + self._shared_words + 2

    @cached_property
    def _limb_bits(self) -> int:
        return 64 - self.members.bit_length()

    @cached_property
    def _low_limbs(self) -> int:
        return (self.integer_bits + self.fraction_bits) // self._limb_bits

    @cached_property
    def _top_bits(self) -> int:
        """The width of a top limb, with its sign and its room for carries."""
        return (self.integer_bits + self.fraction_bits) % self._limb_bits + 1 + self.members.bit_length()

    @cached_property
    def _shared_words(self) -> int:
        return -(-self.length // (64 // self._top_bits))

    def encode(self, vector: Floats, weight: float) -> Words:
        """Raises `OutOfRange` unless `weight` is a whole number up to the cap and all values fit."""
        if vector.shape != (self.length,):
            raise ValueError(f"This sum takes vectors of shape ({self.length},), not {vector.shape}.")
        if not 0 <= weight <= MAX_WEIGHT or weight % 1:
            raise OutOfRange(f"A weight must be a whole number from 0 to {MAX_WEIGHT:,}.")
        words = np.empty(self.words, np.int64)
        low, shared = self._parts(words)
        shared[:] = 0
        words[-2:] = int(weight), 1
        scale = float(weight) * 2.0**self.fraction_bits
        for field, values, slots in self._blocks():
            block = vector[values]
            peak = max(float(block.max()), -float(block.min())) * float(weight)
            if not peak <= self.limit:  # Also true of NaN.
                raise OutOfRange(f"Values must be finite, and within ±{self.limit:.1e} once weighted.")
            rest = np.multiply(block, scale, dtype=np.float64)
            for limb in range(self._low_limbs, 0, -1):
                unit = 2.0 ** (limb * self._limb_bits)
                if peak * 2.0**self.fraction_bits > unit / 2:
                    digits = np.rint(rest / unit)
                    rest -= digits * unit  # Exact: it only removes leading bits.
                    if limb == self._low_limbs:
                        shared[slots] += digits.astype(np.int64) << (field * self._top_bits)
                    else:
                        low[limb, values] = digits
                elif limb < self._low_limbs:
                    low[limb, values] = 0
            low[0, values] = np.rint(rest, out=rest)
        return words

    def decode(self, words: Words, *, terms: int) -> tuple[Floats, int]:
        """The total and the weight in a sum of `terms` encodings. Raises `ImplausibleSum`."""
        weight, counted = words[-2:].tolist()
        if counted != terms or not 0 <= weight <= terms * MAX_WEIGHT:
            raise ImplausibleSum("The sum is garbled: a device sent a wrong vector or wrong shares.")
        low, shared = self._parts(words)
        total = np.empty(self.length)
        for field, values, slots in self._blocks():
            top = shared[slots]
            for _ in range(field):
                top = _carry(top, self._top_bits)
            # Carrying first keeps limbs from cancelling after each has been rounded to a float.
            block, carry = total[values], np.zeros(1, np.int64)
            block[:] = 0
            for limb in range(self._low_limbs):
                digits = low[limb, values] + carry
                carry = _carry(digits, self._limb_bits)
                digits -= carry << self._limb_bits
                block += digits * 2.0 ** (limb * self._limb_bits - self.fraction_bits)
            spare = 64 - self._top_bits
            top = (top << spare >> spare) + carry
            block += top * 2.0 ** (self._low_limbs * self._limb_bits - self.fraction_bits)
            if max(block.max(), -block.min()) > min(terms, weight) * self.limit:
                raise ImplausibleSum("The sum is larger than its devices' vectors can add up to.")
        return total, weight

    def _parts(self, words: Words) -> tuple[Words, Words]:
        """Views of the low limbs, one row each, and of the shared words."""
        end = self._low_limbs * self.length
        return words[:end].reshape(self._low_limbs, self.length), words[end:-2]

    def _blocks(self) -> list[tuple[int, slice, slice]]:
        """Runs of values, each with the field and the run of shared words that hold its top limbs."""
        blocks = []
        for field in range(64 // self._top_bits):
            first = field * self._shared_words
            count = min(self._shared_words, self.length - first)
            for start in range(0, count, _BLOCK):
                stop = min(start + _BLOCK, count)
                blocks.append((field, slice(first + start, first + stop), slice(start, stop)))
        return blocks


def _carry(digits: Words, bits: int) -> Words:
    """`digits` / 2**bits, to the nearest integer, without overflow."""
    return ((digits >> (bits - 1)) + 1) >> 1
