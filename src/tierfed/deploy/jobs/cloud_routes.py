"""The cloud's routes for jobs: what operators and edges call."""

import asyncio
import contextlib
import json
import re
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

import sqlalchemy as sa

from tierfed.core.errors import InputError, nearest
from tierfed.deploy.jobs import shelf
from tierfed.deploy.jobs.catalogue import (
    COURSE,
    HISTORY,
    JOBS,
    RESULTS,
    SECRET,
    add_job,
    check_offer,
)
from tierfed.deploy.jobs.desk import Desk
from tierfed.deploy.jobs.roll import ROLL
from tierfed.deploy.jobs.shelf import StoredJob
from tierfed.deploy.jobs.waking import compute
from tierfed.deploy.members.cloud import Cloud
from tierfed.deploy.members.messages import Revocation
from tierfed.deploy.net.errors import Forbidden, LostBlobs, NotFound
from tierfed.deploy.net.routes import Call, Extension
from tierfed.deploy.storage.blobs import number
from tierfed.privacy.wire import Buffer, require
from tierfed.protocol.credentials import Credential, Role
from tierfed.protocol.field.course import ENDED
from tierfed.protocol.field.messages import OFFER_PURPOSE, News, Offer, Report, SignedOffer, Status
from tierfed.protocol.field.patience import HEARTBEAT, LEAST_REST, SILENCE

# Version 2 adds the roll.
ROUTES: Extension[Cloud] = Extension(
    "jobs", tables=[JOBS, RESULTS, HISTORY, ROLL], migrations=[lambda db: None]
)
_RECORDS_AT_ONCE = 1000
_LISTED = 20


@ROUTES.route("PUT", "/v1/jobs/{job}/blobs/{name}", Role.OPERATOR, Role.EDGE)
async def put_blob(cloud: Cloud, call: Call) -> int:
    """Write a piece of a blob at `offset`, of `size` in all, and learn how much of it the cloud has."""
    blobs, name = cloud.vault.blobs(call.params["job"]), call.params["name"]
    if call.caller.role is Role.EDGE:
        if not (own := re.fullmatch(rf"sum-([0-9]{{1,15}})-{call.caller.id}-[0-9]+", name)):
            raise Forbidden("An edge may write only its own sums.")
        (desk := cloud.keep(Desk)).look()
        if not (desk.job and desk.job.awaits(call.caller.id, call.params["job"], int(own[1]))):
            raise NotFound("No such sum is awaited.")
    elif not re.fullmatch("[0-9a-f]{64}", name):
        raise Forbidden("An operator's blobs are named by their SHA-256.")
    with contextlib.suppress(NotFound):
        return await compute(cloud.store, partial(blobs.size, name))
    if (size := await compute(cloud.store, partial(blobs.receive, name, call))) == number(call, "size"):
        await compute(cloud.store, partial(blobs.seal, name, size), size)
    return size


@ROUTES.route("GET", "/v1/jobs/{job}/blobs/{name}", Role.OPERATOR, Role.EDGE, limit=0)
async def get_blob(cloud: Cloud, call: Call) -> Buffer:
    """Read a piece of a blob from `offset`. A piece under 4 MiB is the last."""
    if call.params["name"].startswith((SECRET, "sum-")):
        raise Forbidden("That blob stays at the cloud.")
    blobs = cloud.vault.blobs(call.params["job"])
    return await compute(cloud.store, partial(blobs.piece, call.params["name"], number(call, "offset")))


@ROUTES.route("POST", "/v1/jobs", Role.OPERATOR, body=SignedOffer)
async def submit(cloud: Cloud, call: Call) -> None:
    """Queue a signed job, whose plan and first weights have been sent as blobs."""
    signed = call.parse(SignedOffer)
    signer = Credential.verified(signed.credential, cloud.root)
    require(signer.id == call.caller.id, "The offer is signed by another member.")
    signer.vouches(OFFER_PURPOSE, signed.offer.encode(), signed.signature)
    offer = Offer.parse(signed.offer)
    await asyncio.to_thread(check_offer, cloud.vault.blobs(offer.id), offer)
    async with cloud.keep(Desk).working(queue=True):
        add_job(cloud.store, cloud.vault.blobs(offer.id), signed, offer)
        cloud.audit("job submitted", offer.id, f"by {call.caller.name}")
    await cloud.keep(Desk).advance()


@ROUTES.route("POST", "/v1/edges/reports", Role.EDGE, body=Report)
async def report(cloud: Cloud, call: Call) -> bytes | None:
    """Tell of devices and hand in a result. With `hold`, a server's answer waits for the next step."""
    desk, told, until = cloud.keep(Desk), call.parse(Report), time.monotonic() + HEARTBEAT
    granted = partial(desk.granted, rests=told.rests or not call.lasting)
    desk.look()
    desk.hear(call.caller.id, told, promised := granted())
    if told.result:
        await desk.take(call.caller.id, told.result)
    await desk.advance(lasting=call.lasting)
    while told.hold and call.lasting and desk.news.position == told.position and time.monotonic() < until:
        if granted() > SILENCE > promised:
            break
        await desk.bell.wait(until)
        await desk.advance()
    news = desk.news if desk.news.position != told.position else News(position=told.position)
    if (rest := granted()) > promised + 1:
        desk.extend(call.caller.id, rest)
    if told.hold and not call.lasting:
        rest = max(rest, LEAST_REST)  # Or that edge would ask again at once.
    return news.model_copy(update={"rest": rest}).compact() if rest or news is desk.news else None


async def job_of(cloud: Cloud, id: str) -> StoredJob:
    """For reading only."""
    async with (desk := cloud.keep(Desk)).working():
        return desk.job if desk.job and desk.job.id == id else StoredJob(cloud, id)


async def status_of(cloud: Cloud, id: str, after: int | None) -> Status:
    await (desk := cloud.keep(Desk)).advance()
    async with desk.working():
        job = desk.job if desk.job and desk.job.id == id else StoredJob(cloud, id)
        course, agreed = job.course, job.conductor.briefing
        if course.phase in ENDED:
            state, waiting = str(course.phase), course.failure
        elif job is not desk.job:
            state, waiting = "queued", f"job {desk.job.id if desk.job else ''} to end"
        else:
            moving, waiting = desk.waiting_for(job)
            state = "running" if moving else "waiting"
        lines = (
            HISTORY.select()
            .where(HISTORY.c.job == id, HISTORY.c.round > (after or 0))
            .order_by(HISTORY.c.round)
        )
        records = [] if after is None else cloud.store.read(lines.limit(_RECORDS_AT_ONCE))
        return Status(
            id=id,
            state=state,
            why=waiting,
            round=course.journal.rounds,
            rounds=agreed.job.rounds if course.phase != "failed" else None,
            description=job.conductor.description,
            aggregation=agreed.offered.protection,
            declined=desk.declined(id),
            isolated=course.isolated,
            notices=course.journal.notices,
            history=[json.loads(row.record) for row in records],
        )


async def statuses(cloud: Cloud, known: Mapping[str, Status]) -> dict[str, Status]:
    """Of the newest jobs and the current one, oldest first. An ended job whose blobs are lost has none."""
    (desk := cloud.keep(Desk)).look()
    rows = cloud.store.read(sa.select(JOBS.c.id).order_by(JOBS.c.number.desc()).limit(_LISTED))
    found, ids = {}, [row.id for row in rows[::-1]]
    for id in [desk.job.id, *ids] if desk.job and desk.job.id not in ids else ids:
        with contextlib.suppress(LostBlobs):
            found[id] = known.get(id) or await status_of(cloud, id, None)
    return found


@ROUTES.route("GET", "/v1/jobs", Role.OPERATOR, limit=0)
async def jobs(cloud: Cloud, call: Call) -> list[dict[str, Any]]:
    """The status of the newest twenty jobs, and of the current one."""
    return [status.model_dump(exclude={"history"}) for status in (await statuses(cloud, {})).values()]


@ROUTES.route("GET", "/v1/jobs/{job}", Role.OPERATOR, limit=0)
async def status(cloud: Cloud, call: Call) -> Status:
    """A job's status, and the records of the rounds `after` some."""
    found = await status_of(cloud, call.params["job"], number(call, "after"))
    return found if call.lasting else found.model_copy(update={"rest": min(cloud.keep(Desk).rest() + 1, 60)})


@ROUTES.route("GET", "/v1/jobs/{job}/course", Role.OPERATOR, limit=0)
async def course(cloud: Cloud, call: Call) -> bytes:
    """The cloud's whole record of a job, as JSON, from which a run's folder is made."""
    return COURSE.dump_json(StoredJob(cloud, call.params["job"]).course)


@ROUTES.route("DELETE", "/v1/jobs/{job}", Role.OPERATOR, limit=0)
async def cancel(cloud: Cloud, call: Call) -> None:
    """Cancel a job. Its last model can still be fetched."""
    async with cloud.keep(Desk).working(queue=True):
        await compute(cloud.store, partial(shelf.cancel, cloud, call.params["job"], call.caller.name))
    with contextlib.suppress(LostBlobs):  # Those of the next job.
        await cloud.keep(Desk).advance()


@ROUTES.route("POST", "/v1/trusted", Role.OPERATOR, limit=4096, body=Revocation)
async def trust(cloud: Cloud, call: Call) -> None:
    """Let an isolated device back into the current job, for good."""
    desk, name = cloud.keep(Desk), call.parse(Revocation).name
    async with desk.working():
        if desk.job is None or name not in desk.job.course.names.values():
            hint = nearest(name[:100], desk.job.course.names.values() if desk.job else ())
            raise InputError(f"No job is running with a device called {name[:100]!r}.{hint}")
        course = desk.job.course
        course.trusted, course.isolated = [*course.trusted, name], [n for n in course.isolated if n != name]
        desk.job.save()
        cloud.audit("trusted", name, f"by {call.caller.name}")
