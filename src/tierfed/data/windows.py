"""Windows of signals as rows. Each is cut when it is asked for, so overlap takes no memory."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.data.fleet import Inputs


@dataclass(frozen=True)
class Windows:
    """Row `i` is `length` readings from `starts[i]`, less `levels[i]`, and a flat channel for each context."""

    readings: Floats  # [time, channels]
    starts: Ids
    length: int
    levels: Floats  # [rows, channels], or [rows, 0] to subtract nothing.
    context: Floats  # [rows, any number]

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.starts), self.readings.shape[1] + self.context.shape[1], self.length

    def __getitem__(self, rows: Ids, /) -> Array:
        flat, channels = np.ravel(rows), self.readings.shape[1]
        out = np.empty((len(flat), *self.shape[1:]), self.readings.dtype)
        if len(flat):
            every = np.lib.stride_tricks.sliding_window_view(self.readings, self.length, axis=0)
            out[:, :channels] = every[self.starts[flat]]
            out[:, : self.levels.shape[1]] -= self.levels[flat, :, None]
            out[:, channels:] = self.context[flat, :, None]
        return out.reshape(*np.shape(rows), *self.shape[1:])

    def only(self, rows: Ids) -> "Windows":
        """These rows, with none of the readings that they do not cover."""
        starts, size = self.starts[rows], len(self.readings) + 1
        changes = np.bincount(starts, minlength=size) - np.bincount(starts + self.length, minlength=size)
        covered = changes.cumsum()[:-1] > 0
        moved = covered.cumsum()[starts] - 1
        return Windows(self.readings[covered], moved, self.length, self.levels[rows], self.context[rows])


def packed(x: Inputs, rows: Ids | None = None) -> dict[str, Array]:
    """`rows` of `x`, or all, as named arrays to store or send."""
    if isinstance(x, Windows):
        own = x if rows is None else x.only(rows)
        return {f"x {name}": np.atleast_1d(value) for name, value in vars(own).items()}
    return {"x": np.asarray(x) if rows is None else x[rows]}


def unpacked(arrays: Mapping[str, Array]) -> Inputs:
    if "x" in arrays:
        return arrays["x"]
    length = int(arrays["x length"][0])
    return Windows(arrays["x readings"], arrays["x starts"], length, arrays["x levels"], arrays["x context"])
