"""Rate limits."""

from collections.abc import Hashable

_MAX_KEYS = 50_000


class Buckets:
    """A token bucket for each key."""

    def __init__(self, *, rate: float, burst: float) -> None:
        self._rate, self._burst = rate, burst
        self._levels: dict[Hashable, tuple[float, float]] = {}

    def take(self, key: Hashable, now: float) -> bool:
        level, then = self._levels.get(key, (self._burst, now))
        level = min(self._burst, level + max(now - then, 0) * self._rate)
        if len(self._levels) >= _MAX_KEYS and key not in self._levels:
            self._levels.clear()
        self._levels[key] = (level - (level >= 1), now)
        return level >= 1
