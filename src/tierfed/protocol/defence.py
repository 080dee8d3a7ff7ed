"""The cloud's answer to lying devices: a robust rule each round, and isolation of repeat offenders."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tierfed.core.arrays import Array, Flags, Ids
from tierfed.core.errors import InputError, nearest
from tierfed.core.job import Job
from tierfed.core.sums import Partial
from tierfed.privacy.isolation import Isolation
from tierfed.privacy.robust import combine, fewest_parts, outliers


class Defence:
    def __init__(self, job: Job, names: list[str]) -> None:
        assert job.robust != "none"
        self._job, self._rule, self._names = job, job.robust, names
        self._fewest = fewest_parts(job.robust, job.robust_share, bound=job.norm_bound)
        for name in job.trust:
            if name not in names:
                raise InputError(f"There is no device {name!r} to trust.{nearest(name, names)}")
        self.isolation, self._trusted = Isolation(len(names)), [names.index(name) for name in job.trust]
        self.isolation.trust(self._trusted)
        self._usual = np.zeros(len(names))  # For each device, the largest median norm in any of its rounds.

    def require(self, parts: int) -> None:
        """`parts` is how many devices, or masked groups, a full round compares."""
        if parts < self._fewest:
            raise InputError(
                f"The {self._rule} rule needs {self._fewest} {self._job.robust_over} to compare, and a round here has "
                f"{parts}. Add devices to the round, make groups smaller, or use the norm rule with a norm_bound."
            )

    def state(self) -> dict[str, Array]:
        return self.isolation.state() | {"usual": self._usual.copy()}

    def restore(self, state: Mapping[str, Array]) -> None:
        self._usual[:] = state["usual"]
        self.isolation.restore(state)
        self.isolation.trust(self._trusted)

    @property
    def isolated_names(self) -> list[str]:
        return [self._names[device] for device in np.flatnonzero(self.isolation.isolated)]

    def admitted(self, cohort: Ids) -> Ids:
        return cohort[~self.isolation.isolated[cohort]]

    def combine(self, parts: list[Partial], length: int) -> tuple[Partial | None, list[int]]:
        """The robust sum, if there are enough parts, and the devices that this round isolates.

        Only the first `length` values are compared. The rest, the reported loss, take their median.
        """
        if len(parts) < self._fewest:
            return None, []
        models = [replace(part, total=part.total[:length]) for part in parts]
        combined = combine(models, self._rule, liars=self._job.robust_share, bound=self._job.norm_bound)
        rest = np.median([part.total[length:] / part.weight for part in parts], axis=0)
        isolated = self.isolation.observe(models, outliers(models) & self._large(models))
        return replace(combined, total=np.append(combined.total, rest * combined.weight)), isolated.tolist()

    def _large(self, parts: list[Partial]) -> Flags:
        """Which parts are larger than a typical update has ever been.

        Near the end of training most updates shrink to almost nothing, and an honest device with a few hard
        rows stands out round after round. So small an update is no ground for isolation; the rule still sees it.
        """
        norms = np.array([np.linalg.norm(part.total) / part.weight for part in parts])
        devices = np.concatenate([part.devices for part in parts])
        self._usual[devices] = np.maximum(self._usual[devices], np.median(norms))
        large: Flags = ~(norms <= self._usual[devices].max())
        return large
