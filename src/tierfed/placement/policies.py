"""The rules that a replay compares. Each ranks hosts for a task, and picks which waiting task goes next."""

import numpy as np

from tierfed.core.arrays import Flags, Floats, Ids
from tierfed.placement.headroom import Headroom
from tierfed.placement.hindsight import Hindsight
from tierfed.placement.pool import Pool
from tierfed.placement.records import CATEGORIES, Tasks
from tierfed.placement.scorer import Scorer


def least_allocated(pool: Pool, request: Floats) -> Floats:
    """Kubernetes' score: the mean share of CPU and memory that nobody has asked for, once the task is there."""
    asked: Floats = ((pool.allocated[:2] + request[:2, None]) / pool.limit[:2]).sum(axis=0)
    return 1 - asked / 2


def least_used(pool: Pool, request: Floats) -> Floats:
    """The share of CPU and memory left unused, by the last readings and what has been placed since.

    Counting the task itself as well, as least-allocated does, balanced worse on validation data.
    """
    return 1 - pool.load


def best(scores: Floats, fitting: Flags) -> int:
    """Hard limits are never learned: whatever the scores, the answer is a host that fits."""
    candidates = np.flatnonzero(fitting)
    return int(candidates[scores[candidates].argmax()])


class Policy:
    """Serves tasks in order of arrival. One that fits nowhere waits, and lets later ones by."""

    hindsight: Hindsight | None = None

    def __init__(self, pool: Pool, tasks: Tasks, seed: int) -> None:
        self.pool, self.tasks, self.rng = pool, tasks, np.random.default_rng(seed)

    def next_task(self, waiting: Ids, held: Floats) -> int:
        """A place in `waiting`, which is in order of arrival. `held` is [queue, resource]."""
        return 0

    def choose(self, task: int, fitting: Flags, now: float) -> int:
        raise NotImplementedError


class LeastAllocated(Policy):
    def choose(self, task: int, fitting: Flags, now: float) -> int:
        return best(least_allocated(self.pool, self.tasks.request[task]), fitting)


class LeastUsed(Policy):
    def choose(self, task: int, fitting: Flags, now: float) -> int:
        return best(least_used(self.pool, self.tasks.request[task]), fitting)


class Learned(Policy):
    def __init__(self, pool: Pool, tasks: Tasks, seed: int, scorer: Scorer, headroom: float) -> None:
        super().__init__(pool, tasks, seed)
        self._scorer, self._headroom = scorer, Headroom(headroom)
        self.categories = np.full(len(tasks), len(CATEGORIES))

    def choose(self, task: int, fitting: Flags, now: float) -> int:
        request = self.tasks.request[task]
        scores, self.categories[task] = self._scorer.score(self.pool, request)
        return best(self._headroom.spare(self.pool, request, scores), fitting)


class Bound(Policy):
    """Greedy, with knowledge that no scheduler has. It is a yardstick, not a proven optimum."""

    hindsight: Hindsight

    def __init__(self, pool: Pool, tasks: Tasks, seed: int) -> None:
        super().__init__(pool, tasks, seed)
        self.hindsight = Hindsight(pool, tasks)

    def choose(self, task: int, fitting: Flags, now: float) -> int:
        return best(-self.hindsight.costs(task), fitting)


class Fifo(Policy):
    """YARN ranks no hosts: a task goes to the next one that sends a heartbeat and has room.

    Its FIFO scheduler fills that host with all that is waiting. The other two give one task a heartbeat.
    """

    _moves_on = False
    _turn, _time = 0, np.nan

    def choose(self, task: int, fitting: Flags, now: float) -> int:
        if now != self._time:  # Heartbeats go round far faster than tasks arrive.
            self._turn, self._time = int(self.rng.integers(len(fitting))), now
        candidates = np.flatnonzero(fitting)
        host = int(candidates[np.searchsorted(candidates, self._turn) % len(candidates)])
        self._turn = host + self._moves_on
        return host


class Fair(Fifo):
    """The queue with the smallest dominant share goes first (Ghodsi and others 2011)."""

    _moves_on = True

    def next_task(self, waiting: Ids, held: Floats) -> int:
        total = np.maximum(self.pool.limit.sum(axis=1), 1e-9)
        return int((held / total).max(axis=1)[self.tasks.queue[waiting]].argmin())


class Capacity(Fifo):
    """The queue furthest below its guarantee of memory goes first, and may borrow what others leave idle."""

    _moves_on = True

    def __init__(self, pool: Pool, tasks: Tasks, seed: int) -> None:
        super().__init__(pool, tasks, seed)
        # As an operator would set them: in proportion to what each queue asks for.
        self._guarantees = np.maximum(np.bincount(tasks.queue, tasks.request[:, 1]), 1e-9)

    def next_task(self, waiting: Ids, held: Floats) -> int:
        return int((held[:, 1] / self._guarantees)[self.tasks.queue[waiting]].argmin())


RULES: dict[str, type[Policy]] = {
    "fifo": Fifo,
    "fair": Fair,
    "capacity": Capacity,
    "least-allocated": LeastAllocated,
    "least-used": LeastUsed,
}
