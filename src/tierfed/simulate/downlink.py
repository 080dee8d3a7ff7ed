"""The way down to devices: what model they hold, and what it took to send it."""

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.compression import int8_size, through_int8
from tierfed.core.sums import Traffic
from tierfed.protocol.tiers import Layout


class Downlink:
    """With `int8`, an edge sends the difference between its model and the one that its devices hold.

    What rounding drops stays in that difference, and goes with the next. A device that missed the last
    turn gets the whole model.
    """

    def __init__(self, traffic: Traffic, layout: Layout, extra: int, devices: int, *, int8: bool) -> None:
        self._traffic, self._layout, self._extra = traffic, layout, extra
        self.state: dict[str, Array] = (
            {"last_turn": np.full(devices, -2), "held": np.zeros(0)} if int8 else {}
        )

    def send(self, models: Floats, devices: Ids, turn: int) -> Floats:
        size, trainable, current = self._layout.weights, self._layout.trainable, 0
        if self.state:
            if len(held := self.state["held"]):
                current = int((self.state["last_turn"][devices] == turn - 1).sum())
                change = through_int8(models[:, :trainable] - held)
                # Buffers go whole: rounding could take a small variance below zero.
                models = np.concatenate([held + change, models[:, trainable:]], axis=1)
            self.state["held"] = models[:, :trainable].copy()
            self.state["last_turn"][devices] = turn
        whole, compressed = (
            models.itemsize * size,
            int8_size(trainable) + models.itemsize * (size - trainable),
        )
        self._traffic.device_down += (len(devices) - current) * whole + current * compressed
        self._traffic.device_down += len(devices) * 4 * self._extra
        return models
