"""A lease on its way to another edge. Its arrays are long, so they are sent as they lie and never joined."""

import math
from collections.abc import Awaitable, Callable
from typing import Literal

import numpy as np
from pydantic import Field

from tierfed.core.arrays import Array
from tierfed.deploy.split.wire import Answer, Opening
from tierfed.privacy.wire import Buffer, require
from tierfed.protocol.field.messages import Count, Message

_Layout = dict[str, tuple[Literal["float32", "float64", "int64", "uint8"], tuple[Count, ...]]]


class Parcel(Message):
    """Followed by its arrays, end to end."""

    opening: Opening
    done: Count
    answers: dict[Count, Answer]  # Those that the device may not have heard.
    layout: _Layout = Field(default_factory=dict)

    def parts(self, arrays: dict[str, Array]) -> list[Buffer]:
        layout = {name: (array.dtype.name, array.shape) for name, array in arrays.items()}
        views = (np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for array in arrays.values())
        return [self.model_copy(update={"layout": layout}).framed(), *views]

    async def arrays(self, first: bytes, more: Callable[[], Awaitable[bytes]], most: int) -> dict[str, Array]:
        """`first` came with this message, and `more` gives each further piece."""
        sizes = [math.prod(shape) * np.dtype(kind).itemsize for kind, shape in self.layout.values()]
        require(len(first) <= sum(sizes) <= most, "The lease is too long.")
        data, piece, end = np.empty(sum(sizes), np.uint8), first, 0
        while True:
            data[end : (end := end + len(piece))] = np.frombuffer(piece, np.uint8)
            if end == len(data):
                break
            require(0 < len(piece := await more()) <= len(data) - end, "The lease is not of its stated size.")
        raw = np.split(data, np.cumsum(sizes)[:-1])
        return {
            name: own.view(kind).reshape(shape)
            for own, (name, (kind, shape)) in zip(raw, self.layout.items(), strict=True)
        }
