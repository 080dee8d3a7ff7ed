"""What a group asks of a device, and what is stored of the device's reply."""

from typing import NamedTuple

import numpy as np

from tierfed.deploy.jobs.waking import attempt
from tierfed.deploy.net.errors import NotFound
from tierfed.deploy.storage.blobs import Vault
from tierfed.privacy.wire import Refused, require
from tierfed.protocol.field import cuts
from tierfed.protocol.field.edge_step import EdgeStep, Event, Group
from tierfed.protocol.field.messages import Reply, Work, upload_name


class Line(NamedTuple):
    event: Event
    message: bytes = b""
    blob: str | None = None
    upload: bytes | None = None


def model_size(step: EdgeStep) -> int:
    """A split job's devices fetch their own layers, and count those themselves."""
    offer = step.offer
    return offer.size * np.dtype(offer.dtype).itemsize if step.record.model and not offer.split else 0


def order_for(step: EdgeStep, group: Group, device: int) -> tuple[Work, bytes]:
    request, seat = group.sum.request(device), step.seats[device]
    return Work(
        ask=cuts.narrowed(step.offer, step.ask, seat),
        turn=step.record.turn,
        stage=group.stage,
        seat=seat,
        model=step.record.model if group.stage == group.sum.upload_stage else None,
        request_size=len(request),
        credentials=tuple(step.credentials(group.invited).values()) if group.sum.needs_peers else (),
    ), request


def checked(
    step: EdgeStep, group: Group, vault: Vault, device: int, reply: Reply, data: bytes
) -> Line | None:
    """None if the reply's blob is not all here. A refusal changes nothing."""
    (up, down), found, size = reply.aside, group.sum, reply.blob_size
    if reply.withdrawn:
        return Line(Event(reply.withdrawn, 0, device, up, down))
    uploading = reply.stage == found.upload_stage
    require(
        max(len(data), size or 0) <= found.largest and (uploading or size is None), "The message is too long."
    )
    down += found.request_size(device) + (model_size(step) if uploading else 0)
    event = Event("answer", 0, device, up + (size or len(data)), down)
    if size is None:
        return Line(event, found.check(device, data), upload=data if uploading else None)
    blobs, name = vault.blobs(step.ask.job), upload_name(reply.step, reply.turn, device)
    try:  # Under a name of its own, so that nothing can change it once it is checked.
        upload = blobs.read(own := blobs.seal(name, size, to=f"{name}-{attempt()}"))
    except NotFound:
        return None
    try:
        return Line(event, found.check(device, upload), blob=own)
    except Refused:
        blobs.remove(own)
        raise
