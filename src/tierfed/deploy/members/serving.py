"""Puts a cloud or an edge together: `cloud_server(folder, extensions=[...]).run()`."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tierfed.core.errors import InputError
from tierfed.deploy.members.assembly import assemble
from tierfed.deploy.members.cloud import Cloud
from tierfed.deploy.members.edge import Edge
from tierfed.deploy.members.enrolment import enrol, home_of, occupy
from tierfed.deploy.members.founding import CLOUD_PORT, LISTENING, cloud_folder
from tierfed.deploy.net.listening import LOOPBACK, address_of, listen
from tierfed.deploy.net.routes import Extension
from tierfed.deploy.net.server import Server
from tierfed.deploy.storage.urls import Stores
from tierfed.deploy.trust.files import read_json, write_json
from tierfed.deploy.trust.keyring import IDENTITY, Keyring
from tierfed.deploy.trust.secret import read_keys
from tierfed.protocol.clusters import https, rough
from tierfed.protocol.credentials import Role

Keys = Keyring | str | os.PathLike[str]
EDGE_PORT = 8444


def _listen(
    folder: Path | None, host: str, port: int | None, address: str | None, usual: int
) -> tuple[socket.socket, str]:
    """A server comes back where it was, even from port 0, since members have stored its address."""
    stored = read_json(folder / LISTENING) if folder else {}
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
    port = listener.getsockname()[1]
    if folder and (address, port) != (stored.get("address"), stored.get("port")):
        write_json(folder / LISTENING, address=address, port=port)
    return listener, address or address_of(host, listener)


def _given(keys: Keys, role: Role) -> Keyring:
    keyring = keys if isinstance(keys, Keyring) else read_keys(keys)
    if keyring.role is not role:
        raise InputError(f"These keys are for `tierfed {keyring.role}`, and not for `tierfed {role}`.")
    return keyring


def _server(
    keyring: Keyring,
    listener: socket.socket,
    address: str,
    stores: Stores,
    cleanup: contextlib.ExitStack,
    **options: Any,
) -> Server:
    # A database in the server's folder is its alone, since it holds the folder's lock.
    parts = assemble(keyring, stores, address, alone=stores.database is None, **options)

    def on_handshake() -> None:
        if parts.cloud:
            parts.cloud.renew()
        elif keyring.credential.due(time.time()):
            parts.edge.start_report()

    # At a web address the platform ends TLS, and members check each reply's signature.
    tls: Any = keyring.server_context(on_handshake) if address.startswith("https://") else None
    held = cleanup.pop_all()

    @contextlib.asynccontextmanager
    async def life() -> AsyncIterator[None]:
        with held:
            try:
                await asyncio.wait([parts.edge.start_report()], timeout=2)  # So that devices are sent here.
                yield
            finally:
                await parts.close()

    return Server(parts.app, listener, address, tls, life, keyring)


def cloud_server(
    federation: str | os.PathLike[str],
    host: str = LOOPBACK,
    port: int | None = None,
    *,
    address: str | None = None,
    database: str | None = None,
    blobs: str | None = None,
    keys: Keys | None = None,
    move: bool = False,
    extensions: Sequence[Extension[Cloud]] = (),
    edge_extensions: Sequence[Extension[Edge]] = (),
) -> Server:
    """The cloud, with its own edge on the same port. With `keys` it uses no folder, and may have replicas."""
    stores = Stores(database, blobs)
    with contextlib.ExitStack() as cleanup:
        if keys is None:
            cleanup.callback(occupy(folder := cloud_folder(federation)).release)
            keyring = Keyring(folder)
        else:
            keyring = _given(keys, Role.CLOUD)
            address = address or keyring.cloud
        listener, address = _listen(keyring.home, host, port, address, CLOUD_PORT)
        cleanup.enter_context(listener)
        keyring.redirect(address)
        if keys is None and (operator := Path(federation, "operator", IDENTITY)).exists():
            Keyring(operator.parent).redirect(address)
        routes = {"extensions": extensions, "edge_extensions": edge_extensions}
        return _server(keyring, listener, address, stores, cleanup, move=move, **routes)


def edge_server(
    home: str | os.PathLike[str] | None,
    code: str | None,
    host: str = LOOPBACK,
    port: int | None = None,
    *,
    address: str | None = None,
    position: str | Sequence[float] | None = None,
    database: str | None = None,
    blobs: str | None = None,
    keys: Keys | None = None,
    move: bool = False,
    extensions: Sequence[Extension[Edge]] = (),
) -> Server:
    stores, place = Stores(database, blobs), None if position is None else rough(position)
    with contextlib.ExitStack() as cleanup:
        if keys is None:
            cleanup.callback(occupy(folder := home_of(home, code)).release)
            keyring = enrol(folder, code, Role.EDGE)
        else:
            keyring = _given(keys, Role.EDGE)
            if home or code:
                raise InputError("An edge with --keys or TIERFED_KEYS takes no code and no --home.")
            if address is None:
                raise InputError("Give --address: the one at which devices reach every replica of this edge.")
        listener, address = _listen(keyring.home, host, port, address, EDGE_PORT)
        cleanup.enter_context(listener)
        return _server(
            keyring, listener, address, stores, cleanup, position=place, move=move, edge_extensions=extensions
        )
