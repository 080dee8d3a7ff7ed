"""An edge's traffic with the cloud about jobs: reports and results up, news and blobs down."""

import asyncio
import contextlib
import itertools
import json
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from tierfed.deploy.jobs.roll import Roll
from tierfed.deploy.jobs.waking import Trouble, compute, sole
from tierfed.deploy.members.edge import Edge
from tierfed.deploy.net.errors import NotFound, Unavailable
from tierfed.deploy.net.routes import PIECE
from tierfed.protocol.field.messages import News, Presence, Report, Result, Standing
from tierfed.protocol.field.patience import LEAST_REST, RESCUE, SILENCE

_LOG = logging.getLogger("tierfed.edge")
_RETRY = 0.3
_EACH_DEVICE = 5e-4  # Seconds between reports. One lists every device, so a crowded edge sends fewer.
_KEPT = 4


class Outline(NamedTuple):
    position: tuple[int, int]
    job: str | None
    waiting: list[int]
    result: Result | None


class Uplink:
    """Requests start each exchange. A server holds one report open at the cloud, and an urgent one may pass it."""

    def __init__(
        self,
        edge: Edge,
        outline: Callable[[], Outline],
        on_news: Callable[[News, tuple[int, int]], Awaitable[None]],
    ) -> None:
        self._edge, self._store, self._outline, self._on_news = edge, edge.store, outline, on_news
        self.roll, self.trouble = Roll(edge.store, Standing), Trouble(_LOG)
        self.lasting, self.crowd = True, 0
        self._granted = self._rest = 0.0  # The cloud's last leave to stay away: from when, and for how long.
        self._answered = 0.0  # When the newest report that the cloud has answered was sent.
        self._delivered = b""
        self._exchanges: dict[bool, asyncio.Task[None]] = {}
        self._again = False
        self._fetching = asyncio.Lock()
        self._short: dict[tuple[str, str], bytes] = {}

    @property
    def horizon(self) -> float:
        """Until when the cloud expects no word. No device is told to stay away for longer."""
        return self._granted + self._rest

    def _grant(self, rest: float) -> None:
        self._granted, self._rest = time.time(), rest
        if not self.lasting:
            with contextlib.suppress(Unavailable):
                self._store.set_fact(
                    "rest", json.dumps([self._granted, rest, self.crowd]).encode(), flush=False
                )

    def keep_up(self) -> None:
        """Report, if that is due."""
        if not self.lasting and (shared := self._store.fact("rest")):
            self._granted, self._rest, self.crowd = json.loads(shared)
        if abs(time.time() - self._granted) >= self._rest / 4:
            self.start(hold=True) if self.lasting else self.hurry()

    def hurry(self) -> None:
        """Report soon. Of a function's instances, only one does."""
        if self.lasting or self._store.due("work report", LEAST_REST + self.crowd * _EACH_DEVICE):
            self.start(hold=False)

    def start(self, *, hold: bool) -> None:
        running = self._exchanges.get(hold)
        if running and not running.done():
            self._again |= not hold
        else:
            self._exchanges[hold] = asyncio.create_task(self._exchange(hold))

    async def in_step(self, since: float, until: float | None) -> bool:
        """Whether the edge has all the news that the cloud had at `since`. If not, it asks."""
        if self._answered < since:
            self.start(hold=False)
            await asyncio.wait([self._exchanges[False]], timeout=until and until - time.monotonic())
        return self._answered >= since

    def owes(self, result: Result) -> bool:
        name = f"{result.job} {result.step}".encode()
        if self._delivered != name and not self._store.alone:
            self._delivered = self._store.fact("delivered") or b""
        return self._delivered != name

    async def _exchange(self, hold: bool) -> None:
        for _ in itertools.count() if self.lasting else range(2):
            self._again &= hold
            try:
                result = None if hold else self._outline().result
                if result and self.owes(result):
                    async with sole(self._store, "delivery") as mine:
                        await self._report(hold, result if mine else None)
                else:
                    await self._report(hold, None)
            except Exception as error:
                self.trouble.note(error)
                if self.lasting:
                    await asyncio.sleep(_RETRY)
                else:
                    self._grant(SILENCE / 2)
                return
            if hold or not self._again:
                return
            if self.lasting and self.crowd > 100:
                await asyncio.sleep(self.crowd * _EACH_DEVICE)

    def _present(self, job: str | None) -> tuple[Presence, ...]:
        now, heard = time.time(), self.roll.everyone()[0]
        return tuple(
            Presence(device=device, age=max(now - one.at, 0), rest=one.rest, standing=one.said)
            for device, one in heard.items()
            if one.here and (now - one.due < 2 * RESCUE or (one.said.declined and one.said.job == job))
        )

    async def _report(self, hold: bool, result: Result | None) -> None:
        try:
            for part in result.parts if result else ():
                assert result
                await self._send(result.job, part.blob)
        except NotFound:  # The cloud has this result already, or has gone on without it.
            result = None
        outline, sent = self._outline(), time.monotonic()
        report = Report(
            position=outline.position,
            devices=self._present(outline.job),
            waiting=tuple(outline.waiting),
            trouble=self.trouble.text,
            result=result,
            hold=hold,
            rests=not self.lasting,
        )
        self.crowd = len(report.devices)
        timeout = 60 if result else 2 * SILENCE
        answer = await self._edge.cloud.request("POST", "/v1/edges/reports", report.compact(), timeout)
        if result:
            self._delivered = f"{result.job} {result.step}".encode()
            if not self._store.alone:
                self._store.set_fact("delivered", self._delivered, flush=False)
        news = News.parse(answer) if answer else News(position=outline.position)
        if news.position != outline.position:
            await self._on_news(news, outline.position)
        if sent > self._answered:
            self._answered = sent
            self._grant(news.rest)

    async def _send(self, job: str, name: str) -> None:
        blobs, off = self._edge.vault.blobs(job), partial(compute, self._store)
        if self._edge.home:
            await off(partial(self._edge.home.vault.blobs(job).copy, name, blobs))
            return
        offset, size = 0, await off(partial(blobs.size, name))
        while offset < size:
            path, piece = (
                f"/v1/jobs/{job}/blobs/{name}?offset={offset}&size={size}",
                partial(blobs.piece, name, offset),
            )
            offset = int(await self._edge.cloud.request("PUT", path, await off(piece)))

    async def short(self, job: str, name: str) -> bytes:
        """A short blob, the cloud's or this edge's. A name never changes its bytes, so memory keeps a few."""
        if (data := self._short.get((job, name))) is None:
            await self.fetch(job, name)
            data = bytes(await compute(self._store, partial(self._edge.vault.blobs(job).read, name)))
            self._short = dict([*self._short.items(), ((job, name), data)][-_KEPT:])
        return data

    async def fetch(self, job: str, name: str) -> None:
        """Have a copy of one of the cloud's blobs."""
        blobs, off = self._edge.vault.blobs(job), partial(compute, self._store)
        if await off(partial(blobs.has, name)):
            return
        async with self._fetching:
            if await off(partial(blobs.has, name)):
                return
            if self._edge.home:
                await off(partial(blobs.copy, name, self._edge.home.vault.blobs(job)))
                return
            piece = await self._piece(job, name, 0)
            if len(piece) < PIECE:
                await off(partial(blobs.write, name, piece))
                return
            async with sole(self._store, "fetch") as mine:
                if not mine:
                    raise Unavailable("The edge is fetching that from the cloud.")
                held = await compute(self._store, partial(blobs.received, name))
                offset = held or await compute(self._store, partial(blobs.append, name, 0, [piece]))
                while True:
                    piece = await self._piece(job, name, offset)
                    end = offset + len(piece)
                    offset = await compute(self._store, partial(blobs.append, name, offset, [piece]))
                    if len(piece) < PIECE and offset == end:  # Else the earlier pieces were tidied away.
                        await asyncio.to_thread(blobs.seal, name, end)
                        return

    async def _piece(self, job: str, name: str, offset: int) -> bytes:
        return await self._edge.cloud.request("GET", f"/v1/jobs/{job}/blobs/{name}?offset={offset}")
