"""What a scheduler knows of its hosts: their limits, their last readings, and what it has placed since."""

from functools import cached_property

import numpy as np

from tierfed.core.arrays import Flags, Floats
from tierfed.placement.records import CATEGORIES, FOLD, LOAD, RESOURCE_OF, RESOURCES, UNITS, Hosts, as_use

_ROUNDING = 1 + 1e-9  # Ten requests of 0.1 must fit in 1.
_LEAST_RATE = 0.05  # Even among idle tasks, a new one counts for something.


class Pool:
    """Hosts are on the last axis of every array, which keeps the work for one decision contiguous."""

    def __init__(self, hosts: Hosts) -> None:
        self.hosts = hosts
        self.capacity = np.ascontiguousarray(hosts.capacity.T * _ROUNDING)
        self.limit = np.ascontiguousarray(hosts.limit.T * _ROUNDING)
        self.allocated = hosts.allocated.T.copy()
        self.per_unit = (1 / hosts.capacity.T[: len(CATEGORIES)]).astype(np.float32, order="C")
        self._per_measure = self.per_unit[RESOURCE_OF]
        # Each capacity against the mean host's, or 1 where it is not stated.
        stated = self.per_unit > 0
        sizes = np.where(stated, hosts.capacity.T[: len(CATEGORIES)], 0)
        means = sizes.sum(axis=1, keepdims=True) / np.maximum(stated.sum(axis=1, keepdims=True), 1)
        self.sizes = np.divide(sizes, means, out=np.ones_like(sizes), where=stated).astype(
            np.float32, order="C"
        )
        self.observe(hosts.used)

    def observe(self, used: Floats, unseen: Floats | None = None) -> None:
        """Take readings, [host, measure]. `unseen` is the requests, [host, resource], too recent to show in them.

        A host without a reading is taken to use all that its tasks asked for.
        """
        recent = np.zeros_like(used) if unseen is None else as_use(unseen)
        asked, read = np.maximum(as_use(self.allocated.T) - recent, 0), ~np.isnan(used)
        used = np.where(read, used, asked)
        total = (asked * read).sum(axis=0)
        rate = np.divide((used * read).sum(axis=0), total, out=np.ones_like(total), where=total > 1e-6)
        self.rate = np.clip(rate, _LEAST_RATE, 1)  # How much of its request a task uses, over all hosts.
        self.shares = ((used + recent * self.rate).T * self._per_measure).astype(np.float32, order="C")

    def add(self, host: int, request: Floats) -> None:
        """Until the next readings, the task counts as using what tasks of its size do on average."""
        self.allocated[:, host] += request
        self.shares[:, host] += as_use(request) * self.rate * self._per_measure[:, host]

    def remove(self, host: int, request: Floats, *, unseen: bool = False) -> None:
        self.allocated[:, host] = np.maximum(self.allocated[:, host] - request, 0)
        if unseen:
            counted = as_use(request) * self.rate * self._per_measure[:, host]
            self.shares[:, host] = np.maximum(self.shares[:, host] - counted, 0)

    @cached_property
    def large_host(self) -> Floats:
        """For each resource, the limit that a tenth of the hosts with any reach. One giant does not set it."""
        stocked = (np.sort(row[row > 0]) for row in self.limit)
        return np.array([row[int(0.9 * len(row))] if len(row) else 0 for row in stocked])

    @property
    def load(self) -> Floats:
        load: Floats = LOAD @ FOLD @ self.shares
        return load

    def expected_load(self, request: Floats) -> Floats:
        """What an average task with this request would add to each host's load."""
        added: Floats = (LOAD[:2] * request[:2] * self.rate[:2]) @ self.per_unit[:2]
        return added

    def room(self, host: int | slice = slice(None)) -> Floats:
        """The largest request that fits. Overcommit never lets one task be larger than its host."""
        left: Floats = np.minimum(self.limit[:, host] - self.allocated[:, host], self.capacity[:, host])
        return left.clip(0)

    def fits(self, request: Floats) -> Flags:
        return np.asarray((request[:, None] <= self.room()).all(axis=0))

    def could_hold(self, request: Floats) -> Flags:
        """Where it would fit if nothing else were there."""
        return np.asarray((request[:, None] <= self.capacity).all(axis=0))

    def why_not(self, request: Floats) -> str:
        """Why a request fits nowhere."""
        for have, phrase in (
            (self.capacity, "the largest host has"),
            (self.room(), "the most left on a host is"),
        ):
            for name, unit, asked, most in zip(RESOURCES, UNITS, request, have.max(axis=1), strict=True):
                if asked > most:
                    return f"it needs {asked:g} {unit} ({name}), and {phrase} {round(most, 6):g}"
        short = (request[:, None] > self.room()).sum(axis=1)
        counts = ", ".join(f"{n:,} short of {name}" for name, n in zip(RESOURCES, short, strict=True) if n)
        return f"no one host has room for all that it needs: {counts}"
