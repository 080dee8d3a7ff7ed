"""Scores hosts with a trained model's weights, in NumPy: a decision takes less time than a call to PyTorch."""

from collections.abc import Mapping

import numpy as np

from tierfed.core.arrays import Floats
from tierfed.placement.features import FEATURES, features
from tierfed.placement.pool import Pool

FACTORY = "tierfed.learn.host_scorer:scorer"
LAYERS = ("hidden.0", "hidden.1", "head", "category.0", "category.2")
_ABOVE_POOL = FEATURES.index("load_above_pool")
_OF_THE_TASK = slice(FEATURES.index("cpu_request"), FEATURES.index("cpu_free_to_pool"))
_BLOCK = 1024  # Hosts at a time, so that their activations stay in the cache.


def _through(layers: list[tuple[Floats, Floats]], values: Floats) -> Floats:
    for number, (weight, bias) in enumerate(layers):
        values = weight @ (np.maximum(values, 0, out=values) if number else values)
        values += bias
    return values


class Scorer:
    def __init__(self, state: Mapping[str, Floats]) -> None:
        layers = [(np.atleast_3d(state[f"{n}.weight"])[:, :, 0], state[f"{n}.bias"][:, None]) for n in LAYERS]
        self._scoring, self._category = layers[:3], layers[3:]

    def answer(self, x: Floats) -> tuple[Floats, int]:
        """From [feature, host] to a score for each host, highest for the best, and the task's category."""
        scores, count = -x[_ABOVE_POOL], x.shape[1]
        for at in range(0, count, _BLOCK):
            scores[at : at + _BLOCK] += _through(self._scoring, x[:, at : at + _BLOCK])[0]
        return scores, int(
            _through(self._category, x[_OF_THE_TASK].sum(axis=1, keepdims=True) / count).argmax()
        )

    def score(self, pool: Pool, request: Floats) -> tuple[Floats, int]:
        return self.answer(features(pool, request))
