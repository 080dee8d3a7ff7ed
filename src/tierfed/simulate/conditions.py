"""The simulated world: how long devices take, which fail, and which lie."""

import numpy as np

from tierfed.core.arrays import Flags, Floats, Ids
from tierfed.core.job import Job
from tierfed.core.seeds import Purpose, derive, generator, uniform

SECONDS_A_ROW = 0.001
LIE = -10.0


def _marked(job: Job, purpose: Purpose, share: float, devices: int) -> Flags:
    marked = np.zeros(devices, bool)
    if share:
        marked[generator(job.seed, purpose).permutation(devices)[: max(round(share * devices), 1)]] = True
    return marked


class Conditions:
    def __init__(self, job: Job, rows_a_turn: Floats) -> None:
        self._job = job
        slow = _marked(job, Purpose.SLOW, job.slow_share, len(rows_a_turn))
        self.seconds: Floats = rows_a_turn * SECONDS_A_ROW * np.where(slow, job.slow_factor, 1)
        self.liars = _marked(job, Purpose.LIARS, job.liar_share, len(rows_a_turn))

    def succeed(self, devices: Ids, attempt: int | Ids) -> Flags:
        if not self._job.drop_rate:
            return np.ones(len(devices), bool)
        return uniform(derive(self._job.seed, Purpose.FAILURE, attempt, devices)) >= self._job.drop_rate
