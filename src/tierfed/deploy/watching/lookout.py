"""The federation as the cloud knows it, for the live page and the metrics.

It is read as `tierfed status` reads it. The cloud holds devices' rough positions in order to form clusters, but
gives them to nobody: a scene has only the edges' positions and the clusters' centres, which every member may read.
"""

import asyncio
import time
from collections import Counter
from dataclasses import replace
from itertools import islice
from typing import Any

from tierfed.core.split_options import SPLIT_METHODS
from tierfed.deploy.jobs.cloud_routes import job_of, status_of, statuses
from tierfed.deploy.jobs.shelf import StoredJob
from tierfed.deploy.members.cloud import Cloud
from tierfed.deploy.net.errors import NotFound
from tierfed.privacy import accounting
from tierfed.privacy.budget import Question
from tierfed.protocol import scene
from tierfed.protocol.clusters import Directory
from tierfed.protocol.credentials import CLOUD, Role
from tierfed.protocol.field.briefing import Briefing
from tierfed.protocol.field.course import ENDED, Course
from tierfed.protocol.field.messages import Status
from tierfed.protocol.rounds import most_invitations
from tierfed.protocol.scene import AWAY, LOGGED, Curves, Doing, Scene

_WAIT, _OLDEST = 3.0, 300.0  # Seconds: for a new scene, and the age of one that may stand in for it.
_PAGES = 10  # Of a long history, read for one scene. Later scenes catch up.
# A scene is reused for half a second, and for twenty times the CPU time that it took.
_FRESH, _THRIFT = 0.5, 20


def spent(briefing: Briefing, course: Course) -> list[accounting.Charge]:
    """The part of a private job's plan that has been asked for. Devices' ledgers are their own."""
    budget, job = briefing.budget, briefing.job
    assert budget
    if not briefing.brief.counts:  # The plan is not yet divided.
        asking = course.task and briefing.charge(course.task.ask)
        return [budget.question(Question.SCALING)] * len(briefing.brief.scaling) + (
            [asking] if asking else []
        )
    if course.phase in ("scores", "done") or course.journal.rounds == job.rounds:
        return list(budget.plan)
    assert job.rounds
    # A round that was cut short may have been paid for.
    begun = course.journal.rounds + (course.task is not None or course.phase in ENDED)
    so_far, whole = (
        most_invitations(rounds, briefing.brief.devices, job.devices_per_round)
        for rounds in (begun, job.rounds)
    )
    later = {budget.question(question) for question in (Question.THRESHOLD, Question.SCORES)}
    turn = budget.upload and (budget.upload.noise, budget.upload.rate)
    return [
        replace(one, count=-(-one.count * so_far // whole)) if (one.noise, one.rate) == turn else one
        for one in budget.plan
        if one not in later
    ]


def _too_few(record: dict[str, Any], fewest: int) -> bool:
    return bool(record["devices"] < fewest)


def shareable(record: dict[str, Any], fewest: int) -> dict[str, float]:
    """A round's figures. With plain aggregation a round can be so small that its scores are one device's."""
    found = scene.figures(record)
    return {name: found[name] for name in ("devices", "seconds")} if _too_few(record, fewest) else found


class Lookout:
    """Keeps only what it can read again."""

    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud
        self._making: dict[str | None, asyncio.Task[Scene]] = {}
        self._scenes: dict[str | None, tuple[float, Scene]] = {}
        self._curves: dict[str, Curves] = {}
        self._ended: dict[str, Status] = {}
        self._small: set[str] = set()  # Jobs that have had a round of too few devices.

    async def scene(self, job: str | None = None) -> Scene:
        """With the current job, or else the last, unless `job` names another."""
        due, last = self._scenes.get(job, (0.0, None))
        if last and time.monotonic() < due:
            return last
        if job not in self._making:
            self._making[job] = asyncio.create_task(self._make(job))
        making = self._making[job]
        # The jobs cannot be read while a long step closes, and then the last scene is still true of them.
        done, _ = await asyncio.wait(
            [making], timeout=_WAIT if last and time.monotonic() < due + _OLDEST else None
        )
        return making.result() if done or not last else last

    async def _make(self, job: str | None) -> Scene:
        try:
            start, made = time.process_time(), await self._look(job)
        finally:
            del self._making[job]
        now, rest = time.monotonic(), min(max(_FRESH, _THRIFT * (time.process_time() - start)), 5)
        self._scenes = {key: kept for key, kept in self._scenes.items() if now < kept[0] + _OLDEST}
        self._scenes[job] = now + rest, made
        return made

    async def _look(self, wanted: str | None) -> Scene:
        cloud, listed = self._cloud, await statuses(self._cloud, self._ended)
        self._ended = {id: status for id, status in listed.items() if status.state in ENDED}
        current = next((id for id, status in listed.items() if status.state not in ENDED), None)
        if (id := wanted or current or next(reversed(listed), None)) and id not in listed:
            raise NotFound("That is not one of the newest jobs.")
        self._curves = {id: curves for id, curves in self._curves.items() if id in listed}
        found = scene.blank() | {
            "cloud": CLOUD,
            "jobs": [
                s.model_dump(include={"id", "state", "round", "rounds", "description"})
                for s in listed.values()
            ],
            "log": [entry for entry in cloud.log.newest(5 * LOGGED) if entry["event"] != "refused"][-LOGGED:],
            "refusals": cloud.log.newest(LOGGED, "refused"),
        }
        directory, status, working = cloud.directory(), listed.get(id or ""), set()
        if status:
            job = await job_of(cloud, status.id)
            working = {seat.device for seat in job.course.task.seats} if job.course.task else set()
            found |= await self._job(job, status)
        return found | await asyncio.to_thread(self._members, directory, status, working)

    def _members(self, directory: Directory, status: Status | None, working: set[int]) -> Scene:
        members, places = self._cloud.registry.members(time.time()), self._cloud.locations()
        devices = [one for one in members if one["role"] == Role.DEVICE and one["state"] == "enrolled"]
        drawn, counts = devices[scene.sample(len(devices))], Counter(places.values())
        marked = dict.fromkeys(status.declined if status else (), Doing.DECLINED)
        marked |= dict.fromkeys(status.isolated if status else (), Doing.ISOLATED)
        return {
            "edges": [
                {"id": site.id, "name": site.name, "position": site.position, "devices": counts[site.id]}
                for site in directory.edges
            ],
            "clusters": [cluster.model_dump() for cluster in directory.clusters],
            "roster": scene.roster([one["name"] for one in drawn]),
            "devices": {
                "present": len(places),
                "enrolled": len(devices),
                "edge": [places.get(one["id"], AWAY) for one in drawn],
                "doing": [int(marked.get(one["name"], one["id"] in working)) for one in drawn],
            },
        }

    async def _job(self, job: StoredJob, status: Status) -> Scene:
        briefing, course = job.conductor.briefing, job.course
        terms, privacy = briefing.job, None
        traffic, closed = scene.traffic(course.traffic), course.journal.rounds
        pending = [course.record] if course.record else []  # It is in the history once it has been checked.
        found = {
            "job": status.model_dump(exclude={"history", "declined", "isolated"})
            | {"declined": dict(islice(status.declined.items(), LOGGED)), "decliners": len(status.declined)}
            | {"isolated": status.isolated[:LOGGED], "phase": course.phase},
        }
        if terms.unit and terms.delta:
            used = await asyncio.to_thread(accounting.epsilon, spent(briefing, course), terms.delta)
            privacy = {"spent": used, "epsilon": terms.epsilon, "delta": terms.delta, "unit": terms.unit}
        curves = self._curves.setdefault(status.id, Curves())
        for _ in range(_PAGES):
            more = (
                curves.round < status.round
                and (await status_of(self._cloud, status.id, curves.round)).history
            )
            if not more:
                break
            for record in more:
                if record["round"] > curves.round:  # Another viewer's scene may have added it meanwhile.
                    curves.add(record["round"], shareable(record, terms.min_group))
                    self._small |= {status.id} if _too_few(record, terms.min_group) else set()
        # What crosses a cut grows with the rows, so a round of one device would tell how many it has.
        small = status.id in self._small or any(_too_few(record, terms.min_group) for record in pending)
        hidden = terms.method in SPLIT_METHODS and (small or curves.round + len(pending) < closed)
        return found | {"privacy": privacy, "curves": curves.drawn(), "traffic": None if hidden else traffic}
