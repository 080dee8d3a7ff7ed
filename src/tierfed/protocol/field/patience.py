"""How long to wait for whom. Heartbeats tell a slow device from a dead one, so neither holds up the other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

HEARTBEAT = 1.5  # Seconds between a working device's signs of life, and for which a poll is held.
SILENCE = 6.0  # After this a device is taken for dead, if the others can go on without it.
RESCUE = 45.0  # How long a sum that cannot go on without a silent party waits for it to come back.
EDGE_SILENCE = 20.0  # Longer than a device's, since a whole edge's uploads are given up with it.
FIRST_PATIENCE = 3600.0  # For a device that is alive but has never finished a round.
_LEAST_PATIENCE, _MOST_PATIENCE = 120.0, 7 * 86400.0
MOST_HOLD = 15.0  # Under the idle limits of common balancers.
LEAST_REST, MOST_REST = 0.25, 900.0  # The second is how late a resting device may learn of a cancelled job.


def hold_for(devices: int) -> float:
    """A crowded edge holds polls for longer, so that signs of life alone do not keep it busy."""
    return min(HEARTBEAT * max(devices / 100, 1), MOST_HOLD)


def least_rest(devices: int) -> float:
    return min(max(LEAST_REST, devices / 100), MOST_HOLD)


def rest_in_job(waited: float, deadline: float | None = None) -> float:
    """A share of the wait so far, so that looking back costs few calls and adds little to a round."""
    return max(min(waited / 3, 20, deadline / 4 if deadline else 20), 0)


def rest_without_job(idle: float) -> float:
    return min(max(idle / 10, 1), 300)


def next_patience(patience: float, slowest: float, *, cut_off: bool) -> float:
    """Several times the slowest recent turn. It falls gently, and doubles if a working device was cut off."""
    return min(2 * patience, _MOST_PATIENCE) if cut_off else max(_LEAST_PATIENCE, 5 * slowest, 0.8 * patience)


@dataclass(frozen=True)
class Wait:
    """One stage of one group's sum."""

    answers: int
    needed: int
    silences: Sequence[float]  # For each device that may still answer, the time since it was last heard.
    elapsed: float
    patience: float

    @property
    def verdict(self) -> Literal["wait", "go on", "cut off", "give up"]:
        alive = sum(silence < SILENCE for silence in self.silences)
        if self.answers >= self.needed:
            return "go on" if not alive else "cut off" if self.elapsed > self.patience else "wait"
        may_return = sum(silence < RESCUE for silence in self.silences)
        hopeless = self.answers + may_return < self.needed or self.elapsed > self.patience
        return "give up" if hopeless else "wait"
