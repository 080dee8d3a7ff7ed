"""An edge's side of one step: its groups' sums, turn after turn, and when to stop waiting for whom."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from tierfed.core.sums import Partial
from tierfed.privacy.fixed_point import ImplausibleSum
from tierfed.privacy.wire import Buffer, Enrolled
from tierfed.protocol.field.briefing import offered_job
from tierfed.protocol.field.messages import Offer, Reply, Result, Task
from tierfed.protocol.field.patience import SILENCE, Wait
from tierfed.protocol.field.sums import (
    EncryptedSum,
    GroupSum,
    MaskedSum,
    PlainFormat,
    PlainSum,
    Sealed,
    Stored,
)
from tierfed.protocol.questions import groups_for


@dataclass
class StepRecord:
    """What an edge stores of a step, besides each group's `save()` and the uploads."""

    task: Task
    turn: int = 0
    groups: list[list[int]] = field(default_factory=list)
    failed: list[int] = field(default_factory=list)  # Groups, in this turn.
    withdrawn: list[int] = field(default_factory=list)  # Devices, in this turn.
    broken: list[int] = field(default_factory=list)
    slowest: float = 0.0
    cut_off: bool = False
    seconds: float = 0.0
    bytes_up: int = 0
    bytes_down: int = 0
    carried: str | None = None  # The blob with the earlier turns' `EdgeRound`.
    model: str | None = None  # The blob that this turn starts from.
    result: Result | None = None


class EdgeStep:
    def __init__(
        self,
        edge: int,
        offer: Offer,
        record: StepRecord,
        enrolled: Enrolled,
        saved: dict[int, bytes],
        now: float,
    ) -> None:
        self.offer, self.record, self.ask, self._enrolled = offer, record, record.task.ask, enrolled
        self.job = offered_job(offer)
        self.seats = {seat.device: seat for seat in record.task.seats}
        self.own = [seat.device for seat in record.task.seats if seat.edge == edge]
        if not record.groups:
            record.groups, record.model = self._grouped(self.own), self.ask.model
        self._open(saved, now)

    def _grouped(self, devices: list[int]) -> list[list[int]]:
        ids = np.array(devices, np.int64)
        return [
            group.devices.tolist()
            for group in groups_for(self.job, ids, ids * 0, statistics=self.ask.statistics)
        ]

    def _open(self, saved: dict[int, bytes], now: float) -> None:
        self.sums = [
            self._sum(members, saved.get(number)) for number, members in enumerate(self.record.groups)
        ]
        self.group_of = {
            device: number for number, members in enumerate(self.record.groups) for device in members
        }
        self._since = [now] * len(self.sums)

    def _sum(self, members: list[int], saved: bytes | None) -> GroupSum:
        job, ask = self.job, self.ask
        if job.protection == "masked":
            return MaskedSum(members, job, ask, self.record.turn, self._enrolled, saved)
        if job.protection == "paillier":
            return EncryptedSum(members, job, self.record.task, self._enrolled, saved)
        apart = job.robust != "none" and not ask.statistics
        form = PlainFormat.of(job, ask, self.offer.dtype)
        return PlainSum(members, form, statistics=ask.statistics, apart=apart, saved=saved)

    def awaited(self, group: int) -> list[int]:
        if group in self.record.failed or self.record.result:
            return []
        return [device for device in self.sums[group].awaited if device not in self.record.withdrawn]

    def waiting_on(self, device: int) -> GroupSum | None:
        """The sum that wants an answer from `device` now, if any."""
        group = self.group_of.get(device)
        return self.sums[group] if group is not None and device in self.awaited(group) else None

    def wants(self, device: int, reply: Reply) -> GroupSum | None:
        found = self.waiting_on(device)
        current = (reply.step, reply.turn) == (self.ask.step, self.record.turn)
        return found if found and current and reply.stage == found.stage else None

    def withdraw(self, device: int, why: Literal["broken", "unable"]) -> None:
        self.record.withdrawn.append(device)
        if why == "broken" and device not in self.record.broken:
            self.record.broken.append(device)

    def receive(self, device: int, data: Buffer, now: float) -> None:
        group = self.group_of[device]
        self.sums[group].receive(device, data)
        self.record.bytes_up += len(data)
        self.record.slowest = max(self.record.slowest, now - self._since[group])

    def review(self, group: int, silence: Callable[[int], float], now: float) -> bool:
        """End the group's stage if it is complete or waiting is over. Returns whether anything changed."""
        found = self.sums[group]
        if found.ended or group in self.record.failed or self.record.result:
            return False
        uploading = found.stage == found.upload_stage and not self.ask.statistics
        patience = (uploading and self.job.deadline) or self.record.task.patience
        silences = [silence(device) for device in self.awaited(group)]
        answers = len(found.invited) - len(found.awaited)
        verdict = Wait(answers, found.needed, silences, now - self._since[group], patience).verdict
        if verdict == "wait":
            return False
        self.record.cut_off |= now - self._since[group] > patience
        if verdict == "give up":
            self.record.failed.append(group)
        else:
            found.advance()
        self._since[group] = now
        return True

    @property
    def turn_over(self) -> bool:
        return all(found.ended or group in self.record.failed for group, found in enumerate(self.sums))

    def parts(self, stored: Stored) -> Iterator[Partial | Sealed]:
        """The turn's sums, a group at a time. A group that a member has spoiled gives none."""
        for group, found in enumerate(self.sums):
            try:
                yield from [] if group in self.record.failed else found.result(stored)
            except ImplausibleSum:
                continue

    def next_turn(self, silence: Callable[[int], float], now: float) -> None:
        """Those who are gone are left out, unless no group could form without them."""
        record = self.record
        record.turn, record.failed, record.withdrawn = record.turn + 1, [], []
        alive = [device for device in self.own if silence(device) < SILENCE]
        record.groups = self._grouped(alive) or self._grouped(self.own)
        self._open({}, now)
