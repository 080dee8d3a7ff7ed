"""The cloud at work: it runs the oldest unfinished job, a step further whenever a request comes."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple

import sqlalchemy as sa

from tierfed.core.errors import TierfedError
from tierfed.deploy.jobs.shelf import JOBS, StoredJob
from tierfed.deploy.jobs.waking import Bell, Hearing, Trouble, compute
from tierfed.deploy.members.cloud import Cloud
from tierfed.deploy.net.errors import HttpError
from tierfed.protocol.field.course import ENDED
from tierfed.protocol.field.messages import News, Report, Result, Seat, Standing
from tierfed.protocol.field.patience import EDGE_SILENCE, SILENCE
from tierfed.protocol.journal import listed

_GATHERING = 2.0  # Seconds for which a job that names no count of devices lets them answer its offer.
_BRIEFLY = 0.5


class _Heard(NamedTuple):
    at: float
    edge: int
    standing: Standing


class Desk:
    """Who was heard when is kept only in memory. After a restart, everyone gets time to be heard again."""

    def __init__(self, cloud: Cloud) -> None:
        self._cloud, self._lock, self.bell = cloud, asyncio.Lock(), Bell()
        self._devices: dict[int, _Heard] = {}
        self._edges: dict[int, tuple[float, Report]] = {}
        self._names: dict[int, str] = {}
        self.job: StoredJob | None = None
        self.news = News(position=(0, 0))
        self._fresh, self._since, self._started = False, 0.0, time.monotonic()
        self._hearing, self.trouble = Hearing(), Trouble(logging.getLogger("tierfed.cloud"))
        self._moving: asyncio.Task[None] | None = None
        last = sa.select(JOBS.c.id).where(JOBS.c.ended).order_by(JOBS.c.number.desc()).limit(1)
        for row in cloud.store.read(last):  # A crash as it ended may have left its secrets behind.
            with contextlib.suppress(TierfedError):
                StoredJob(cloud.store, cloud.folder, row.id).tidy()

    def _read(self) -> None:
        store = self._cloud.store
        first = store.read(sa.select(JOBS.c.id).where(~JOBS.c.ended).order_by(JOBS.c.number).limit(1))
        self.job = job = StoredJob(store, self._cloud.folder, first[0].id) if first else None
        if job is None or job.id != self.news.job:
            self._since = time.monotonic()
        for device, edge in job.course.edges.items() if job else ():
            self._devices.setdefault(device, _Heard(self._started, edge, Standing(job=job and job.id)))
        self._fresh = True
        self._publish()

    def _publish(self) -> None:
        if job := self.job:
            self.news = News(position=(job.number, job.course.step + 1), job=job.id, task=job.course.task)
        else:
            last = self._cloud.store.read(sa.select(sa.func.max(JOBS.c.number)))[0][0] or 0
            self.news = News(position=(last + 1, 0))
        self.bell.ring()

    @contextlib.asynccontextmanager
    async def working(self, *, reread: bool = False) -> AsyncIterator[None]:
        """Sole use of the jobs. What a failure leaves in memory is thrown away."""
        async with self._lock:
            if not self._fresh:
                self._read()
            self._fresh = False
            yield
            self._fresh = not reread

    def hear(self, edge: int, report: Report) -> None:
        now = self._hearing.heard()
        self._edges[edge] = now, report
        for seen in report.devices:
            old = self._devices.get(seen.device)
            if old is None or old.at <= now - seen.age + 0.05:
                standing = seen.standing.after(old.standing) if old else seen.standing
                self._devices[seen.device] = _Heard(now - seen.age, edge, standing)

    async def take(self, edge: int, result: Result) -> None:
        """Store an edge's result once, if it is this step's and makes sense."""
        async with self.working():
            if (job := self.job) and job.awaits(edge, result.job, result.step):
                await compute(job.offer.size, lambda: job.check_result(edge, result))
                job.add_result(edge, result)

    async def advance(self) -> None:
        """Do what is due. A long step goes on after this returns, so that edges are still heard meanwhile."""
        if self._moving is None or self._moving.done():
            self._moving = asyncio.create_task(self._advance())
        await asyncio.wait([self._moving], timeout=_BRIEFLY)

    async def _advance(self) -> None:
        try:
            async with self.working():
                while (job := self.job) and await self._move(job):
                    job.save()
                    if job.course.phase in ENDED:
                        self._cloud.audit(f"job {job.course.phase}", job.id, job.course.failure or "")
                        self._read()
                    else:
                        self._publish()
            self.trouble.clear()
        except Exception as error:
            self.trouble.note(error)

    async def _move(self, job: StoredJob) -> bool:
        course, moved = job.course, False
        try:
            if course.task:
                if not self._may_close(job):
                    return False
                isolated = set(course.isolated)
                await compute(job.offer.size * (1000 if course.task.certificate else 1), job.close_step)
                for name in set(course.isolated) - isolated:
                    self._cloud.audit("isolated", name, f"in job {job.id}")
                moved = True
            if course.phase not in ENDED and not isinstance(seats := self._seats(job), str):
                new_key = not course.step and job.conductor.briefing.job.protection == "paillier"
                await compute(2**30 * new_key, lambda: job.open_step(seats, self._cloud.root_key))
                moved = True
        except HttpError:
            raise
        except TierfedError as error:  # The job itself is at fault, so trying again would not help.
            job.conductor.fail(str(error))
            return True
        return moved

    def _silence(self, edge: int) -> float:
        if edge in self._cloud.revoked:
            return math.inf
        return time.monotonic() - (self._edges[edge][0] if edge in self._edges else self._started)

    def _missing(self, job: StoredJob) -> list[int]:
        assert job.course.task
        return sorted({seat.edge for seat in job.course.task.seats} - job.results.keys())

    def _may_close(self, job: StoredJob) -> bool:
        """A silent edge's uploads are given up only once the job could go on without them."""
        missing = self._missing(job)
        deaf = time.monotonic() - self._hearing.since
        lost = all(
            edge in self._cloud.revoked or min(self._silence(edge), deaf) > EDGE_SILENCE for edge in missing
        )
        return not missing or (lost and len(self._ready(job)) >= job.conductor.fewest)

    def _present(self) -> dict[int, _Heard]:
        now, revoked = time.monotonic(), self._cloud.revoked
        return {d: h for d, h in self._devices.items() if now - h.at < SILENCE and not {d, h.edge} & revoked}

    def _ready(self, job: StoredJob) -> dict[int, int]:
        return {
            d: h.edge for d, h in self._present().items() if h.standing.ready_for(job.id) and self.name(d)
        }

    def _seats(self, job: StoredJob) -> tuple[Seat, ...] | str:
        ready = self._ready(job)
        if job.course.step == 0 and job.conductor.briefing.job.devices is None:
            undecided = [
                device
                for device, heard in self._present().items()
                if not (device in ready or heard.standing.declined or heard.standing.trouble)
            ]
            if undecided or time.monotonic() - self._since < _GATHERING:
                return f"{self._listed(undecided) or 'devices'} to read the offer"
        return job.conductor.seats(ready, self._names)

    def name(self, member: int) -> str | None:
        if member not in self._names:
            self._names = {one["id"]: one["name"] for one in self._cloud.registry.members(time.time())}
        return self._names.get(member)

    def _listed(self, members: list[int]) -> str:
        return listed([self.name(member) or str(member) for member in members])

    def declined(self, job: str) -> dict[str, str]:
        standings = {self.name(device) or "": heard.standing for device, heard in self._devices.items()}
        return {name: s.declined for name, s in standings.items() if s.job == job and s.declined}

    def _held_up(self, edges: Iterable[int], devices: Iterable[int]) -> str | None:
        """The first of these that is there and says that it cannot work."""
        present = self._present()
        told = [
            (e, self._edges[e][1].trouble) for e in edges if e in self._edges and self._silence(e) < SILENCE
        ]
        told += [(device, present[device].standing.trouble) for device in devices if device in present]
        return next(
            (f"{self._listed([who])}, which says: {text.rstrip('.')}" for who, text in told if text), None
        )

    def waiting_for(self, job: StoredJob) -> tuple[bool, str]:
        """Whether the current job is moving, and what it waits for."""
        if trouble := self.trouble.text:
            return False, f"the cloud, which says: {trouble.rstrip('.')}"
        if job.course.task is None:
            if not isinstance(seats := self._seats(job), str):
                return True, "its next step"
            held_up = self._held_up(self._edges, self._devices)
            return False, f"{seats}, and for {held_up}" if held_up else seats
        missing = self._missing(job)
        if silent_edges := [edge for edge in missing if self._silence(edge) > SILENCE]:
            return False, f"word from the edge {self._listed(silent_edges)}, or from any device there"
        awaited = [d for edge in missing if edge in self._edges for d in self._edges[edge][1].waiting]
        if held_up := self._held_up(missing, awaited):
            return False, held_up
        present = {device for device, heard in self._present().items() if not heard.standing.declined}
        if gone := [device for device in awaited if device not in present]:
            return False, f"{self._listed(gone)} to come back"
        return True, f"answers from {self._listed(awaited) or 'the devices'}"
