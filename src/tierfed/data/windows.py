"""Windows of signals as rows. Each is cut when it is asked for, so overlap takes no memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.data.fleet import Inputs


@dataclass(frozen=True)
class Windows:
    """Row `i` is the readings from `starts[i]`, less a level and a shape, and a flat channel for each context."""

    readings: Floats  # [time, channels]
    starts: Ids
    levels: Floats  # [rows, channels]; no channels where there is nothing to subtract.
    shapes: Floats  # [recordings, channels, length]; likewise.
    recordings: Ids  # Each row's.
    context: Floats  # [rows, any number]

    @classmethod
    def plain(cls, readings: Floats, starts: Ids, length: int) -> "Windows":
        nothing, shapes = np.zeros((len(starts), 0), readings.dtype), np.zeros((1, 0, length), readings.dtype)
        return cls(readings, starts, nothing, shapes, np.zeros(len(starts), np.int64), nothing)

    @classmethod
    def joined(cls, parts: Sequence["Windows"]) -> "Windows":
        """The windows of several recordings, one after another."""
        offsets = np.cumsum([0, *(len(part.readings) for part in parts)])
        moved = [
            replace(part, starts=part.starts + offsets[at], recordings=part.recordings + at)
            for at, part in enumerate(parts)
        ]
        return cls(*(np.concatenate([getattr(part, field.name) for part in moved]) for field in fields(cls)))

    @property
    def length(self) -> int:
        return int(self.shapes.shape[2])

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
            out[:, : self.shapes.shape[1]] -= self.shapes[self.recordings[flat]]
            out[:, channels:] = self.context[flat, :, None]
        return out.reshape(*np.shape(rows), *self.shape[1:])

    def only(self, rows: Ids) -> "Windows":
        """These rows, with nothing that they do not use."""
        starts, size = self.starts[rows], len(self.readings) + 1
        changes = np.bincount(starts, minlength=size) - np.bincount(starts + self.length, minlength=size)
        covered = changes.cumsum()[:-1] > 0
        used, recordings = np.unique(self.recordings[rows], return_inverse=True)
        moved = covered.cumsum()[starts] - 1
        return Windows(
            self.readings[covered],
            moved,
            self.levels[rows],
            self.shapes[used],
            recordings,
            self.context[rows],
        )


def packed(x: Inputs, rows: Ids | None = None) -> dict[str, Array]:
    """`rows` of `x`, or all, as named arrays to store or send."""
    if isinstance(x, Windows):
        return {f"x {name}": value for name, value in vars(x if rows is None else x.only(rows)).items()}
    return {"x": np.asarray(x) if rows is None else x[rows]}


def unpacked(arrays: Mapping[str, Array]) -> Inputs:
    return (
        arrays["x"] if "x" in arrays else Windows(*(arrays[f"x {field.name}"] for field in fields(Windows)))
    )
