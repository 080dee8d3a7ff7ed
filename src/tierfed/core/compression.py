"""Eight-bit vectors, with error feedback so that what rounding drops is sent later."""

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids

BLOCK = 256  # Values that share a scale. Layers differ too much in size for one scale to serve a model.


def int8_size(length: int) -> int:
    return length + 4 * -(-length // BLOCK)


def _quantised(vectors: Floats) -> tuple[Array, Floats]:
    """A signed byte for each value, and a float32 scale for each block of each row."""
    blocks = np.pad(vectors, ((0, 0), (0, -vectors.shape[1] % BLOCK))).reshape(len(vectors), -1, BLOCK)
    scales = np.maximum(np.abs(blocks).max(axis=2, keepdims=True) / 127, 1e-37).astype("<f4")
    return np.rint(blocks / scales).astype(np.int8), scales


def through_int8(vectors: Floats) -> Floats:
    """Rows as their receiver gets them."""
    codes, scales = _quantised(vectors)
    received: Floats = (codes * scales).reshape(len(vectors), -1)[:, : vectors.shape[1]].astype(vectors.dtype)
    return received


def to_int8(vector: Floats) -> bytes:
    codes, scales = _quantised(vector[None])
    return codes.ravel()[: len(vector)].tobytes() + scales.tobytes()


def from_int8(data: bytes | memoryview, length: int) -> Floats:
    scales = np.repeat(np.frombuffer(data, "<f4", offset=length), BLOCK)[:length]
    vector: Floats = np.frombuffer(data, np.int8, length) * scales
    return vector


def with_feedback(residuals: Floats, senders: Ids, vectors: Floats) -> Floats:
    """Compress `vectors` plus what each sender still owes, and note in `residuals` what it owes now."""
    owed = vectors + residuals[senders]
    sent = through_int8(owed)
    residuals[senders] = owed - sent
    return sent
