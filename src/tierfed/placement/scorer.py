"""Scores hosts with a trained model's weights, in NumPy: a decision takes less time than a call to PyTorch."""

from collections.abc import Mapping

import numpy as np

from tierfed.core.arrays import Floats
from tierfed.placement.features import FEATURES, features
from tierfed.placement.pool import Pool

FACTORY = "tierfed.learn.host_scorer:scorer"
LAYERS = ("hidden.0", "hidden.1", "head")
_ABOVE_POOL = FEATURES.index("load_above_pool")
_BLOCK = 1024  # Hosts at a time, so that their activations stay in the cache.


class Scorer:
    def __init__(self, state: Mapping[str, Floats]) -> None:
        self._layers = [(state[f"{name}.weight"][:, :, 0], state[f"{name}.bias"][:, None]) for name in LAYERS]

    def outputs(self, x: Floats) -> Floats:
        """From [feature, host] to each host's score, and below it that host's logits for the category."""
        if x.shape[1] > _BLOCK:
            return np.hstack([self.outputs(x[:, at : at + _BLOCK]) for at in range(0, x.shape[1], _BLOCK)])
        values = x
        for number, (weight, bias) in enumerate(self._layers):
            values = weight @ (np.maximum(values, 0, out=values) if number else values)
            values += bias
        values[0] -= x[_ABOVE_POOL]
        return values

    def score(self, pool: Pool, request: Floats) -> tuple[Floats, int]:
        """A score for each host, highest for the best, and the task's category."""
        outputs = self.outputs(features(pool, request))
        return outputs[0], int(outputs[1:].sum(axis=1).argmax())
