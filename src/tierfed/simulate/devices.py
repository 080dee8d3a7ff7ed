"""What devices do in a turn: train, and make the result fit to send."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.compression import with_feedback
from tierfed.core.job import Job
from tierfed.core.methods import Method
from tierfed.core.sums import Traffic
from tierfed.core.work import Assignment, Executor, Trained
from tierfed.privacy.noise import clip_rows, noised
from tierfed.simulate.conditions import LIE, Conditions

_LARGEST_LOSS = 1e4  # Any sum can carry this, so a huge loss never costs a device its place in a round.


@dataclass(frozen=True)
class Layout:
    """An upload: the update (trainable part first), the method's extra vector, and the loss if it is told."""

    trainable: int
    weights: int
    extra: int
    loss: bool

    @property
    def model(self) -> int:
        return self.weights + self.extra

    @property
    def length(self) -> int:
        return self.model + self.loss


@dataclass(frozen=True)
class Uploads:
    devices: Ids
    vectors: Floats
    weights: Floats
    broken: Ids  # These had no finite update, and send nothing.


@dataclass
class Devices:
    job: Job
    executor: Executor
    method: Method
    layout: Layout
    weights: Floats
    conditions: Conditions
    traffic: Traffic

    def __post_init__(self) -> None:
        self.state: dict[str, Array] = {}
        if self.job.compress == "int8":
            self.state["residuals"] = np.zeros((len(self.weights), self.layout.model), np.float32)

    def upload(
        self, assignment: Assignment, noise: Floats | None, damping: Floats | None
    ) -> Iterator[Uploads]:
        """`damping` has a factor for each assigned device; `noise` has a multiplier for every device."""
        start = time.process_time()
        for trained in self.executor.train(assignment):
            scale = None if damping is None else damping[np.searchsorted(assignment.devices, trained.devices)]
            with np.errstate(all="ignore"):
                uploads = self._prepare(trained, assignment.lr, noise, scale)
            self.traffic.device_seconds += time.process_time() - start
            yield uploads
            start = time.process_time()

    def _prepare(self, trained: Trained, lr: float, noise: Floats | None, scale: Floats | None) -> Uploads:
        layout, devices, parts = self.layout, trained.devices, [trained.updates]
        if layout.extra:
            steps = np.maximum(trained.steps, 1)
            parts.append(self.method.extra(devices, trained.updates[:, : layout.trainable], steps, lr))
        if layout.loss:
            parts.append(np.nan_to_num(trained.losses).clip(-_LARGEST_LOSS, _LARGEST_LOSS)[:, None])
        vectors = np.concatenate(parts, axis=1, dtype=trained.updates.dtype)
        model = vectors[:, : layout.model]
        if scale is not None:
            model *= scale[:, None]
        if noise is not None:
            assert self.job.clip
            for row, clipped, multiplier in zip(
                model, clip_rows(model, self.job.clip), noise[devices], strict=True
            ):
                row[:] = noised(clipped, multiplier * self.job.clip)
        if self.job.liar_share:
            model[self.conditions.liars[devices]] *= LIE

        # The squared norm is also infinite for an update so large that adding it would overflow.
        usable = np.isfinite(np.einsum("dv,dv->d", model, model))
        broken = devices[~usable]
        if len(broken):
            devices, vectors = devices[usable], vectors[usable]
        if self.state and len(devices):
            vectors[:, : layout.model] = with_feedback(
                self.state["residuals"], devices, vectors[:, : layout.model]
            )
        return Uploads(devices, vectors, self.weights[devices], broken)
