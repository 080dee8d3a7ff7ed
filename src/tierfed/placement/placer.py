"""Hosts and tasks in, assignments out."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from tierfed.core.arrays import Array, Floats
from tierfed.core.errors import InputError, nearest
from tierfed.core.events import Listener, Notice
from tierfed.core.job import validated
from tierfed.data.words import listing
from tierfed.placement.feeds import Reading, open_feed
from tierfed.placement.model import Model, scorer_of
from tierfed.placement.options import AssignOptions
from tierfed.placement.policies import best
from tierfed.placement.pool import Pool
from tierfed.placement.ranking import Placed, Ranker
from tierfed.placement.records import RESOURCE_OF, RESOURCES, Location
from tierfed.placement.tables import ALLOCATED, LARGEST, USED, read_hosts, read_readings, read_requests
from tierfed.report.progress import log_notices


@dataclass(frozen=True)
class Assignment:
    task: str
    host: str | None  # None if the task fits nowhere.
    category: str | None  # The resource that the model expects to bind it.
    policy: str
    reason: str | None = None  # Why it fits nowhere.


class Placer:
    """Places tasks one after another, and counts each until readings show it. Not for several threads at once.

    `hosts` is a table: a path, a data frame or a list of dicts. Without a `model` the rule is least-used.

    >>> placer = Placer([{"host": "a", "cpu": 8, "memory": 32}, {"host": "b", "cpu": 8, "memory": 32}])
    >>> [placer.place(name, cpu=6, memory=4).host for name in ("first", "second", "third")]
    ['a', 'b', None]
    """

    def __init__(
        self,
        hosts: Any,
        model: Location | Model | None = None,
        *,
        on_event: Listener = log_notices,
        **options: Any,
    ) -> None:
        self._options = chosen = validated(AssignOptions, options)
        self._pool = Pool(table := read_hosts(hosts, chosen, chosen.overcommit))
        self._ranker = Ranker(scorer_of(model, chosen.centre), chosen, open_feed(chosen))
        self._places = {name: at for at, name in enumerate(table.names)}
        self._placed: dict[str, Placed] = {}
        self._listen, self._next_look = on_event, 0.0
        self._live = self._ranker.feed is not None
        self._warned: str | None = None
        unread = np.isnan(table.used[:, :2]).any(axis=1) & table.allocated.any(axis=1)
        if unread.any() and not self._live:
            names = listing(np.array(table.names)[unread].tolist(), 3)
            on_event(
                Notice(f"There is no cpu_used or memory_used for {names}, so requests stand in for use.")
            )

    def observe(self, readings: Any) -> None:
        """Take fresh readings: a table with `host` and the `_used` columns. They go stale after `max_age`."""
        found, now = read_readings(readings, self._options), time.time()
        for name in found.keys() - self._places.keys():
            raise InputError(
                f"There is no host {name!r}.{nearest(name, self._places)} Leave out its reading."
            )
        self._ranker.readings |= {host: Reading(now, used) for host, used in found.items()}
        self._ranker.failure = None
        self._live = True
        self._update()

    def _update(self) -> None:
        self._ranker.update(self._pool, self._placed.values(), time.time())
        self._next_look = time.monotonic() + self._options.interval
        if self._ranker.warning not in (None, self._warned):
            self._listen(Notice(f"Warning: {self._ranker.warning}"))
        self._warned = self._ranker.warning

    def place(
        self, task: str, *, cpu: float, memory: float, disk: float = 0, network: float = 0, gpu: float = 0
    ) -> Assignment:
        """Requests are in cores, GiB, MB/s and GPUs. The task holds them until it is released."""
        amounts = (cpu, memory, disk, network, gpu)
        try:
            sound = all(0 <= amount <= LARGEST for amount in amounts)
        except (TypeError, ValueError):
            sound = False
        if not sound:
            raise InputError(f"The task {task!r} requests {amounts}. Give numbers from 0 up.")
        self._check_new(task)
        return self._place(task, np.array(amounts, np.float64))

    def assign(self, tasks: Any) -> list[Assignment]:
        """Place a table of tasks, in order."""
        names, requests = read_requests(tasks, self._options)
        for name in names:
            self._check_new(name)
        return list(map(self._place, names, requests))

    def _check_new(self, task: str) -> None:
        if task in self._placed:
            raise InputError(f"The task {task!r} is already placed. Release it first, or use another name.")

    def _place(self, task: str, request: Floats) -> Assignment:
        pool, ranker = self._pool, self._ranker
        if self._live and time.monotonic() >= self._next_look:
            ranker.fetch()
            self._update()
        if not (fitting := pool.fits(request)).any():
            return Assignment(task, None, None, ranker.policy, pool.why_not(request))
        scores, category = ranker.rank(pool, request)
        pool.add(host := best(scores, fitting), request)
        self._placed[task] = placed = Placed(pool.hosts.names[host], request, time.time())
        return Assignment(task, placed.host, category, ranker.policy)

    def release(self, task: str) -> None:
        """The task has ended."""
        if not (placed := self._placed.pop(task, None)):
            raise InputError(f"The task {task!r} is not placed, so it cannot be released.")
        self._pool.remove(self._places[placed.host], placed.request, unseen=self._ranker.unseen(placed))

    def hosts(self) -> dict[str, Array]:
        """The columns of the table of hosts, with the tasks placed here counted in."""
        pool, capacity = self._pool, self._pool.hosts.capacity.T
        stated = np.where(np.isinf(capacity), np.nan, capacity)
        columns = [*stated, *pool.allocated.round(9), *(pool.shares * stated[RESOURCE_OF]).round(4)]
        return {"host": np.array(pool.hosts.names)} | dict(
            zip((*RESOURCES, *ALLOCATED, *USED), columns, strict=True)
        )


def assign(hosts: Any, tasks: Any, model: Location | Model | None = None, **options: Any) -> list[Assignment]:
    """An assignment for each task, in order. The arguments are those of `Placer`."""
    return Placer(hosts, model, **options).assign(tasks)
