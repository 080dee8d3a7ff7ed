"""Dropout masks that follow from (seed, device, turn, step), so that all executors draw the same ones."""

import math

import numpy as np

from tierfed.core.arrays import Floats
from tierfed.core.seeds import Keys, Purpose, derive, scramble


def dropout_masks(step_keys: Keys, number: int, shape: tuple[int, ...], rate: float) -> Floats:
    """A mask for each key. With rows first, a short batch gets the start of a full batch's mask."""
    keys = derive(step_keys, Purpose.DROPOUT, number)[:, None]
    kept = scramble(keys, np.arange(math.prod(shape), dtype=np.uint32)) >= int(rate * 2**32)
    return (kept * np.float32(1 / (1 - rate))).reshape(len(keys), *shape)
