"""What the routes for split jobs need to know of an edge's current job, and of its blobs."""

import time
from functools import partial

import numpy as np

from tierfed.deploy.jobs.blobs import pieces_of
from tierfed.deploy.jobs.station import Station
from tierfed.deploy.jobs.waking import compute
from tierfed.deploy.members.edge import Edge
from tierfed.deploy.net.errors import NotFound, Unavailable
from tierfed.deploy.net.routes import PIECE, Call, Caller
from tierfed.deploy.split.halves import WEIGHT, half_name
from tierfed.deploy.split.lease import Terms
from tierfed.deploy.split.wire import Opening
from tierfed.privacy.wire import Buffer, digest, require
from tierfed.protocol.credentials import Credential, Role
from tierfed.protocol.field.messages import OFFER, OFFER_PURPOSE, Offer, Seat, SignedOffer, Task
from tierfed.protocol.field.patience import SILENCE
from tierfed.protocol.field.splitting import Piece, Splitting


async def _station(edge: Edge, job: str, step: int = 0) -> Station:
    """An edge that a device has just moved to may have old news, and then asks the cloud."""
    await (station := edge.keep(Station)).look()
    behind = station.post.job != job or step >= station.post.position[1]
    if behind and not await station.uplink.in_step(now := time.monotonic(), now + SILENCE):
        raise Unavailable("The edge has not yet heard from the cloud.")
    if station.post.job != job:
        raise NotFound("That job is not the current one.")
    return station


async def offer(edge: Edge, job: str) -> Offer:
    return await (await _station(edge, job)).offer(job)


async def splitting(edge: Edge, job: str) -> Splitting:
    if (found := (await offer(edge, job)).split) is None:
        raise NotFound("That job does not split its model.")
    return found


async def task(edge: Edge, job: str, step: int) -> Task:
    if (found := (await _station(edge, job, step)).post.task) is None or found.ask.step != step:
        raise NotFound("That step is over.")
    return found


async def seat(edge: Edge, job: str, device: int, step: int) -> Seat:
    for own in (await task(edge, job, step)).seats:
        if own.device == device:
            return own
    raise NotFound("The device has no part in this step.")


async def terms(edge: Edge, job: str, device: int, opening: Opening) -> Terms:
    ask, _ = (await task(edge, job, opening.step)).ask, await splitting(edge, job)
    found = Terms(await offer(edge, job), await seat(edge, job, device, opening.step), opening)
    require(ask.model and found.division.back, "The edge runs no layers for this device in this step.")
    require(ask.statistics == (opening.lesson is None), "The step is of another kind.")
    return found


async def _stored(edge: Edge, job: str, name: str) -> memoryview:
    return memoryview(await compute(edge.store, partial(edge.vault.blobs(job).read, name)))


async def _from_cloud(edge: Edge, job: str, name: str) -> memoryview:
    await edge.keep(Station).uplink.fetch(job, name)
    return await _stored(edge, job, name)


async def bundle(edge: Edge, job: str, piece: Piece) -> memoryview:
    return (await _from_cloud(edge, job, str((await offer(edge, job)).plan)))[slice(*piece.place)]


async def signed_bundle(edge: Edge, job: str, piece: Piece) -> bytes:
    """A server half's plan. The edge runs it on an operator's word, and not on the cloud's."""
    signed = SignedOffer.parse(bytes(await _from_cloud(edge, job, OFFER)))
    operator = Credential.verified(signed.credential, edge.root)
    require(operator.role is Role.OPERATOR and operator.id not in edge.revoked, "No operator signed the job.")
    operator.vouches(OFFER_PURPOSE, signed.offer.encode(), signed.signature)
    vouched, found = Offer.parse(signed.offer).split, bytes(await bundle(edge, job, piece))
    names = {cut.back.digest for cut in vouched.cuts if cut.back} if vouched else set()
    require(
        digest(found).hex() in names & {piece.digest}, "The plan is not the one that the operator signed."
    )
    return found


async def model(edge: Edge, job: str, device: Caller, step: int, name: str) -> memoryview:
    """The cloud's model for a step, or one that the device's own edge made in an earlier turn of it."""
    if name == (await task(edge, job, step)).ask.model:
        return await _from_cloud(edge, job, name)
    if not name.startswith("turn-"):
        raise NotFound("That model is not this step's.")
    if (owner := (await seat(edge, job, device.id, step)).edge) == edge.id:
        return await _stored(edge, job, name)
    link, data, path = await edge.peer(owner), bytearray(), f"/v1/work/{job}/blobs/{name}"
    whole = await offer(edge, job)
    for offset in range(0, whole.size * np.dtype(whole.dtype).itemsize, PIECE):
        data += await link.request("GET", f"{path}?offset={offset}", on_behalf=device)
    return memoryview(data)


async def store_half(edge: Edge, device: Caller, lease: Terms, parts: list[Buffer]) -> None:
    link, size, offset = await edge.peer(lease.seat.edge), sum(map(len, parts)), 0
    path = f"/v1/split/{lease.offer.id}/halves/{lease.opening.step}/{lease.opening.turn}"
    while offset < size:
        piece = next(pieces_of(parts, offset))
        offset = int(await link.request("PUT", f"{path}?offset={offset}", piece, on_behalf=device))


async def receive_half(edge: Edge, call: Call) -> int:
    """A half is taken only while its device's upload is awaited, so it cannot change once that is in."""
    (job, step, turn), device = call.params.values(), call.caller.id
    own, dtype = await seat(edge, job, device, step), np.dtype((await offer(edge, job)).dtype)
    back = (await splitting(edge, job)).cuts[own.cut or 0].back
    if back is None or await edge.keep(Station).room_for(device, step, turn) is None:
        raise NotFound("No such half is awaited.")
    blobs, name = edge.vault.blobs(job), half_name(step, turn, device)
    size = WEIGHT.size + back.size * dtype.itemsize
    if (received := await compute(edge.store, partial(blobs.receive, name, call, size))) == size:
        await compute(edge.store, partial(blobs.seal, name, size), back.size)
    return received
