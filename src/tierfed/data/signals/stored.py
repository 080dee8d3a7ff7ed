"""Signals in .npz files, as the tables that they stand for."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from tierfed.core.arrays import Array
from tierfed.core.errors import InputError
from tierfed.data import binary


@dataclass(frozen=True)
class Framed:
    frame: pl.DataFrame
    length: int = 0  # Of each row of x, where those are windows already. They are laid out with gaps between.

    @property
    def period(self) -> int:
        return 2 * self.length + 10


def framed(path: Path, rate: float) -> Framed:
    """x is [time], [time, channels] or [windows, time, channels]. Of the last two axes, the longer is time."""
    arrays = binary.named_arrays(path, ("x", "y", "time", "subject"))
    x = arrays.pop("x", np.zeros(0))
    if x.ndim not in (1, 2, 3) or x.dtype.kind not in "biuf" or not x.size:
        raise InputError(
            f"To be read as a signal, {path} needs an array x of numbers, with shape [time], [time, channels] or "
            "[windows, channels, time]. Reshape it, or leave out the options for signals."
        )
    x = x[:, None] if x.ndim == 1 else x.swapaxes(-1, -2) if x.shape[-2] < x.shape[-1] else x
    made = Framed(pl.DataFrame(), x.shape[1] if x.ndim == 3 else 0)
    columns = {
        name: _each(path, name, values, len(x)).repeat(made.length or 1) for name, values in arrays.items()
    }
    if made.length:
        columns["time"] = (np.arange(len(x))[:, None] * made.period + np.arange(made.length)).ravel() / rate
    channels = x.reshape(-1, x.shape[-1]).T
    columns |= {f"x{number}": channel.astype(np.float64) for number, channel in enumerate(channels, 1)}
    return Framed(pl.DataFrame(columns), made.length)


def _each(path: Path, name: str, values: Array, rows: int) -> Array:
    if values.size not in (1, rows) or values.dtype.kind not in "biufSUM":
        raise InputError(
            f"x in {path} has {rows:,} readings or windows, but {name} has shape {values.shape} and type "
            f"{values.dtype}. Save one number or name for each, or one for all."
        )
    values = np.char.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values
    return np.resize(values.astype("datetime64[us]") if values.dtype.kind == "M" else values, rows)
