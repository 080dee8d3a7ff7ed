"""An edge's routes for jobs: what devices call. A request for another edge's group is passed on to it."""

import time
from functools import partial

from tierfed.deploy.jobs.migrating import snapshots_to_logs
from tierfed.deploy.jobs.roll import ROLL
from tierfed.deploy.jobs.station import Station
from tierfed.deploy.jobs.waking import compute
from tierfed.deploy.jobs.workbench import LOG, POST
from tierfed.deploy.members.edge import Edge
from tierfed.deploy.net.errors import NotFound, Unavailable
from tierfed.deploy.net.routes import Call, Extension
from tierfed.deploy.storage.blobs import number
from tierfed.privacy.wire import Buffer
from tierfed.protocol.credentials import Role
from tierfed.protocol.field.messages import OFFER, Order, Poll, Receipt, upload_name
from tierfed.protocol.field.patience import HEARTBEAT, MOST_HOLD

ROUTES: Extension[Edge] = Extension("work", tables=[POST, LOG, ROLL], migrations=[snapshots_to_logs])
_IDLE_HOLD = 5.0


async def station_at(edge: Edge, call: Call) -> Station:
    """The station as the store now has it."""
    station = edge.keep(Station)
    station.uplink.lasting = call.lasting
    await station.look()
    return station


async def _informed(edge: Edge, call: Call) -> Station:
    await (station := await station_at(edge, call)).tick()
    if not station.post.position[0]:
        raise Unavailable("The edge has not yet heard from the cloud.")
    return station


async def _passed_on(edge: Edge, call: Call) -> bytes | None:
    """The answer of the edge that sums the caller in this step, if that is another."""
    owner = edge.keep(Station).owner(call.caller.id)
    if owner == edge.id or call.caller.via is not None:
        return None
    link = await edge.peer(owner)
    return await link.request(call.method, call.target, call.body, 10 + MOST_HOLD, on_behalf=call.caller)


async def _forwarded(edge: Edge, call: Call, poll: Poll, until: float | None) -> bytes | None:
    """With no answer, the device waits here until that edge is back, or the cloud gives it up."""
    key = call.caller.id, poll.reply, poll.standing.busy, poll.standing.declined, poll.only_beat
    try:
        passing = partial(_passed_on, edge, call)
        return await edge.keep(Station).forwards.outcome(key, passing, until and until + HEARTBEAT)
    except (Unavailable, NotFound):
        return None


@ROUTES.route("POST", "/v1/work", Role.DEVICE, forwarded=True)
async def work(edge: Edge, call: Call) -> bytes:
    """Give a sign of life and any reply, and get the next order. Both are a length, JSON, and raw bytes."""
    arrived, device, (poll, data) = time.monotonic(), call.caller.id, Poll.unframed(call.body)
    standing, job, direct = poll.standing, poll.standing.job, call.caller.via is None
    station, hold = await station_at(edge, call), min(max(poll.hold, HEARTBEAT), MOST_HOLD)
    until, first = (
        arrived + (hold if job else max(hold, _IDLE_HOLD)) if call.lasting else None,
        station.post.position,
    )
    receipt: Receipt | None = "again" if poll.reply else None
    hear = partial(station.hear, device, standing, here=direct)
    hear(hold - HEARTBEAT)
    station.catch_up(device)
    while True:
        await station.tick()
        if await station.ended(job, arrived, until):
            job, receipt = station.post.job, "late" if receipt == "again" else receipt
            return Order(job=job, receipt=receipt, hold=station.hold).framed()
        in_step = station.post.position[0] and station.post.job == job
        if in_step and station.owner(device) == edge.id:
            if poll.reply and receipt == "again":
                receipt = await station.receipt(device, poll.reply, data, until)
                if receipt in ("accepted", "late"):
                    continue  # The step may have moved on meanwhile.
            elif standing.ready_for(job) and not poll.only_beat and (found := await station.work_for(device)):
                return Order(job=job, receipt=receipt, work=found[0], hold=station.hold).framed(*found[1])
        elif in_step and direct and receipt in (None, "again"):
            if answer := await _forwarded(edge, call, poll, until):
                if rest := Order.unframed(answer)[0].rest:
                    hear(rest)
                return answer
        elif in_step and (direct or station.post.position != first):
            return Order(job=job, receipt=receipt).framed()  # Another edge sums it now.
        rest = station.rest(device)
        if (
            until is None
            or rest
            or standing.busy
            or poll.only_beat
            or receipt == "resend"
            or time.monotonic() >= until
        ):
            if rest:
                hear(max(rest, hold - HEARTBEAT))
            return Order(job=job, receipt=receipt, rest=rest, hold=station.hold).framed()
        await station.wait(device, until, hold)


@ROUTES.route("PUT", "/v1/work/{job}/steps/{step:int}/turns/{turn:int}", Role.DEVICE, forwarded=True)
async def put_upload(edge: Edge, call: Call) -> int | bytes:
    """Write a piece of a long upload at `offset`, and learn how much of it the edge has."""
    station, device, (job, step, turn) = await _informed(edge, call), call.caller.id, call.params.values()
    if answer := await _passed_on(edge, call):
        return answer
    if station.post.job != job or (most := await station.room_for(device, step, turn)) is None:
        raise NotFound("No such upload is awaited.")
    try:
        receive = partial(edge.vault.blobs(job).receive, upload_name(step, turn, device), call, most)
        return await compute(edge.store, receive)
    except OSError as error:
        station.uplink.trouble.note(error)
        raise


@ROUTES.route("GET", "/v1/work/{job}/blobs/{name}", Role.DEVICE, forwarded=True, limit=0)
async def get_blob(edge: Edge, call: Call) -> Buffer:
    """Read a piece of the offer, the plan, the brief or a model, from `offset`."""
    station, job, name = await _informed(edge, call), call.params["job"], call.params["name"]
    if name.startswith("turn-"):
        if (answer := await _passed_on(edge, call)) is not None:
            return answer
    elif station.post.job == job and (
        name.startswith(("brief-", "model-", "shared-"))
        or name in (OFFER, (offer := await station.offer(job)).plan, offer.start)
    ):
        await station.uplink.fetch(job, name)
    else:
        raise NotFound("The current job has no such blob for devices.")
    return await compute(edge.store, partial(edge.vault.blobs(job).piece, name, number(call, "offset")))
