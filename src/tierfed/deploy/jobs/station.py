"""An edge at work: it takes devices' replies, gives them orders, and moves its sums on as it does."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Iterable

from tierfed.deploy.jobs.shelf import OFFER
from tierfed.deploy.jobs.uplink import Uplink
from tierfed.deploy.jobs.waking import Bell, compute
from tierfed.deploy.jobs.workbench import Workbench, forget_step
from tierfed.deploy.members.edge import Edge
from tierfed.privacy.wire import Buffer, Refused, require
from tierfed.protocol.field.messages import (
    INLINE,
    News,
    Offer,
    Receipt,
    Reply,
    SignedOffer,
    Work,
    upload_name,
)
from tierfed.protocol.field.patience import SILENCE

_REVIEW = 0.25  # Seconds between looks at who has fallen silent.


class Station:
    def __init__(self, edge: Edge) -> None:
        self._edge, self._lock, self.bell = edge, asyncio.Lock(), Bell()
        self.uplink = Uplink(edge, self._outline, self._adopt)
        self.news: News | None = None  # Until the cloud has been heard.
        self.offer: Offer | None = None
        self.owners: dict[int, int] = {}
        self._bench: Workbench | None = None
        self._adopted = self._reviewed = 0.0

    def _outline(self) -> dict[str, object]:
        if (bench := self._bench) is None:
            return {}
        waiting = [device for group in range(len(bench.step.sums)) for device in bench.step.awaited(group)]
        return {"waiting": waiting, "result": None if self._lock.locked() else bench.step.record.result}

    async def _adopt(self, news: News) -> None:
        async with self._lock:
            if self.news and self.news.position == news.position:
                return
            if news.job is None:
                forget_step(self._edge.store)
                self.offer = None
            elif not (self.offer and self.offer.id == news.job):
                await self.uplink.fetch(news.job, OFFER)
                self.offer = Offer.parse(
                    SignedOffer.parse(bytes(self.uplink.blobs(news.job).read(OFFER))).offer
                )
            if not (self.news and self.news.job == news.job):
                self.uplink.forget_all_but(news.job)
            self.news, self.uplink.position, self._bench = news, news.position, None
            self.owners = {seat.device: seat.edge for seat in news.task.seats} if news.task else {}
            self._adopted, self._reviewed = time.monotonic(), 0.0
        self.bell.ring()

    @contextlib.asynccontextmanager
    async def _working(self) -> AsyncIterator[Workbench | None]:
        """Sole use of the step, if this edge has one. What a failure leaves in memory is thrown away."""
        async with self._lock:
            task, edge = self.news and self.news.task, self._edge
            if self._bench is None and task and self.offer and edge.id in self.owners.values():
                for name in filter(None, (task.ask.brief, task.ask.model, task.ask.shared)):
                    await self.uplink.fetch(task.ask.job, name)
                credentials = await edge.credentials(
                    seat.device for seat in task.seats if seat.edge == edge.id
                )
                self._bench = Workbench(
                    edge.id, edge.store, self.uplink.blobs(task.ask.job), self.offer, task, credentials
                )
            try:
                yield self._bench
            except Refused:
                raise  # A refusal changes nothing.
            except BaseException:
                self._bench = None
                raise

    def _silence(self, device: int) -> float:
        if device in self._edge.revoked:
            return math.inf
        heard = self.uplink.heard.get(device)
        silence = time.monotonic() - max(heard.at if heard else 0, self._adopted)
        return max(silence, SILENCE) if heard and heard.standing.declined else silence

    async def _review(self, bench: Workbench, groups: Iterable[int]) -> None:
        step, changed = bench.step, False
        for group in groups:
            while step.review(group, self._silence, time.monotonic()):
                bench.save(group, record=True)
                changed = True
        if step.record.result is None and step.turn_over:
            work = step.ask.length * len(step.own) * (1000 if step.record.task.certificate else 1)
            await compute(work, lambda: bench.end_turn(self._silence))
            bench.save_all()
            changed = True
        if changed:
            self.bell.ring()

    async def tick(self) -> None:
        """Whatever is due. Every request from a device calls this."""
        self.uplink.start(hold=True)
        if time.monotonic() - self._reviewed > _REVIEW and not self._lock.locked():
            self._reviewed = time.monotonic()
            async with self._working() as bench:
                if bench:
                    await self._review(bench, range(len(bench.step.sums)))
        result = self._bench and self._bench.step.record.result
        if result and self.uplink.delivered != (result.job, result.step):
            self.uplink.start(hold=False)

    async def room_for(self, device: int, step: int, turn: int) -> int | None:
        """The most bytes that `device` may upload for that turn, if its upload is awaited."""
        async with self._working() as bench:
            found = bench and bench.step.waiting_on(device)
            current = bench and (step, turn) == (bench.step.ask.step, bench.step.record.turn)
            return found.largest if found and current and found.stage == found.upload_stage else None

    async def take(self, device: int, reply: Reply, data: Buffer) -> Receipt:
        async with self._working() as bench:
            if bench is None or (found := bench.step.wants(device, reply)) is None:
                return "late"
            step, name = bench.step, upload_name(reply.step, reply.turn, device)
            uploading = reply.stage == found.upload_stage
            if reply.withdrawn:
                step.withdraw(device, reply.withdrawn)
            elif reply.blob_size is not None and bench.blobs.received(name) != reply.blob_size:
                return "again"
            else:
                require(
                    len(data) <= found.largest and (uploading or reply.blob_size is None),
                    "The message is too long.",
                )

                def store_and_add() -> None:
                    if uploading:
                        bench.blobs.write(name, data) if reply.blob_size is None else bench.blobs.seal(name)
                    step.receive(
                        device, data if reply.blob_size is None else bench.blobs.read(name), time.monotonic()
                    )

                await compute(reply.blob_size or 0, store_and_add)
            bench.save(step.group_of[device], record=bool(reply.withdrawn))
            await self._review(bench, [step.group_of[device]])
            return "accepted"

    async def work_for(self, device: int) -> tuple[Work, list[Buffer]] | None:
        async with self._working() as bench:
            if bench is None or (found := bench.step.waiting_on(device)) is None:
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
