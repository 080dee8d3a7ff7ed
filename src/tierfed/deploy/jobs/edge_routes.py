"""An edge's routes for jobs: what devices call. A request for another edge's group is passed on to it."""

import asyncio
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
    owner = edge.keep(Station).owners.get(call.caller.id, edge.id)
    if owner == edge.id or call.caller.via is not None:
        return None
    link = await edge.peer(owner)
    return await link.request(call.method, call.target, call.body, 10, on_behalf=call.caller)


@ROUTES.route("POST", "/v1/work", Role.DEVICE, forwarded=True)
async def work(edge: Edge, call: Call) -> bytes:
    """Give a sign of life and any reply, and wait for the next order. Both are a length, JSON, and raw bytes."""
    station, device, (poll, data) = edge.keep(Station), call.caller.id, Poll.unframed(call.body)
    station.uplink.hear(device, poll.standing, here=call.caller.via is None)
    until = time.monotonic() + (HEARTBEAT if poll.standing.job else _IDLE_HOLD)
    receipt: Receipt | None = "again" if poll.reply else None
    while True:
        try:
            await station.tick()
            if (news := station.news) and news.job != poll.standing.job:
                return Order(job=news.job, receipt=receipt and "late").framed()
            if news and poll.reply and receipt == "again" and poll.reply.step + 1 < news.position[1]:
                receipt = "late"
            if news and receipt in (None, "again") and (answer := await _forwarded(edge, call)):
                return answer
            mine = station.owners.get(device, edge.id) == edge.id
            if (
                news
                and mine
                and poll.reply
                and receipt == "again"
                and poll.reply.step + 1 == news.position[1]
            ):
                if (receipt := await station.take(device, poll.reply, data)) == "again":
                    break
                await station.tick()
            if poll.standing.busy:
                break
            if (
                receipt != "again"
                and poll.standing.ready_for(poll.standing.job)
                and (found := await station.work_for(device))
            ):
                return Order(job=poll.standing.job, receipt=receipt, work=found[0]).framed(*found[1])
        except (Unavailable, NotFound, OSError) as error:
            station.uplink.note(error)
            if isinstance(error, NotFound):  # The cloud has moved on, and its news is on the way.
                await asyncio.sleep(0.05)
                break
            raise
        if time.monotonic() >= until or (receipt not in (None, "again") and not mine):
            break
        await station.bell.wait(until)
    return Order(job=poll.standing.job, receipt=receipt).framed()


async def _forwarded(edge: Edge, call: Call) -> bytes | None:
    try:
        return await _passed_on(edge, call)
    except (Unavailable, NotFound):
        return None  # The device waits here until that edge is back, or the cloud gives it up.


@ROUTES.route("PUT", "/v1/work/{job}/steps/{step:int}/turns/{turn:int}", Role.DEVICE, forwarded=True)
async def put_upload(edge: Edge, call: Call) -> int | bytes:
    """Write a piece of a long upload at `offset`, and learn how much of it the edge has."""
    station, device, (job, step, turn) = edge.keep(Station), call.caller.id, call.params.values()
    await station.tick()
    if answer := await _passed_on(edge, call):
        return answer
    if station.news is None:
        raise Unavailable("The edge has not yet heard from the cloud.")
    if station.news.job != job or (most := await station.room_for(device, step, turn)) is None:
        raise NotFound("No such upload is awaited.")
    return station.uplink.blobs(job).receive(upload_name(step, turn, device), call, most)


@ROUTES.route("GET", "/v1/work/{job}/blobs/{name}", Role.DEVICE, forwarded=True, limit=0)
async def get_blob(edge: Edge, call: Call) -> Buffer:
    """Read a piece of the offer, the plan, the brief or a model, from `offset`."""
    station, job, name = edge.keep(Station), call.params["job"], call.params["name"]
    await station.tick()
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
