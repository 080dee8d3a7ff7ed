"""Training with no one to share with: `alone`, and the personal epochs after a federated run."""

import time

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.job import Job
from tierfed.core.sums import Traffic
from tierfed.core.work import Assignment, Executor
from tierfed.protocol.journal import Facts
from tierfed.protocol.tiers import learning_rate
from tierfed.simulate.federation import State


class Solo:
    """A model for each device. `weights` is the one with the most rows behind it."""

    clock = 0.0

    def __init__(self, job: Job, weights: Floats, executor: Executor, rows: Ids, traffic: Traffic) -> None:
        self._job, self._executor, self._rows, self._traffic = job, executor, rows, traffic
        self._own: dict[str, Array] = {"models": np.tile(weights, (len(rows), 1))}

    @property
    def models(self) -> Floats:
        return self._own["models"]

    @property
    def weights(self) -> Floats:
        largest: Floats = self.models[self._rows.argmax()]
        return largest

    @property
    def state(self) -> State:
        return {"solo": self._own}

    def round(self, number: int) -> Facts:
        assert self._job.edge_rounds and self._job.local_epochs
        turns = range(number * self._job.edge_rounds, (number + 1) * self._job.edge_rounds)
        return [self.train(turn, self._job.local_epochs, learning_rate(self._job, turn)) for turn in turns][
            -1
        ]

    def train(self, turn: int, epochs: float, lr: float) -> Facts:
        devices, facts, losses, start = np.flatnonzero(self._rows), Facts(), 0.0, time.process_time()
        for trained in self._executor.train(Assignment(devices, self.models, devices, turn, epochs, lr)):
            usable = np.isfinite(trained.updates).all(axis=1)
            self.models[trained.devices[usable]] += trained.updates[usable]
            facts.left_out.update(trained.devices[~usable].tolist())
            facts.counted += int(usable.sum())
            losses += float(np.nan_to_num(trained.losses[usable]).sum())
        facts.loss = losses / facts.counted if facts.counted else None
        self._traffic.device_seconds += time.process_time() - start
        return facts
