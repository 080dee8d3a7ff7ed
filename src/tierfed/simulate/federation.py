"""One round of three-tier federated learning, from the invitation to the cloud's new model."""

import math
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.job import Job
from tierfed.core.methods import Method, Outcome
from tierfed.core.sums import Partial, merge
from tierfed.core.work import Assignment
from tierfed.simulate.channel import Channel
from tierfed.simulate.defence import Defence
from tierfed.simulate.devices import Devices
from tierfed.simulate.downlink import Downlink
from tierfed.simulate.pacing import Arrivals, Asynchronous, Synchronous

State = dict[str, dict[str, Array]]


@dataclass
class Facts:
    """What happened in a round."""

    counted: int = 0
    loss: float | None = None
    left_out: set[int] = field(default_factory=set)
    isolated: list[int] = field(default_factory=list)
    why_unchanged: str | None = None


def learning_rate(job: Job, turn: int) -> float:
    assert job.lr and job.rounds and job.edge_rounds
    if job.schedule != "cosine":
        return job.lr
    return job.lr * (1 + math.cos(math.pi * turn / (job.rounds * job.edge_rounds))) / 2


class Federation:
    def __init__(
        self, job: Job, weights: Floats, devices: Devices, channel: Channel, defence: Defence | None
    ) -> None:
        self._job, self._devices, self._channel, self._defence = job, devices, channel, defence
        self._method, self._layout = devices.method, devices.layout
        buffered = job.method == "fedbuff"
        world = devices.conditions
        self._pacing = Asynchronous(job, world, weights) if buffered else Synchronous(job, world)
        self._downlink = Downlink(
            channel.traffic,
            self._layout,
            self._method.broadcast_size,
            len(devices.weights),
            int8=job.compress == "int8" and not buffered,
        )
        self._own: dict[str, Array] = {"weights": weights}

    @property
    def weights(self) -> Floats:
        return self._own["weights"]

    @property
    def clock(self) -> float:
        return float(self._pacing.state["clock"][0])

    @property
    def state(self) -> State:
        """All that a resume needs, by part. Updating these dictionaries restores it."""
        parts = {"method": self._method, "pacing": self._pacing, "down": self._downlink, "up": self._devices}
        return {"cloud": self._own} | {name: part.state for name, part in parts.items()}

    def round(self, number: int) -> Facts:
        job, layout, facts = self._job, self._layout, Facts()
        assert job.edge_rounds
        cohort = self._pacing.cohort(number, self._channel.eligible)
        cohort = self._defence.admitted(cohort) if self._defence else cohort

        # For each edge: how far its model has moved from the cloud's, and the sums that moved it.
        moved: dict[int, Floats] = {}
        sums: dict[int, list[Partial]] = defaultdict(list)
        for turn in range(number * job.edge_rounds, (number + 1) * job.edge_rounds):
            models = np.tile(self.weights, (job.edges if job.edge_rounds > 1 else 1, 1))
            for edge, change in moved.items():
                models[edge] += change[: layout.weights]
            for edge, partial in self._turn(cohort, turn, models, facts).items():
                moved[edge] = moved.get(edge, 0) + partial.mean[: layout.model]
                sums[edge].append(replace(partial, total=partial.total[layout.model :]))
        if not sums:
            facts.why_unchanged = facts.why_unchanged or "no usable update came in"
            return facts

        start = time.thread_time()
        edges = {edge: merge(partials) for edge, partials in sums.items()}
        total = merge([replace(part, total=part.weight * moved[edge]) for edge, part in edges.items()])
        self._step(replace(total, devices=np.unique(total.devices)), facts)
        if layout.loss:
            facts.loss = float(merge(list(edges.values())).mean[0])
        self._channel.traffic.cloud_seconds += time.thread_time() - start
        self._count_edge_traffic(len(edges))
        return facts

    def _turn(self, cohort: Ids, turn: int, models: Floats, facts: Facts) -> dict[int, Partial]:
        """Devices train once from their edge's model. Returns each edge's sum."""
        job, channel, guard = self._job, self._channel, self._channel.guard
        assert job.local_epochs
        arrivals = self._pacing.wait(cohort, turn, self.weights)
        models = self._downlink.send(models, arrivals.invited, turn)
        groups = channel.groups(arrivals.devices if arrivals.stale else cohort)
        if not groups or len(arrivals.devices) < arrivals.needed:
            return self._too_few(arrivals, len(arrivals.devices) if groups else 0, facts)

        owner = channel.edge_of.copy()
        for group in groups:
            owner[group.devices] = group.edge
        if arrivals.stale:
            models, starts = arrivals.stale.models, arrivals.stale.starts
        else:
            starts = owner[arrivals.devices] if len(models) > 1 else arrivals.devices * 0
        drift = self._method.drift if type(self._method).drift is not Method.drift else None
        assignment = Assignment(
            arrivals.devices, models, starts, turn, job.local_epochs, learning_rate(job, turn), drift
        )
        noise = guard.pay_for_uploads(arrivals.devices, groups) if guard else None

        with channel.edge_time():
            collector = channel.aggregator.open([group.devices for group in groups], self._layout.length)
        for uploads in self._devices.upload(
            assignment, noise, arrivals.stale.damping if arrivals.stale else None
        ):
            with channel.edge_time():
                withheld = collector.add(uploads.devices, uploads.vectors, uploads.weights)
            facts.left_out.update(uploads.broken.tolist(), withheld.tolist())
        with channel.edge_time():
            partials = collector.close()

        if (counted := sum(len(partial.devices) for partial in partials)) < arrivals.needed:
            return self._too_few(arrivals, counted, facts)
        if self._defence:
            channel.traffic.edge_up += 4 * self._layout.length * len(partials)
            combined, facts.isolated = self._defence.combine(partials, self._layout.model)
            return {0: combined} if combined else self._too_few(arrivals, counted, facts)
        by_edge = defaultdict(list)
        for partial in partials:
            by_edge[int(owner[partial.devices[0]])].append(partial)
        return {edge: merge(parts) for edge, parts in by_edge.items()}

    def _too_few(self, arrivals: Arrivals, counted: int, facts: Facts) -> dict[int, Partial]:
        if counted:
            facts.why_unchanged = f"only {counted} of {len(arrivals.invited)} devices' updates could be used"
        elif self._channel.secure and len(arrivals.devices):
            facts.why_unchanged = "no group had enough devices left to open its sum"
        return {}

    def _step(self, total: Partial, facts: Facts) -> None:
        """The cloud moves the model."""
        layout, change = self._layout, total.mean
        share = float(self._devices.weights[total.devices].sum() / self._devices.weights.sum())
        outcome = Outcome(change[: layout.trainable], change[layout.weights :], total.devices, share)
        stepped = np.concatenate([self._method.step(outcome), change[layout.trainable : layout.weights]])
        weights = (self.weights + stepped).astype(self.weights.dtype)
        if np.isfinite(weights).all():
            self._own["weights"], facts.counted, facts.why_unchanged = weights, len(total.devices), None
        else:
            facts.why_unchanged = "the cloud's step was not finite"

    def _count_edge_traffic(self, edges: int) -> None:
        traffic, layout = self._channel.traffic, self._layout
        traffic.edge_down += self._job.edges * 4 * (layout.weights + self._method.broadcast_size)
        if self._job.protection != "paillier" and not self._defence:  # Those count what they forward.
            traffic.edge_up += edges * 4 * layout.length
