"""From encoded rows to the model's input, written once for NumPy and for PyTorch."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tierfed.core.arrays import Array, Ids
from tierfed.data.fleet import Inputs
from tierfed.data.schema import Schema

LARGEST_INPUT = 16.0
EAGER_BYTES = 256 << 20
_BLOCK_VALUES = 1 << 18


def squash(xp: Any, values: Any, knee: Any) -> Any:
    """The identity up to +-knee, and logarithmic beyond."""
    size = xp.abs(values)
    inner = xp.minimum(size, knee)
    return xp.sign(values) * (inner + xp.log(size - inner + 1))


def model_inputs(xp: Any, x: Any, constants: Mapping[str, Any]) -> Any:
    """Scale and expand encoded rows into float32.

    `xp` is `numpy` or `torch`, and `constants` is `Schema.preprocessing()` as arrays of that library.
    `x` is float64 [n, *schema.shape], or brightness from 0 to 255 in any type where `schema.pixels` is set.
    No branch depends on `x`, so the function can be traced.
    """
    c = constants
    if not c:
        return x
    if "knee" not in c:
        return (xp.asarray(x, dtype=xp.float32) - c["pivot"]) / c["unit"]
    if "numeric" not in c:
        return _scale(xp, x, c)
    parts = []
    if c["numeric"].shape[0]:
        parts.append(_scale(xp, x if c["numeric"].shape[0] == x.shape[1] else x[:, c["numeric"]], c))
    if c["flagged"].shape[0]:
        parts.append(xp.isnan(x[:, c["flagged"]]))
    if c["wave_columns"].shape[0]:
        turns = x[:, c["wave_columns"]] / c["wave_periods"]
        angles = xp.asarray(turns - xp.floor(turns), dtype=xp.float32) * math.tau
        parts.append(_zero_if_missing(xp, xp.sin(angles + c["wave_phases"])))
    if c["slot_columns"].shape[0]:
        parts.append(x[:, c["slot_columns"]] == c["slot_codes"])
    parts = [xp.asarray(part, dtype=xp.float32) for part in parts]
    return parts[0] if len(parts) == 1 else xp.concat(parts, axis=1)


def _scale(xp: Any, x: Any, c: Mapping[str, Any]) -> Any:
    # The pivot goes first, in float64, so that 1.5e9 +- 1000 keeps its digits.
    shifted = xp.asarray(xp.clip((x - c["pivot"]) / c["unit"], -1e30, 1e30), dtype=xp.float32)
    scaled = (squash(xp, shifted, c["knee"]) - c["mean"]) / c["spread"]
    return _zero_if_missing(xp, xp.clip(scaled, -LARGEST_INPUT, LARGEST_INPUT))


def _zero_if_missing(xp: Any, values: Any) -> Any:
    return xp.where(xp.isnan(values), xp.zeros_like(values), values)


class Scaled:
    """Encoded rows that become model inputs when they are asked for, so that no second copy is kept."""

    def __init__(self, encoded: Inputs, schema: Schema) -> None:
        self.encoded = encoded
        self.constants = schema.preprocessing()
        self.shape = (encoded.shape[0], *schema.input_shape)

    def __getitem__(self, rows: Ids, /) -> Array:
        flat = np.ravel(rows)
        out = np.empty((len(flat), *self.shape[1:]), np.float32)
        step = max(1, _BLOCK_VALUES // math.prod(self.shape[1:]))
        with np.errstate(over="ignore"):
            for start in range(0, len(flat), step):
                block = self.encoded[flat[start : start + step]]
                out[start : start + step] = model_inputs(np, block, self.constants)
        return out.reshape(*np.shape(rows), *self.shape[1:])

    def whole(self) -> Array:
        return self[np.arange(self.shape[0])]


def model_ready(encoded: Inputs, schema: Schema) -> Inputs:
    """A plain array where that is small, since indexing one is quickest, and otherwise a view."""
    if schema.kind == "tensor":
        return encoded
    scaled = Scaled(encoded, schema)
    return (
        scaled
        if schema.pixels or schema.signal or 4 * math.prod(scaled.shape) > EAGER_BYTES
        else scaled.whole()
    )
