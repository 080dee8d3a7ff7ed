"""Eight-bit vectors, with error feedback so that what rounding drops is sent later."""

import numpy as np

from tierfed.core.arrays import Floats, Ids

BLOCK = 256  # Values that share a scale. Layers differ too much in size for one scale to serve a model.


def int8_size(length: int) -> int:
    return length + 4 * -(-length // BLOCK)


def through_int8(vectors: Floats) -> Floats:
    """Rows as their receiver gets them: a signed byte a value, times a float32 scale a block."""
    rows, length = vectors.shape
    blocks = np.pad(vectors, ((0, 0), (0, -length % BLOCK))).reshape(rows, -1, BLOCK)
    scales = np.maximum(np.abs(blocks).max(axis=2, keepdims=True) / 127, 1e-37).astype(np.float32)
    codes = np.rint(blocks / scales).astype(np.int8)
    received: Floats = (codes * scales).reshape(rows, -1)[:, :length].astype(vectors.dtype)
    return received


def with_feedback(residuals: Floats, senders: Ids, vectors: Floats) -> Floats:
    """Compress `vectors` plus what each sender still owes, and note in `residuals` what it owes now."""
    owed = vectors + residuals[senders]
    sent = through_int8(owed)
    residuals[senders] = owed - sent
    return sent
