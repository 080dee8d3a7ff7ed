"""The arithmetic of a round at each tier: what a device sends, how an edge adds, and how the cloud steps."""

import math
from dataclasses import dataclass

import numpy as np

from tierfed.core.arrays import Flags, Floats
from tierfed.core.errors import InputError
from tierfed.core.job import Job
from tierfed.core.methods import Method, Outcome
from tierfed.core.sums import Partial
from tierfed.core.work import Trained
from tierfed.privacy.noise import clip_rows, noised
from tierfed.protocol.journal import Facts

_LARGEST_LOSS = 1e3  # Any sum can carry this, so a huge loss never costs a device its place in a round.


@dataclass(frozen=True)
class Layout:
    """An upload: the update (trainable part first), the method's extra vector, and the loss if it is told."""

    trainable: int
    weights: int
    extra: int
    loss: bool

    @classmethod
    def of(cls, method: Method, trainable: int, weights: int) -> "Layout":
        if method.extra_size and method.job.unit == "device":
            raise InputError(
                "Cannot use a method that sends a second vector with device privacy: the clip would not bound "
                "it. Use privacy_unit record."
            )
        return cls(trainable, weights, method.extra_size, loss=method.job.unit is None)

    @property
    def model(self) -> int:
        return self.weights + self.extra

    @property
    def length(self) -> int:
        return self.model + self.loss


def learning_rate(job: Job, turn: int) -> float:
    assert job.lr and job.rounds and job.edge_rounds
    if job.schedule != "cosine":
        return job.lr
    return job.lr * (1 + math.cos(math.pi * turn / (job.rounds * job.edge_rounds))) / 2


@np.errstate(all="ignore")
def device_uploads(
    method: Method, layout: Layout, trained: Trained, lr: float, noise: Floats | None
) -> Floats:
    """A row for each trained device. Under device privacy, `noise` has each one's multiplier."""
    parts = [trained.updates]
    if layout.extra:
        steps = np.maximum(trained.steps, 1)
        parts.append(method.extra(trained.devices, trained.updates[:, : layout.trainable], steps, lr))
    if layout.loss:
        parts.append(np.nan_to_num(trained.losses).clip(-_LARGEST_LOSS, _LARGEST_LOSS)[:, None])
    vectors: Floats = np.concatenate(parts, axis=1, dtype=trained.updates.dtype)
    if noise is not None:
        clip = method.job.clip
        assert clip
        for row, clipped, multiplier in zip(vectors, clip_rows(vectors, clip), noise, strict=True):
            row[:] = noised(clipped, multiplier * clip)
    return vectors


def usable(vectors: Floats) -> Flags:
    """Rows that are finite. The squared norm is also infinite for one so large that adding it would overflow."""
    finite: Flags = np.isfinite(np.einsum("dv,dv->d", vectors, vectors))
    return finite


@dataclass(frozen=True)
class EdgeRound:
    """An edge's turns within one round. Each turn starts from the cloud's model plus the turns' means so far."""

    moved: Floats  # The sum of the turns' mean uploads.
    weight: float
    devices: np.ndarray
    turns: int

    @classmethod
    def after(cls, earlier: "EdgeRound | None", turn: Partial) -> "EdgeRound":
        if earlier is None:
            return cls(turn.mean, turn.weight, turn.devices, 1)
        devices = np.union1d(earlier.devices, turn.devices)
        return cls(earlier.moved + turn.mean, earlier.weight + turn.weight, devices, earlier.turns + 1)

    def model(self, cloud: Floats) -> Floats:
        return (cloud + self.moved[: len(cloud)]).astype(cloud.dtype)

    def partial(self, length: int) -> Partial:
        """What goes up. The first `length` values add over the turns, and the rest, the loss, average."""
        total = self.moved * self.weight
        total[length:] /= self.turns
        return Partial(total, self.weight, self.devices)


def cloud_step(
    method: Method, layout: Layout, weights: Floats, total: Partial, share: float, facts: Facts
) -> Floats:
    """The next model, or the same if that would not be finite. `share` is `total`'s part of the fleet's weight.

    `total` is used up: a second vector of a large model's length costs more than the arithmetic.
    """
    change, stepped = np.divide(total.total, total.weight, out=total.total), weights.copy()
    with np.errstate(all="ignore"):
        stepped[: layout.trainable] += method.step(
            Outcome(change[: layout.trainable], change[layout.weights : layout.model], share)
        )
        stepped[layout.trainable :] += change[layout.trainable : layout.weights]
    facts.loss = float(change[-1]) if layout.loss else None
    if not np.isfinite(stepped).all():
        facts.why_unchanged = "the cloud's step was not finite"
        return weights
    facts.counted, facts.why_unchanged = len(total.devices), None
    return stepped


def personal_turn(job: Job) -> tuple[int, float, float]:
    """The turn, epochs and learning rate with which each device trains alone at the end."""
    assert job.rounds and job.edge_rounds and job.lr
    return (
        job.rounds * job.edge_rounds,
        job.personalize_epochs,
        job.lr / (10 if job.schedule == "cosine" else 1),
    )
