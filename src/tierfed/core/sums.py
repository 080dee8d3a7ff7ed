"""Aggregation is a sum: every tier adds weighted vectors, and whoever needs the mean divides last."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tierfed.core.arrays import Floats, Ids


@dataclass(frozen=True)
class Partial:
    """The sum of weight * vector over some devices, in float64."""

    total: Floats
    weight: float
    devices: Ids

    def __add__(self, other: "Partial") -> "Partial":
        devices = np.concatenate([self.devices, other.devices])
        return Partial(self.total + other.total, self.weight + other.weight, devices)

    @property
    def mean(self) -> Floats:
        return self.total / self.weight


def merge(partials: Sequence[Partial]) -> Partial:
    return sum(partials[1:], start=partials[0])


@dataclass
class Traffic:
    """What sums have cost so far. An aggregator adds to it as messages pass."""

    device_up: int = 0
    device_down: int = 0
    edge_up: int = 0
    edge_down: int = 0
    device_seconds: float = 0.0


class Collector(Protocol):
    """One sum in progress. Each member adds once, in any order; one that never adds has dropped out."""

    def add(self, devices: Ids, vectors: Floats, weights: Floats) -> Ids:
        """Take a finite row of `vectors` and a whole-number weight from each of `devices`.

        The caller may reuse `vectors` afterwards. Returns the devices that withheld their row because it
        is outside the range that the sum can carry; they count as dropped out.
        """

    def close(self) -> list[Partial]:
        """The sums that a server gets to see. A group with too few survivors gives none."""


class Aggregator(Protocol):
    """A way to add: in the clear, under masks or under encryption."""

    def open(self, groups: Sequence[Ids], length: int, *, statistics: bool = False) -> Collector:
        """Start a sum of vectors of `length` over disjoint `groups` of devices.

        With `statistics`, vectors are counts and sums of any size, with weight 1, and keep float64's
        precision. Otherwise they are model updates.
        """
