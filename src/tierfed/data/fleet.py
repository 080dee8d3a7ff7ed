"""Every device's rows, as training sees them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from tierfed.core.arrays import Array, Ids


class Inputs(Protocol):
    """Model inputs by row number: an array, or something that makes rows when they are asked for."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: Ids, /) -> Array: ...


@dataclass(frozen=True)
class Shards:
    """Rows dealt to devices without copying: device `d` holds `rows[offsets[d]:offsets[d + 1]]` of x and y."""

    x: Inputs
    y: Array
    rows: Ids
    offsets: Ids

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def sizes(self) -> Ids:
        return np.diff(self.offsets)

    def of(self, device: int) -> Ids:
        return self.rows[self.offsets[device] : self.offsets[device + 1]]

    def pooled(self) -> "Shards":
        return replace(self, offsets=np.array([0, len(self.rows)]))


@dataclass(frozen=True)
class Fleet:
    """The devices of one job. `train`, `validation` and `holdout` have a shard for each name."""

    names: list[str]
    train: Shards
    validation: Shards | None
    holdout: Shards | None
    test: Shards | None  # The user's own test data, as one shard. It belongs to no device.
