"""The loop of DP-SGD, for any way of clipping gradients."""

from collections.abc import Callable, Iterator

from tierfed.core.arrays import Floats, Ids
from tierfed.core.work import PrivateSteps
from tierfed.privacy.noise import noised, poisson_sample


def private_gradients(
    held: Ids, private: PrivateSteps, clipped_sum: Callable[[Ids], Floats]
) -> Iterator[Floats]:
    """A noisy gradient for each step. `clipped_sum(rows)` must clip each row's gradient to `private.clip`."""
    for _ in range(private.steps):
        rows = held[poisson_sample(len(held), private.rate)]
        yield noised(clipped_sum(rows), private.noise * private.clip) / private.divisor
