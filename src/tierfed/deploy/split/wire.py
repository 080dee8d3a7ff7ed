"""What a device and its edge say to each other while they run a model together."""

import math
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from tierfed.core.arrays import Array, Floats
from tierfed.core.cuts import Cut
from tierfed.core.errors import InputError
from tierfed.core.job import Job
from tierfed.core.pipeline import Kind, packed_size, unpack
from tierfed.core.work import Recipe
from tierfed.privacy.fixed_point import MAX_WEIGHT
from tierfed.privacy.wire import Buffer, require
from tierfed.protocol.field.messages import BlobName, Count, Message, Offer

MOST_BYTES = 60 * 2**20  # Of one batch's activations.
SCORING_BYTES = 2**22
ABSENCE = 60.0  # Seconds after which vertical parties stop waiting for one, and their step is given up.
ECHO = 2**18  # Bytes with which a device measures its link.

Task = Kind | Literal["predict"]
Rows = Annotated[int, Field(ge=1, le=MOST_BYTES)]


class Turn(Message):
    """Names a lease: one device's server half, for one attempt at one turn."""

    step: Count
    turn: Count
    attempt: Count
    holder: Count | None = None  # The edge that last answered for it.

    @property
    def name(self) -> tuple[int, int, int]:
        return self.step, self.turn, self.attempt


class Lesson(Message):
    """How the server half trains. The device works that out, as it does for its own half."""

    recipe: Recipe
    lr: Annotated[float, Field(ge=0)]
    shift: tuple[float, ...] | None
    weight: Annotated[int, Field(ge=1, le=MAX_WEIGHT)]


class Opening(Turn):
    model: BlobName
    rows: Rows  # In the largest batch.
    lesson: Lesson | None  # None to predict only.


class Batch(Turn):
    """Followed by its values and labels, unless they have been sent and it only asks for the answer."""

    number: Count
    heard: Count  # The device has the answers to all batches before this one.
    task: Task
    key: Annotated[int, Field(ge=0, lt=2**64)]
    rows: Rows


class Ending(Turn):
    batches: Count


class Answer(Message):
    """After `done` come the values. After `lost` the turn must be done again, and after `abandoned` it cannot be."""

    state: Literal["done", "wait", "resend", "lost", "abandoned"]
    edge: Count | None = None  # Where the lease is.
    loss: float | None = 0.0  # None if it is not finite.
    counted: Count = 0  # The rows in a prediction's loss.
    shape: tuple[Count, ...] | None = None  # Of one row of the values.


class Echo(Message):
    flops: Annotated[float, Field(gt=0)]  # A second, of the edge's arithmetic, for each of its devices.


def window(job: Job) -> int:
    """The most messages of a turn that may await their answers."""
    return 2 * (job.in_flight or 1)


def check_batch(cut: Cut, rows: int, *, int8: bool) -> None:
    if (size := packed_size(rows * max(cut.width, cut.back_width), int8=int8)) > MOST_BYTES:
        raise InputError(
            f"A batch's activations at {cut.name!r} take {size / 2**20:,.0f} MiB, and a message holds at most "
            f"{MOST_BYTES // 2**20}. Lower batch_size, cut at a narrower layer, or set compress to int8."
        )


def in_int8(job: Job, task: Task) -> bool:
    return job.compress == "int8" and task != "predict"  # Scores are those of the model as it is.


def label_type(offer: Offer) -> np.dtype:
    return np.dtype("int64" if offer.whole_labels else offer.dtype).newbyteorder("<")


def read_values(data: Buffer, rows: int, shape: tuple[int, ...], *, int8: bool) -> Floats:
    width = math.prod(shape)
    require(
        len(data) == packed_size(rows * width, int8=int8), "The values are not as many as they should be."
    )
    return unpack(memoryview(data), rows, width, int8=int8).reshape(rows, *shape)


def read_labels(data: Buffer, rows: int, offer: Offer) -> Array:
    size = rows * math.prod(offer.label_shape) * label_type(offer).itemsize
    require(len(data) == size, "The labels are not as many as the rows.")
    return np.frombuffer(data, label_type(offer)).reshape(rows, *offer.label_shape)
