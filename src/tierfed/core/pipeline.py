"""A device's turn at a split model: its batches, how far they may overlap, and what crosses the cut."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.batches import plan_batches
from tierfed.core.compression import from_int8, int8_size, to_int8
from tierfed.core.seeds import Keys, derive

Kind = Literal["learn", "forward", "backward"]
Reply = tuple[Floats, float]  # Values for the cut, and the loss if the edge worked one out.


class Front(Protocol):
    """A part of a model, with its optimiser."""

    def forward(self, x: Array, key: Keys) -> Floats:
        """Its activations, as in training."""

    def backward(self, x: Array, gradient: Floats, key: Keys) -> Floats | None:
        """Run `x` on the weights of now, and step. Returns the gradient at `x`, unless it is the front."""


class Piece(Front, Protocol):
    def learn(self, x: Floats, y: Array, key: Keys) -> tuple[float, Floats]:
        """The last part's step. Returns the loss, and the gradient at `x`."""


class Unchanged:
    """The front of a device whose rows are activations already."""

    def forward(self, x: Array, key: Keys) -> Floats:
        return x

    def backward(self, x: Array, gradient: Floats, key: Keys) -> None:
        pass


class Awaited(Protocol):
    def result(self) -> Reply: ...


class Link(Protocol):
    def send(self, kind: Kind, key: Keys, values: Floats, labels: Array | None) -> Awaited:
        """Returns at once. The edge answers messages in the order in which they were sent."""


@dataclass(frozen=True)
class Step:
    number: int
    positions: Ids  # Places within the device's rows.
    key: Keys  # For dropout, on both sides of the cut.


def turn_steps(turn_key: Keys, rows: int, batch_size: int, epochs: float) -> list[Step]:
    """The batches that the whole model would train on. `turn_key` is `Assignment.keys` for the one device."""
    batches = plan_batches(turn_key, np.array([rows]), min(batch_size, max(rows, 1)), epochs)
    keys = derive(turn_key, batches.step)[:, None]
    return [
        Step(number, batches.positions[number, :size], keys[number])
        for number, size in enumerate(batches.sizes.tolist())
    ]


def run_steps(steps: Sequence[Step], phases: Sequence[Callable[[Step], object]], in_flight: int) -> None:
    """Take each step through `phases`, between which a device would wait for its edge.

    At most `in_flight` steps are begun and not done, so a gradient is at most `in_flight - 1` steps stale. The
    order depends on no clock, so neither does the model.

    >>> log = []
    >>> phases = [lambda step: log.append(f"send {step}"), lambda step: log.append(f"apply {step}")]
    >>> run_steps([0, 1, 2], phases, in_flight=2)
    >>> ", ".join(log)
    'send 0, send 1, apply 0, send 2, apply 1, apply 2'
    """
    lags = [(in_flight - 1) * place // (len(phases) - 1) for place in range(len(phases))]
    for tick in range(len(steps) + lags[-1]):
        for phase, lag in zip(phases, lags, strict=True):
            if 0 <= tick - lag < len(steps):
                phase(steps[tick - lag])


def train_turn(
    steps: Sequence[Step],
    batch: Callable[[Ids], tuple[Array, Array]],
    front: Front,
    head: Piece | None,
    link: Link,
    in_flight: int,
) -> float:
    """Returns the mean loss. `batch` gives inputs and labels. With a `head`, the labels stay here."""
    waiting: dict[int, tuple[Array, Array, Awaited]] = {}
    losses = []

    def send(step: Step) -> None:
        x, y = batch(step.positions)
        values = front.forward(x, step.key)
        sent = (
            link.send("forward", step.key, values, None) if head else link.send("learn", step.key, values, y)
        )
        waiting[step.number] = x, y, sent

    def judge(step: Step) -> None:
        assert head
        x, y, sent = waiting[step.number]
        loss, gradient = head.learn(sent.result()[0], y, step.key)
        losses.append(loss)
        waiting[step.number] = x, y, link.send("backward", step.key, gradient, None)

    def finish(step: Step) -> None:
        x, _, sent = waiting.pop(step.number)
        gradient, loss = sent.result()
        losses.append(loss)
        front.backward(x, gradient, step.key)

    run_steps(steps, [send, judge, finish] if head else [send, finish], in_flight)
    return sum(losses) / max(len(steps), 1)


class EdgeHalf:
    """The edge's side of one device's turn. A hand-over takes `waiting`, and the piece's own state."""

    def __init__(self, piece: Piece) -> None:
        self.piece = piece
        self.waiting: dict[str, Floats] = {}  # Under u-split: activations whose gradient has yet to come.

    def answer(self, kind: Kind, key: Keys, values: Floats, labels: Array | None) -> Reply:
        if kind == "learn":
            assert labels is not None
            loss, gradient = self.piece.learn(values, labels, key)
            return gradient, loss
        if kind == "forward":
            self.waiting[str(key[0])] = values
            return self.piece.forward(values, key), 0.0
        passed = self.piece.backward(self.waiting.pop(str(key[0])), values, key)
        assert passed is not None
        return passed, 0.0


def packed_size(values: int, *, int8: bool) -> int:
    return int8_size(values) if int8 else 4 * values


def pack(matrix: Floats, *, int8: bool) -> bytes:
    """Activations or their gradients, for the wire."""
    return to_int8(matrix.ravel()) if int8 else matrix.astype("<f4", copy=False).tobytes()


def unpack(data: bytes | memoryview, rows: int, width: int, *, int8: bool) -> Floats:
    """`data` must be `packed_size(rows * width)` long."""
    values = from_int8(data, rows * width) if int8 else np.frombuffer(data, "<f4")
    return values.reshape(rows, width)
