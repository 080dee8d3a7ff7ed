"""Keeps a few hosts free for the largest tasks, which balancing alone would leave nowhere to go."""

import numpy as np

from tierfed.core.arrays import Floats
from tierfed.placement.pool import Pool

_LARGE = 0.5  # A large task asks for more than this share of a large host, in some resource.
_MEMORY = 1000  # A size is forgotten after this many tasks without it.
_MOST_SIZES = 8


class Headroom:
    """`share` is how many of the hosts that could hold a large task keep room for the next one."""

    def __init__(self, share: float) -> None:
        self._share, self._tasks = share, 0
        self._sizes: dict[tuple[float, ...], int] = {}  # When each was last asked for, oldest first.

    def _note(self, pool: Pool, request: Floats) -> None:
        self._tasks += 1
        if (request > _LARGE * pool.large_host).any():
            self._sizes.pop(size := tuple(request.tolist()), None)
            self._sizes[size] = self._tasks
        for size, when in list(self._sizes.items()):
            if len(self._sizes) > _MOST_SIZES or when <= self._tasks - _MEMORY:
                del self._sizes[size]

    def spare(self, pool: Pool, request: Floats, scores: Floats) -> Floats:
        """The scores, with hosts put last where this task would take room that is being kept.

        Such a host is still used if no other fits, so no task waits beside a free host.
        """
        self._note(pool, request)
        if not self._sizes:
            return scores
        sizes, free = np.array(list(self._sizes))[:, :, None], (pool.limit - pool.allocated).clip(0)
        able = (sizes <= pool.capacity).all(axis=1)
        roomy, count = able & (sizes <= free).all(axis=1), able.sum(axis=1)
        kept = roomy & (roomy.sum(axis=1) <= np.ceil(self._share * count))[:, None]
        if not kept.any():
            return scores
        # Room counts for more, the fewer the hosts that could ever give it.
        harm = (1 / np.maximum(count, 1)) @ (kept & (sizes + request[:, None] > free).any(axis=1))
        spared: Floats = scores - (np.ptp(scores) + 1) * np.unique(harm.round(9), return_inverse=True)[1]
        return spared
