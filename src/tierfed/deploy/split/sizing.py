"""What a device measures, so that it can ask for the cut that suits it."""

import math
import time
from collections.abc import Callable

import numpy as np

from tierfed.core.cuts import Means
from tierfed.deploy.split.wire import ECHO, Echo

_SIDE = 192
_TRIAL = 0.25  # Seconds: several of the periods in which a container's share of the processor is enforced.
_OF_PEAK = 0.3  # What training gets out of a processor, against a product of matrices.
_MESSAGE_FLOPS, _BYTE_FLOPS = (
    3e7,
    60,
)  # Signing, encrypting and copying, as the arithmetic that takes as long.


def arithmetic() -> float:
    """Operations a second that training can expect here, by the clock on the wall."""
    matrix, start, count = np.ones((_SIDE, _SIDE), np.float32), time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < _TRIAL:
        matrix @ matrix
        count += 1
    return _OF_PEAK * count * 2 * _SIDE**3 / spent


def measured(echo: Callable[[bytes], bytes], memory: float) -> Means:
    """`echo` sends bytes to the edge, which returns as many after an `Echo`."""

    def quickest(size: int) -> float:
        seconds = math.inf
        for _ in range(3):
            start = time.perf_counter()
            echo(bytes(size))
            seconds = min(seconds, time.perf_counter() - start)
        return seconds

    edge, round_trip = Echo.unframed(echo(b""))[0].flops, quickest(0)
    bandwidth = 2 * ECHO / max(quickest(ECHO) - round_trip, 1e-4)
    return Means(arithmetic(), edge, bandwidth, round_trip, memory, _MESSAGE_FLOPS, _BYTE_FLOPS)
