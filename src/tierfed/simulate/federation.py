"""One round of three-tier federated learning, from the invitation to the cloud's new model."""

import time
from collections import defaultdict

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.job import Job
from tierfed.core.sums import Partial, merge
from tierfed.core.work import Assignment
from tierfed.protocol.defence import Defence
from tierfed.protocol.journal import Facts
from tierfed.protocol.tiers import EdgeRound, cloud_step, learning_rate
from tierfed.simulate.channel import Channel
from tierfed.simulate.devices import Devices
from tierfed.simulate.downlink import Downlink
from tierfed.simulate.pacing import Asynchronous, Synchronous

State = dict[str, dict[str, Array]]


class Federation:
    def __init__(
        self, job: Job, weights: Floats, devices: Devices, channel: Channel, defence: Defence | None
    ) -> None:
        self._job, self._devices, self._channel, self._defence = job, devices, channel, defence
        self._method, self._layout, self._world = devices.method, devices.layout, devices.conditions
        self._buffered = job.method == "fedbuff"
        self._pacing = (
            Asynchronous(job, self._world, weights) if self._buffered else Synchronous(job, self._world)
        )
        int8 = job.compress == "int8" and not self._buffered
        self._downlink = Downlink(
            channel.traffic, self._layout, self._method.broadcast_size, len(devices.weights), int8=int8
        )
        self._own: dict[str, Array] = {"weights": weights}
        # The last round's devices present, its cohort, and every device's edge.
        self.last: tuple[Ids, Ids, Ids] | None = None

    @property
    def weights(self) -> Floats:
        return self._own["weights"]

    @property
    def clock(self) -> float:
        return float(self._pacing.state["clock"][0])

    @property
    def state(self) -> State:
        """All that a resume needs, by part. Updating these dictionaries restores it."""
        up, down = self._devices.state, self._downlink.state
        return {
            "cloud": self._own,
            "method": self._method.state,
            "pacing": self._pacing.state,
            "up": up,
            "down": down,
        }

    def round(self, number: int) -> Facts:
        job, facts = self._job, Facts()
        assert job.edge_rounds
        present = self._world.present(self._channel.eligible, number)
        cohort = self._pacing.cohort(number, present)
        cohort = self._defence.admitted(cohort) if self._defence else cohort
        edge_of = self._world.edges(self._channel.edge_of, number)
        self.last = present, cohort, edge_of

        edges: dict[int, EdgeRound] = {}
        for turn in range(number * job.edge_rounds, (number + 1) * job.edge_rounds):
            models = self.weights[None]
            if job.edge_rounds > 1:
                models = np.stack(
                    [edges[e].model(self.weights) if e in edges else self.weights for e in range(job.edges)]
                )
            for edge, partial in self._turn(cohort, edge_of, turn, models, facts).items():
                edges[edge] = EdgeRound.after(edges.get(edge), partial)
        if edges:
            self._step(merge([edge.partial(self._layout.model) for edge in edges.values()]), facts)
            self._count_edge_traffic(len(edges))
        return facts

    def _turn(self, cohort: Ids, edge_of: Ids, turn: int, models: Floats, facts: Facts) -> dict[int, Partial]:
        """Devices train once from their edge's model. Returns each edge's sum."""
        job, channel = self._job, self._channel
        assert job.local_epochs
        arrivals = self._pacing.wait(cohort, turn, self.weights)
        models = self._downlink.send(models, arrivals.invited, turn)
        groups = channel.groups(arrivals.devices if arrivals.stale else cohort, edge_of)
        if not groups or len(arrivals.devices) < arrivals.needed:
            facts.too_few(len(arrivals.devices) if groups else 0, len(arrivals.invited))
            return {}

        owner = edge_of.copy()
        for group in groups:
            owner[group.devices] = group.edge
        starts, damping = owner[arrivals.devices] * (len(models) > 1), None
        if arrivals.stale:
            models, starts, damping = arrivals.stale.models, arrivals.stale.starts, arrivals.stale.damping
        drift = self._method.drift if self._method.drifts else None
        assignment = Assignment(
            arrivals.devices, models, starts, turn, job.local_epochs, learning_rate(job, turn), drift
        )
        noise = channel.pay_for_uploads(arrivals.devices, groups)

        with channel.edge_time():
            collector = channel.aggregator.open([group.devices for group in groups], self._layout.length)
        for uploads in self._devices.upload(assignment, noise, damping):
            with channel.edge_time():
                withheld = collector.add(uploads.devices, uploads.vectors, uploads.weights)
            facts.left_out.update(uploads.broken.tolist(), withheld.tolist())
        with channel.edge_time():
            partials = collector.close()

        counted = sum(len(partial.devices) for partial in partials)
        if self._defence and counted >= arrivals.needed:
            channel.traffic.edge_up += 4 * self._layout.length * len(partials)
            combined, facts.isolated = self._defence.combine(partials, self._layout.model)
            partials = [combined] if combined else []
        if not partials or counted < arrivals.needed:
            facts.too_few(counted, len(arrivals.invited))
            return {}
        by_edge = defaultdict(list)
        for partial in partials:
            by_edge[int(owner[partial.devices[0]])].append(partial)
        return {edge: merge(parts) for edge, parts in by_edge.items()}

    def _step(self, total: Partial, facts: Facts) -> None:
        start, fleet = time.thread_time(), self._devices.weights
        share = float(fleet[total.devices].sum() / fleet.sum())
        if self._buffered:
            # Small devices finish often. A buffer of them counts for less, or they would outvote the rest.
            usual = len(total.devices) / len(self._channel.eligible)
            total.total[: self._layout.model] *= min(share / usual, 1)
        self._own["weights"] = cloud_step(self._method, self._layout, self.weights, total, share, facts)
        if facts.counted:
            self._method.counted(total.devices)
        self._channel.traffic.cloud_seconds += time.thread_time() - start

    def _count_edge_traffic(self, edges: int) -> None:
        traffic, layout = self._channel.traffic, self._layout
        traffic.edge_down += self._job.edges * 4 * (layout.weights + self._method.broadcast_size)
        if self._job.protection != "paillier" and not self._defence:  # Those count what they forward.
            traffic.edge_up += edges * 4 * layout.length
