"""An edge's side of one step: its groups' sums, turn after turn, and when to stop waiting for whom.

A group is its log of events and nothing else. So whoever reads the log stands where its writer stood, and
the event that ends the upload stage fixes the list of survivors for good.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from tierfed.core.sums import Partial
from tierfed.privacy.fixed_point import ImplausibleSum
from tierfed.privacy.masks.primitives import KEY_SIZE
from tierfed.privacy.wire import Buffer
from tierfed.protocol.credentials import Credential
from tierfed.protocol.field import cuts
from tierfed.protocol.field.briefing import offered_job
from tierfed.protocol.field.messages import Offer, Reply, Result, Task
from tierfed.protocol.field.patience import SILENCE, Wait
from tierfed.protocol.field.sums import EncryptedSum, GroupSum, MaskedSum, PlainFormat, PlainSum, Sealed

Silence = Callable[[int], float]
_MOST_BYTES = 2**53 - 1  # Devices state some of them, and a result that counted more could not be sent.


class Event(NamedTuple):
    kind: Literal["answer", "broken", "unable", "go on", "give up"]
    at: float
    device: int = 0
    up: int = 0  # Bytes.
    down: int = 0


@dataclass(frozen=True)
class StepRecord:
    """What an edge stores of a step, besides the logs of this turn's groups. Counts are of earlier turns."""

    opened: float
    turn: int = 0
    groups: list[list[int]] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list, repr=False)  # The edge's key for each group's sum.
    credentials: dict[int, str] = field(default_factory=dict)  # Both in hexadecimal.
    broken: list[int] = field(default_factory=list)
    slowest: float = 0.0
    cut_off: bool = False
    seconds: float = 0.0
    bytes_up: int = 0
    bytes_down: int = 0
    carried: str | None = None  # The blob with the earlier turns' `EdgeRound`.
    model: str | None = None  # The blob that this turn starts from.
    result: Result | None = None

    def grouped(self, groups: list[list[int]]) -> "StepRecord":
        return replace(self, groups=groups, secrets=[os.urandom(KEY_SIZE).hex() for _ in groups])


def first_record(
    edge: int, offer: Offer, task: Task, credentials: dict[int, bytes], now: float
) -> StepRecord:
    own = [seat.device for seat in task.seats if seat.edge == edge]
    record = StepRecord(
        now, credentials={d: data.hex() for d, data in credentials.items()}, model=task.ask.model
    )
    return record.grouped(cuts.edge_groups(offered_job(offer), task, own, own, 0))


class Group:
    """One sum. Events alone tell who is awaited, and `sum` is given their messages only when it is needed."""

    def __init__(self, number: int, members: list[int], sum: GroupSum, opened: float) -> None:
        self.number, self.invited, self.sum, self.since = number, members, sum, opened
        self.events: list[Event] = []
        self.stage, self.failed, self.slowest, self.cut_off = 0, False, 0.0, False
        self.awaited, self.answered = set(members), set[int]()
        self.uploads: dict[int, int] = {}  # Each device's place in the log.
        self.fed = 0  # The events that `sum` has had.
        self._withdrawn = set[int]()

    @property
    def ended(self) -> bool:
        return self.failed or self.stage == self.sum.stages

    def apply(self, event: Event, patience: float) -> None:
        if event.kind in ("go on", "give up"):
            self.cut_off |= event.at - self.since > patience
            self.failed, self.stage, self.since = event.kind == "give up", self.stage + 1, event.at
            self.invited, self.answered = sorted(self.answered), set()
            self.awaited = set() if self.ended else set(self.invited) - self._withdrawn
        else:
            self.awaited.discard(event.device)
            (self.answered if event.kind == "answer" else self._withdrawn).add(event.device)
        if event.kind == "answer":
            self.slowest = max(self.slowest, event.at - self.since)
            if self.stage == self.sum.upload_stage:
                self.uploads[event.device] = len(self.events)
        self.events.append(event)

    def feed(self, message: bytes) -> None:
        """Give `sum` the next event, with the message that was stored beside it."""
        if (kind := self.events[self.fed].kind) == "answer":
            self.sum.record(message)
        elif kind == "go on":
            self.sum.advance()
        self.fed += 1


class EdgeStep:
    def __init__(self, edge: int, offer: Offer, task: Task, record: StepRecord) -> None:
        self.offer, self.task, self.record = offer, task, record
        self.ask, self.job = task.ask, offered_job(offer)
        self.seats = {seat.device: seat for seat in task.seats}
        self.own = [seat.device for seat in task.seats if seat.edge == edge]
        self.turns = cuts.turns(self.ask, self.seats[self.own[0]])
        self.numbers = {device: number for number, members in enumerate(record.groups) for device in members}
        self._groups: dict[int, Group] = {}

    def group(self, number: int) -> Group:
        if number not in self._groups:
            members = self.record.groups[number]
            self._groups[number] = Group(number, members, self._sum(number, members), self.record.opened)
        return self._groups[number]

    def group_of(self, device: int) -> Group | None:
        return self.group(self.numbers[device]) if device in self.numbers else None

    @property
    def groups(self) -> list[Group]:
        return [self.group(number) for number in range(len(self.record.groups))]

    def credentials(self, devices: list[int]) -> dict[int, bytes]:
        known = self.record.credentials
        return {device: bytes.fromhex(known[device]) for device in devices if device in known}

    def _sum(self, number: int, members: list[int]) -> GroupSum:
        job, ask = self.job, cuts.narrowed(self.offer, self.ask, self.seats[members[0]])
        if job.protection == "plain":
            apart = job.robust != "none" and not ask.statistics
            return PlainSum(
                PlainFormat.of(job, ask, self.offer.dtype), statistics=ask.statistics, apart=apart
            )
        enrolled = _Enrolled(self.record.credentials)
        if job.protection == "paillier":
            return EncryptedSum(job, self.task, enrolled)
        return MaskedSum(
            members, job, ask, self.record.turn, enrolled, bytes.fromhex(self.record.secrets[number])
        )

    def wants(self, group: Group, device: int, reply: Reply) -> bool:
        place = self.ask.step, self.record.turn, group.stage
        return device in group.awaited and (reply.step, reply.turn, reply.stage) == place

    def patience(self, group: Group) -> float:
        uploading = group.stage == group.sum.upload_stage and not self.ask.statistics
        return (uploading and self.job.deadline) or self.task.patience

    def verdict(self, group: Group, silence: Silence, now: float) -> Event | None:
        """The event that ends the group's stage, if that is complete or waiting is over."""
        if group.ended:
            return None
        silences = [silence(device) for device in group.awaited]
        wait = Wait(len(group.answered), group.sum.needed, silences, now - group.since, self.patience(group))
        return (
            None
            if wait.verdict == "wait"
            else Event("give up" if wait.verdict == "give up" else "go on", now)
        )

    @property
    def turn_over(self) -> bool:
        return all(group.ended for group in self.groups)

    def parts(self, stored: Callable[[Group, int], Buffer]) -> Iterator[Partial | Sealed]:
        """The turn's sums, a group at a time. A group that a member has spoiled gives none."""
        for group in (group for group in self.groups if not group.failed):
            try:
                yield from group.sum.result(sorted(group.uploads), partial(stored, group))
            except ImplausibleSum:
                continue

    def counted(self) -> StepRecord:
        """The record with this turn's counts added."""
        record, groups = self.record, self.groups
        events = [event for group in groups for event in group.events]
        return replace(
            record,
            broken=sorted({*record.broken, *(event.device for event in events if event.kind == "broken")}),
            slowest=max([record.slowest, *(group.slowest for group in groups)]),
            cut_off=record.cut_off or any(group.cut_off for group in groups),
            bytes_up=min(record.bytes_up + sum(event.up for event in events), _MOST_BYTES),
            bytes_down=min(record.bytes_down + sum(event.down for event in events), _MOST_BYTES),
        )

    def next_turn(self, record: StepRecord, silence: Silence, now: float) -> StepRecord:
        """Those who are gone are left out, unless no group could form without them."""
        among = partial(cuts.edge_groups, self.job, self.task, self.own, turn=record.turn + 1)
        groups = among([device for device in self.own if silence(device) < SILENCE]) or among(self.own)
        return replace(record, turn=record.turn + 1, opened=now).grouped(groups)


@dataclass
class _Enrolled(Mapping[int, Ed25519PublicKey]):
    """A request needs one key at most, so none is parsed sooner."""

    credentials: dict[int, str]

    def __getitem__(self, device: int) -> Ed25519PublicKey:
        return Credential.from_bytes(bytes.fromhex(self.credentials[device])).key

    def __iter__(self) -> Iterator[int]:
        return iter(self.credentials)

    def __len__(self) -> int:
        return len(self.credentials)
