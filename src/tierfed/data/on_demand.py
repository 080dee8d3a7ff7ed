"""A fleet too large to hold: a device's inputs are made or loaded each time that it trains."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tierfed.core.arrays import Array, Ids
from tierfed.core.errors import InputError
from tierfed.data.arrays import Pair

_MOST_DEVICES = 10_000_000
_BLOCK = 4096  # Devices whose labels are joined at once, so that few small arrays are ever alive.


@dataclass(frozen=True)
class OnDemand:
    """Data for `train`. `load(number)` gives the `(x, y)` of one of `devices`, counted from 0, the same each time.

    It is called once for every device at the start, and only the labels are kept.
    """

    load: Callable[[int], tuple[Any, Any]]
    devices: int

    def __post_init__(self) -> None:
        whole = isinstance(self.devices, int | np.integer) and 1 <= self.devices <= _MOST_DEVICES
        if not (callable(self.load) and whole):
            raise InputError(
                f"OnDemand takes a function, and a count of devices from 1 to {_MOST_DEVICES:,}."
            )


class _Inputs:
    def __init__(
        self, load: Callable[[int], tuple[Array, Array]], first: Array, y: Array, sizes: Ids
    ) -> None:
        self._load, self._y, self._offsets = load, y, np.concatenate([[0], np.cumsum(sizes)])
        self.shape, self.dtype = (len(y), *first.shape[1:]), first.dtype
        self._last: dict[int, Array] = {}  # Devices that train one at a time ask a batch at a time.

    def _of(self, devices: list[int]) -> list[Array]:
        if len(devices) == 1 and (known := self._last.get(devices[0])) is not None:
            return [known]
        inputs, labels = zip(*map(self._load, devices), strict=True)
        before = np.concatenate([self._y[self._offsets[d] : self._offsets[d + 1]] for d in devices])
        if not np.array_equal(np.concatenate(labels), before, equal_nan=before.dtype.kind == "f"):
            raise InputError(
                "OnDemand's function gave a device other labels than it did at first. Seed it by the device's number."
            )
        if len(devices) == 1:
            self._last = dict(list(self._last.items())[-15:]) | {devices[0]: inputs[0]}
        return list(inputs)

    def __getitem__(self, rows: Ids, /) -> Array:
        flat = np.ravel(rows)
        if not len(flat):
            return np.zeros((*np.shape(rows), *self.shape[1:]), self.dtype)
        owners = np.searchsorted(self._offsets, flat, side="right") - 1
        devices, places = np.unique(owners, return_inverse=True)
        sizes = self._offsets[devices + 1] - self._offsets[devices]
        starts = np.cumsum(sizes) - sizes - self._offsets[devices]
        parts = self._of(devices.tolist())
        block = parts[0] if len(parts) == 1 else np.concatenate(parts)
        found: Array = block.take(flat + starts[places], axis=0).astype(self.dtype, copy=False)
        return found.reshape(*np.shape(rows), *self.shape[1:])


def surveyed(fleet: OnDemand, as_array: Callable[[Any], Array]) -> Pair:
    """Every device's rows as one source, after a pass that counts them and keeps their labels."""

    def load(device: int) -> tuple[Array, Array]:
        found = fleet.load(device)
        if not isinstance(found, tuple | list) or len(found) != 2:
            raise InputError(f"OnDemand's function must return (x, y), and did not for device {device}.")
        return as_array(found[0]), as_array(found[1])

    sizes, first, y, filled = np.zeros(fleet.devices, np.int64), None, np.zeros(0), 0
    for start in range(0, fleet.devices, _BLOCK):
        block = []
        for device in range(start, end := min(start + _BLOCK, fleet.devices)):
            x, labels = load(device)
            if not (x.ndim and labels.ndim and len(x) == len(labels)):
                raise InputError(
                    f"Device {device} has x of {x.shape} and y of {labels.shape}. Give a label a row."
                )
            if not len(x):
                continue
            form = x.shape[1:], labels.shape[1:], labels.dtype.kind == "f"
            if first is None:
                first, usual, y = x, form, np.zeros((0, *form[1]), labels.dtype if form[2] else np.int64)
            if form != usual:
                raise InputError(
                    f"Device {device}'s rows or labels differ in shape or kind from the first's."
                )
            sizes[device] = len(x)
            block.append(labels)
        if (total := int(sizes[:end].sum())) > len(y):
            # Room for all, at this rate. Resizing in place saves holding the labels twice.
            y.resize((max(total * fleet.devices // end, total), *y.shape[1:]), refcheck=False)
        if block:
            np.concatenate(block, out=y[filled:total], casting="unsafe")
        filled = total
    if first is None:
        raise InputError("No device has any rows. OnDemand's function must give some for at least one.")
    y.resize((filled, *y.shape[1:]), refcheck=False)
    return Pair(_Inputs(load, first, y, sizes), y, sizes)
