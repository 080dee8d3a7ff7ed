"""Under privacy, holds what a model makes of a device's rows to the bound that the noise is sized for.

A server chose the model. It might mix rows, give huge answers, or fail on one row in order to tell of it.
"""

import logging
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from tierfed.core.arrays import Floats, Ids
from tierfed.core.marking import Marking
from tierfed.core.work import Assignment, Executor, Trained
from tierfed.data.fleet import Shards
from tierfed.learn.scoring import Predictor, pieces, tally_batch
from tierfed.privacy.noise import clip_rows

T = TypeVar("T")


def _warn(what: str, error: Exception) -> None:
    logging.getLogger("tierfed").warning(f"Warning: {what} as nothing, and the server is not told. {error}")


def by_unit(work: Callable[[Ids], T], shards: Shards, rows: Ids, unit: str) -> Iterator[T | None]:
    """What `work` gives, or None if it fails, for batches in which no two units of privacy meet."""
    failure = None
    for batch in rows[:, None] if unit == "record" else pieces(shards.x, rows):
        try:
            found = work(batch)
        except Exception as error:
            found, failure = None, error
        yield found
    if failure:
        _warn("some rows could not be scored. They count", failure)


def bounded_tally(
    predictor: Predictor, marking: Marking, shards: Shards, unit: str, sensitivity: float, rows: Ids
) -> Floats:
    total = marking.nothing

    def tally(batch: Ids) -> Floats:
        found = tally_batch(predictor, marking, shards.x[batch], shards.y[batch]).reshape(1, len(total))
        clipped: Floats = clip_rows(found, sensitivity * len(batch))[0]
        return clipped

    return sum((found for found in by_unit(tally, shards, rows, unit) if found is not None), start=total)


def trained_or_not(executor: Executor, assignment: Assignment) -> Trained:
    """For device privacy, under which the update is clipped afterwards."""
    try:
        (trained,) = executor.train(assignment)
    except Exception as error:
        _warn("training failed. This round's update counts", error)
        return Trained(
            assignment.devices, np.zeros_like(assignment.models), np.zeros(1), np.ones(1, np.int64)
        )
    return trained
