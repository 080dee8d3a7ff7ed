"""A vertical job at its edge: every party's part of a batch must be in before the edge can run it."""

import asyncio
import time
from dataclasses import dataclass, field

import numpy as np

from tierfed.core.arrays import Array, Floats
from tierfed.deploy.members.edge import Edge
from tierfed.deploy.net.routes import Caller
from tierfed.deploy.split import bearings, wire
from tierfed.deploy.split.lease import LOST, Lease, Outcome, Terms, awaited
from tierfed.deploy.split.leases import Leases
from tierfed.deploy.split.matching import Meeting
from tierfed.deploy.split.wire import Answer, Batch, Ending, Opening
from tierfed.privacy.wire import Buffer, Refused, require


@dataclass
class _Member:
    terms: Terms
    heard: int = 0
    seen: float = field(default_factory=time.monotonic)


@dataclass
class _Slot:
    """One batch."""

    answer: asyncio.Future[Outcome]
    parts: dict[int, tuple[Batch, Floats, Array | None]] = field(default_factory=dict)
    queued: bool = False

    def settle(self, outcome: Outcome) -> None:
        if not self.answer.done():
            self.answer.set_result(outcome)


class Gathering:
    """One attempt at one turn. Its lease is in the name of the party that has the labels."""

    def __init__(self, terms: Terms) -> None:
        assert terms.offer.split
        self.turn, self._parties = _turn(terms), len(terms.offer.split.cuts)
        self.members: dict[int, _Member] = {}
        self.lease: Lease | None = None
        self.slots: dict[int, _Slot] = {}
        self._began = time.monotonic()

    def member(self, job: str, device: int, turn: wire.Turn) -> _Member | None:
        member = self.members.get(device)
        if member is None or (job, turn.name) != (self.turn[0], member.terms.opening.name):
            return None
        member.seen = time.monotonic()
        return None if self.lease and self.lease.lost else member

    @property
    def deserted(self) -> bool:
        seen = [member.seen for member in self.members.values()]
        seen += [self._began] * (self._parties - len(seen))
        return time.monotonic() - min(seen) > wire.ABSENCE and not (self.lease and self.lease.at_work)

    def take(self, member: _Member, batch: Batch, data: Buffer) -> asyncio.Future[Outcome] | None:
        """The coming answer to a batch. None if this party has to send its part again."""
        member.heard, party = max(member.heard, batch.heard), member.terms.seat.cut or 0
        heard = min(own.heard for own in self.members.values()) * (len(self.members) == self._parties)
        self.slots = {number: slot for number, slot in self.slots.items() if number >= heard}
        slot = self.slots.get(batch.number)
        if slot and (slot.queued or party in slot.parts):
            return slot.answer
        if not len(data) or batch.number < heard:
            return None
        # A party is at most one window ahead of the answers, and they are at most one ahead of any other.
        require(batch.number < heard + 2 * wire.window(member.terms.job), "Too many batches are in flight.")
        slot = slot or _Slot(asyncio.get_running_loop().create_future())
        slot.parts[party], self.slots[batch.number] = (batch, *member.terms.read(batch, data)), slot
        if len(slot.parts) == self._parties:
            self._run(slot, heard)
        return slot.answer

    def _run(self, slot: _Slot, heard: int) -> None:
        assert self.lease
        batches, values, labels = zip(*(slot.parts[party] for party in sorted(slot.parts)), strict=True)
        alike = len({(batch.task, batch.key, batch.rows) for batch in batches}) == 1
        require(alike, "The parties are not at the same rows. Have their tables changed during the job?")
        total = np.sum([own for own in values if own.size], axis=0)
        coming = self.lease.queue(
            batches[0].model_copy(update={"heard": heard}), total, next(y for y in labels if y is not None)
        )
        coming.add_done_callback(lambda done: slot.settle(done.result()))
        slot.parts, slot.queued = {}, True

    def close(self) -> None:
        for slot in self.slots.values():
            slot.settle(LOST)


def _turn(terms: Terms) -> tuple[str, int, int]:
    return terms.offer.id, terms.opening.step, terms.opening.turn


class Gatherings:
    def __init__(self, edge: Edge) -> None:
        self._edge, self._leases = edge, edge.keep(Leases)
        self._now: Gathering | None = None
        self._meetings: dict[tuple[str, int, int], Meeting] = {}

    def meeting(self, job: str, step: int, phase: int, parties: int) -> Meeting:
        self._meetings = {key: meeting for key, meeting in self._meetings.items() if key[:2] == (job, step)}
        return self._meetings.setdefault((job, step, phase), Meeting(phase, parties))

    async def open(self, job: str, device: Caller, opening: Opening) -> None:
        """A party that starts again after batches have passed makes all start again."""
        terms, now = await bearings.terms(self._edge, job, device.id, opening), self._now
        if now and now.member(job, device.id, opening) and (now.lease or not terms.division.sends_labels):
            return
        spoiled = now and ((device.id in now.members and now.slots) or (now.lease and now.lease.lost))
        if not now or now.turn != _turn(terms) or spoiled:
            if now:
                now.close()
            now = self._now = Gathering(terms)
        self._meetings = {}
        if terms.division.sends_labels:
            now.lease = await self._leases.open(job, device, opening)
        now.members[device.id] = _Member(terms)

    async def answer(self, job: str, device: Caller, batch: Batch, data: Buffer, hold: float) -> Outcome:
        if not ((now := self._now) and (member := now.member(job, device.id, batch))):
            return LOST
        answer, values = await awaited(now.take(member, batch, data), hold)
        if now.lease and now.lease.failure:
            raise Refused(now.lease.failure)
        if answer.state == "wait" and now.deserted:
            return Answer(state="abandoned"), b""
        if (
            batch.task == "predict" and not member.terms.division.sends_labels
        ):  # Predictions go with the labels.
            return answer.model_copy(update={"loss": 0.0}), bytes(len(values))
        return answer, values

    async def end(self, job: str, device: Caller, ending: Ending) -> Answer:
        if not ((now := self._now) and (member := now.member(job, device.id, ending))):
            return LOST[0]
        return (
            await self._leases.end(job, device, ending)
            if member.terms.division.sends_labels
            else Answer(state="done")
        )
