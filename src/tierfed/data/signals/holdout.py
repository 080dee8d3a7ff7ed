"""Sets windows aside by subject or by time, so that no reading is on both sides."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.batches import counting
from tierfed.core.errors import InputError
from tierfed.core.seeds import derive, uniform
from tierfed.data.partition import HOLDOUT, TRAIN, VALIDATION
from tierfed.data.signals.cutting import Recording
from tierfed.data.windows import Windows
from tierfed.data.words import fold, natural

UNUSED = 3  # A fourth role, beside those of `partition`.
_BLOCK_WINDOWS = 20


@dataclass(frozen=True)
class Timeline:
    """Whose each window is, and when."""

    x: Windows
    recordings: Sequence[Recording]
    spans: Floats

    def named(self, names: Sequence[str]) -> tuple[Ids, list[str]]:
        """Each window's place among the distinct `names`, of which there is one for each recording."""
        spelled = {fold(names[place]): names[place] for place in np.unique(self.x.recordings)[::-1]}
        keys = {key: number for number, key in enumerate(sorted(spelled, key=natural))}
        numbers = np.array([keys.get(fold(name), 0) for name in names])
        return numbers[self.x.recordings], [spelled[key] for key in keys]

    @property
    def subjects(self) -> tuple[Ids, list[str]]:
        return self.named([recording.subject for recording in self.recordings])

    def roles(
        self,
        rows: Ids,
        strata: Array,
        shares: tuple[float, float],
        by: str | None,
        seed: int,
        *,
        private: bool,
    ) -> Array:
        """A role for each window. Of `rows`, the `shares` are held out and then kept for validation."""
        roles = np.full(len(self.x.recordings), UNUSED, np.uint8)
        roles[rows] = TRAIN
        subjects, names = self.subjects
        if by == "subject" and shares[0] and len(names) < 2 and not private:
            raise InputError(
                f"Holding out by subject needs two, and there is only {names[0]!r}. Give --subject-column, "
                "more records or test data; or hold out by time."
            )
        for role, share in zip((HOLDOUT, VALIDATION), shares, strict=True):
            if not share:
                continue
            rows = np.flatnonzero(roles == TRAIN)
            draws = uniform(derive(seed, role, _numbers(names)))
            present = np.unique(subjects[rows])
            if by == "subject" and private:
                roles[rows[draws[subjects[rows]] < share]] = role
            elif by == "subject" and len(present) > 1:
                count = np.clip(round(share * len(present)), 1, len(present) - 1)
                roles[rows[np.isin(subjects[rows], present[np.argsort(draws[present])[:count]])]] = role
            elif private or all(recording.lots for recording in self.recordings):
                taken = self._lots(role, seed)[rows] < share
                roles[rows[taken.any(axis=1)]] = UNUSED
                roles[rows[taken.all(axis=1)]] = role
            else:
                roles[rows[_latest(self.x.recordings[rows] * (strata.max() + 1) + strata[rows], share)]] = (
                    role
                )
            roles[(roles == TRAIN) & self._overlaps(roles == role)] = UNUSED
        return roles

    def _lots(self, role: int, seed: int) -> Floats:
        """For the start and the end of each window, a lot that a block of time shares, whatever else there is."""
        lots = np.empty(self.spans.shape)
        bounds = np.searchsorted(self.x.recordings, np.arange(len(self.recordings) + 1))
        for recording, start, stop in zip(self.recordings, bounds, bounds[1:], strict=False):
            spans = self.spans[start:stop]
            if recording.lots:
                nearest = np.searchsorted(recording.times, spans).clip(max=len(recording.times) - 1)
                lots[start:stop] = recording.lots(role)[nearest]
            elif len(spans):
                block = _BLOCK_WINDOWS * float(f"{spans[0, 1] - spans[0, 0]:.2g}")
                blocks = np.floor(spans.ravel() / block).astype(np.int64) % 2**62
                keys = derive(seed, role, _numbers([recording.subject]), blocks)
                lots[start:stop] = uniform(keys).reshape(-1, 2)
        return lots

    def _overlaps(self, chosen: Array) -> Array:
        """Which windows share a reading with a `chosen` one."""
        starts, length = self.x.starts, self.x.length
        theirs = np.sort(starts[chosen])
        near: Array = np.searchsorted(theirs, starts + length) > np.searchsorted(theirs, starts - length + 1)
        return near


def _numbers(names: Sequence[str]) -> Ids:
    return np.array([zlib.crc32(fold(name).encode()) for name in names], np.int64)


def _latest(groups: Array, share: float) -> Array:
    """Marks the last `share` of each group, but never all of one."""
    order = np.argsort(groups, kind="stable")
    sizes = np.unique(groups, return_counts=True)[1]
    kept = np.maximum(sizes - np.round(sizes * share), 1)
    taken = np.empty(len(groups), bool)
    taken[order] = counting(sizes) >= np.repeat(kept, sizes)
    return taken
