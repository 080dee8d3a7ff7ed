"""Health checks and metrics for the cloud and for an edge, and the scene that the live page draws."""

import asyncio
import time
from typing import TYPE_CHECKING, Any

from starlette.responses import Response

from tierfed.deploy.members.cloud import Cloud
from tierfed.deploy.members.edge import Edge
from tierfed.deploy.members.node import Node
from tierfed.deploy.net.errors import HttpError, Unauthenticated, Unavailable
from tierfed.deploy.net.routes import Call, Caller, Extension, Served
from tierfed.deploy.watching import tokens
from tierfed.deploy.watching.metrics import CONTENT_TYPE, Gauge, Tally, federation_gauges
from tierfed.privacy.wire import Refused
from tierfed.protocol.credentials import Role
from tierfed.protocol.scene import Scene

if TYPE_CHECKING:
    from tierfed.deploy.watching.lookout import Lookout


def _observe(node: Node, served: Served) -> None:
    node.keep(Tally).count(served)


CLOUD: Extension[Cloud] = Extension("watching", observer=_observe)
EDGE: Extension[Edge] = Extension("watching", observer=_observe)  # Not for the cloud's own edge.


def lookout(cloud: Cloud) -> "Lookout":
    from tierfed.deploy.watching.lookout import Lookout

    return cloud.keep(Lookout)


@CLOUD.route("GET", "/healthz", anyone=True, limit=0)
@EDGE.route("GET", "/healthz", anyone=True, limit=0)
async def alive(node: Node, call: Call) -> dict[str, str]:
    """Whether this process answers at all."""
    return {"status": "alive"}


@CLOUD.route("GET", "/readyz", anyone=True, limit=0)
@EDGE.route("GET", "/readyz", anyone=True, limit=0)
async def ready(node: Node, call: Call) -> dict[str, str]:
    """Whether this server can do its work: its stores answer, and it knows who is revoked."""
    # Anyone may ask, so the reason, which can name a path or a host, is not given.
    try:
        await asyncio.to_thread(node.check_stores)
    except (HttpError, OSError):
        raise Unavailable("Not ready: a store does not answer.") from None
    try:
        await node.refresh()
    except HttpError:
        raise Unavailable("Not ready: it cannot learn who is revoked.") from None
    return {"status": "ready"}


async def _admit_scraper(node: Node, call: Call) -> None:
    token = call.headers.get(b"authorization", b"").decode("latin-1").partition(" ")[2]
    try:
        operator = tokens.signer(token.strip(), node.root, node.id, time.time())
    except Refused as error:
        node.refused(call.address, str(error))
        raise Unauthenticated(str(error)) from None
    await node.refresh()
    node.check_revoked(Caller(operator.role, operator.id, operator.name))


@CLOUD.route("GET", "/metrics", anyone=True, limit=0)
async def cloud_metrics(cloud: Cloud, call: Call) -> Any:
    """Prometheus metrics, for a bearer token from `tierfed prometheus`."""
    await _admit_scraper(cloud, call)
    gauges = federation_gauges(await lookout(cloud).scene())
    return Response(cloud.keep(Tally).exposition(gauges), media_type=CONTENT_TYPE)


@EDGE.route("GET", "/metrics", anyone=True, limit=0)
async def edge_metrics(edge: Edge, call: Call) -> Any:
    """Prometheus metrics, for a bearer token from `tierfed prometheus`."""
    await _admit_scraper(edge, call)
    gauges = [Gauge("edge_devices", "Devices with a session at this edge.", len(edge.present()))]
    return Response(edge.keep(Tally).exposition(gauges), media_type=CONTENT_TYPE)


@CLOUD.route("GET", "/v1/live", Role.OPERATOR, limit=0)
async def live(cloud: Cloud, call: Call) -> Scene:
    """All that the live page shows, of the current job or of `job`."""
    return await lookout(cloud).scene(call.query.get("job") or None)
