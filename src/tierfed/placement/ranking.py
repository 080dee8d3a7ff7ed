"""Ranks hosts from live readings, and by least-allocated when those cannot be trusted."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tierfed.core.arrays import Floats
from tierfed.core.errors import TierfedError
from tierfed.data.words import listing
from tierfed.placement.feeds import Feed, Reading, Readings
from tierfed.placement.headroom import Headroom
from tierfed.placement.options import LiveOptions
from tierfed.placement.policies import least_allocated, least_used
from tierfed.placement.pool import Pool
from tierfed.placement.records import CATEGORIES, MEASURES
from tierfed.placement.scorer import Scorer

_MOST_UNREAD = 0.1  # A large cluster always has a few hosts that are just starting.


@dataclass(frozen=True)
class Placed:
    host: str
    request: Floats
    time: float


class Ranker:
    """`policy` is the rule in force. `warning` says what is wrong with the readings, if anything is."""

    def __init__(self, scorer: Scorer | None, options: LiveOptions, feed: Feed | None) -> None:
        self._scorer, self._options, self.feed = scorer, options, feed
        self._headroom = Headroom(options.headroom)
        self._wanted = self.policy = "learned" if scorer else "least-used"
        self.warning: str | None = None
        self.readings: Readings = {}
        self.failure: str | None = None if feed else "no source of metrics was given"

    def fetch(self) -> None:
        """After a failure the last readings stay, until they are too old."""
        if self.feed:
            try:
                self.readings, self.failure = self.feed(), None
            except TierfedError as error:
                self.failure = str(error)

    def _usable(self, names: Iterable[str], now: float) -> Reading | None:
        for reading in filter(None, map(self.readings.get, names)):
            if now - reading.time <= self._options.max_age and all(0 <= v < np.inf for v in reading.used[:2]):
                return reading
        return None

    def unseen(self, task: Placed, reading: Reading | None = None) -> bool:
        """Whether the task is too new to show in its host's reading."""
        reading = reading or self.readings.get(task.host)
        return reading is None or task.time >= reading.time - self._options.settle

    def update(
        self, pool: Pool, placed: Iterable[Placed], now: float, aliases: dict[str, list[str]] | None = None
    ) -> None:
        """Bring `pool` up to date with the readings, and with the tasks that are too new to show in them."""
        names = pool.hosts.names
        found = {name: self._usable((name, *(aliases or {}).get(name, ())), now) for name in names}
        used = np.array([r.used if r else [np.nan] * len(MEASURES) for r in found.values()])
        used[~((used >= 0) & (used < np.inf))] = np.nan
        unseen, places = np.zeros_like(pool.hosts.capacity), {name: at for at, name in enumerate(names)}
        for task in placed:
            if (reading := found.get(task.host)) and self.unseen(task, reading):
                unseen[places[task.host]] += task.request
        pool.observe(used, unseen)

        self.policy, self.warning = self._wanted, None
        if unread := [name for name, reading in found.items() if not reading]:
            why = f" ({self.failure})" if self.failure else ""
            what = f"Metrics are stale or missing for {listing(unread, 3)}{why}"
            if len(unread) > _MOST_UNREAD * len(names):
                self.fall_back(what)
            else:
                self.warning = f"{what}, so tasks there are taken to use what they request."

    def fall_back(self, why: str) -> None:
        self.policy, self.warning = "least-allocated", f"{why}, so hosts are ranked by least-allocated."

    def rank(self, pool: Pool, request: Floats) -> tuple[Floats, str | None]:
        """A score for each host, and the task's category if a model is in use."""
        if self._scorer and self.policy == "learned":
            scores, category = self._scorer.score(pool, request)
            return self._headroom.spare(pool, request, scores), CATEGORIES[category]
        return (least_used if self.policy == "least-used" else least_allocated)(pool, request), None
