"""The simulated world: how long devices take, which fail, which lie, and which come and go."""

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


def rows_in_a_turn(job: Job, sizes: Ids) -> Floats:
    assert job.local_epochs
    # Under privacy, when an update arrives must not tell how many rows are behind it.
    return np.full(len(sizes), 1000.0) if job.unit else sizes * job.local_epochs


class Conditions:
    def __init__(self, job: Job, rows_a_turn: Floats) -> None:
        self._job = job
        slow = _marked(job, Purpose.SLOW, job.slow_share, len(rows_a_turn))
        self.seconds: Floats = rows_a_turn * SECONDS_A_ROW * np.where(slow, job.slow_factor, 1)
        self.liars = _marked(job, Purpose.LIARS, job.liar_share, len(rows_a_turn))
        # Each restless device joins, leaves or moves to the next edge, at a round of its own.
        restless = np.flatnonzero(_marked(job, Purpose.CHURN, job.churn, len(rows_a_turn)))
        self._joins, self._leaves, self._moves = (np.full(len(rows_a_turn), at) for at in (0, np.inf, np.inf))
        when = generator(job.seed, Purpose.CHURN, 1).integers(1, max(job.rounds or 2, 2), len(restless))
        for kind, rounds in enumerate((self._joins, self._leaves, self._moves)):
            rounds[restless[kind::3]] = when[kind::3]

    def present(self, devices: Ids, round_: int) -> Ids:
        if not self._job.churn:
            return devices
        return devices[(self._joins[devices] <= round_) & (round_ < self._leaves[devices])]

    def edges(self, first: Ids, round_: int) -> Ids:
        return (first + (self._moves <= round_)) % self._job.edges if self._job.churn else first

    def succeed(self, devices: Ids, attempt: int | Ids) -> Flags:
        if not self._job.drop_rate:
            return np.ones(len(devices), bool)
        return uniform(derive(self._job.seed, Purpose.FAILURE, attempt, devices)) >= self._job.drop_rate
