"""The server halves that an edge stores at the end of a turn, and how they join the devices' sums."""

import struct
from collections.abc import Callable, Iterator

import numpy as np

from tierfed.core.arrays import Floats
from tierfed.core.sums import Partial
from tierfed.deploy.net.errors import NotFound
from tierfed.privacy.wire import Buffer
from tierfed.protocol.field.edge_step import EdgeStep
from tierfed.protocol.field.splitting import Division, places
from tierfed.protocol.field.sums import Sealed
from tierfed.protocol.tiers import usable

WEIGHT = struct.Struct("<q")  # A stored half is its device's weight in the sum, and then its weights.


def half_name(step: int, turn: int, device: int) -> str:
    return f"half-{step}-{turn}-{device}"


def completed(
    step: EdgeStep, read: Callable[[str], Buffer], parts: Iterator[Partial | Sealed]
) -> Iterator[Partial | Sealed]:
    """Each sum over the devices' layers, as one over the whole model, with the halves of just those devices."""
    if (splitting := step.offer.split) is None or step.ask.statistics:
        yield from parts
        return
    for part in parts:
        assert isinstance(part, Partial)
        cut = splitting.cuts[step.seats[int(part.devices[0])].cut or 0]
        total = np.zeros(step.ask.length)
        for whole, own in places(cut.spans):
            total[whole] = part.total[own]
        total[step.offer.size :] = part.total[cut.size :]
        served = cut.back and (cut.party is None or cut.sends_labels)
        # A member that skipped its half, or told two weights, has spoiled the sum.
        if served and not (_add_halves(step, read, cut, part, total) and usable(total[None])[0]):
            continue
        if cut.party:  # Parties move different weights, so their mean must come to their sum.
            total[: step.offer.size] *= len(splitting.cuts)
        yield Partial(total, part.weight, part.devices)


def _add_halves(
    step: EdgeStep, read: Callable[[str], Buffer], cut: Division, part: Partial, total: Floats
) -> bool:
    assert cut.back and step.record.model
    start, weights = np.frombuffer(read(step.record.model), step.offer.dtype), 0
    for device in part.devices.tolist():
        try:
            stored = read(half_name(step.ask.step, step.record.turn, device))
        except NotFound:
            return False
        (weight,), end = WEIGHT.unpack_from(stored), np.frombuffer(stored, start.dtype, offset=WEIGHT.size)
        for whole, own in places(cut.back.spans):
            total[whole] += (end[own] - start[whole]) * np.float64(weight)
        weights += weight
    return weights == part.weight
