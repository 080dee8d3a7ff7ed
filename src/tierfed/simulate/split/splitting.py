"""Where a job's model is cut, settled before any device is asked anything."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from tierfed.core.arrays import Array
from tierfed.core.errors import InputError
from tierfed.core.job import Job
from tierfed.data.fleet import Shards
from tierfed.data.load import Loaded
from tierfed.learn.network import Network
from tierfed.learn.split.choosing import example_rows, menu, private_front, settle_split
from tierfed.privacy.activations import release
from tierfed.privacy.budget import Budget
from tierfed.privacy.guard import Guard
from tierfed.protocol.splitting import split_facts, split_notice

if TYPE_CHECKING:
    from tierfed.data.vertical import Joined

_MOST_RELEASED = 2**30  # Values.
_DROWNING = 0.1  # The noise multiplier from which to warn.


class Splitting:
    def __init__(self, job: Job, network: Network, loaded: Loaded, joined: "Joined | None") -> None:
        self._joined, self._schema, train = joined, loaded.schema, loaded.fleet.train
        self._network, self._example = network, example_rows(loaded.schema, train)
        self.job, self.cutter = settle_split(job, network, loaded.schema, self._example, train.y)
        self.offered, self.columns = menu(self.job, self.cutter), joined.columns if joined else []
        if job.unit and self.offered[0].width * len(train.rows) > _MOST_RELEASED:
            raise InputError(
                f"The noised activations at {self.job.cut!r} would take over {4 * _MOST_RELEASED >> 30} GiB. Name "
                "a narrower cut: tierfed inspect lists them."
            )

    def notices(self, budget: Budget | None) -> list[str]:
        if not (budget and (cost := budget.release) and cost.activations.noise > _DROWNING):
            return [split_notice(self.job)]
        classify = self._schema.task == "classify"
        spoiled = (
            f" and changes about {cost.spoiled_labels(self._schema.outputs):.0%} of the labels" * classify
        )
        return [
            split_notice(self.job),
            f"Warning: the noise on each activation is {2 * cost.activations.noise:.2g} times the bound on a whole "
            f"row's{spoiled}, so expect a poor model unless there are very many rows. With the same epsilon, "
            "fedavg learns far more.",
        ]

    def released(self, shards: Shards, guard: Guard) -> dict[str, Array]:
        """Every device pays for its noised table, and makes it."""
        cost, clip = guard.budget.release, self.job.clip
        assert cost and clip
        guard.pay(*cost.charges)
        front = private_front(self.job, self._network, self._example)
        tables = [release(front, shards, shards.of(d), self._schema, clip, cost) for d in range(len(shards))]
        x, y = map(np.concatenate, zip(*tables, strict=True))
        return {"x": x, "y": y, "offsets": np.cumsum([0, *(len(labels) for _, labels in tables)])}

    def facts(self, taken: Counter[str | None]) -> dict[str, Any]:
        if not self._joined:
            return split_facts(self.job, taken)
        names, counts = self._joined.names, self._joined.counts
        parties = Counter({self.job.cut: len(names)})
        return split_facts(self.job, parties) | {"parties": names, "alignment": counts}
