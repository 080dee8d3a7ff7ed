"""Routes that show what a server made of a request, and requests put together by hand."""

import asyncio
import contextlib
import http.client
import json
import socket
import time
from urllib.parse import urlsplit

import sqlalchemy as sa

from tierfed.deploy.net.routes import Extension
from tierfed.deploy.trust.tls import client_context, server_name
from tierfed.protocol.credentials import Role

NOTES = sa.Table("notes", sa.MetaData(), sa.Column("body", sa.LargeBinary))
EDGE = Extension("probes", tables=[NOTES])
CLOUD = Extension("probes")


@EDGE.route("POST", "/notes", Role.DEVICE)
async def note(edge, call):
    """Keep a note."""
    with edge.store.write() as db:
        db.execute(NOTES.insert(), {"body": call.body})


@EDGE.route("GET", "/notes", Role.DEVICE)
async def notes(edge, call):
    return [len(body) for (body,) in edge.store.read(NOTES.select())]


@EDGE.route("POST", "/at/{edge:int}", Role.DEVICE, forwarded=True)
async def at(edge, call):
    if call.params["edge"] != edge.id:
        peer = await edge.peer(call.params["edge"])
        return await peer.request(call.method, call.target, call.body, on_behalf=call.caller)
    return {
        "edge": edge.id,
        "id": call.caller.id,
        "via": call.caller.via,
        "size": len(call.body),
        **call.query,
    }


@EDGE.route("GET", "/credentials/{id:int}", Role.DEVICE)
async def credential(edge, call):
    return (await edge.credentials([call.params["id"]])).get(call.params["id"])


@EDGE.route("GET", "/up", Role.DEVICE)
async def up(edge, call):
    edge.audit("isolated", call.caller.name, "for a test")
    return await edge.cloud.request("GET", "/locations")


@EDGE.route("GET", "/poll", Role.DEVICE)
async def poll(edge, call):
    edge.keep(_waiting).append(future := asyncio.get_running_loop().create_future())
    return await future


@EDGE.route("POST", "/wake/{count:int}", Role.DEVICE)
async def wake(edge, call):
    while len(edge.keep(_waiting)) < call.params["count"]:
        await asyncio.sleep(0.01)
    while call.body and edge.keep(_waiting):
        edge.keep(_waiting).pop().set_result(call.body)


def _waiting(edge):
    return []


@CLOUD.route("GET", "/locations", Role.EDGE, Role.OPERATOR)
async def locations(cloud, call):
    return cloud.locations()


def connect(client, root):
    url = urlsplit(client.address)
    plain = socket.create_connection((url.hostname, url.port), timeout=30)
    return client_context(root.public_bytes_raw()).wrap_socket(
        plain, server_hostname=server_name(client.recipient)
    )


def head(method, target, headers):
    lines = [
        f"{method} {target} HTTP/1.1",
        "host: test",
        *(f"{name}: {text}" for name, text in headers.items()),
    ]
    return "\r\n".join([*lines, "", ""]).encode()


def send(client, root, method, target, headers, body=b""):
    """The error's code, or the status if there is none."""
    with connect(client, root) as connection:
        connection.sendall(head(method, target, {"content-length": len(body), **headers}) + body)
        with contextlib.closing(http.client.HTTPResponse(connection)) as reply:
            reply.begin()
            return 200 if reply.status == 200 else json.loads(reply.read())["error"]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result
