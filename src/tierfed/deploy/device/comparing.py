"""A device's answer to whether a new model does worse on its held-out rows than the one in use."""

from collections.abc import Callable

import numpy as np

from tierfed.core.arrays import Floats, Ids
from tierfed.data.fleet import Fleet
from tierfed.learn.scoring import Predictor, pieces
from tierfed.privacy.wire import Buffer, digest, require
from tierfed.protocol.field import contest
from tierfed.protocol.field.briefing import Briefing, Tally
from tierfed.protocol.field.messages import Offer


def first_weights(offer: Offer, fetch: Callable[[str], Buffer]) -> Floats:
    start = fetch(offer.start)
    require(digest(start).hex() == offer.start, "The model in use is not the one that the operator signed.")
    return np.frombuffer(start, offer.dtype)


def comparison(
    briefing: Briefing, predictor: Predictor, fleet: Fleet, fetch: Callable[[str], Buffer], new: Floats
) -> tuple[Tally, Ids, float]:
    """The tally, its rows and its sensitivity."""
    old, unit, x, y = first_weights(briefing.offer, fetch), briefing.job.unit, fleet.train.x, fleet.train.y

    def tally(rows: Ids) -> Floats:
        # A plan might mix rows, and then one record could change every answer in its batch.
        batches = list(rows[:, None] if unit == "record" else pieces(x, rows))

        def marks(weights: Floats) -> Floats:
            loaded = predictor.load(weights)
            return np.array([loaded.outputs_and_loss(x[b], y[b])[1:] for b in batches], float).reshape(-1, 2)

        before, after = marks(old), marks(new)
        return contest.tally(before[:, 0], after[:, 0], before[:, 1], private=unit is not None)

    return tally, fleet.holdout.rows if fleet.holdout else np.zeros(0, np.int64), contest.SENSITIVITY
