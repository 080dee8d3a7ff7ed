"""An edge's routes for jobs: what devices call. A request for another edge's group is passed on to it."""

import time

from tierfed.deploy.jobs.blobs import number
from tierfed.deploy.jobs.shelf import OFFER
from tierfed.deploy.jobs.station import Station
from tierfed.deploy.jobs.workbench import STEP
from tierfed.deploy.members.edge import Edge
from tierfed.deploy.net.errors import NotFound, Unavailable
from tierfed.deploy.net.routes import Call, Extension
from tierfed.privacy.wire import Buffer
from tierfed.protocol.credentials import Role
from tierfed.protocol.field.messages import Order, Poll, Receipt, upload_name
from tierfed.protocol.field.patience import HEARTBEAT

ROUTES: Extension[Edge] = Extension("work", tables=[STEP])
_IDLE_HOLD = 5.0


async def _passed_on(edge: Edge, call: Call) -> bytes | None:
    """The answer of the edge that sums the caller in this step, if that is another."""
    owner = edge.keep(Station).owner(call.caller.id)
    if owner == edge.id or call.caller.via is not None:
        return None
    link = await edge.peer(owner)
    return await link.request(call.method, call.target, call.body, 10, on_behalf=call.caller)


async def _forwarded(edge: Edge, call: Call, poll: Poll, until: float) -> bytes | None:
    """With no answer, the device waits here until that edge is back, or the cloud gives it up."""
    key = call.caller.id, poll.reply, poll.standing.busy, poll.standing.declined
    try:
        return await edge.keep(Station).forwards.outcome(
            key, lambda: _passed_on(edge, call), until + HEARTBEAT
        )
    except (Unavailable, NotFound):
        return None


@ROUTES.route("POST", "/v1/work", Role.DEVICE, forwarded=True)
async def work(edge: Edge, call: Call) -> bytes:
    """Give a sign of life and any reply, and wait for the next order. Both are a length, JSON, and raw bytes."""
    station, device, (poll, data) = edge.keep(Station), call.caller.id, Poll.unframed(call.body)
    standing, job, direct = poll.standing, poll.standing.job, call.caller.via is None
    arrived, first_news = time.monotonic(), station.news
    until = arrived + (HEARTBEAT if job else _IDLE_HOLD)
    receipt: Receipt | None = "again" if poll.reply else None
    station.uplink.hear(device, standing, here=direct)
    while time.monotonic() < until and receipt != "resend":
        station.tick()
        if await station.ended(job, arrived, until) and station.news:
            job, receipt = station.news.job, "late" if receipt == "again" else receipt
            break
        in_step = station.news and station.news.job == job
        if in_step and station.owner(device) == edge.id:
            if poll.reply and receipt == "again":
                receipt = await station.receipt(device, poll.reply, data, until)
                if receipt != "again":
                    continue  # The step may have moved on meanwhile.
            elif standing.ready_for(job) and (found := station.work_for(device)):
                return Order(job=job, receipt=receipt, work=found[0]).framed(*found[1])
        elif in_step and direct and receipt in (None, "again"):
            if answer := await _forwarded(edge, call, poll, until):
                return answer
        elif in_step and (direct or station.news is not first_news):
            break  # Another edge sums it now, and its next call goes there.
        if standing.busy:
            break
        await station.bell.wait(until)
    return Order(job=job, receipt=receipt).framed()


@ROUTES.route("PUT", "/v1/work/{job}/steps/{step:int}/turns/{turn:int}", Role.DEVICE, forwarded=True)
async def put_upload(edge: Edge, call: Call) -> int | bytes:
    """Write a piece of a long upload at `offset`, and learn how much of it the edge has."""
    station, device, (job, step, turn) = edge.keep(Station), call.caller.id, call.params.values()
    station.tick()
    if answer := await _passed_on(edge, call):
        return answer
    if station.news is None:
        raise Unavailable("The edge has not yet heard from the cloud.")
    if station.news.job != job or (most := await station.room_for(device, step, turn)) is None:
        raise NotFound("No such upload is awaited.")
    try:
        return station.uplink.blobs(job).receive(upload_name(step, turn, device), call, most)
    except OSError as error:
        station.uplink.trouble.note(error)
        raise


@ROUTES.route("GET", "/v1/work/{job}/blobs/{name}", Role.DEVICE, forwarded=True, limit=0)
async def get_blob(edge: Edge, call: Call) -> Buffer:
    """Read a piece of the offer, the plan, the brief or a model, from `offset`."""
    station, job, name = edge.keep(Station), call.params["job"], call.params["name"]
    station.tick()
    if station.news is None:
        raise Unavailable("The edge has not yet heard from the cloud.")
    if name.startswith("turn-"):
        if (answer := await _passed_on(edge, call)) is not None:
            return answer
    elif (
        station.offer
        and station.offer.id == job
        and (
            name in (OFFER, station.offer.plan, station.offer.start)
            or name.startswith(("brief-", "model-", "shared-"))
        )
    ):
        await station.uplink.fetch(job, name)
    else:
        raise NotFound("The current job has no such blob for devices.")
    return station.uplink.blobs(job).piece(name, number(call, "offset"))
