"""How an offer describes a model that is cut between devices and edges."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from tierfed.core.arrays import Floats
from tierfed.core.cuts import Cut
from tierfed.core.job import Job
from tierfed.core.split_options import SPLIT_METHODS

_Count = Annotated[int, Field(ge=0, lt=2**53)]
Spans = tuple[tuple[_Count, _Count], ...]


class _Frozen(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Piece(_Frozen):
    """Some layers. Their plan lies within the offer's, so that a device can fetch and check it alone."""

    digest: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    place: tuple[_Count, _Count]
    spans: Spans  # Where its weights are in the whole model's.

    @property
    def size(self) -> int:
        return length(self.spans)


class Party(_Frozen):
    """What one device brings to a vertical job."""

    name: str  # Of one of its columns.
    features: tuple[_Count, ...]  # Places among the schema's columns.
    inputs: tuple[_Count, ...]  # Places in a row as the model takes it.
    labels: bool


class Division(_Frozen):
    """One way to share the model. With no `back`, the device has all of it."""

    cut: Cut
    front: Piece | None  # None for a party that has only the labels.
    back: Piece | None = None
    head: Piece | None = None  # The last layers, where they return to the device.
    party: Party | None = None

    @property
    def sends_labels(self) -> bool:
        return self.party.labels if self.party else self.head is None

    @property
    def spans(self) -> Spans:
        """The device's weights."""
        return tuple(span for piece in (self.front, self.head) if piece for span in piece.spans)

    @property
    def size(self) -> int:
        return length(self.spans)


class Splitting(_Frozen):
    cuts: Annotated[
        tuple[Division, ...], Field(min_length=1, max_length=128)
    ]  # By depth, or one for each party.
    uncut: Cut


def fits(job: Job, splitting: Splitting | None) -> bool:
    """Whether these cuts send just what the job's method says. A policy and a budget go by the method alone."""
    if splitting is None or job.method not in SPLIT_METHODS:
        return splitting is None and job.method not in SPLIT_METHODS
    cuts = splitting.cuts
    if job.cut == "auto" or job.unit:  # The last is the whole model.
        whole, cuts = cuts[-1], cuts[:-1]
        if not cuts or whole.back or whole.head or whole.party or not whole.front:
            return False
    return all(
        cut.back
        and (cut.front or (cut.party and not cut.party.inputs))
        and (cut.head is not None) == (job.method == "u-split")
        and (cut.party is not None) == (job.method == "vertical")
        for cut in cuts
    )


def length(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)


def places(spans: Spans) -> Iterator[tuple[slice, slice]]:
    """Each span's place in the whole model's weights, and in those of the spans alone."""
    end = 0
    for start, stop in spans:
        yield slice(start, stop), slice(end, end := end + stop - start)


def taken(weights: Floats, spans: Spans) -> Floats:
    return np.concatenate([weights[:0], *(weights[start:stop] for start, stop in spans)])
