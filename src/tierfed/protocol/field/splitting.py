"""How an offer describes a model that is cut between devices and edges."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from tierfed.core.arrays import Floats
from tierfed.core.cuts import Cut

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


class Division(_Frozen):
    """One way to share the model. With no `back`, the device has all of it."""

    cut: Cut
    front: Piece
    back: Piece | None = None
    head: Piece | None = None  # The last layers, where they return to the device.

    @property
    def spans(self) -> Spans:
        """The device's weights."""
        return self.front.spans + (self.head.spans if self.head else ())

    @property
    def size(self) -> int:
        return length(self.spans)


class Splitting(_Frozen):
    cuts: Annotated[tuple[Division, ...], Field(min_length=1, max_length=64)]  # The shallowest first.
    uncut: Cut


def length(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)


def places(spans: Spans) -> Iterator[tuple[slice, slice]]:
    """Each span's place in the whole model's weights, and in those of the spans alone."""
    end = 0
    for start, stop in spans:
        yield slice(start, stop), slice(end, end := end + stop - start)


def taken(weights: Floats, spans: Spans) -> Floats:
    return np.concatenate([weights[:0], *(weights[start:stop] for start, stop in spans)])
