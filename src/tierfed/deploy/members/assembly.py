"""Puts a cloud or an edge together on its stores. It needs no socket, so servers and functions share it."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from tierfed.core.errors import InputError
from tierfed.deploy.members import cloud as clouds
from tierfed.deploy.members import edge as edges
from tierfed.deploy.members.cloud import Cloud
from tierfed.deploy.members.edge import Edge
from tierfed.deploy.members.registry import TABLES, check_founded
from tierfed.deploy.members.replays import SharedReplays
from tierfed.deploy.net.app import App
from tierfed.deploy.net.gate import Gate
from tierfed.deploy.net.routes import Extension
from tierfed.deploy.storage.settling import open_store, open_vault
from tierfed.deploy.storage.urls import Space, Stores
from tierfed.deploy.trust.keyring import Keyring
from tierfed.deploy.trust.secret import SecretKeyring
from tierfed.protocol.clusters import Position
from tierfed.protocol.credentials import Role
from tierfed.protocol.signing import Replays


class Parts(NamedTuple):
    app: App
    edge: Edge
    cloud: Cloud | None

    async def close(self) -> None:
        await self.edge.close()
        for node in filter(None, (self.edge, self.cloud)):
            node.store.close()


def assemble(
    keyring: Keyring,
    stores: Stores,
    address: str,
    position: Position | None = None,
    *,
    extensions: Sequence[Extension[Cloud]] = (),
    edge_extensions: Sequence[Extension[Edge]] = (),
    alone: bool = False,
    move: bool = False,
) -> Parts:
    """The cloud with its own edge, or an edge, by the role in `keyring`.

    `alone` promises that no other process serves from these stores. `move` brings the folder's state to them.
    """
    if keyring.role not in (Role.CLOUD, Role.EDGE):
        raise InputError(f"These are the keys of the {keyring.role} {keyring.name!r}, and not of a server.")
    root, cloud = keyring.root.public_bytes_raw(), None
    extensions, edge_extensions = [TABLES, clouds.ROUTES, *extensions], [edges.ROUTES, *edge_extensions]
    with contextlib.ExitStack() as cleanup:

        def settle(edge: int | None, tables: Sequence[Extension[Any]]) -> tuple[Any, Any]:
            space = Space(root, edge, keyring.home)
            store = open_store(stores, space, tables, alone=alone, move=move)
            cleanup.callback(store.close)
            if edge is None:
                check_founded(store)
            return store, open_vault(stores, space, store, move=move)

        if keyring.role is Role.CLOUD:
            cloud = Cloud(keyring, *settle(None, extensions), address)
        store, vault = settle(keyring.id, edge_extensions)
        if isinstance(keyring, SecretKeyring):
            keyring.attach(store.fact("papers"), partial(store.set_fact, "papers"))
        replays = Replays() if alone else SharedReplays(store, keyring.key)
        app = App(Gate(keyring, replays))
        if cloud:
            cloud.renew()
            app.mount(cloud, extensions)
        edge = Edge(keyring, store, vault, address, position, app, replays, cloud)
        app.mount(edge, edge_extensions)
        cleanup.pop_all()
    return Parts(app, edge, cloud)
