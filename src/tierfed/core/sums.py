"""Aggregation is a sum: every tier adds weighted vectors, and whoever needs the mean divides last."""

from collections.abc import Callable, Sequence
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
    edge_seconds: float = 0.0
    cloud_seconds: float = 0.0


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


class PlainAggregator:
    """Adds in the clear: one running sum for each group."""

    def __init__(self, traffic: Traffic, size_of: Callable[[int], int] | None = None) -> None:
        """`size_of` gives the bytes in an update of some length, if that is not four for each value."""
        self._traffic = traffic
        self._size_of = size_of or (lambda length: 4 * length)

    def open(self, groups: Sequence[Ids], length: int, *, statistics: bool = False) -> Collector:
        return _PlainSum(groups, length, 8 * length if statistics else self._size_of(length), self._traffic)


class _PlainSum:
    def __init__(self, groups: Sequence[Ids], length: int, upload_size: int, traffic: Traffic) -> None:
        members = np.concatenate(groups)
        order = np.argsort(members)
        self._members = members[order]
        self._group = np.repeat(np.arange(len(groups)), [len(group) for group in groups])[order]
        self._added = np.zeros(len(members), dtype=bool)
        self._totals = np.zeros((len(groups), length))
        self._weights = np.zeros(len(groups))
        self._upload_size, self._traffic = upload_size, traffic

    def add(self, devices: Ids, vectors: Floats, weights: Floats) -> Ids:
        places = np.searchsorted(self._members, devices)
        self._added[places] = True
        groups = self._group[places]
        present = np.unique(groups)
        for group in present:
            rows = slice(None) if len(present) == 1 else groups == group
            # einsum, not a matrix product: BLAS would wake a second thread pool to fight PyTorch's.
            self._totals[group] += np.einsum("d,dv->v", weights[rows].astype(vectors.dtype), vectors[rows])
            self._weights[group] += weights[rows].sum()
        self._traffic.device_up += len(devices) * self._upload_size
        return devices[:0]

    def close(self) -> list[Partial]:
        devices, groups = self._members[self._added], self._group[self._added]
        return [
            Partial(self._totals[group], float(self._weights[group]), devices[groups == group])
            for group in np.unique(groups)
        ]
