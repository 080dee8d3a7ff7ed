"""A device's answer to whether a new model does worse on its held-out rows than the one in use."""

from collections.abc import Callable

import numpy as np

from tierfed.core.arrays import Floats, Ids
from tierfed.data.fleet import Fleet
from tierfed.deploy.device.bounding import by_unit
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

    def losses(weights: Floats, rows: Ids) -> Floats:
        """Each batch's summed loss, and the rows in that."""
        loaded = predictor.load(weights)

        def loss(batch: Ids) -> tuple[float, int]:
            return loaded.outputs_and_loss(x[batch], y[batch])[1:]

        if unit is None:
            return np.reshape([*map(loss, pieces(x, rows))], (-1, 2))
        return np.reshape([found or (0.0, 0) for found in by_unit(loss, fleet.train, rows, unit)], (-1, 2))

    def tally(rows: Ids) -> Floats:
        before, after = losses(old, rows), losses(new, rows)
        return contest.tally(
            before[:, 0], after[:, 0], np.minimum(before[:, 1], after[:, 1]), private=unit is not None
        )

    return tally, fleet.holdout.rows if fleet.holdout else np.zeros(0, np.int64), contest.SENSITIVITY
