"""What a cohort is asked to do, and what it hands back. Every executor speaks these."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, Protocol

from tierfed.core.arrays import Floats, Ids
from tierfed.core.seeds import Keys, Purpose, derive


@dataclass(frozen=True)
class PrivateSteps:
    """DP-SGD. Nothing here depends on one device's data, so neither does the shape of its work."""

    rate: float
    steps: int
    clip: float
    noise: float
    divisor: float


@dataclass(frozen=True)
class Recipe:
    """How a device trains, for the length of a job."""

    seed: int
    batch_size: int
    optimizer: Literal["sgd", "adam"] = "sgd"
    momentum: float = 0.0
    weight_decay: float = 0.0
    pull: float = 0.0  # Towards the starting model: FedProx's mu.
    private: PrivateSteps | None = None


@dataclass(frozen=True)
class Assignment:
    """One turn of local training. Device `devices[i]` starts from the weights `models[starts[i]]`."""

    devices: Ids
    models: Floats
    starts: Ids
    turn: int
    epochs: float
    lr: float
    drift: Callable[[Ids], Floats] | None = None  # Rows that these devices add to every gradient.
    slot: int = 0  # Added to device numbers for their seeds, by a real device that holds only its own rows.

    def keys(self, seed: int, devices: Ids) -> Keys:
        return derive(seed, Purpose.TRAINING, self.turn, devices + self.slot)


@dataclass(frozen=True)
class Trained:
    """A row for each of some devices: the change to its weights, its mean loss, and the steps it took."""

    devices: Ids
    updates: Floats
    losses: Floats
    steps: Ids


class Executor(Protocol):
    name: str

    def train(self, assignment: Assignment) -> Iterator[Trained]:
        """Yield results a few devices at a time, in an order that depends only on the assignment."""
