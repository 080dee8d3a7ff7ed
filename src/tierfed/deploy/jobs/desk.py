"""The cloud at work: it runs the oldest unfinished job, a step further whenever a request comes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Iterable
from functools import partial

from tierfed.core.errors import TierfedError
from tierfed.deploy.jobs import catalogue, shelf
from tierfed.deploy.jobs.presence import Attendance
from tierfed.deploy.jobs.roll import Roll
from tierfed.deploy.jobs.shelf import StoredJob
from tierfed.deploy.jobs.waking import Bell, Overtaken, Trouble, compute, sole
from tierfed.deploy.members.cloud import Cloud
from tierfed.deploy.net.errors import HttpError, NotFound, Unavailable
from tierfed.protocol.field import patience
from tierfed.protocol.field.course import ENDED
from tierfed.protocol.field.messages import News, Report, Result, Seat
from tierfed.protocol.field.patience import EDGE_SILENCE, SILENCE
from tierfed.protocol.journal import listed

_GATHERING = 2.0  # Seconds for which a job that names no count of devices lets them answer its offer.
_BRIEFLY = 0.5


class Desk:
    """`job` and `news` are copies of one stored version, which `look` checks."""

    def __init__(self, cloud: Cloud) -> None:
        self._cloud, self._store, self._lock, self.bell = cloud, cloud.store, asyncio.Lock(), Bell()
        self._roll, self.trouble = Roll(cloud.store, Report), Trouble(logging.getLogger("tierfed.cloud"))
        self._names: dict[int, str] = {}
        self.job: StoredJob | None = None
        self.news = News(position=(0, 0))
        self._seen: tuple[int, int] | None = None  # The job's number and version.
        self._since = 0.0  # When the job began, or the last one ended.
        self._moving: asyncio.Task[None] | None = None

    def look(self) -> None:
        if self._seen and self._store.alone:
            return
        number, id, version = catalogue.first_job(self._store)
        if (number, version) == self._seen:
            return
        job = StoredJob(self._cloud, id, self.job) if id else None
        if job and job.course.phase in ENDED:
            self.look()
            return
        if number != self.news.position[0] or not job or job.id != self.news.job:
            self._since = max(shelf.turnover(self._cloud), job.submitted if job else 0)
        self._publish(job, number)

    def _publish(self, job: StoredJob | None, number: int) -> None:
        self.job, self._seen = job, (number, job.version if job else -1)
        self.news = News(
            position=(number, job.course.step + 1 if job else 0),
            job=job and job.id,
            task=job and job.course.task,
        )
        self.bell.ring()

    @contextlib.asynccontextmanager
    async def working(self, *, queue: bool = False) -> AsyncIterator[None]:
        """This instance's sole use of the jobs. What a failure leaves in memory is thrown away.

        Work on the `queue` does without the current job, which is read afresh after it.
        """
        async with self._lock:
            if not queue:
                self.look()
            try:
                yield
            except BaseException as error:
                self._seen = None
                if isinstance(error, Overtaken):
                    raise Unavailable("Another instance has changed this job. Try again.") from None
                raise
            if queue:
                self._seen = None

    def rest(self) -> float:
        """For how long nothing is likely to happen that a device needs to know."""
        now, job = time.time(), self.job
        if job is None:
            return patience.rest_without_job(now - self._since)
        if pause := job.pause(now):
            return min(pause, patience.MOST_REST)
        waited = now - max(self._since, job.course.opened, 0 if job.course.task else job.next_round)
        return patience.rest_in_job(waited, job.conductor.briefing.offered.deadline)

    def granted(self, *, rests: bool) -> float:
        """Between servers nothing is billed, so they rest only between rounds that are an interval apart."""
        return self.rest() if rests or (self.job and self.job.pause(time.time())) else 0.0

    def hear(self, edge: int, report: Report, rest: float) -> None:
        self._roll.last(edge)
        self._roll.hear(edge, report.model_copy(update={"result": None}), rest)

    def extend(self, edge: int, rest: float) -> None:
        """The answer gives an edge a longer rest than was noted with its report."""
        if heard := self._roll.last(edge):
            self._roll.hear(edge, heard.said, rest)

    async def take(self, edge: int, result: Result) -> None:
        """Store an edge's result once, if it is this step's and makes sense."""
        async with self.working():
            if job := self.job:
                job.read_results()
            if job and job.awaits(edge, result.job, result.step):
                await compute(self._store, partial(job.check_result, edge, result), job.offer.size)
                job.add_result(edge, result)

    async def advance(self, *, lasting: bool = True) -> None:
        """Do what is due. On a server a long step goes on after this returns, so that edges are still heard."""
        if self._moving is None or self._moving.done():
            self._moving = asyncio.create_task(self._advance())
        await asyncio.wait([self._moving], timeout=_BRIEFLY if lasting else None)
        self.look()

    async def _advance(self) -> None:
        try:
            async with self.working():
                while (job := self.job) and self._due(job):
                    if not await self._step(job):
                        break
            self.trouble.clear()
            await self._cloud.sweep(partial(catalogue.leftovers, self._store))
        except Exception as error:
            self.trouble.note(error)

    def _due(self, job: StoredJob) -> bool:
        if job.course.task:
            job.read_results()
            return self._may_close(job)
        return not isinstance(self._seats(job), str)

    async def _step(self, job: StoredJob) -> bool:
        async with sole(self._store, "step") as mine:
            try:
                if not (mine and job.current()):
                    return False
                await self._move(job)
                await compute(self._store, job.save)
            except (Overtaken, NotFound):
                if job.current():
                    raise
                self._seen = None
            else:
                if job.course.phase in ENDED:
                    self._cloud.audit(f"job {job.course.phase}", job.id, job.course.failure or "")
                    self._seen = None
                elif job is self.job:
                    self._publish(job, job.number)
        self.look()
        return True

    async def _move(self, job: StoredJob) -> None:
        course = job.course
        try:
            if course.task:
                isolated = set(course.isolated)
                await compute(
                    self._store, job.close_step, job.offer.size * (1000 if course.task.certificate else 1)
                )
                for name in set(course.isolated) - isolated:
                    self._cloud.audit("isolated", name, f"in job {job.id}")
            if course.phase not in ENDED and not isinstance(seats := self._seats(job), str):
                new_key = not course.step and job.conductor.briefing.job.protection == "paillier"
                await compute(
                    self._store, partial(job.open_step, seats, self._cloud.root_key), 2**30 * new_key
                )
        except HttpError:
            raise
        except TierfedError as error:  # The job itself is at fault, so trying again would not help.
            job.conductor.fail(str(error))

    def _attendance(self) -> Attendance:
        return Attendance(self._roll, self._cloud.revoked)

    def _missing(self, job: StoredJob) -> list[int]:
        assert job.course.task
        return sorted({seat.edge for seat in job.course.task.seats} - job.results.keys())

    def _may_close(self, job: StoredJob) -> bool:
        """A silent edge's uploads are given up only once the job could go on without them."""
        if not (missing := self._missing(job)):
            return True
        there = self._attendance()
        lost = all(there.unheard(edge) > EDGE_SILENCE for edge in missing)
        return lost and len(self._ready(job, there)) >= job.conductor.fewest

    def _ready(self, job: StoredJob, there: Attendance) -> dict[int, int]:
        return {
            d: seen.edge
            for d, seen in there.present.items()
            if seen.standing.ready_for(job.id) and self.name(d)
        }

    def _seats(self, job: StoredJob) -> tuple[Seat, ...] | str:
        if job.pause(time.time()):
            return (
                f"its next round, which is due at {time.strftime('%F %T', time.gmtime(job.next_round))} UTC"
            )
        ready = self._ready(job, there := self._attendance())
        if job.course.step == 0 and job.conductor.briefing.job.devices is None:
            undecided = [
                device
                for device, seen in there.present.items()
                if not (device in ready or seen.standing.declined or seen.standing.trouble)
            ]
            if undecided or there.now - self._since < _GATHERING:
                return f"{self._listed(undecided) or 'devices'} to read the offer"
        return job.conductor.seats(ready, self._names, {d: there.present[d].standing.cut for d in ready})

    def name(self, member: int) -> str | None:
        if member not in self._names:
            self._names = {one["id"]: one["name"] for one in self._cloud.registry.members(time.time())}
        return self._names.get(member)

    def _listed(self, members: list[int]) -> str:
        return listed([self.name(member) or str(member) for member in members])

    def declined(self, job: str) -> dict[str, str]:
        standings = ((device, seen.standing) for device, seen in self._attendance().devices.items())
        return {self.name(device) or "": s.declined for device, s in standings if s.job == job and s.declined}

    def _held_up(self, there: Attendance, edges: Iterable[int], devices: Iterable[int]) -> str | None:
        told = there.troubles(edges, devices)
        return next((f"{self._listed([who])}, which says: {text.rstrip('.')}" for who, text in told), None)

    def waiting_for(self, job: StoredJob) -> tuple[bool, str]:
        """Whether the current job is moving, and what it waits for."""
        if trouble := self.trouble.text:
            return False, f"the cloud, which says: {trouble.rstrip('.')}"
        there = self._attendance()
        if job.course.task is None:
            if not isinstance(seats := self._seats(job), str):
                return True, "its next step"
            held_up = self._held_up(there, there.edges, there.devices)
            return False, f"{seats}, and for {held_up}" if held_up else seats
        missing = self._missing(job)
        if silent_edges := [edge for edge in missing if there.silence(edge) > SILENCE]:
            return False, f"word from the edge {self._listed(silent_edges)}, or from any device there"
        awaited = [
            device for edge in missing if edge in there.edges for device in there.edges[edge].said.waiting
        ]
        if held_up := self._held_up(there, missing, awaited):
            return False, held_up
        present = {device for device, seen in there.present.items() if not seen.standing.declined}
        if gone := [device for device in awaited if device not in present]:
            return False, f"{self._listed(gone)} to come back"
        return True, f"answers from {self._listed(awaited) or 'the devices'}"
