"""What the routes for split jobs need to know of an edge's current job, and of its blobs."""



from tierfed.deploy.jobs.blobs import pieces_of
from tierfed.deploy.jobs.station import Station
from tierfed.deploy.members.edge import Edge
from tierfed.deploy.net.errors import NotFound, Unavailable
from tierfed.deploy.net.routes import PIECE, Call, Caller
from tierfed.deploy.split.halves import WEIGHT, half_name
from tierfed.deploy.split.lease import Terms
from tierfed.deploy.split.wire import Opening
from tierfed.privacy.wire import Buffer, digest, require
from tierfed.protocol.credentials import Credential, Role
from tierfed.protocol.field.messages import OFFER_PURPOSE, Offer, Seat, SignedOffer, Task
from tierfed.protocol.field.splitting import Piece, Splitting


async def offer(edge: Edge, job: str) -> Offer:
    (station := edge.keep(Station)).tick()
    if station.news is None:
        raise Unavailable("The edge has not yet heard from the cloud.")
    if station.offer is None or station.offer.id != job:
        raise NotFound("That job is not the current one.")
    return station.offer


async def splitting(edge: Edge, job: str) -> Splitting:
    if (found := (await offer(edge, job)).split) is None:
        raise NotFound("That job does not split its model.")
    return found


async def _task(edge: Edge, job: str, step: int | None) -> Task:
    await offer(edge, job)
    news = edge.keep(Station).news
    assert news
    if step is not None and step >= news.position[1]:
        raise Unavailable("The edge has not yet taken up that step.")
    if news.task is None or step not in (None, news.task.ask.step):
        raise NotFound("That step is over.")
    return news.task


async def seat(edge: Edge, job: str, device: int, step: int | None = None) -> Seat:
    for own in (await _task(edge, job, step)).seats:
        if own.device == device:
            return own
    raise NotFound("The device has no part in this step.")


async def terms(edge: Edge, job: str, device: int, opening: Opening) -> Terms:
    ask, _ = (await _task(edge, job, opening.step)).ask, await splitting(edge, job)
    found = Terms(await offer(edge, job), await seat(edge, job, device, opening.step), opening)
    require(ask.model and found.division.back, "The edge runs no layers for this device in this step.")
    require(ask.statistics == (opening.lesson is None), "The step is of another kind.")
    return found


async def present(edge: Edge) -> list[int]:
    return edge.present()


async def _blob(edge: Edge, job: str, name: str) -> Buffer:
    await (uplink := edge.keep(Station).uplink).fetch(job, name)
    return uplink.blobs(job).read(name)


async def plans(edge: Edge, job: str) -> Buffer:
    return memoryview(await _blob(edge, job, str((await offer(edge, job)).plan)))


async def plan(edge: Edge, job: str, piece: Piece) -> bytes:
    """A server half's plan. The edge runs it on an operator's word, and not on the cloud's."""
    signed = SignedOffer.parse(bytes(await _blob(edge, job, "offer")))
    operator = Credential.verified(signed.credential, edge.root)
    require(operator.role is Role.OPERATOR and operator.id not in edge.revoked, "No operator signed the job.")
    operator.vouches(OFFER_PURPOSE, signed.offer.encode(), signed.signature)
    bundle = bytes((await plans(edge, job))[slice(*piece.place)])
    require(digest(bundle).hex() == piece.digest, "The plan is not the one that the operator signed.")
    return bundle


async def model(edge: Edge, job: str, device: Caller, own: Seat, name: str) -> Buffer:
    if not name.startswith("turn-"):
        if name != (await _task(edge, job, None)).ask.model:
            raise NotFound("That model is not this step's.")
        return await _blob(edge, job, name)
    if own.edge == edge.id:
        return edge.keep(Station).uplink.blobs(job).read(name)
    link, data = await edge.peer(own.edge), bytearray()
    while len(data) % PIECE == 0:
        piece = await link.request("GET", f"/v1/work/{job}/blobs/{name}?offset={len(data)}", on_behalf=device)
        if not piece:
            break
        data += piece
    return data


async def store_half(edge: Edge, device: Caller, lease: Terms, parts: list[Buffer]) -> None:
    link, size, offset = await edge.peer(lease.seat.edge), sum(map(len, parts)), 0
    path = f"/v1/split/{lease.offer.id}/halves/{lease.opening.step}/{lease.opening.turn}"
    while offset < size:
        piece = next(pieces_of(parts, offset))
        offset = int(await link.request("PUT", f"{path}?offset={offset}", piece, on_behalf=device))


async def receive_half(edge: Edge, call: Call) -> int:
    (job, step, turn), device, station = call.params.values(), call.caller.id, edge.keep(Station)
    own, whole = await seat(edge, job, device, step), await offer(edge, job)
    back = (await splitting(edge, job)).cuts[own.cut or 0].back
    if back is None or await station.room_for(device, step, turn) is None:
        raise NotFound("No such half is awaited.")
    blobs, name, size = (
        station.uplink.blobs(job),
        half_name(step, turn, device),
        WEIGHT.size + back.size * (4 if whole.dtype == "float32" else 8),
    )
    if (received := blobs.receive(name, call, size)) == size:
        blobs.seal(name)
    return received
