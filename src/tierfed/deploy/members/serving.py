"""Puts a cloud or an edge together: `cloud_server(folder, extensions=[...]).run()`."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from tierfed.core.errors import InputError
from tierfed.deploy.members import cloud as clouds
from tierfed.deploy.members import edge as edges
from tierfed.deploy.members.cloud import Cloud
from tierfed.deploy.members.edge import Edge
from tierfed.deploy.members.enrolment import enrol, home_of, occupy
from tierfed.deploy.members.founding import CLOUD_PORT, LISTENING, cloud_folder
from tierfed.deploy.members.registry import DATABASE, TABLES
from tierfed.deploy.net.app import App
from tierfed.deploy.net.gate import Gate
from tierfed.deploy.net.listening import LOOPBACK, address_of, listen
from tierfed.deploy.net.routes import Extension
from tierfed.deploy.net.server import Server
from tierfed.deploy.net.store import Store
from tierfed.deploy.storage.sqlite import Sqlite
from tierfed.deploy.trust.files import read_json, write_json
from tierfed.deploy.trust.keyring import IDENTITY, Keyring
from tierfed.protocol.clusters import Position, https, rough
from tierfed.protocol.credentials import Role
from tierfed.protocol.signing import Replays

EDGE_PORT = 8444


def _listen(
    folder: Path, host: str, port: int | None, address: str | None, usual: int
) -> tuple[socket.socket, str]:
    """A server comes back where it was, even from port 0, since members have stored its address."""
    stored = read_json(folder / LISTENING)
    address = stored.get("address") if address is None else https(address)
    if port is None:
        last = stored.get("port") if address == stored.get("address") else None
        port = last or (address and urlsplit(address).port) or usual
    try:
        listener = listen(host, port or stored.get("port", 0))
    except InputError:
        if port:
            raise
        listener = listen(host, 0)
    if (address, port := listener.getsockname()[1]) != (stored.get("address"), stored.get("port")):
        write_json(folder / LISTENING, address=address, port=port)
    return listener, address or address_of(host, listener)


def _server(
    keyring: Keyring,
    listener: socket.socket,
    address: str,
    position: Position | None,
    edge_extensions: Sequence[Extension[Edge]],
    cloud_extensions: Sequence[Extension[Cloud]],
    cleanup: contextlib.ExitStack,
) -> Server:
    def store(name: str, extensions: Sequence[Extension[Cloud] | Extension[Edge]]) -> Store:
        return cleanup.enter_context(
            contextlib.closing(Store(Sqlite(keyring.folder / name), extensions, alone=True))
        )

    replays, cloud = Replays(), None
    app = App(Gate(keyring, replays))
    if keyring.role is Role.CLOUD:
        cloud_extensions = [TABLES, clouds.ROUTES, *cloud_extensions]
        cloud = Cloud(keyring, store(DATABASE, cloud_extensions), address)
        app.mount(cloud, cloud_extensions)
    edge_extensions = [edges.ROUTES, *edge_extensions]
    edge = Edge(keyring, store("edge.sqlite", edge_extensions), address, position, app, replays, cloud)
    app.mount(edge, edge_extensions)

    def on_handshake() -> None:
        if cloud:
            cloud.renew()
        elif keyring.credential.due(time.time()):
            edge.start_report()

    tls = keyring.server_context(on_handshake)
    held = cleanup.pop_all()

    @contextlib.asynccontextmanager
    async def life() -> AsyncIterator[None]:
        with held:
            try:
                await asyncio.wait([edge.start_report()], timeout=2)  # So that devices are sent here.
                yield
            finally:
                await edge.close()

    return Server(app, listener, address, tls, life, keyring)


def cloud_server(
    federation: str | os.PathLike[str],
    host: str = LOOPBACK,
    port: int | None = None,
    *,
    address: str | None = None,
    extensions: Sequence[Extension[Cloud]] = (),
    edge_extensions: Sequence[Extension[Edge]] = (),
) -> Server:
    """The cloud, with its own edge on the same port."""
    folder = cloud_folder(federation)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(occupy(folder).release)
        listener, address = _listen(folder, host, port, address, CLOUD_PORT)
        cleanup.enter_context(listener)
        keyring = Keyring(folder)
        keyring.redirect(address)
        if (operator := Path(federation, "operator", IDENTITY)).exists():
            Keyring(operator.parent).redirect(address)
        return _server(keyring, listener, address, None, edge_extensions, extensions, cleanup)


def edge_server(
    home: str | os.PathLike[str] | None,
    code: str | None,
    host: str = LOOPBACK,
    port: int | None = None,
    *,
    address: str | None = None,
    position: str | Sequence[float] | None = None,
    extensions: Sequence[Extension[Edge]] = (),
) -> Server:
    folder, place = home_of(home, code), None if position is None else rough(position)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(occupy(folder).release)
        keyring = enrol(folder, code, Role.EDGE)
        listener, address = _listen(folder, host, port, address, EDGE_PORT)
        cleanup.enter_context(listener)
        return _server(keyring, listener, address, place, extensions, (), cleanup)
