"""Which rows each device trains on, step by step, worked out for a whole cohort at once."""

import math
from dataclasses import dataclass

import numpy as np

from tierfed.core.arrays import Ids
from tierfed.core.seeds import Keys, Purpose, derive, scramble

_WORTH_THINNING = 5_000  # Rows a device.


@dataclass(frozen=True)
class Batches:
    """One entry for each step of each device."""

    member: Ids  # The device's place in the cohort.
    step: Ids
    sizes: Ids
    positions: Ids  # Places within the device's rows. A short batch is padded with its own last row.


def counting(lengths: Ids) -> Ids:
    """0..n-1 for each n in `lengths`, end to end."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def step_counts(rows: Ids, batch_size: int, epochs: float) -> Ids:
    # The allowance keeps 0.1 * 30 from rounding up to four steps.
    return np.ceil(-(-rows // batch_size) * epochs * (1 - 1e-12)).astype(np.int64)


def _early(ranks: Keys, lengths: Ids, wanted: Ids) -> Ids:
    """The places of each device's `wanted` lowest ranks. Only those need sorting."""
    found = []
    for start, length, count in zip(np.cumsum(lengths) - lengths, lengths, wanted, strict=True):
        own = ranks[start : start + length]
        found.append(
            start + np.flatnonzero(own <= np.partition(own, count - 1)[count - 1]) if count else lengths[:0]
        )
    return np.concatenate(found)


def plan_batches(keys: Keys, rows: Ids, batch_size: int, epochs: float) -> Batches:
    """Shuffle each device's `rows` afresh for each epoch and cut them up. A part epoch stops early.

    Entries come device by device, and a device's do not depend on who else is in the cohort.
    """
    passes = math.ceil(epochs)
    lengths = np.repeat(rows, passes)
    pass_keys = derive(keys[:, None], Purpose.ORDER, np.arange(passes)).ravel()
    places = counting(lengths)
    ranks = np.repeat(np.arange(len(lengths), dtype=np.uint64) << np.uint64(32), lengths)
    ranks |= scramble(np.repeat(pass_keys, lengths), places)
    steps = step_counts(rows, batch_size, epochs)
    if epochs < 0.5 and rows.mean() > _WORTH_THINNING:
        early = _early(ranks, rows, lengths := np.minimum(steps * batch_size, rows))
        ranks, places = ranks[early], places[early]
    shuffled = places[np.argsort(ranks)]

    member, step = np.repeat(np.arange(len(rows)), steps), counting(steps)
    held = rows[member]
    epoch, batch = np.divmod(step, -(-held // batch_size))
    sizes = np.minimum(held - batch * batch_size, batch_size)
    first = (np.cumsum(lengths) - lengths)[member * passes + epoch] + batch * batch_size
    within = np.minimum(np.arange(batch_size), sizes[:, None] - 1)
    return Batches(member, step, sizes, shuffled[first[:, None] + within])
