"""One device's rows as named arrays, to store or to pass between processes."""

from collections.abc import Mapping, Sequence

import numpy as np

from tierfed.core.arrays import Array
from tierfed.data.fleet import Fleet, Shards
from tierfed.data.windows import packed, unpacked


def packed_rows(fleet: Fleet, device: int) -> tuple[dict[str, Array], list[int]]:
    """Its training, validation and held-out rows, end to end, and how many there are of each."""
    roles = fleet.train, fleet.validation, fleet.holdout
    held = [np.zeros(0, np.int64) if shards is None else shards.of(device) for shards in roles]
    rows = np.concatenate(held)
    return packed(fleet.train.x, rows) | {"y": fleet.train.y[rows]}, list(map(len, held))


def unpacked_rows(arrays: Mapping[str, Array], sizes: Sequence[int]) -> Fleet:
    x, y = unpacked(arrays), arrays["y"]
    train, validation, holdout = (
        Shards(x, y, rows, np.array([0, len(rows)]))
        for rows in np.split(np.arange(len(y)), np.cumsum(sizes)[:-1])
    )
    return Fleet([""], train, validation if sizes[1] else None, holdout if sizes[2] else None, None)
