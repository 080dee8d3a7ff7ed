"""The optimisers of `learn.step`, over one flat vector and without PyTorch."""

import math

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.work import Recipe

_BETAS, _EPSILON = (0.9, 0.999), 1e-8
_BLOCK = 1 << 16  # Values moved at a time, so that the work stays in the processor's cache.


class Descent:
    """One turn of an optimiser over `weights`, in place. Its state starts afresh with each turn."""

    def __init__(self, recipe: Recipe, lr: float, weights: Floats, drift: Floats | None) -> None:
        self._recipe, self._lr, self._weights, self._drift = recipe, lr, weights, drift
        adam = recipe.optimizer == "adam"
        self._start = weights.copy() if recipe.pull else weights[:0]
        self._first = np.zeros_like(weights) if adam or recipe.momentum else weights[:0]
        self._second = np.zeros_like(weights) if adam else weights[:0]
        self._parts = [slice(start, start + _BLOCK) for start in range(0, len(weights), _BLOCK)]
        self._count = 0

    def state(self) -> dict[str, Array]:
        return {"first": self._first, "second": self._second, "count": np.array([self._count])}

    def restore(self, first: Floats, second: Floats, count: Ids) -> None:
        self._first[:], self._second[:], self._count = first, second, int(count[0])

    def step(self, gradient: Floats) -> None:
        """`gradient` is overwritten."""
        recipe = self._recipe
        self._count += 1
        for part in self._parts:
            weights, change = self._weights[part], gradient[part]
            if self._drift is not None:
                change += self._drift[part]
            if recipe.pull:
                change += recipe.pull * (weights - self._start[part])
            if recipe.optimizer == "adam":
                self._adam(weights, change, self._first[part], self._second[part])
                continue
            if recipe.weight_decay:
                change += recipe.weight_decay * weights
            if recipe.momentum:
                velocity = self._first[part]
                velocity *= recipe.momentum
                velocity += change
                np.multiply(velocity, self._lr, out=change)
            else:
                change *= self._lr
            weights -= change

    def _adam(self, weights: Floats, change: Floats, first: Floats, second: Floats) -> None:
        if self._recipe.weight_decay:
            weights *= 1 - self._lr * self._recipe.weight_decay
        first += (1 - _BETAS[0]) * (change - first)
        second *= _BETAS[1]
        second += (1 - _BETAS[1]) * change * change
        correction = math.sqrt(1 - _BETAS[1] ** self._count)
        np.sqrt(second, out=change)
        change += _EPSILON * correction
        np.divide(first, change, out=change)
        change *= self._lr * correction / (1 - _BETAS[0] ** self._count)
        weights -= change
