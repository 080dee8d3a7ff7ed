"""Repeatable randomness, computed from what it is for and never drawn from shared state.

A device's batches and dropout masks are then the same whether it trains alone, in a cohort, on another
thread or after a resume. None of this is secret: privacy noise and keys come from the system instead.
"""

from enum import IntEnum
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tierfed.core.arrays import Array, Floats

Keys: TypeAlias = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS_64 = [(np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB))]


class Purpose(IntEnum):
    """Keeps the streams apart. Changing a number changes the result of every seeded run."""

    TRAINING = 1
    ORDER = 2
    DROPOUT = 3
    COHORT = 4
    SLOW = 5
    FAILURE = 6
    LIARS = 7
    CHURN = 8


def derive(key: int | Keys, *parts: int | Array) -> Keys:
    """New keys from a key and whole numbers, by SplitMix64. Arrays broadcast."""
    keys = np.array(key, dtype=np.uint64, ndmin=1)
    for part in parts:
        keys = keys * _GOLDEN + np.array(part + 1, dtype=np.uint64, ndmin=1)
        for shift, factor in _ROUNDS_64:
            keys = (keys ^ (keys >> shift)) * factor
        keys ^= keys >> np.uint64(31)
    return keys


def scramble(keys: Keys, counters: Array) -> NDArray[np.uint32]:
    """Random-looking words. Under one key, different counters never give the same word."""
    words = counters.astype(np.uint32) + keys.astype(np.uint32)
    words *= np.uint32(0x9E3779B1)
    words ^= words >> np.uint32(16)
    words ^= (keys >> np.uint64(32)).astype(np.uint32)
    for factor in (0x21F0AAAD, 0x735A2D97):
        words *= np.uint32(factor)
        words ^= words >> np.uint32(15)
    return words


def uniform(keys: Keys) -> Floats:
    """A number in [0, 1) for each key."""
    return (keys >> np.uint64(11)) * 2.0**-53


def generator(seed: int, purpose: Purpose, *parts: int) -> np.random.Generator:
    return np.random.default_rng([seed, purpose, *parts])
