"""What simulated devices do in a turn: train, and make the result fit to send."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.compression import with_feedback
from tierfed.core.methods import Method
from tierfed.core.sums import Traffic
from tierfed.core.work import Assignment, Executor
from tierfed.protocol.tiers import Layout, device_uploads, usable
from tierfed.simulate.conditions import LIE, Conditions


@dataclass(frozen=True)
class Uploads:
    devices: Ids
    vectors: Floats
    weights: Floats
    broken: Ids  # These had no finite update, and send nothing.


@dataclass
class Devices:
    executor: Executor
    method: Method
    layout: Layout
    weights: Floats
    conditions: Conditions
    traffic: Traffic

    def __post_init__(self) -> None:
        self.state: dict[str, Array] = {}
        if self.method.job.compress == "int8":
            self.state["residuals"] = np.zeros((len(self.weights), self.layout.model), np.float32)

    def upload(
        self, assignment: Assignment, noise: Floats | None, damping: Floats | None
    ) -> Iterator[Uploads]:
        """`damping` has a factor for each assigned device; `noise` has a multiplier for every device."""
        start, size = time.process_time(), self.layout.model
        for trained in self.executor.train(assignment):
            devices = trained.devices
            own_noise = None if noise is None else noise[devices]
            vectors = device_uploads(self.method, self.layout, trained, assignment.lr, own_noise)
            if damping is not None:
                vectors[:, :size] *= damping[np.searchsorted(assignment.devices, devices), None]
            if self.method.job.liar_share:
                vectors[self.conditions.liars[devices], :size] *= LIE
            sound = usable(vectors)
            if len(broken := devices[~sound]):
                devices, vectors = devices[sound], vectors[sound]
            if self.state and len(devices):
                vectors[:, :size] = with_feedback(self.state["residuals"], devices, vectors[:, :size])
            self.traffic.device_seconds += time.process_time() - start
            yield Uploads(devices, vectors, self.weights[devices], broken)
            start = time.process_time()
