"""Which devices to stop listening to, from the outliers of one round after another."""

from collections.abc import Mapping, Sequence

import numpy as np

from tierfed.core.arrays import Array, Flags, Ids
from tierfed.core.errors import InputError
from tierfed.core.sums import Partial

_ENOUGH = 12.0
_ALONE, _IN_GROUP = 3.0, 1.0  # Suspicion for one outlier. A group's says less about each member.


class Isolation:
    """Isolates a device after 4 outliers in a row, or 12 from masked groups that it was in.

    A sound part halves the count. Of a group, only the most suspect members are isolated; those that have
    always been together cannot be told apart, and go together. Fewer than half of all devices ever go.
    """

    def __init__(self, devices: int) -> None:
        self.isolated: Flags = np.zeros(devices, bool)
        self._trusted: Flags = np.zeros(devices, bool)
        self._suspicion = np.zeros(devices)

    def observe(self, parts: Sequence[Partial], flags: Flags) -> Ids:
        """Take one verdict for each part, and return the devices that this isolates."""
        accused = []
        for part, flagged in zip(parts, flags, strict=True):
            members = part.devices
            if not flagged:
                self._suspicion[members] /= 2
            elif not self.isolated[members].any():  # Otherwise the outlier is already explained.
                self._suspicion[members] += _ALONE if len(members) == 1 else _IN_GROUP
                members = members[~self._trusted[members]]
                worst = self._suspicion[members].max(initial=0)
                if worst >= _ENOUGH:
                    accused.append((worst, members[self._suspicion[members] == worst]))
        before = self.isolated.copy()
        for _, members in sorted(accused, key=lambda entry: -entry[0]):
            if 2 * (self.isolated.sum() + len(members)) < len(self.isolated):
                self.isolated[members] = True
        return np.flatnonzero(self.isolated & ~before)

    def trust(self, devices: Ids | Sequence[int]) -> None:
        """The operator's undo: readmit `devices`, and never isolate them again."""
        count = len(self.isolated)
        if unknown := [int(device) for device in devices if not 0 <= device < count]:
            raise InputError(f"There is no device {unknown[0]}: devices are numbered from 0 to {count - 1}.")
        chosen = np.asarray(devices, np.int64)
        self._trusted[chosen] = True
        self.isolated[chosen] = False

    def state(self) -> dict[str, Array]:
        return {name: array.copy() for name, array in self._arrays().items()}

    def restore(self, state: Mapping[str, Array]) -> None:
        arrays = self._arrays()
        if any(name not in state or state[name].shape != array.shape for name, array in arrays.items()):
            raise InputError(
                f"The checkpoint does not describe {len(self.isolated)} devices. "
                "Resume with the devices that the run began with."
            )
        for name, array in arrays.items():
            array[:] = state[name]

    def _arrays(self) -> dict[str, Array]:
        return {"isolated": self.isolated, "trusted": self._trusted, "suspicion": self._suspicion}
