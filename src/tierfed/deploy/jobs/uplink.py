"""An edge's traffic with the cloud about jobs: reports and results up, news and blobs down."""

import asyncio
import logging
import shutil
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from tierfed.deploy.jobs.blobs import Blobs
from tierfed.deploy.jobs.shelf import blobs_of
from tierfed.deploy.jobs.waking import Hearing, Trouble
from tierfed.deploy.members.edge import Edge
from tierfed.deploy.net.routes import PIECE
from tierfed.protocol.credentials import CLOUD
from tierfed.protocol.field.messages import News, Presence, Report, Result, Standing
from tierfed.protocol.field.patience import RESCUE, SILENCE

_LOG = logging.getLogger("tierfed.edge")
_RETRY = 0.3


class Heard(NamedTuple):
    at: float
    standing: Standing
    here: bool  # It called this edge, and was not forwarded by another.


class Uplink:
    """Requests start each exchange. One report is held open at the cloud, and an urgent one may pass it."""

    def __init__(
        self, edge: Edge, outline: Callable[[], dict[str, object]], on_news: Callable[[News], Awaitable[None]]
    ) -> None:
        self._edge, self._outline, self._on_news = edge, outline, on_news
        self.heard: dict[int, Heard] = {}
        self.position = (0, 0)
        self.delivered: tuple[str, int] | None = None
        self.trouble, self.hearing = Trouble(_LOG), Hearing()
        self._answered = 0.0  # When the newest report that the cloud has answered was sent.
        self._exchanges: dict[bool, asyncio.Task[None]] = {}
        self._again = False
        self._fetching = asyncio.Lock()

    def blobs(self, job: str) -> Blobs:
        return Blobs(self._edge.folder / "work", job)

    def forget_all_but(self, job: str | None) -> None:
        for folder in (self._edge.folder / "work").glob("*"):
            if folder.name != job:
                shutil.rmtree(folder, ignore_errors=True)

    def hear(self, device: int, standing: Standing, *, here: bool) -> None:
        old = self.heard.get(device)
        standing = standing.after(old.standing) if old else standing
        self.heard[device] = Heard(self.hearing.heard(), standing, here)
        if here and not (old and old.here and old.standing.same_as(standing)):
            self.start(hold=False)

    def start(self, *, hold: bool) -> None:
        running = self._exchanges.get(hold)
        if running and not running.done():
            self._again |= not hold
        else:
            self._exchanges[hold] = asyncio.create_task(self._exchange(hold))

    async def in_step(self, since: float, until: float) -> bool:
        """Whether the edge has all the news that the cloud had at `since`. If not, it asks."""
        if self._answered < since:
            self.start(hold=False)
            await asyncio.wait([self._exchanges[False]], timeout=until - time.monotonic())
        return self._answered >= since

    async def _exchange(self, hold: bool) -> None:
        while True:
            self._again &= hold
            try:
                await self._report(hold)
            except Exception as error:
                self.trouble.note(error)
                await asyncio.sleep(_RETRY)
                return
            if hold or not self._again:
                return

    async def _report(self, hold: bool) -> None:
        outline = self._outline()
        result = outline.pop("result", None)
        if not isinstance(result, Result) or hold or self.delivered == (result.job, result.step):
            result = None
        for part in result.parts if result else ():
            assert result
            await self._send(result.job, part.blob)
        now, asked_from = time.monotonic(), self.position
        self.heard = {device: heard for device, heard in self.heard.items() if now - heard.at < 2 * RESCUE}
        devices = tuple(
            Presence(device=d, age=now - h.at, standing=h.standing) for d, h in self.heard.items() if h.here
        )
        fields = {
            "position": asked_from,
            "devices": devices,
            "result": result,
            "hold": hold,
            "trouble": self.trouble.text,
        }
        answer = await self._edge.cloud.request(
            "POST",
            "/v1/edges/reports",
            Report.model_validate(fields | outline),
            60 if result else 2 * SILENCE,
        )
        if result:
            self.delivered = result.job, result.step
        # Answers may cross, so an earlier position counts only if nothing was learned since asking.
        if answer and ((news := News.parse(answer)).position > self.position or self.position == asked_from):
            await self._on_news(news)
        self._answered = max(self._answered, now)

    async def _send(self, job: str, name: str) -> None:
        blobs = self.blobs(job)
        if self._edge.id == CLOUD:
            blobs_of(self._edge.folder, job).link(name, blobs.path(name))
            return
        offset, size = 0, blobs.path(name).stat().st_size
        while offset < size:
            path = f"/v1/jobs/{job}/blobs/{name}?offset={offset}&size={size}"
            offset = int(await self._edge.cloud.request("PUT", path, blobs.piece(name, offset)))

    async def fetch(self, job: str, name: str) -> None:
        """Have a copy of one of the cloud's blobs."""
        blobs = self.blobs(job)
        async with self._fetching:
            if blobs.has(name):
                return
            if self._edge.id == CLOUD:
                blobs.link(name, blobs_of(self._edge.folder, job).path(name))
                return
            offset = blobs.received(name) or 0
            while True:
                piece = await self._edge.cloud.request("GET", f"/v1/jobs/{job}/blobs/{name}?offset={offset}")
                end, offset = offset + len(piece), blobs.append(name, offset, [piece])
                if (
                    len(piece) < PIECE and offset == end
                ):  # Else the earlier pieces were tidied away meanwhile.
                    await asyncio.to_thread(blobs.seal, name)
                    return
