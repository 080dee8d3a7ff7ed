"""The cloud at work: it runs the oldest unfinished job, a step further whenever a request comes."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

import sqlalchemy as sa

from tierfed.core.errors import TierfedError
from tierfed.deploy.jobs.shelf import JOBS, StoredJob
from tierfed.deploy.jobs.waking import Bell, compute
from tierfed.deploy.members.cloud import Cloud
from tierfed.deploy.net.errors import HttpError
from tierfed.protocol.field.course import ENDED
from tierfed.protocol.field.messages import News, Report, Seat, Standing
from tierfed.protocol.field.patience import EDGE_SILENCE, SILENCE
from tierfed.protocol.journal import listed

_GATHERING = 2.0  # Seconds for which a job that names no count of devices lets them answer its offer.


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
        now = time.monotonic()
        self._edges[edge] = now, report
        for seen in report.devices:
            if seen.device not in self._devices or self._devices[seen.device].at <= now - seen.age + 0.05:
                self._devices[seen.device] = _Heard(now - seen.age, edge, seen.standing)

    async def advance(self) -> None:
        async with self.working():
            while (job := self.job) and await self._move(job):
                job.save()
                if job.course.phase in ENDED:
                    self._cloud.audit(f"job {job.course.phase}", job.id, job.course.failure or "")
                    self._read()
                else:
                    self._publish()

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
                job.open_step(seats, self._cloud.root_key)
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
        lost = all(self._silence(edge) > EDGE_SILENCE for edge in missing)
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
            undecided = [d for d, h in self._present().items() if d not in ready and not h.standing.declined]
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

    def waiting_for(self, job: StoredJob) -> tuple[bool, str]:
        """Whether the current job is moving, and what it waits for."""
        if job.course.task is None:
            seats = self._seats(job)
            return (False, seats) if isinstance(seats, str) else (True, "its next step")
        missing, present = self._missing(job), self._present()
        awaited = [d for edge in missing if edge in self._edges for d in self._edges[edge][1].waiting]
        silent_edges = [edge for edge in missing if self._silence(edge) > SILENCE]
        if silent_edges:
            return False, f"word from the edge {self._listed(silent_edges)}, or from any device there"
        if silent := [device for device in awaited if device not in present]:
            return False, f"{self._listed(silent)} to come back"
        if troubles := [t for edge in missing if edge in self._edges and (t := self._edges[edge][1].trouble)]:
            return False, f"an edge that says: {troubles[0]}"
        return True, f"answers from {self._listed(awaited) or 'the devices'}"
