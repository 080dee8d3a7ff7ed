"""Tells training rows from others by how well the model fits them (Yeom et al. 2018).

Rows are ranked within their class, and the result is also read at a low rate of false alarms, where harm
to single rows shows (Carlini et al. 2022).
"""

import math
from typing import Any

import numpy as np
import torch

from tierfed.core.arrays import Floats, Ids
from tierfed.core.metrics import as_logits
from tierfed.data.fleet import Shards
from tierfed.learn.audit.likeness import classes_of
from tierfed.learn.network import Network
from tierfed.learn.scoring import pieces
from tierfed.learn.step import Objective, scores_of

CONFIDENCE = 0.99
FEWEST_ROWS = 10
_MOST_ROWS = 5000


def matched(members: Ids, others: Ids, rng: np.random.Generator) -> tuple[Ids, Ids]:
    """Places in two lists of classes that give the same classes, in the same order."""
    share = min(_MOST_ROWS / max(len(others), 1), 1)
    left, right = [members[:0]], [others[:0]]
    for kind in np.intersect1d(members, others):
        ours, theirs = (rng.permutation(np.flatnonzero(side == kind)) for side in (members, others))
        count = min(len(ours), math.floor(0.5 + share * len(theirs)))
        left.append(ours[:count])
        right.append(theirs[:count])
    return np.concatenate(left), np.concatenate(right)


@torch.no_grad()
def fits(network: Network, objective: Objective, shards: Shards, rows: Ids) -> Floats:
    """Higher for a better fit. A classifier's is its log-odds for the label, since its loss rounds to zero."""
    module, found = network.replica(training=False), []
    for piece in pieces(shards.x, rows):
        x, y = network.tensor(shards.x[piece]), network.labels(shards.y[piece])
        if objective.custom:
            found.append([-float(objective.of_batch(module(x[[i]]), y[[i]])) for i in range(len(y))])
        elif y.is_floating_point() or y.dim() > 1:
            found.append((-objective.of_rows(module(x), y)).tolist())
        else:
            logits = torch.from_numpy(as_logits(scores_of(module(x)).numpy())).double()
            rest = logits.scatter(1, y[:, None], -math.inf).logsumexp(1)
            found.append((logits.gather(1, y[:, None])[:, 0] - rest).tolist())
    return np.nan_to_num(np.concatenate(found), nan=-1e300)


def examine(
    network: Network, objective: Objective, members: Shards, others: Shards, rng: np.random.Generator
) -> dict[str, Any] | None:
    """None if too few rows can be paired by class."""
    from scipy.stats import rankdata

    left, right = matched(classes_of(members.y[members.rows]), classes_of(others.y[others.rows]), rng)
    if len(left) < FEWEST_ROWS:
        return None
    sides = (members, members.rows[left]), (others, others.rows[right])
    scores = np.stack([fits(network, objective, *side) for side in sides])
    classes = classes_of(members.y[members.rows[left]])
    for kind in np.unique(classes):
        own = scores[:, classes == kind]
        scores[:, classes == kind] = (rankdata(own).reshape(own.shape) - 0.5) / own.size
    return separation(scores[0], scores[1])


def separation(members: Floats, others: Floats) -> dict[str, Any]:
    """How well high scores pick out `members` from as many `others`."""
    from scipy.stats import beta, binom, norm

    count, members, others = len(members), np.sort(members), np.sort(others)

    def share_below(values: Floats, among: Floats) -> Floats:
        return (np.searchsorted(among, values) + np.searchsorted(among, values, "right")) / (2 * count)

    def caught(false_alarms: int) -> int:
        """Members above the threshold that lets through at most so many others."""
        if not 0 <= false_alarms < count:
            return 0 if false_alarms < 0 else count
        return int((members > others[-1 - false_alarms]).sum())

    # DeLong's variance, with a floor so that a perfect split of few rows is not taken as certain.
    beaten = share_below(members, others)
    variance = (beaten.var(ddof=1) + share_below(others, members).var(ddof=1) + 1 / count) / count
    auc, reach = float(beaten.mean()), float(norm.ppf((1 + CONFIDENCE) / 2) * math.sqrt(variance))

    # Both the threshold and the count above it are uncertain, and each gets half of the allowed error.
    rate, tail = 0.01 if count >= 1000 else 0.1, (1 - CONFIDENCE) / 4
    fewest = caught(int(binom.ppf(tail, count, rate)) - 1)
    most = caught(int(binom.isf(tail, count, rate)))
    low = float(beta.ppf(tail, fewest, count - fewest + 1)) if fewest else 0.0
    high = float(beta.isf(tail, most + 1, count - most)) if most < count else 1.0
    alarms = np.unique(np.linspace(0, count, 101).astype(int)).tolist()
    return {
        "verdict": "leaks" if auc - reach > 0.5 or low > rate else "none found",
        "rows": count,
        "confidence": CONFIDENCE,
        "auc": auc,
        "auc_interval": [max(auc - reach, 0), min(auc + reach, 1)],
        "false_positive_rate": rate,
        "true_positive_rate": caught(int(rate * count)) / count,
        "true_positive_interval": [low, high],
        "curve": [[round(n / count, 4), round(caught(n) / count, 4)] for n in alarms],
    }


def _factor(epsilon: float) -> float:
    return math.exp(min(epsilon, 700))  # A float holds little more, and no ceiling is left by then.


def ceiling(epsilon: float, delta: float, rate: float) -> float:
    """The highest true-positive rate of any test whose false-positive rate is `rate` (Kairouz et al. 2015).

    >>> round(ceiling(1.0, 1e-5, 0.01), 3)
    0.027
    >>> ceiling(1000.0, 1e-5, 0.01)
    1.0
    """
    factor = _factor(epsilon)
    return min(factor * rate + delta, 1 - (1 - delta - rate) / factor, 1.0)


def limits(epsilon: float, delta: float, unit: str, rate: float) -> dict[str, Any]:
    """What the guarantee allows a test on one record."""
    if unit == "device":  # Changing a device's record is removing one device and adding another.
        epsilon, delta = 2 * epsilon, min((1 + _factor(epsilon)) * delta, 1.0)
    corner = (1 - delta) / (1 + _factor(epsilon))
    curve = [[at, ceiling(epsilon, delta, at)] for at in (0.0, corner, 1 - delta, 1.0)]
    auc = float(np.trapezoid([y for _, y in curve], [x for x, _ in curve]))
    return {"auc": auc, "true_positive_rate": ceiling(epsilon, delta, rate), "curve": curve}
