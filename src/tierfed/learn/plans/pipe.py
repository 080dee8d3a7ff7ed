"""Messages between a device and its child processes: a line of JSON, then arrays as they are."""

import json
import os
from collections.abc import Mapping
from functools import cache
from typing import IO, Any

import numpy as np

from tierfed.core.arrays import Array

BUFFER = 2**19
_MAX_LINE = 2**21


@cache
def _name(kind: np.dtype) -> str:
    return kind.name  # NumPy works it out anew each time.


def reply_stream() -> IO[bytes]:
    """A child's standard output, taken over so that nothing that a library prints can pass for a reply."""
    replies = os.fdopen(os.dup(1), "wb", BUFFER)
    os.dup2(2, 1)
    return replies


def send(stream: IO[bytes], header: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    layout = {name: [_name(array.dtype), array.shape] for name, array in arrays.items()}
    stream.write(json.dumps([header, layout]).encode() + b"\n")
    for array in arrays.values():
        stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    stream.flush()


def receive_header(stream: IO[bytes], limit: int = _MAX_LINE) -> tuple[dict[str, Any], dict[str, Any]]:
    line = stream.readline(limit)
    if not line.endswith(b"\n"):
        raise EOFError
    header, layout = json.loads(line)
    return header, layout


def receive_arrays(stream: Any, layout: Mapping[str, Any]) -> dict[str, Array]:
    arrays = {name: np.empty(shape, kind) for name, (kind, shape) in layout.items()}
    for array in arrays.values():
        if stream.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
            raise EOFError
    return arrays
