"""Turns a centre's history into training rows, by replaying it and noting what each choice would have cost."""

from dataclasses import replace

import numpy as np

from tierfed.core.arrays import Flags, Floats
from tierfed.core.errors import InputError
from tierfed.placement.features import features
from tierfed.placement.policies import Bound, best, least_used
from tierfed.placement.pool import Pool
from tierfed.placement.records import CATEGORIES, LOAD, RESOURCE_OF, Hosts, Tasks
from tierfed.placement.simulation import Simulation

CANDIDATES = 16  # Hosts in a training row. The scorer itself takes any number.
_HOSTS = 32
_LOADS = (0.25, 0.5, 0.65, 0.9)
_TASKS = (2500, 12_000)  # In one replay: enough to fill the hosts a few times over, within these.
_ROWS = 1500  # From one replay.
_FOLLOW_BOUND = 0.3
# Below the bound's own: a scorer that is unsure of a task's use is otherwise too shy of small hosts.
_OWN_WEIGHT = 0.5
_VARIED = 0.7  # The share of tasks that are varied.
_SIZE_SPREAD, _ASKING_SPREAD = 0.5, 0.35  # Of the logarithms of such a task's size, and of its request.
_SAMPLES = 48


class _Teacher(Bound):
    """Places mostly as least-used would, and else as the bound would.

    A scorer has to mend clusters that were filled without hindsight, so those are what it must learn from.
    """

    def __init__(self, pool: Pool, tasks: Tasks, varied: Flags, seed: int) -> None:
        super().__init__(pool, tasks, seed)
        self._categories = np.eye(len(CATEGORIES), dtype=np.float32)[tasks.categories(pool.hosts)]
        self._categories[varied] = 0  # Made-up requests would blur what real ones tell of the category.
        self._share = LOAD[:2] / pool.capacity[:2].mean(axis=1)
        self.x: list[Floats] = []
        self.y: list[Floats] = []

    def choose(self, task: int, fitting: Flags, now: float) -> int:
        request, candidates = self.tasks.request[task], np.flatnonzero(fitting)
        noted = len(candidates) > 1 and self.rng.random() * len(self.tasks) < _ROWS
        followed = self.rng.random() < _FOLLOW_BOUND
        if noted or followed:
            costs = self.hindsight.costs(task, _OWN_WEIGHT)
        if noted:
            shown = np.resize(self.rng.permutation(candidates), CANDIDATES)
            # Scaled only by what is known on arrival, so the best choice on average stays the best.
            regrets = (costs[shown] - costs[shown].min()) / (self._share @ request[:2] + 1e-3)
            self.x.append(features(self.pool, request)[:, shown])
            self.y.append(np.concatenate([regrets, self._categories[task]], dtype=np.float32))
        return best(-costs if followed else least_used(self.pool, request), fitting)


def _varied(history: Tasks, varied: Flags, rng: np.random.Generator) -> Tasks:
    """Tasks like those of the history, with the CPU and memory of some resized, and asking for more or less.

    A history has few distinct sizes. Unvaried, the scorer learns them by heart and is lost on any other.
    """
    count = len(varied)
    tasks, rows = history.take(rng.integers(len(history), size=count)), np.arange(count)
    size, asking = np.ones((2, *tasks.request.shape), np.float32)
    size[varied, :2] = rng.lognormal(0, _SIZE_SPREAD, (varied.sum(), 2))
    asking[varied, :2] = rng.lognormal(0, _ASKING_SPREAD, (varied.sum(), 2))
    moments = tasks.duration[:, None] * (np.arange(_SAMPLES) + 0.5) / _SAMPLES
    samples = tasks.use(rows[:, None], moments) * size[:, None, RESOURCE_OF]
    return replace(
        tasks,
        request=tasks.request * size * asking,
        arrival=rng.exponential(size=count).cumsum(),
        first=rows * _SAMPLES,
        count=np.full(count, _SAMPLES),
        samples=samples.reshape(count * _SAMPLES, -1),
    )


def lessons(name: str, hosts: Hosts, history: Tasks, seed: list[int]) -> tuple[Floats, Floats]:
    """Features, [row, feature, host]; and for each row its hosts' regrets, then its category, one-hot or all 0.

    Tasks are drawn from the history and replayed at several loads, so that it need not have been busy itself.
    """
    rng = np.random.default_rng(seed)
    x, y = [], []
    for load in _LOADS:
        some = hosts.drawn(_HOSTS, rng)
        span = history.paced(some, load).arrival.max()
        at_once = history.typical_durations.sum() / max(span, 1e-9)
        varied = rng.random(int(np.clip(3 * at_once, *_TASKS))) < _VARIED
        tasks = _varied(history, varied, rng).paced(some, load)
        teacher = _Teacher(Pool(some), tasks, varied, int(rng.integers(2**63)))
        Simulation(teacher, most_readings=500).run()
        x += teacher.x
        y += teacher.y
    if not x:
        raise InputError(f"No task in {name} fits on any of its hosts. Check that both are in cores and GiB.")
    return np.stack(x), np.stack(y)
