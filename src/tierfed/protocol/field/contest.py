"""A standing job's new model against the one in use, both scored on the same held-out rows in one sum."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tierfed.core.arrays import Floats
from tierfed.protocol.field.messages import Offer

if TYPE_CHECKING:
    from tierfed.protocol.field.briefing import Briefing

LENGTH = 3
SENSITIVITY = 1.0  # Under privacy a row's change of loss counts for at most this.
_WORST = 1e6  # A row's loss, where it is larger or no number.
_SURE = 1.645  # Noise alone passes this many deviations one time in twenty.


def contested(offer: Offer) -> bool:
    return offer.contest is not None and offer.contest.holder is not None


def nothing_new(briefing: "Briefing") -> bool:
    last = briefing.offer.contest
    return last is not None and last.counts == briefing.brief.counts


def tally(old: Floats, new: Floats, rows: Floats, *, private: bool) -> Floats:
    """The change of loss, the old loss and the rows, from each batch's summed losses. Privacy allows only the first."""
    old, new = (np.fmax(np.fmin(losses, _WORST * rows), -_WORST * rows) for losses in (old, new))
    if private:
        return np.array([np.clip(new - old, -SENSITIVITY * rows, SENSITIVITY * rows).sum(), 0, 0])
    return np.array([(new - old).sum(), old.sum(), rows.sum()])


@dataclass(frozen=True)
class Verdict:
    accepted: bool
    why: str
    old_loss: float | None = None
    new_loss: float | None = None
    rows: int | None = None

    @classmethod
    def read(cls, briefing: "Briefing", total: Floats | None, noise: float) -> "Verdict":
        if total is None:
            return cls(False, "too few devices were left to compare the models")
        change, old, rows = total.tolist()
        if briefing.job.unit:
            better = change <= -_SURE * noise * SENSITIVITY
            return cls(better, f"held-out loss {'fell' if better else 'did not fall'} by more than the noise")
        if not (count := round(rows)):
            return cls(False, "no device has held-out rows yet")
        before, after = old / count, (old + change) / count
        why = f"the loss on {count:,} held-out rows went from {before:.4g} to {after:.4g}"
        return cls(change <= 0, why, before, after, count)

    def __str__(self) -> str:
        return self.why
