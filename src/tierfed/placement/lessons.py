"""Turns a centre's history into training rows, by replaying it and noting what each choice would have cost."""

from dataclasses import replace

import numpy as np

from tierfed.core.arrays import Flags, Floats
from tierfed.core.errors import InputError
from tierfed.placement.features import features
from tierfed.placement.policies import Bound, best, least_used
from tierfed.placement.pool import Pool
from tierfed.placement.records import CATEGORIES, LOAD, Hosts, Tasks
from tierfed.placement.simulation import Simulation

CANDIDATES = 16  # Hosts in a training row. The scorer itself takes any number.
_HOSTS = 32
_LOADS = (0.35, 0.5, 0.65, 0.8)
_TASKS = (2500, 12_000)  # In one replay: enough to fill the hosts a few times over, within these.
_ROWS = 1500  # From one replay.
_FOLLOW_BOUND = 0.8
# Below the bound's own: a scorer that is unsure of a task's use is otherwise too shy of small hosts.
_OWN_WEIGHT = 0.5


class _Teacher(Bound):
    """Places mostly as the bound would, and else as least-used would: a trained scorer lies between them."""

    def __init__(self, pool: Pool, tasks: Tasks, seed: int) -> None:
        super().__init__(pool, tasks, seed)
        self._categories = np.eye(len(CATEGORIES), dtype=np.float32)[tasks.categories(pool.hosts)]
        self._share = LOAD[:2] / pool.capacity[:2].mean(axis=1)
        self.x: list[Floats] = []
        self.y: list[Floats] = []

    def choose(self, task: int, fitting: Flags, now: float) -> int:
        request, costs = self.tasks.request[task], self.hindsight.costs(task, _OWN_WEIGHT)
        if len(candidates := np.flatnonzero(fitting)) > 1 and self.rng.random() * len(self.tasks) < _ROWS:
            shown = np.resize(self.rng.permutation(candidates), CANDIDATES)
            # Scaled only by what is known on arrival, so the best choice on average stays the best.
            regrets = (costs[shown] - costs[shown].min()) / (self._share @ request[:2] + 1e-3)
            self.x.append(features(self.pool, request)[:, shown])
            self.y.append(np.concatenate([regrets, self._categories[task]], dtype=np.float32))
        return best(-costs if self.rng.random() < _FOLLOW_BOUND else least_used(self.pool, request), fitting)


def lessons(name: str, hosts: Hosts, history: Tasks, seed: list[int]) -> tuple[Floats, Floats]:
    """Features, [row, feature, host]; and for each row its hosts' regrets, then its category, one-hot.

    Tasks are drawn from the history and replayed at several loads, so that it need not have been busy itself.
    """
    rng = np.random.default_rng(seed)
    x, y = [], []
    for load in _LOADS:
        some = hosts.drawn(_HOSTS, rng)
        span = history.paced(some, load).arrival.max()
        at_once = history.typical_durations.sum() / max(span, 1e-9)
        count = int(np.clip(3 * at_once, *_TASKS))
        tasks = history.take(rng.integers(len(history), size=count))
        tasks = replace(tasks, arrival=rng.exponential(size=count).cumsum()).paced(some, load)
        Simulation(teacher := _Teacher(Pool(some), tasks, int(rng.integers(2**63))), most_readings=500).run()
        x += teacher.x
        y += teacher.y
    if not x:
        raise InputError(f"No task in {name} fits on any of its hosts. Check that both are in cores and GiB.")
    return np.stack(x), np.stack(y)
