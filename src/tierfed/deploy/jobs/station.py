"""An edge at work: it takes devices' replies, gives them orders, and moves its sums on as it does."""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tierfed.deploy.jobs.orders import checked, model_size, order_for
from tierfed.deploy.jobs.summing import end_turn
from tierfed.deploy.jobs.uplink import Outline, Uplink
from tierfed.deploy.jobs.waking import JITTER, Bell, Errands, Overtaken, compute, settle, sole
from tierfed.deploy.jobs.workbench import Post, Workbench
from tierfed.deploy.members.edge import Edge
from tierfed.deploy.net.errors import NotFound, Unavailable
from tierfed.deploy.storage.blobs import ABANDONED
from tierfed.privacy.wire import Buffer, Refused
from tierfed.protocol.field import patience
from tierfed.protocol.field.edge_step import EdgeStep, Group, Silence, first_record
from tierfed.protocol.field.messages import (
    INLINE,
    LEFT,
    OFFER,
    News,
    Offer,
    Receipt,
    Reply,
    SignedOffer,
    Standing,
    Work,
)
from tierfed.protocol.field.patience import SILENCE

_REVIEW = 0.2  # Seconds between looks at who has fallen silent, and at what other instances have done.


class Station:
    """A server's requests never wait long for its work, so devices are heard even while a large sum closes."""

    def __init__(self, edge: Edge) -> None:
        self._edge, self._store = edge, edge.store
        self.uplink = Uplink(edge, self._outline, self._adopt)
        self.bench = Workbench(edge.store, -1, Post())
        self.forwards: Errands[bytes | None] = Errands()
        self._takings: Errands[Receipt] = Errands()
        self._bells: dict[int | None, Bell] = defaultdict(Bell)  # One for each group, and one for the rest.
        self._offer: Offer | None = None
        self._adopting = asyncio.Lock()
        self._moving: asyncio.Task[None] | None = None
        self._reviewed, self._stale = 0.0, True

    @property
    def post(self) -> Post:
        return self.bench.post

    def owner(self, device: int) -> int:
        """The edge that sums a device in this step."""
        return self.bench.owners.get(device, self._edge.id)

    async def offer(self, job: str) -> Offer:
        if not (self._offer and self._offer.id == job):
            self._offer = Offer.parse(SignedOffer.parse(await self.uplink.short(job, OFFER)).offer)
        return self._offer

    async def look(self) -> None:
        """Read the post again, unless memory's copy is current."""
        if self._stale or not (self._store.alone or self.bench.current()):
            await self._install(Workbench.read(self._store))
            self._stale = False
        await self._set_up(self.bench)

    async def _set_up(self, bench: Workbench) -> None:
        if bench.summing and bench.post.job and not bench.step:
            with contextlib.suppress(NotFound):  # The edge must still be able to learn that the job is over.
                offer = await self.offer(bench.post.job)
                if not bench.step:
                    bench.set_up(self._edge.id, offer)

    async def _install(self, bench: Workbench) -> None:
        await self._set_up(bench)
        if bench.version > self.bench.version or (bench.version < self.bench.version and bench.current()):
            if bench.post.position != self.post.position:
                self._takings.forget()
                self.forwards.forget()
            self.bench, bench.on_stage = bench, lambda group: self._bells[group.number].ring()
            for bell in self._bells.values():
                bell.ring()

    @contextlib.contextmanager
    def _working(self, bench: Workbench) -> Iterator[None]:
        """Whatever fails because another instance came first ends as `Overtaken`."""
        try:
            yield
        except Exception as error:
            if isinstance(error, Refused) and not isinstance(error, NotFound):
                raise
            self._stale = True
            if isinstance(error, Overtaken) or (isinstance(error, NotFound) and not bench.current()):
                raise Overtaken from None
            self.uplink.trouble.note(error)
            raise

    async def _swap(self, bench: Workbench, post: Post) -> None:
        """Only blobs from before the swap are dropped, since later ones may be another instance's next work."""
        vault, old = self._edge.vault, bench.post
        stock = await compute(self._store, vault.stock) if (post.job, post.log) != (old.job, old.log) else {}
        items = stock.pop(post.job or "", [])
        await self._install(bench.swap(post))
        wanted = {OFFER, (await self.offer(post.job)).plan if post.job and items else None}
        if post.task:
            wanted |= {post.task.ask.brief, post.task.ask.model, post.task.ask.shared}
        if record := post.record:
            wanted |= {record.carried, record.model}
            if record.result:
                wanted |= {part.blob for part in record.result.parts}
                self.uplink.start(hold=False)
        if post.job and post.log != old.log:
            unwanted = [item.key for item in items if item.name not in wanted]
            await compute(self._store, partial(vault.blobs(post.job).discard, unwanted))
        for job, left in stock.items():
            await compute(self._store, partial(vault.drop, job, left))

    async def _adopt(self, news: News, asked_from: tuple[int, int]) -> None:
        async with self._adopting:
            while True:
                await self.look()
                bench, old = self.bench, self.post
                # Answers may cross, so an earlier position counts only if nothing was learned since asking.
                if news.position <= old.position != asked_from or news.position == old.position:
                    return
                with contextlib.suppress(Overtaken), self._working(bench):
                    await self._swap(bench, await self._post_for(news, bench))
                    self.uplink.trouble.clear()
                    if news.job != old.job:
                        self.uplink.roll.forget(time.time() - ABANDONED)

    async def _post_for(self, news: News, bench: Workbench) -> Post:
        old, task, me = bench.post, news.task, self._edge.id
        past = old.past if news.job == old.job else old.job
        post = Post(news.position, news.job, past, task, time.time(), None, bench.version + 1)
        if not (task and (own := [seat.device for seat in task.seats if seat.edge == me])):
            return post
        offer, credentials = await self.offer(task.ask.job), await self._edge.credentials(own)
        record = first_record(me, offer, task, credentials, time.time())
        if old.record and old.task and old.task.ask == task.ask:  # From tables that did not hold a position.
            return replace(post, record=replace(old.record, credentials=record.credentials), log=old.log)
        return replace(post, record=record)

    def _outline(self) -> Outline:
        post, step = self.post, self.bench.step
        if step:
            self.bench.catch_up_all()
        waiting = [device for group in step.groups for device in group.awaited] if step else []
        result = post.record.result if post.record and post.position[0] else None
        return Outline(post.position, post.job, waiting, result)

    def hear(self, device: int, standing: Standing, rest: float, *, here: bool) -> None:
        old = self.uplink.roll.last(device)
        standing = standing.after(old.said) if old else standing
        changed = not (old and old.here == here and old.said.same_as(standing))
        self.uplink.roll.hear(device, standing, rest, here=here, changed=changed)
        if here and changed and (standing.declined or standing.trouble or not self.bench.step):
            self.uplink.hurry()

    async def ended(self, job: str | None, since: float, until: float | None) -> bool:
        """Whether the current job is another. An idle edge's news is old, and must not end a device's job."""
        if not self.post.position[0] or self.post.job == job:
            return False
        over = job is not None and job == self.post.past
        return (over or await self.uplink.in_step(since, until) or job is None) and self.post.job != job

    def _silences(self) -> Silence:
        """As of before the roll is read, or an instance that was frozen since would find everyone silent."""
        now = time.time()
        (everyone, since), post, revoked = self.uplink.roll.everyone(), self.post, self._edge.revoked

        def silence(device: int) -> float:
            if device in revoked:
                return math.inf
            if (heard := everyone.get(device)) is None:
                return now - max(post.adopted, since)
            # One that is handed over gets time to turn up. One that was here must not hold up two steps in full.
            silent = now - max(heard.due, post.adopted - heard.here * SILENCE / 2, since)
            declined = heard.said.declined if heard.said.job == post.job else None
            if declined not in (None, LEFT):
                return math.inf
            return max(silent, SILENCE) if declined or heard.said.trouble else silent

        return silence

    def _review(self, bench: Workbench, step: EdgeStep, group: Group, silence: Silence) -> None:
        while event := step.verdict(group, silence, time.time()):
            bench.append(group, event)

    def _start_moving(self) -> None:
        self._reviewed = -math.inf
        if self._moving is None or self._moving.done():
            self._moving = asyncio.create_task(self._move_on())

    async def _move_on(self) -> None:
        while self._reviewed == -math.inf:
            self._reviewed = time.monotonic()
            try:
                with contextlib.suppress(Overtaken), self._working(self.bench):
                    await self.look()
                    await self._move(self.bench)
            except Exception as error:  # The next request tries again.
                self.uplink.trouble.note(error)
                return

    async def _move(self, bench: Workbench) -> None:
        if (step := bench.step) is None:
            if (result := self._outline().result) and self.uplink.owes(result):
                self.uplink.start(hold=False)
            await self._edge.sweep(lambda: {bench.post.job or "": ()})
            return
        bench.catch_up_all()
        silence = self._silences()
        for group in step.groups:
            self._review(bench, step, group, silence)
        if not step.turn_over:
            return
        async with sole(self._store, "turn") as mine:
            if not (mine and (self._store.alone or bench.current())):
                return
            if step.ask.model and (step.turns > 1 or step.offer.split):
                await self.uplink.fetch(step.ask.job, step.ask.model)
            blobs = self._edge.vault.blobs(step.ask.job)
            for group in step.groups:
                bench.fed(group)
            summing = partial(end_turn, self._edge.id, step, blobs, partial(bench.upload, blobs), silence)
            values = step.ask.length * len(step.own) * (1000 if step.task.certificate else 1)
            record = await compute(self._store, summing, values + 2000 * len(step.own))
            await self._swap(bench, replace(bench.post, record=record, log=bench.version + 1))

    async def tick(self) -> None:
        """Start whatever is due. Every request from a device calls this, and in a function it does it too."""
        due = time.monotonic() - self._reviewed > _REVIEW
        if due and (self.uplink.lasting or not self.bench.step or self._store.due("review", 5 * _REVIEW)):
            self._start_moving()
        await settle()
        self.uplink.keep_up()
        await settle()

    async def wait(self, device: int, until: float, hold: float) -> None:
        step = self.bench.step
        await self._bells[step.numbers.get(device) if step else None].wait(until, hold)

    @property
    def hold(self) -> float:
        return patience.hold_for(self.uplink.crowd if self.uplink.lasting else 0)

    def rest(self, device: int) -> float:
        """How long a device that has no work should stay away. With 0, its next poll is held instead."""
        now, step = time.time(), self.bench.step
        left, group = self.uplink.horizon - now, step.group_of(device) if step else None
        if self.uplink.lasting and (group or left < SILENCE):
            return 0.0
        if group:
            left = min(left, patience.rest_in_job(now - group.since))
        # Devices come back apart after a long rest, and on time after a short one.
        left *= JITTER.uniform(0.8, 1) if left > 30 else JITTER.uniform(1, 1.05)
        return max(left, patience.least_rest(self.uplink.crowd))

    def _waiting_on(self, device: int) -> tuple[Workbench, EdgeStep, Group] | None:
        if (
            (step := (bench := self.bench).step)
            and (group := step.group_of(device))
            and device in group.awaited
        ):
            return bench, step, group
        return None

    def catch_up(self, device: int) -> None:
        if (step := self.bench.step) and (group := step.group_of(device)):
            self.bench.catch_up(group)

    def _unready(self, step: int) -> bool:
        return step >= self.post.position[1]

    async def room_for(self, device: int, step: int, turn: int) -> int | None:
        """The most bytes that `device` may upload for that turn, if its upload is awaited."""
        await self.look()
        if self._unready(step):
            raise Unavailable("The edge has not yet taken up that step.")
        self.catch_up(device)
        if not (found := self._waiting_on(device)):
            return None
        _, now, group = found
        asked = (step, turn, group.sum.upload_stage) == (now.ask.step, now.record.turn, group.stage)
        return group.sum.largest if asked else None

    async def receipt(self, device: int, reply: Reply, data: bytes, until: float | None) -> Receipt:
        taking = partial(self._take, device, reply, data)
        return await self._takings.outcome((device, reply), taking, until) or "again"

    async def _take(self, device: int, reply: Reply, data: bytes) -> Receipt:
        if self._unready(reply.step):
            return "again"
        if not (found := self._waiting_on(device)) or not found[1].wants(found[2], device, reply):
            return "late"
        bench, step, group = found
        try:
            with self._working(bench):
                checking = partial(checked, step, bench.fed(group), self._edge.vault, device, reply, data)
                size = reply.blob_size
                if (line := await compute(self._store, checking, size) if size else checking()) is None:
                    return "resend"
                while step.wants(group, device, reply):
                    if bench.append(
                        group,
                        line.event._replace(at=time.time()),
                        line.message,
                        blob=line.blob,
                        upload=line.upload,
                    ):
                        if not group.awaited:
                            self._review(bench, step, group, lambda _: 0)
                        if group.ended:
                            self._start_moving()
                        return "accepted"
        except Overtaken:
            await self.look()
            return "again"
        except Refused:
            if step.wants(
                group, device, reply
            ):  # Else the stage ended while a long upload was being checked.
                raise
        return "late"

    async def work_for(self, device: int) -> tuple[Work, list[Buffer]] | None:
        if not (found := self._waiting_on(device)):
            return None
        bench, step, group = found
        try:
            with self._working(bench):
                work, request = order_for(step, bench.fed(group), device)
                if work.model and 0 < model_size(step) <= INLINE:
                    return work, [request, await self.uplink.short(step.ask.job, work.model)]
                return work, [request]
        except Overtaken:
            await self.look()
            return None
