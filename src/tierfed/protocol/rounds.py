"""Who is invited to a round, whose update counts, and when it closes.

Events name many devices at once, each with its own time, so a simulation can hand over a whole cohort.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from tierfed.core.arrays import Flags, Floats, Ids
from tierfed.core.seeds import Purpose, generator


@lru_cache(maxsize=1)
def _cycle(seed: int, cycle: int, devices: int) -> Ids:
    return generator(seed, Purpose.COHORT, cycle).permutation(devices)


def invite(seed: int, round_: int, eligible: Ids, count: int | None) -> Ids:
    """The cohort for a round, counted from 0. Devices are drawn without replacement until too few are left.

    All are then used about equally often, and `most_invitations` bounds what privacy can cost any one.
    """
    if count is None or count >= len(eligible):
        return eligible
    cycle, place = divmod(round_, len(eligible) // count)
    return np.sort(eligible[_cycle(seed, cycle, len(eligible))[place * count : (place + 1) * count]])


def most_invitations(rounds: int, devices: int, count: int | None) -> int:
    return math.ceil(rounds / (devices // min(count or devices, devices)))


def needed(invited: int, quorum: float) -> int:
    return max(math.ceil(quorum * invited - 1e-9), 1)


@dataclass(frozen=True)
class Turn:
    """One wait for updates. It ends when every invited device has been heard of, or at the deadline."""

    invited: Ids  # Ascending.
    deadline: float
    needed: int
    heard: Floats  # When each device's update, or news of its failure, came. Infinite until then.
    counted: Flags

    @classmethod
    def open(cls, invited: Ids, now: float, *, patience: float | None, quorum: float) -> "Turn":
        deadline = math.inf if patience is None else now + patience
        return cls(
            invited,
            deadline,
            needed(len(invited), quorum),
            np.full(len(invited), np.inf),
            np.zeros(len(invited), bool),
        )

    def hear(self, devices: Ids, now: Floats, *, succeeded: Flags) -> "Turn":
        """Take in updates and failures. Those that are late, repeated or not invited change nothing."""
        if not len(self.invited):
            return self
        places = np.searchsorted(self.invited, devices).clip(max=len(self.invited) - 1)
        fresh = (self.invited[places] == devices) & (now <= self.deadline) & np.isinf(self.heard[places])
        heard, counted = self.heard.copy(), self.counted.copy()
        heard[places[fresh]], counted[places[fresh]] = now[fresh], succeeded[fresh]
        return replace(self, heard=heard, counted=counted)

    @property
    def arrived(self) -> Ids:
        return self.invited[self.counted]

    @property
    def closes_at(self) -> float:
        return min(float(self.heard.max(initial=0)), self.deadline)
