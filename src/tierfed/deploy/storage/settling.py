"""Opens a server's stores, and refuses any but those that hold its state. It can also move that state there."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from tierfed.core.errors import InputError
from tierfed.deploy.net.errors import NotFound, Unavailable
from tierfed.deploy.net.routes import Extension
from tierfed.deploy.net.store import FACTS, Store, insert_once
from tierfed.deploy.storage.blobs import Vault
from tierfed.deploy.storage.urls import Space, Stores
from tierfed.deploy.trust.files import read_json, write_json

_VAULT = "vault"  # The fact that pairs a database with its blobs, which bear the same mark.
_AT_HOME = b"home"
_MOVE = "Add --move once, to move them there."


def _note(space: Space) -> Path | None:
    """A file that says that the database is not in the server's folder."""
    return space.home and space.home / f"{space.file}.elsewhere"


def _at_home(space: Space) -> bool:
    return (note := _note(space)) is not None and not note.exists()


def _leave_home(space: Space, store: Store) -> None:
    if (note := _note(space)) and not note.exists():
        write_json(note, database=store.name)


def open_store(
    stores: Stores,
    space: Space,
    extensions: Sequence[Extension[Any]],
    *,
    alone: bool = False,
    move: bool = False,
) -> Store:
    if stores.database is None and (note := _note(space)) and note.exists():
        where = read_json(note).get("database")
        raise InputError(
            f"This server keeps its records in {where}. Give --database, or set TIERFED_DATABASE."
        )
    old = space.home / space.file if space.home and stores.database else None
    if old and old.exists() and not move:
        raise InputError(f"This server's records are in {old}, and not in --database. {_MOVE}")
    with contextlib.ExitStack() as cleanup:
        store = cleanup.enter_context(contextlib.closing(stores.store(space, extensions, alone=alone)))
        if old and old.exists():
            _move_records(space, store, extensions)
            old.replace(f"{old}.moved")
        elif stores.database:
            _leave_home(space, store)
        cleanup.pop_all()
    return store


def _move_records(space: Space, target: Store, extensions: Sequence[Extension[Any]]) -> None:
    """The folder is given up first and the copy is one transaction, so after a crash the same command goes on."""
    if target.fact("moved") and not _at_home(space):
        return
    tables = [table for one in target.extensions for table in one.tables if not table.info.get("volatile")]
    if any(target.read(table.select().limit(1)) for table in tables):
        raise InputError(f"{target.name} already holds records of this server, so nothing was moved.")
    with contextlib.closing(Stores().store(space, extensions)) as source:
        _leave_home(space, target)
        with source.write() as old, target.write() as new:
            for table in tables:
                for rows in old.execute(table.select()).mappings().partitions(200):
                    new.execute(table.insert(), [dict(row) for row in rows])
                if (counted := table.autoincrement_column) is not None and new.dialect.name == "postgresql":
                    sequence = sa.func.pg_get_serial_sequence(f'{space.name}."{table.name}"', counted.name)
                    following = sa.func.greatest(sa.func.max(counted), 0) + 1
                    new.execute(sa.select(sa.func.setval(sequence, following, False)))
            target.set_fact("moved", b"yes")


def mark_of(vault: Vault, *, make: bool) -> bytes | None:
    """Also names what is wrong with a vault that does not work."""
    try:
        with contextlib.suppress(NotFound):
            return bytes(vault.own.read("mark"))
        return bytes(vault.own.read(vault.own.write("mark", os.urandom(16), replace=False))) if make else None
    except (Unavailable, NotFound, OSError) as error:
        reason = error.strerror if isinstance(error, OSError) else vault.trouble or "the bucket is absent"
        raise InputError(f"Cannot use {vault.name}: {reason}. Check --blobs and its credentials.") from None


def check(store: Store, vault: Vault) -> None:
    if store.fact(_VAULT) != _AT_HOME and not vault.own.has("mark"):
        raise Unavailable("The server's blobs are gone.")


def open_vault(stores: Stores, space: Space, store: Store, *, move: bool = False) -> Vault:
    vault, paired = stores.vault(space), store.fact(_VAULT)
    local = paired in (None, _AT_HOME) and space.home is not None
    mark = _AT_HOME if stores.blobs is None else mark_of(vault, make=local or paired is None)
    if mark and mark != paired and local and stores.blobs:
        home = Stores().vault(space)
        stock = home.stock()
        whole = [(job, item.name) for job, items in stock.items() for item in items if item.whole]
        if whole and not move:
            raise InputError(f"This server's blobs are in {home.name}, and not in --blobs. {_MOVE}")
        for job, name in whole:
            vault.blobs(job).write(name, home.blobs(job).read(name))
        store.set_fact(_VAULT, paired := mark)
        for job, items in stock.items():
            home.drop(job, items)
    elif mark and paired is None:
        with store.write() as db:
            db.execute(insert_once(FACTS), {"key": _VAULT, "value": mark})
        paired = store.fact(_VAULT)
    if mark != paired:
        raise InputError(
            f"{vault.name} does not hold the blobs that go with {store.name}. Give the same --blobs as before."
        )
    return vault
