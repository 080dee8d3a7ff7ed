"""Federated methods. Each changes a little of FedAvg: the local gradient, the upload or the server's step.

Vectors here cover the trainable parameters alone. Buffers, such as batch norm's variances, are always
plainly averaged, because a server optimiser could push a variance below zero.
"""

from dataclasses import dataclass

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.errors import InputError
from tierfed.core.job import Job
from tierfed.core.plugins import resolve


@dataclass(frozen=True)
class Outcome:
    """A round's sum, as the cloud sees it."""

    update: Floats  # The weighted mean of the devices' updates.
    extra: Floats  # The same for whatever `Method.extra` sent.
    share: float  # Those devices' share of the whole fleet's weight.


class Method:
    """FedAvg (McMahan et al. 2017), with server momentum if asked (Hsu et al. 2019).

    Subclass it for a new method. Keep all that must survive a resume in `state`, as arrays.
    """

    pull = 0.0  # Devices add pull * (weights - starting weights) to every gradient.
    extra_size = 0  # The length of what `extra` returns.
    broadcast: tuple[str, ...] = ()  # The entries of `state` that the cloud sends down with the model.

    def __init__(self, job: Job, size: int, devices: int) -> None:
        self.job = job
        self.server_lr = 1.0 if job.server_lr is None else job.server_lr
        self.beta = job.server_momentum or 0.0
        self.state: dict[str, Array] = {"velocity": np.zeros(size)} if self.beta else {}

    @property
    def broadcast_size(self) -> int:
        return sum(self.state[name].size for name in self.broadcast)

    @property
    def drifts(self) -> bool:
        return type(self).drift is not Method.drift

    def drift(self, devices: Ids) -> Floats:
        """On devices: a row for each, added to every gradient in this round."""
        raise NotImplementedError

    def extra(self, devices: Ids, updates: Floats, steps: Ids, lr: float) -> Floats:
        """On devices: a row for each, summed along with the updates and under the same protection."""
        raise NotImplementedError

    def counted(self, devices: Ids) -> None:
        """On devices: their last upload made it into the model."""

    def step(self, outcome: Outcome) -> Floats:
        """On the cloud: the change to the model."""
        if not self.beta:
            return outcome.update if self.server_lr == 1 else self.server_lr * outcome.update
        self.state["velocity"] = self.beta * self.state["velocity"] + outcome.update
        return self.server_lr * self.state["velocity"]


class FedProx(Method):
    """Li et al. 2020: each device's loss gains mu / 2 * |weights - starting weights|^2."""

    def __init__(self, job: Job, size: int, devices: int) -> None:
        super().__init__(job, size, devices)
        self.pull = job.mu


class FedAdam(Method):
    """Reddi et al. 2021, Algorithm 2: Adam on the server, without bias correction."""

    BETA2, TAU = 0.99, 1e-3

    def __init__(self, job: Job, size: int, devices: int) -> None:
        super().__init__(job, size, devices)
        self.server_lr = 0.01 if job.server_lr is None else job.server_lr
        self.beta = 0.9 if job.server_momentum is None else job.server_momentum
        self.state = {"first": np.zeros(size), "second": np.full(size, self.TAU**2)}

    def second_moment(self, old: Floats, square: Floats) -> Floats:
        return self.BETA2 * old + (1 - self.BETA2) * square

    def step(self, outcome: Outcome) -> Floats:
        first = self.beta * self.state["first"] + (1 - self.beta) * outcome.update
        second = self.second_moment(self.state["second"], outcome.update**2)
        self.state = {"first": first, "second": second}
        change: Floats = self.server_lr * first / (np.sqrt(second) + self.TAU)
        return change


class FedYogi(FedAdam):
    """As FedAdam, but the second moment moves by addition, so it cannot collapse."""

    def second_moment(self, old: Floats, square: Floats) -> Floats:
        second: Floats = old - (1 - self.BETA2) * square * np.sign(old - square)
        return second


class Scaffold(Method):
    """Karimireddy et al. 2020, option II: control variates cancel each device's drift."""

    def __init__(self, job: Job, size: int, devices: int) -> None:
        super().__init__(job, size, devices)
        self.extra_size, self.broadcast = size, ("control",)
        self.state |= {
            "control": np.zeros(size),
            **{name: np.zeros((devices, size), np.float32) for name in ("own", "sent")},
        }

    def drift(self, devices: Ids) -> Floats:
        rows: Floats = self.state["control"] - self.state["own"][devices]
        return rows

    def extra(self, devices: Ids, updates: Floats, steps: Ids, lr: float) -> Floats:
        changes: Floats = -self.state["control"] - updates / (steps[:, None] * lr)
        self.state["sent"][devices] = changes
        return changes

    def counted(self, devices: Ids) -> None:
        # Only now do they move their own variate, so that the server's stays the mean of all.
        self.state["own"][devices] += self.state["sent"][devices]

    def step(self, outcome: Outcome) -> Floats:
        self.state["control"] = self.state["control"] + outcome.share * outcome.extra
        return super().step(outcome)


_BUILT_IN = {"fedprox": FedProx, "fedadam": FedAdam, "fedyogi": FedYogi, "scaffold": Scaffold}


def method_class(name: str | type) -> type[Method]:
    """`fedbuff`, `pooled` and `alone` differ from FedAvg in who trains when, which is the driver's part."""
    if isinstance(name, str) and ":" not in name:
        return _BUILT_IN.get(name, Method)
    found = resolve(name, "method") if isinstance(name, str) else name
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise InputError(f"The method {name!r} must be a subclass of tierfed.Method.")
    return found
