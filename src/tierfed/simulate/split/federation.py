"""One round of a split method: devices in turn at each edge, or all at once with both sides averaged."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.methods import Method
from tierfed.core.sums import Partial, merge
from tierfed.core.work import Assignment, Executor, Trained
from tierfed.data.fleet import Shards
from tierfed.learn.setting import Setting, threads
from tierfed.protocol.journal import Facts
from tierfed.protocol.tiers import EdgeRound, Layout, cloud_step, device_uploads, learning_rate, usable
from tierfed.simulate.channel import Channel
from tierfed.simulate.conditions import Conditions, rows_in_a_turn
from tierfed.simulate.federation import State
from tierfed.simulate.pacing import Synchronous
from tierfed.simulate.split.splitting import Splitting
from tierfed.simulate.split.team import Team
from tierfed.simulate.split.world import simulated_cuts

_WORTH_THREADS = 20_000_000  # Operations in a step.


class SplitFederation:
    """`whole` trains the devices that take no cut."""

    def __init__(
        self, splitting: Splitting, setting: Setting, method: Method, whole: Executor, channel: Channel
    ) -> None:
        job = self._job = method.job
        self._splitting, self._setting, self._method = splitting, setting, method
        self._whole, self._channel, self._traffic = whole, channel, channel.traffic
        network, cutter = setting.network, splitting.cutter
        self._layout = Layout.of(method, network.trainable, network.size)
        rows = rows_in_a_turn(job, setting.shards.sizes)
        self._world = Conditions(job, rows)
        cuts, self._world.seconds = simulated_cuts(
            job, splitting.offered, cutter.uncut, rows, channel.eligible
        )
        self._cuts = [cut.name for cut in cuts]
        self._teams = {
            cut: Team(job, setting, cutter, cut, self._traffic, splitting.columns)
            for cut in set(self._cuts)
            if cut is not None
        }
        self._heavy = cutter.uncut.flops * setting.recipe.batch_size > _WORTH_THREADS
        self._pacing = Synchronous(job, self._world)
        self._own: dict[str, Array] = {"weights": network.read()}
        self.released: dict[str, Array] = {}  # Under privacy, the only form in which rows leave devices.

    @property
    def weights(self) -> Floats:
        return self._own["weights"]

    @property
    def clock(self) -> float:
        return float(self._pacing.state["clock"][0])

    @property
    def state(self) -> State:
        own = {"cloud": self._own, "released": self.released}
        return own | {"method": self._method.state, "pacing": self._pacing.state}

    @property
    def facts(self) -> dict[str, Any]:
        """For the summary."""
        taken = Counter(self._cuts[device] for device in self._channel.eligible.tolist())
        return self._splitting.facts(taken)

    @cached_property
    def _shards(self) -> Shards:
        if not self._job.unit:
            return self._setting.shards
        x, y, offsets = (self.released[name] for name in ("x", "y", "offsets"))
        return Shards(x, y, np.arange(len(y)), offsets)

    def round(self, number: int) -> Facts:
        job, facts, channel, length = self._job, Facts(), self._channel, self._layout.model
        assert job.edge_rounds
        cohort = self._pacing.cohort(number, self._world.present(channel.eligible, number))
        edge_of, edges = self._world.edges(channel.edge_of, number), dict[int, EdgeRound]()
        for turn in range(number * job.edge_rounds, (number + 1) * job.edge_rounds):
            began, arrivals = self.clock, self._pacing.wait(cohort, turn, self.weights)
            models = [edges[e].model(self.weights) if e in edges else self.weights for e in range(job.edges)]
            if job.method in ("split", "vertical"):
                waits = np.minimum(self._world.seconds[cohort], job.deadline or np.inf)
                self._pacing.state["clock"][0] = began + np.bincount(edge_of[cohort], waits, 1).max()
                sums = list(self._in_turn(arrivals.devices, edge_of, turn, models, facts))
            else:
                sums = list(self._at_once(cohort, arrivals.devices, edge_of, turn, models, facts))
            if (counted := sum(len(partial.devices) for _, partial in sums)) < arrivals.needed:
                facts.too_few(counted, len(cohort))
                continue
            for edge in sorted({edge for edge, _ in sums}):
                edges[edge] = EdgeRound.after(edges.get(edge), merge([own for at, own in sums if at == edge]))
        if edges:
            start, total = time.thread_time(), merge([edge.partial(length) for edge in edges.values()])
            share = float(self._shards.sizes[total.devices].sum() / self._shards.sizes.sum())
            self._own["weights"] = cloud_step(self._method, self._layout, self.weights, total, share, facts)
            self._traffic.cloud_seconds += time.thread_time() - start
            self._traffic.edge_down += job.edges * 4 * length
            self._traffic.edge_up += len(edges) * 4 * self._layout.length
        return facts

    def _in_turn(
        self, devices: Ids, edge_of: Ids, turn: int, models: list[Floats], facts: Facts
    ) -> Iterator[tuple[int, Partial]]:
        """At each edge, a device starts from what the last one left. A turn that fails is as if not taken."""
        length, sizes = self._layout.model, self._shards.sizes
        for edge, model in enumerate(models):
            chain, counted = np.zeros(self._layout.length), []
            for device in devices[edge_of[devices] == edge].tolist():
                upload = self._upload(device, (model + chain[:length]).astype(model.dtype), turn, facts)
                if upload is not None:
                    self._traffic.device_up += self._handed_on(device)
                    chain[:length] += upload[:length]
                    chain[length:] += upload[length:] * sizes[device]
                    counted.append(device)
            if counted:
                weight = float(sizes[counted].sum())
                chain[:length] *= weight
                yield edge, Partial(chain, weight, np.array(counted))

    def _at_once(
        self, cohort: Ids, arrived: Ids, edge_of: Ids, turn: int, models: list[Floats], facts: Facts
    ) -> Iterator[tuple[int, Partial]]:
        """Devices' own layers go through the job's aggregation. The edge adds the layers that it ran for them."""
        channel, sizes, coming = self._channel, self._shards.sizes, set(arrived.tolist())
        for cut in dict.fromkeys(self._cuts[device] for device in cohort.tolist()):
            members = cohort[[self._cuts[device] == cut for device in cohort.tolist()]]
            own = np.append(self._own_places(cut), np.arange(self._layout.model, self._layout.length))
            for group in channel.groups(members, edge_of):
                with channel.edge_time():
                    collector = channel.aggregator.open([group.devices], len(own)) if len(own) else None
                total, counted = np.zeros(self._layout.length), []
                for device in filter(coming.__contains__, group.devices.tolist()):
                    if (upload := self._upload(device, models[group.edge], turn, facts)) is None:
                        continue
                    one = np.array([device])
                    with channel.edge_time():
                        if collector and len(collector.add(one, upload[own][None], sizes[one].astype(float))):
                            facts.left_out.add(device)
                            continue
                        total += upload * float(sizes[device])
                    counted.append(device)
                with channel.edge_time():
                    opened = collector.close() if collector else []
                if opened:
                    total[own] = merge(opened).total
                if opened or (counted and not collector):
                    yield group.edge, Partial(total, float(sizes[counted].sum()), np.array(counted))

    def _own_places(self, cut: str | None) -> Ids:
        return np.arange(self._layout.weights) if cut is None else self._teams[cut].own

    def _handed_on(self, device: int) -> int:
        """Bytes of the device's own layers. A vertical party keeps its own from turn to turn."""
        return 0 if self._splitting.columns else 4 * len(self._own_places(self._cuts[device]))

    def _upload(self, device: int, start: Floats, turn: int, facts: Facts) -> Floats | None:
        """The change that a device and its edge made to the whole model, and their loss; if it is usable."""
        job, setting, one = self._job, self._setting, np.array([device])
        assert job.local_epochs
        task = Assignment(one, start[None], one * 0, turn, job.local_epochs, learning_rate(job, turn))
        self._traffic.device_down += self._handed_on(device)
        if (cut := self._cuts[device]) is None:
            began, (trained,) = time.process_time(), self._whole.train(task)
            self._traffic.device_seconds += time.process_time() - began
        else:
            shift, key = None if setting.shifts is None else setting.shifts[device], task.keys(job.seed, one)
            with nullcontext() if self._heavy else threads(1):
                end, loss = self._teams[cut].train(
                    start, self._shards, device, key, task.epochs, task.lr, shift
                )
            trained = Trained(one, (end - start)[None], np.array([loss]), np.ones(1, np.int64))
        uploads = device_uploads(self._method, self._layout, trained, task.lr, None)
        if usable(uploads)[0]:
            upload: Floats = uploads[0]
            return upload
        facts.left_out.add(device)
        return None
