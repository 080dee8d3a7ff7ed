"""Hosts and tasks as arrays. Units are cores, GiB, MB/s and seconds."""

import os
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tierfed.core.arrays import Floats, Ids

Location = str | os.PathLike[str]
CATEGORIES = ("cpu", "memory", "disk", "network")
RESOURCES = (*CATEGORIES, "gpu")  # A GPU is only a limit: its use is not measured.
UNITS = ("cores", "GiB", "MB/s", "MB/s", "GPUs")
MEASURES = ("cpu", "memory", "disk_read", "disk_write", "network_in", "network_out")
RESOURCE_OF = np.array([0, 1, 2, 2, 3, 3])
# Adds measures up by resource.
FOLD = (np.arange(len(CATEGORIES))[:, None] == RESOURCE_OF).astype(np.float32)
LOAD = np.array([0.5, 0.5, 0, 0], np.float32)  # A host's load is this mix of the shares that it uses.
MOST_HOSTS, MOST_TASKS = 100_000, 1_000_000
_SPLIT = np.array([1, 1, 0.5, 0.5, 0.5, 0.5])


def as_use(request: Floats) -> Floats:
    """What is measured of a task that uses just what it asks for. Resources are on the last axis."""
    use: Floats = request[..., RESOURCE_OF] * _SPLIT
    return use


@dataclass(frozen=True)
class Hosts:
    names: list[str]
    capacity: Floats  # [host, resource]. Infinite for a disk or network whose speed is not stated.
    allocated: Floats  # [host, resource]: what the tasks already there asked for.
    used: Floats  # [host, measure], NaN where unknown.
    overcommit: float = 1.0

    @classmethod
    def idle(cls, names: list[str], capacity: Floats, overcommit: float = 1.0) -> Self:
        return cls(
            names, capacity, np.zeros_like(capacity), np.zeros((len(names), len(MEASURES))), overcommit
        )

    def __len__(self) -> int:
        return len(self.names)

    @property
    def limit(self) -> Floats:
        """The most that a host's tasks may ask for together."""
        return self.capacity * [self.overcommit, self.overcommit, 1, 1, 1]

    def drawn(self, count: int, rng: np.random.Generator) -> Self:
        """`count` idle hosts in the same mix of sizes, in random order."""
        by_size = np.lexsort(self.capacity.T)
        places = (np.arange(count) + 0.5) * len(self) / count
        chosen = rng.permutation(by_size[places.astype(int)])
        return self.idle([f"host-{n + 1}" for n in range(count)], self.capacity[chosen], self.overcommit)


@dataclass(frozen=True)
class Tasks:
    """Task `i` uses `samples[first[i]:first[i] + count[i]]`, spread evenly over its duration."""

    names: list[str]
    request: Floats  # [task, resource]
    arrival: Floats
    duration: Floats  # When nothing slows it down.
    queue: Ids
    source: Ids  # Tasks that were cut from one machine's record share this.
    first: Ids
    count: Ids
    samples: Floats  # [sample, measure]

    def __len__(self) -> int:
        return len(self.names)

    def take(self, rows: Ids) -> Self:
        columns = ("request", "arrival", "duration", "queue", "source", "first", "count")
        names = [self.names[row] for row in rows.tolist()]
        return replace(self, names=names, **{name: getattr(self, name)[rows] for name in columns})

    def use(self, rows: Ids | int, progress: Floats) -> Floats:
        """What tasks use after `progress` seconds of work, with measures on a new last axis."""
        count, share = self.count[rows], progress / self.duration[rows]
        sample = np.clip((share * count).astype(np.int64), 0, count - 1)
        return self.samples[self.first[rows] + sample] * (share < 1)[..., None]

    def scaled(self, cpu: float, bandwidth: float) -> Self:
        """With more demand, both asked for and used."""
        if cpu == bandwidth == 1:
            return self
        factors = np.array([cpu, 1, 1, bandwidth, 1], np.float32)
        return replace(self, request=self.request * factors, samples=self.samples * factors[RESOURCE_OF])

    @property
    def typical_durations(self) -> Floats:
        """Durations without the few that outlast any replay."""
        return np.minimum(self.duration, np.quantile(self.duration, 0.99))

    def paced(self, hosts: Hosts, load: float) -> Self:
        """With arrivals drawn together or apart, so that they ask for `load` of the scarcest resource."""
        limit = hosts.limit.sum(axis=0)
        asked = self.typical_durations @ self.request
        span = (asked[limit > 0] / limit[limit > 0]).max() / load
        since = self.arrival - self.arrival.min()
        return replace(
            self, arrival=since / since.max() * span if since.any() else np.linspace(0, span, len(self))
        )

    def categories(self, hosts: Hosts) -> Ids:
        """The resource of which each task really used the largest share, measured against all the hosts."""
        sums = np.zeros((len(self.samples) + 1, len(MEASURES)))
        np.cumsum(self.samples, axis=0, dtype=np.float64, out=sums[1:])
        used = (sums[self.first + self.count] - sums[self.first]) @ FOLD.T
        bound: Ids = (used / hosts.capacity[:, : len(CATEGORIES)].sum(axis=0)).argmax(axis=1)
        return bound
