"""What a placement really goes on to cost. This is both the label that the scorer learns, and the bound."""

import numpy as np

from tierfed.core.arrays import Floats, Ids
from tierfed.placement.pool import Pool
from tierfed.placement.records import CATEGORIES, FOLD, LOAD, Tasks

_MOMENTS = 12
_HORIZON = 0.3  # In mean lifetimes. Later tasks even out what lies further ahead.
_OVERLOAD = 0.02  # The cost of demand beyond capacity, against that of variance in load.


class Hindsight:
    """Knows what the running tasks and a new one will use, though not which tasks come later."""

    def __init__(self, pool: Pool, tasks: Tasks) -> None:
        self._pool, self._per_unit, self._tasks = pool, pool.per_unit, tasks
        # Spaced ever wider, so that a plain mean over them discounts the future exponentially.
        steps = -np.log1p(-np.arange(_MOMENTS) / _MOMENTS)
        self._ahead = steps * _HORIZON * tasks.typical_durations.mean()
        self._paths = np.zeros((len(tasks), _MOMENTS, len(CATEGORIES)), np.float32)
        self._shares = np.zeros((_MOMENTS, *pool.per_unit.shape), np.float32)

    def _path(self, task: int) -> Floats:
        path: Floats = self._tasks.use(task, self._ahead) @ FOLD.T
        return path

    def observe(self, running: Ids, hosts: Ids, progress: Floats) -> None:
        self._paths[running] = paths = (
            self._tasks.use(running[:, None], progress[:, None] + self._ahead) @ FOLD.T
        )
        cells, count = _MOMENTS * len(CATEGORIES), self._shares.shape[-1]
        places = hosts[:, None] + np.arange(cells) * count
        sums = np.bincount(places.ravel(), paths.ravel(), cells * count)
        self._shares[:] = sums.reshape(self._shares.shape) * self._per_unit

    def add(self, host: int, task: int) -> None:
        self._paths[task] = self._path(task)
        self._shares[..., host] += self._paths[task] * self._per_unit[:, host]

    def remove(self, host: int, task: int) -> None:
        self._shares[..., host] -= self._paths[task] * self._per_unit[:, host]

    def costs(self, task: int, own_weight: float = 0.7) -> Floats:
        """For each host, how much the task would add there to the squared spread of loads, and to overload.

        `own_weight` is below 1 because later tasks avoid a host that this one has loaded.
        """
        pool, before = self._pool, self._shares
        added = self._path(task)[..., None] * self._per_unit
        load, more = LOAD @ before, LOAD @ added
        # On a nearly full host, a task takes the place of an average one. Without this, idle tasks fill the
        # idlest hosts, which then stay idle.
        fullness = (pool.allocated[:2] / pool.limit[:2]).max(axis=0)
        displaced = pool.expected_load(self._tasks.request[task]) * fullness**2
        net = more - displaced * (self._ahead < self._tasks.duration[task])[:, None]
        spread = 2 * net * (load - load.sum(axis=1, keepdims=True) / load.shape[1]) + own_weight * more**2
        excess = np.minimum(np.maximum(before + added - 1, 0), added).sum(axis=1)
        cost: Floats = (spread + _OVERLOAD * excess).sum(axis=0) / _MOMENTS
        return cost
