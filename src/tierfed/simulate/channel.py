"""The way up from devices: who is summed with whom, and under what protection."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tierfed.core.arrays import Floats, Ids
from tierfed.core.compression import int8_size
from tierfed.core.errors import InputError, TierfedError
from tierfed.core.job import Job
from tierfed.core.sums import Aggregator, PlainAggregator, Traffic, merge
from tierfed.data.fleet import Shards
from tierfed.privacy.accounting import Charge
from tierfed.privacy.budget import Question
from tierfed.privacy.guard import Guard
from tierfed.protocol.defence import Defence
from tierfed.protocol.groups import Group
from tierfed.protocol.questions import groups_for, private_answer

_BLOCKS = 64


def _aggregator(job: Job, traffic: Traffic) -> Aggregator:
    # Imported late: a plain job should not pay for loading the cryptography.
    if job.protection == "masked":
        from tierfed.simulate.masked import MaskedAggregator

        return MaskedAggregator(traffic, min_group=job.min_group)
    if job.protection == "paillier":
        from tierfed.simulate.encrypted import PaillierAggregator

        return PaillierAggregator(traffic, min_group=job.min_group, key_bits=job.key_bits)
    return PlainAggregator(traffic, int8_size if job.compress == "int8" else None)


class Channel:
    def __init__(self, job: Job, train: Shards, guard: Guard | None) -> None:
        self._job, self.guard = job, guard
        devices = len(train)
        if job.edges > devices:
            raise InputError(f"{job.edges} edges need at least as many devices, not {devices}. Lower edges.")
        self.edge_of = np.arange(devices) * job.edges // devices
        # A device with no rows would fill a place in a group and hide nobody. But under differential
        # privacy, having no rows is as secret as any other fact about the data.
        self.eligible = np.arange(devices) if job.unit else np.flatnonzero(train.sizes)
        self.secure = job.protection != "plain"
        at_once = min(len(self.eligible), job.devices_per_round or devices, job.buffer_size or devices)
        if self.secure and at_once < job.min_group:
            raise InputError(
                f"{job.protection.capitalize()} aggregation hides a device among at least {job.min_group}, but "
                f"a round here has {at_once} with data. Add devices to the round, or choose plain aggregation."
            )
        self.traffic = Traffic()

    @cached_property
    def aggregator(self) -> Aggregator:
        return _aggregator(self._job, self.traffic)

    def groups(self, devices: Ids, edge_of: Ids, *, statistics: bool = False) -> list[Group]:
        if self._job.robust != "none" and not (statistics or self.secure):
            return [Group(int(edge_of[device]), device[None]) for device in devices]
        return groups_for(self._job, devices, edge_of[devices], statistics=statistics)

    def defence(self, names: list[str]) -> Defence | None:
        if (job := self._job).robust == "none":
            return None
        defence = Defence(job, names)
        defence.require(
            len(self.groups(self.eligible[: job.buffer_size or job.devices_per_round], self.edge_of))
        )
        return defence

    def for_pooled(self) -> "Channel":
        """The way up for the one party that holds every row. Each real device still pays for its releases."""
        pooled = copy.copy(self)
        pooled.edge_of, pooled.eligible = np.zeros(1, np.int64), np.zeros(1, np.int64)
        return pooled

    def pay(self, charge: Charge, groups: list[Group], devices: Ids | None = None) -> Floats:
        """Charge `devices`, or all, and return every device's noise multiplier."""
        assert self.guard
        self.guard.pay(
            charge, devices=devices.tolist() if devices is not None and self._job.federated else None
        )
        multipliers = np.zeros(len(self.edge_of))
        for group in groups:
            multipliers[group.devices] = self.guard.budget.multiplier(charge, len(group.devices))
        return multipliers

    def pay_for_uploads(self, devices: Ids, groups: list[Group]) -> Floats | None:
        """The multipliers for whole updates, unless there is no privacy or the steps add their own noise."""
        if not (self.guard and self.guard.budget.upload):
            return None
        multipliers = self.pay(self.guard.budget.upload, groups, devices)
        return None if self.guard.budget.steps else multipliers

    @contextmanager
    def edge_time(self) -> Iterator[None]:
        """Charge the edges with the CPU time of a block, less what devices' cryptography took of it."""
        start = time.process_time() - self.traffic.device_seconds
        yield
        self.traffic.edge_seconds += max(time.process_time() - self.traffic.device_seconds - start, 0)

    def gather(self, answer: Callable[[int], Floats]) -> Floats:
        """The sum of every device's answer."""
        groups, collector = self.groups(self.eligible, self.edge_of, statistics=True), None
        for device in self.eligible.tolist():
            vector = answer(device)
            if collector is None:
                collector = self.aggregator.open([g.devices for g in groups], len(vector), statistics=True)
            if len(collector.add(np.array([device]), vector[None], np.ones(1))):
                raise TierfedError("A device's statistics are too large to add. Rescale its data.")
        assert collector is not None
        return merge(collector.close()).total

    def survey(self, shards: Shards, question: Question) -> "DeviceSurvey":
        return DeviceSurvey(self, shards, question)


@dataclass(frozen=True)
class DeviceSurvey:
    """A `Survey` of the devices' rows in `shards`, under the same protection as their updates."""

    channel: Channel
    shards: Shards
    question: Question

    @property
    def private(self) -> bool:
        return self.channel.guard is not None

    def ask(self, tally: Callable[[Ids], Floats], *, sensitivity: float) -> tuple[Floats, float]:
        channel, shards, guard = self.channel, self.shards, self.channel.guard
        if guard is not None:
            groups = channel.groups(channel.eligible, channel.edge_of, statistics=True)
            noise = sensitivity * channel.pay(guard.budget.question(self.question), groups)
            total = channel.gather(lambda d: private_answer(guard.budget.job, tally, shards.of(d), noise[d]))
            return total, float(np.linalg.norm(noise))
        if channel.secure or len(shards) <= _BLOCKS:
            return channel.gather(lambda device: tally(shards.of(device))), 0.0
        # A tally is a sum over rows, so in the clear a run of devices can answer in one call.
        bounds = shards.offsets[np.linspace(0, len(shards), _BLOCKS + 1).astype(np.int64)]
        total = np.sum([tally(rows) for rows in np.split(shards.rows, bounds[1:-1])], axis=0)
        channel.traffic.device_up += len(channel.eligible) * total.nbytes
        return total, 0.0
