"""Replays tasks on hosts under one policy. The events are arrivals, ends and readings of the hosts.

A host whose tasks demand more than it has, of anything, slows them all in proportion. Demand and speed are
worked out at each reading, and a policy sees only the last reading, as it would in a real cluster.
"""

import heapq
from dataclasses import dataclass

import numpy as np

from tierfed.core.arrays import Floats, Ids
from tierfed.placement.policies import Policy
from tierfed.placement.records import FOLD, LOAD, MEASURES, RESOURCES

_READING_SECONDS = 60.0
_FEWEST_READINGS = 100
_OVER = 1 + 1e-4  # Rounding must not turn a full host into an overloaded one.
CURVES = ("time", "imbalance", "overload", "mean_load", "highest_load", "waiting")


@dataclass(frozen=True)
class Outcome:
    """Imbalance, overload and throughput cover the time in which tasks arrive, the same for every policy."""

    hosts: Ids  # Each task's host, or -1 if it is too large for any.
    starts: Floats
    ends: Floats  # Infinite for a task that outlasts the replay.
    curves: dict[str, Floats]
    figures: dict[str, float]


class Simulation:
    def __init__(self, policy: Policy, most_readings: int = 10_000) -> None:
        self._policy, self._pool, self._tasks = policy, policy.pool, policy.tasks
        tasks, count = policy.tasks, len(policy.tasks)
        self._begin = float(tasks.arrival.min())
        # Tasks that all come at once are watched for as long as they typically last.
        self._span = max(float(np.ptp(tasks.arrival)), float(np.median(tasks.duration)))
        self._interval = min(max(_READING_SECONDS, self._span / most_readings), self._span / _FEWEST_READINGS)
        self._hosts = np.full(count, -1)
        self._starts, self._ends = np.full(count, np.nan), np.full(count, np.inf)
        self._progress, self._since = np.zeros(count), np.zeros(count)
        self._running: set[int] = set()
        self._waiting: list[int] = []
        self._ending: list[tuple[float, int]] = []  # A heap of the tasks that end by the next reading.
        self._held = np.zeros((int(tasks.queue.max()) + 1, len(RESOURCES)))
        self._speeds = np.ones(len(policy.pool.hosts))
        self._last_reading = self._next_reading = self._begin
        self._readings: list[tuple[float, ...]] = []

    def run(self) -> Outcome:
        arrivals = self._tasks.arrival.tolist()
        for task in np.argsort(self._tasks.arrival, kind="stable").tolist():
            self._advance(arrivals[task])
            request = self._tasks.request[task]
            if not self._start(task, arrivals[task]) and self._pool.could_hold(request).any():
                self._waiting.append(task)
        self._advance(self._begin + self._span)
        while self._waiting:
            self._advance(self._next_reading)
        return self._outcome()

    def _advance(self, until: float) -> None:
        while True:
            if self._ending and self._ending[0][0] <= until:
                self._end(*heapq.heappop(self._ending))
            elif self._next_reading <= until:
                self._read(self._next_reading)
            else:
                return

    def _start(self, task: int, now: float) -> bool:
        request = self._tasks.request[task]
        if not (fitting := self._pool.fits(request)).any():
            return False
        host = self._policy.choose(task, fitting, now)
        self._pool.add(host, request)
        if self._policy.hindsight:
            self._policy.hindsight.add(host, task)
        self._held[self._tasks.queue[task]] += request
        self._hosts[task], self._starts[task], self._since[task] = host, now, now
        self._running.add(task)
        if (end := now + self._tasks.duration[task] / self._speeds[host]) <= self._next_reading:
            heapq.heappush(self._ending, (end, task))
        return True

    def _end(self, now: float, task: int) -> None:
        host, request = int(self._hosts[task]), self._tasks.request[task]
        self._pool.remove(host, request, unseen=self._starts[task] > self._last_reading)
        if self._policy.hindsight:
            self._policy.hindsight.remove(host, task)
        self._held[self._tasks.queue[task]] -= request
        self._running.remove(task)
        self._ends[task] = now
        # What waits fitted nowhere, so only this host can take any of it.
        waiting = np.array(self._waiting, np.int64)
        while len(waiting := waiting[(self._tasks.request[waiting] <= self._pool.room(host)).all(axis=1)]):
            place = self._policy.next_task(waiting, self._held)
            self._start(chosen := int(waiting[place]), now)
            self._waiting.remove(chosen)
            waiting = np.delete(waiting, place)

    def _read(self, now: float) -> None:
        running = np.fromiter(self._running, np.int64, len(self._running))
        hosts, count = self._hosts[running], len(self._speeds)
        self._progress[running] += (now - self._since[running]) * self._speeds[hosts]
        self._since[running], progress = now, self._progress[running]
        use = self._tasks.use(running, progress)
        demand = np.array([np.bincount(hosts, use[:, at], count) for at in range(len(MEASURES))], np.float64)
        shares = FOLD @ demand * self._pool.per_unit
        overloaded = (peak := shares.max(axis=0)) > _OVER
        self._speeds = 1 / np.where(overloaded, peak, 1)
        # No meter reads more than a host has.
        self._pool.observe((demand / (FOLD.T @ np.maximum(shares, 1))).T)
        if self._policy.hindsight:
            self._policy.hindsight.observe(running, hosts, progress)

        late = now - self._begin - self._span
        if late <= 0:
            load = LOAD @ np.minimum(shares, 1)
            self._readings.append(
                (now, load.std(), overloaded.mean(), load.mean(), load.max(), len(self._waiting))
            )
        # A backlog may take very long to clear, so readings then thin out.
        self._last_reading, self._next_reading = now, now + max(self._interval, late / 200)
        ends = now + np.maximum(self._tasks.duration[running] - progress, 0) / self._speeds[hosts]
        soon = ends <= self._next_reading
        self._ending = sorted(zip(ends[soon].tolist(), running[soon].tolist(), strict=True))

    def _outcome(self) -> Outcome:
        curves = dict(zip(CURVES, np.array(self._readings).T, strict=True))
        curves["time"] = curves["time"] - self._begin
        waits = (self._starts - self._tasks.arrival)[self._hosts >= 0]
        figures = {
            "imbalance": float(curves["imbalance"].mean()),
            "overload": float(curves["overload"].mean()),
            "throughput": float((self._ends <= self._begin + self._span).sum() / self._span * 3600),
            "mean_wait": float(waits.mean()) if len(waits) else 0.0,
        }
        return Outcome(self._hosts, self._starts, self._ends, curves, figures)
