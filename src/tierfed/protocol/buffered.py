"""FedBuff (Nguyen et al. 2022): devices train at their own pace, and a round is a full buffer of updates."""

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids

IDLE = -1


def damping(staleness: Ids) -> Floats:
    """The factor on an update that started from a model `staleness` rounds old."""
    return 1 / np.sqrt(1 + staleness)


class Buffer:
    """Knows which model each device is training from. A device is in a buffer at most once."""

    def __init__(self, devices: int, *, size: int, concurrency: int) -> None:
        self.size, self._concurrency = size, concurrency
        self.state: dict[str, Array] = {"version": np.full(devices, IDLE)}
        self._held: dict[int, int] = {}

    @property
    def training(self) -> Ids:
        return np.flatnonzero(self.state["version"] != IDLE)

    @property
    def full(self) -> bool:
        return len(self._held) >= self.size

    def start(self, candidates: Ids, version: int) -> Ids:
        """Give the current model to as many of `candidates`, in order, as there is room for."""
        free = candidates[
            (self.state["version"][candidates] == IDLE) & ~np.isin(candidates, list(self._held))
        ]
        started: Ids = free[: self._concurrency - len(self.training)]
        self.state["version"][started] = version
        return started

    def hear(self, device: int, *, succeeded: bool) -> None:
        if succeeded:
            self._held[device] = int(self.state["version"][device])
        self.state["version"][device] = IDLE

    def flush(self) -> tuple[Ids, Ids]:
        """The buffered devices, ascending, and the version that each started from."""
        held = np.array(sorted(self._held.items()), dtype=np.int64).reshape(-1, 2)
        self._held = {}
        return held[:, 0], held[:, 1]
