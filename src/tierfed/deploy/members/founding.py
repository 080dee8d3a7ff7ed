"""Makes a federation's folder: `cloud/` with the root key, and `operator/`, which can be copied elsewhere."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from tierfed.core.errors import InputError
from tierfed.deploy.members.registry import MEMBERS, TABLES, Registry, check_founded
from tierfed.deploy.net.listening import LOOPBACK
from tierfed.deploy.net.store import Store, upsert
from tierfed.deploy.storage.settling import mark_of, open_store, open_vault
from tierfed.deploy.storage.urls import Space, Stores
from tierfed.deploy.trust.files import own_key, read_key, write_json
from tierfed.deploy.trust.keyring import IDENTITY, KEY, ROOT_KEY, Keyring
from tierfed.protocol.clusters import https
from tierfed.protocol.credentials import CLOUD, Role

CLOUD_PORT = 8443
LISTENING = "listening.json"


def cloud_folder(federation: str | os.PathLike[str]) -> Path:
    folder = Path(federation, "cloud")
    if not (folder / IDENTITY).exists():
        raise InputError(f"{federation} holds no cloud. Make one with `tierfed init`, or give --federation.")
    return folder


def _space(folder: Path) -> Space:
    return Space(read_key(folder / ROOT_KEY).public_key().public_bytes_raw(), None, folder)


@contextlib.contextmanager
def registry_at(
    folder: Path, stores: Stores | None = None, *, new: bool = False
) -> Iterator[tuple[Registry, Store]]:
    """The cloud's registry, opened by another process on the cloud's machine."""
    with contextlib.closing(open_store(stores or Stores(), _space(folder), [TABLES])) as store:
        if not new:
            check_founded(store)
        yield Registry(read_key(folder / ROOT_KEY), store), store


def _appoint(registry: Registry, store: Store, folder: Path, id: int, role: Role, address: str) -> None:
    key = own_key(folder / KEY).public_key().public_bytes_raw()
    with store.write() as db:
        db.execute(upsert(MEMBERS), {"id": id, "role": role, "name": role, "key": key})
        papers = registry.certify(id, role, role.value, key, time.time())
    Keyring.create(folder, registry.root_key.public_key().public_bytes_raw(), address, papers)


def init(
    federation: str | os.PathLike[str], address: str | None = None, stores: Stores | None = None
) -> None:
    """Without `address`, codes carry the address at which the cloud last listened."""
    folder = Path(federation, "cloud")
    given = None if address is None else https(address)
    if (folder / IDENTITY).exists() or (
        Path(federation, "operator", IDENTITY).exists() and not folder.exists()
    ):
        raise InputError(
            f"{federation} already holds a federation, whose keys would be lost. Name a new folder."
        )
    own_key(folder / ROOT_KEY)
    write_json(folder / LISTENING, address=given)
    address = given or https(f"{LOOPBACK}:{CLOUD_PORT}")
    if stores and stores.blobs:  # First, so that a wrong URL leaves no database behind.
        mark_of(stores.vault(_space(folder)), make=True)
    with registry_at(folder, stores, new=True) as (registry, store):
        if stores and stores.blobs:
            open_vault(stores, _space(folder), store)
        _appoint(registry, store, Path(federation, "operator"), CLOUD + 1, Role.OPERATOR, address)
        _appoint(registry, store, folder, CLOUD, Role.CLOUD, address)  # Last, as it marks the work done.


def replace_operator(federation: str | os.PathLike[str], stores: Stores | None = None) -> None:
    """Revoke the operator's key and make another, for when a copy of it was lost or stolen."""
    folder, operator = cloud_folder(federation), Path(federation, "operator")
    with registry_at(folder, stores) as (registry, store):
        old = store.read(sa.select(MEMBERS.c.id).where(MEMBERS.c.role == Role.OPERATOR))
        registry.strike([id for (id,) in old], Role.OPERATOR, "the holder of the root key")
        (operator / KEY).unlink(missing_ok=True)
        with store.write() as db:
            id = db.execute(sa.select(sa.func.max(MEMBERS.c.id))).scalar_one() + 1
            _appoint(registry, store, operator, id, Role.OPERATOR, Keyring(folder).cloud)
