"""An edge at work: it takes devices' replies, gives them orders, and moves its sums on as it does."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Iterable
from functools import partial

from tierfed.deploy.jobs.shelf import OFFER
from tierfed.deploy.jobs.uplink import Uplink
from tierfed.deploy.jobs.waking import Bell, Errands, compute
from tierfed.deploy.jobs.workbench import Workbench, forget_step
from tierfed.deploy.members.edge import Edge
from tierfed.deploy.net.errors import Unavailable
from tierfed.privacy.wire import Buffer, Refused
from tierfed.protocol.field.messages import (
    INLINE,
    LEFT,
    News,
    Offer,
    Receipt,
    Reply,
    SignedOffer,
    Work,
)
from tierfed.protocol.field.patience import SILENCE

_REVIEW = 0.25  # Seconds between looks at who has fallen silent.


class Station:
    """Requests start its work but never wait long for it, so devices are heard even while a large sum closes."""

    def __init__(self, edge: Edge) -> None:
        self._edge, self._lock, self.bell = edge, asyncio.Lock(), Bell()
        self.uplink = Uplink(edge, self._outline, self._adopt)
        self.news: News | None = None  # Until the cloud has been heard.
        self.offer: Offer | None = None
        self.forwards: Errands[bytes | None] = Errands()
        self._takings: Errands[Receipt] = Errands()
        self._owners: dict[int, int] = {}
        self._bench: Workbench | None = None
        self._moving: asyncio.Task[None] | None = None
        self._adopted = self._reviewed = 0.0
        self._turned_away = False

    def owner(self, device: int) -> int:
        """The edge that sums a device in this step."""
        return self._owners.get(device, self._edge.id)

    def _outline(self) -> dict[str, object]:
        if (bench := self._bench) is None or self._lock.locked():
            return {}
        waiting = [device for group in range(len(bench.step.sums)) for device in bench.step.awaited(group)]
        return {"waiting": waiting, "result": bench.step.record.result}

    async def _adopt(self, news: News) -> None:
        async with self._lock:
            if self.news and self.news.position == news.position:
                return
            if not (self.news and self.news.job == news.job):
                self.uplink.forget_all_but(news.job)
            if news.job is None:
                forget_step(self._edge.store)
                self.offer = None
            elif not (self.offer and self.offer.id == news.job):
                await self.uplink.fetch(news.job, OFFER)
                self.offer = Offer.parse(
                    SignedOffer.parse(bytes(self.uplink.blobs(news.job).read(OFFER))).offer
                )
            self.news, self.uplink.position, self._bench = news, news.position, None
            self._owners = {seat.device: seat.edge for seat in news.task.seats} if news.task else {}
            if news.task and self.offer and self._edge.id not in self._owners.values():
                ask = (
                    news.task.ask
                )  # With no step of its own, nothing else drops the models that it hands on.
                wanted = {OFFER, self.offer.plan, ask.brief, ask.model, ask.shared}
                self.uplink.blobs(ask.job).keep_only(wanted.__contains__)
            self._adopted = time.monotonic()
            self._takings.forget()
            self.forwards.forget()
            self.uplink.trouble.clear()
        self._start_moving()
        self.bell.ring()

    async def ended(self, job: str | None, since: float, until: float) -> bool:
        """Whether the current job is another. An idle edge's news is old, and must not end a device's job."""
        if self.news is None or self.news.job == job:
            return False
        return (await self.uplink.in_step(since, until) or job is None) and self.news.job != job

    @contextlib.asynccontextmanager
    async def _working(self) -> AsyncIterator[None]:
        """Sole use of the step. What a failure leaves in memory is thrown away."""
        async with self._lock:
            try:
                yield
            except Exception as error:
                self._bench = None
                self.uplink.trouble.note(error)
                raise
            finally:
                if self._turned_away:
                    self._turned_away = False
                    self.bell.ring()

    async def _set_up(self) -> None:
        task, edge = self.news and self.news.task, self._edge
        if self._bench is None and task and self.offer and edge.id in self._owners.values():
            for name in filter(None, (task.ask.brief, task.ask.model, task.ask.shared)):
                await self.uplink.fetch(task.ask.job, name)
            credentials = await edge.credentials(seat.device for seat in task.seats if seat.edge == edge.id)
            self._bench = Workbench(
                edge.id, edge.store, self.uplink.blobs(task.ask.job), self.offer, task, credentials
            )
            self.bell.ring()

    def _silence(self, device: int) -> float:
        if device in self._edge.revoked:
            return math.inf
        now, heard, since = time.monotonic(), self.uplink.heard.get(device), self.uplink.hearing.since
        if heard is None:
            return now - max(self._adopted, since)
        # One that is handed over gets time to turn up. One that was here must not hold up two steps in full.
        silence = now - max(heard.at, self._adopted - heard.here * SILENCE / 2, since)
        declined = heard.standing.declined if self.news and heard.standing.job == self.news.job else None
        if declined not in (None, LEFT):
            return math.inf
        return max(silence, SILENCE) if declined or heard.standing.trouble else silence

    def _review(self, bench: Workbench, groups: Iterable[int]) -> None:
        for group in groups:
            while bench.step.review(group, self._silence, time.monotonic()):
                bench.save(group, record=True)
                self.bell.ring()

    def _start_moving(self) -> None:
        if self._moving is None or self._moving.done():
            self._moving = asyncio.create_task(self._move_on())

    async def _move_on(self) -> None:
        with contextlib.suppress(Exception):  # It has been noted, and the next request tries again.
            async with self._working():
                self._reviewed = time.monotonic()
                await self._set_up()
                if (bench := self._bench) is None:
                    return
                self._review(bench, range(len((step := bench.step).sums)))
                if step.record.result is None and step.turn_over:
                    work = step.ask.length * len(step.own) * (1000 if step.record.task.certificate else 1)
                    await compute(work, lambda: bench.end_turn(self._silence))
                    bench.save_all()
                    self.bell.ring()
            if (result := step.record.result) and self.uplink.delivered != (result.job, result.step):
                self.uplink.start(hold=False)

    def tick(self) -> None:
        """Start whatever is due. Every request from a device calls this."""
        self.uplink.start(hold=True)
        if time.monotonic() - self._reviewed > _REVIEW:
            self._start_moving()

    def _unready(self, device: int, step: int) -> bool:
        """Whether this edge cannot yet tell what it wants from a device in that step."""
        known = self.news.position[1] - 1 if self.news else -1
        return step > known or (step == known and device in self._owners and self._bench is None)

    async def room_for(self, device: int, step: int, turn: int) -> int | None:
        """The most bytes that `device` may upload for that turn, if its upload is awaited."""
        async with self._lock:
            if self._unready(device, step):
                raise Unavailable("The edge has not yet taken up that step.")
            found = (bench := self._bench) and bench.step.waiting_on(device)
            current = bench and (step, turn) == (bench.step.ask.step, bench.step.record.turn)
            return found.largest if found and current and found.stage == found.upload_stage else None

    async def receipt(self, device: int, reply: Reply, data: Buffer, until: float) -> Receipt:
        taking = partial(self._take, device, reply, data)
        return await self._takings.outcome((device, reply), taking, until) or "again"

    async def _take(self, device: int, reply: Reply, data: Buffer) -> Receipt:
        async with self._working():
            if self._unready(device, reply.step):
                return "again"
            if (bench := self._bench) is None or bench.step.wants(device, reply) is None:
                return "late"
            try:
                if not await compute(reply.blob_size or 0, lambda: bench.take(device, reply, data)):
                    return "resend"
            except Refused as error:
                refusal = error  # It has changed nothing, so the step is kept.
            else:
                bench.save(group := bench.step.group_of[device], record=bool(reply.withdrawn))
                self._review(bench, [group])
                if bench.step.turn_over:
                    self._start_moving()
                return "accepted"
        raise refusal

    def work_for(self, device: int) -> tuple[Work, list[Buffer]] | None:
        self._turned_away |= self._lock.locked()
        if self._lock.locked() or not (bench := self._bench) or not (found := bench.step.waiting_on(device)):
            return None
        step, record, request = bench.step, bench.step.record, found.request(device)
        model = record.model if found.stage == found.upload_stage else None
        weights = bench.blobs.read(model) if model else b""
        record.bytes_down += len(request) + len(weights)
        peers = [bench.credentials.get(peer) for peer in found.invited] if found.needs_peers else []
        work = Work(
            ask=step.ask,
            turn=record.turn,
            stage=found.stage,
            seat=step.seats[device],
            model=model,
            request_size=len(request),
            credentials=tuple(filter(None, peers)),
        )
        return work, [request, weights if len(weights) <= INLINE else b""]
