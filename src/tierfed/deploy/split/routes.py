"""An edge's routes for split jobs."""

import asyncio

import numpy as np

from tierfed.deploy.members.edge import Edge
from tierfed.deploy.net.errors import Forbidden, NotFound, Rejected
from tierfed.deploy.net.routes import PIECE, Call, Extension
from tierfed.deploy.split import bearings
from tierfed.deploy.split.engines import MOST_ENGINES
from tierfed.deploy.split.gathering import Gatherings
from tierfed.deploy.split.leases import Leases
from tierfed.deploy.split.matching import HASHES
from tierfed.deploy.split.sizing import arithmetic
from tierfed.deploy.split.wire import ECHO, MOST_BYTES, Answer, Batch, Echo, Ending, Opening, Turn
from tierfed.deploy.storage.blobs import number
from tierfed.privacy.wire import Buffer
from tierfed.protocol.credentials import Role
from tierfed.protocol.field.briefing import offered_job
from tierfed.protocol.field.splitting import places

ROUTES: Extension[Edge] = Extension("split")
_HOLD = 20.0
_LARGE = 2**19  # A server holds only a few longer bodies at once, so those must not wait for one another.
_SMALL, _LONGEST = 2**20, MOST_BYTES + 2**22


def _told(edge: Edge, answer: Answer, values: Buffer = b"") -> bytes:
    return (answer.model_copy(update={"edge": edge.id}) if answer.edge is None else answer).framed(values)


def _from_an_edge(call: Call) -> None:
    if call.caller.via is None:
        raise Forbidden("Only an edge may ask this, for a device.")


@ROUTES.route("GET", "/v1/split/{job}/plans/{digest}", Role.DEVICE, limit=0)
async def get_plan(edge: Edge, call: Call) -> Buffer:
    """Read a piece of the plan for some layers that devices hold, from `offset`."""
    job, digest = call.params.values()
    splitting, offset = await bearings.splitting(edge, job), number(call, "offset")
    for piece in (piece for cut in splitting.cuts for piece in (cut.front, cut.head)):
        if piece and piece.digest == digest:
            return (await bearings.bundle(edge, job, piece))[offset : offset + PIECE]
    raise NotFound("The job has no such plan for devices.")


@ROUTES.route("GET", "/v1/split/{job}/weights/{step:int}/{name}", Role.DEVICE, limit=0)
async def get_weights(edge: Edge, call: Call) -> Buffer:
    """Read a piece of a model's weights, of only the layers that a cut leaves to a device, from `offset`."""
    job, step, name = call.params.values()
    offer, seat = await bearings.offer(edge, job), await bearings.seat(edge, job, call.caller.id, step)
    division = (await bearings.splitting(edge, job)).cuts[seat.cut or 0]
    model, width = await bearings.model(edge, job, call.caller, step, name), np.dtype(offer.dtype).itemsize
    first, found = number(call, "offset") // width, []
    for whole, own in places(division.spans):
        start, stop = max(first, own.start), min(first + PIECE // width, own.stop)
        if start < stop:
            found.append(
                model[(whole.start + start - own.start) * width : (whole.start + stop - own.start) * width]
            )
    return b"".join(found)


def _timing(edge: Edge) -> "asyncio.Future[float]":
    return asyncio.ensure_future(asyncio.to_thread(arithmetic))


@ROUTES.route("POST", "/v1/split/{job}/echoes", Role.DEVICE, limit=ECHO)
async def echo(edge: Edge, call: Call) -> bytes:
    """Learn the edge's speed, and get the body back, to time the link."""
    each = min(MOST_ENGINES / max(len(edge.present()), 1), 1)
    return Echo(flops=each * await asyncio.shield(edge.keep(_timing))).framed(call.body)


async def _keeper(edge: Edge, call: Call) -> Leases | Gatherings | bytes:
    """What has the caller's server half here. Parties meet at one edge, whose answer this is if it is another."""
    job = call.params["job"]
    if not call.lasting:
        raise Rejected(
            "This edge is a function, and cannot keep a server half between batches. Use a server."
        )
    if offered_job(await bearings.offer(edge, job)).method != "vertical":
        return edge.keep(Leases)
    host = (await bearings.seat(edge, job, call.caller.id, call.params["step"])).edge
    if host == edge.id or call.caller.via is not None:
        return edge.keep(Gatherings)
    link = await edge.peer(host)
    return await link.request(call.method, call.target, call.body, 120, on_behalf=call.caller)


def _hold(call: Call) -> float:
    return 0 if len(call.body) > _LARGE else _HOLD


@ROUTES.route("POST", "/v1/split/{job}/leases/{step:int}", Role.DEVICE, forwarded=True, limit=_SMALL)
async def open_lease(edge: Edge, call: Call) -> bytes:
    """Have the edge hold the rest of the model for one turn of training, or of scoring."""
    if isinstance(keeper := await _keeper(edge, call), bytes):
        return keeper
    await keeper.open(call.params["job"], call.caller, Opening.unframed(call.body)[0])
    return _told(edge, Answer(state="done"))


@ROUTES.route("POST", "/v1/split/{job}/batches/{step:int}", Role.DEVICE, forwarded=True, limit=_LONGEST)
async def batch(edge: Edge, call: Call) -> bytes:
    """Send a batch's activations, or with none ask for its answer. Both are a length, JSON, and raw bytes."""
    if isinstance(keeper := await _keeper(edge, call), bytes):
        return keeper
    return _told(
        edge, *await keeper.answer(call.params["job"], call.caller, *Batch.unframed(call.body), _hold(call))
    )


@ROUTES.route("POST", "/v1/split/{job}/endings/{step:int}", Role.DEVICE, forwarded=True, limit=_SMALL)
async def end_lease(edge: Edge, call: Call) -> bytes:
    """End a turn. A trained half is stored, and counts if the device's own upload does."""
    if isinstance(keeper := await _keeper(edge, call), bytes):
        return keeper
    return _told(edge, await keeper.end(call.params["job"], call.caller, Ending.unframed(call.body)[0]))


@ROUTES.route(
    "POST", "/v1/split/{job}/meetings/{step:int}/{phase:int}", Role.DEVICE, forwarded=True, limit=_LONGEST
)
async def meet(edge: Edge, call: Call) -> bytes:
    """Send one of the three messages by which vertical parties match their ids, and get the outcome."""
    if isinstance(keeper := await _keeper(edge, call), bytes):
        return keeper
    job, step, phase = call.params.values()
    if not isinstance(keeper, Gatherings) or phase > HASHES:
        raise NotFound("The job has no such meeting.")
    seat, parties = (
        await bearings.seat(edge, job, call.caller.id, step),
        len((await bearings.splitting(edge, job)).cuts),
    )
    return _told(
        edge, *await keeper.meeting(job, step, phase, parties).attend(seat.cut or 0, call.body, _hold(call))
    )


@ROUTES.route(
    "POST",
    "/v1/split/{job}/parcels/{step:int}/{turn:int}/{attempt:int}",
    Role.DEVICE,
    forwarded=True,
    limit=0,
)
async def hand_over(edge: Edge, call: Call) -> Buffer:
    """Between edges: take over the lease of a device that has moved, a piece at a time from `offset`."""
    _from_an_edge(call)
    job, *name = call.params.values()
    turn = Turn.model_construct(**dict(zip(("step", "turn", "attempt"), name, strict=True)))
    return await edge.keep(Leases).hand_over(job, call.caller, turn, number(call, "offset"))


@ROUTES.route("PUT", "/v1/split/{job}/halves/{step:int}/{turn:int}", Role.DEVICE, forwarded=True)
async def put_half(edge: Edge, call: Call) -> int:
    """Between edges: write a piece of a trained half at `offset`, at the edge that sums its device."""
    _from_an_edge(call)
    return await bearings.receive_half(edge, call)
