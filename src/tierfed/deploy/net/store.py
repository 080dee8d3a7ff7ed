"""A server's database, which behaves the same on SQLite and on PostgreSQL. Never await inside a transaction."""

import contextlib
import os
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import sqlalchemy as sa

from tierfed.core.errors import InputError
from tierfed.deploy.net.errors import Unavailable
from tierfed.deploy.net.routes import Extension
from tierfed.deploy.storage.statements import insert_once, upsert

__all__ = ["Lease", "Store", "insert_once", "upsert"]

_META = sa.MetaData()
_VERSIONS = sa.Table(
    "versions",
    _META,
    sa.Column("extension", sa.Text, primary_key=True),
    sa.Column("version", sa.Integer, nullable=False),
)
_LEASES = sa.Table(
    "leases",
    _META,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("holder", sa.LargeBinary, nullable=False),
    sa.Column("expires", sa.Float, nullable=False),
)
FACTS = sa.Table(
    "facts",
    _META,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("value", sa.LargeBinary, nullable=False),
)
_OWN: Extension[Any] = Extension("store", tables=[_LEASES, FACTS])
_L, _KEY = _LEASES.c, sa.bindparam("name", type_=sa.Text)
_MINE = (_L.key == _KEY, _L.holder == sa.bindparam("token"))
_MAKE, _EXPIRY = insert_once(_LEASES), sa.select(_L.expires).where(_L.key == _KEY)
_SWAP = _LEASES.update().where(_L.key == _KEY, _L.expires == sa.bindparam("old"))
_HOLD, _RELEASE = _LEASES.update().where(*_MINE), _LEASES.delete().where(*_MINE)
_FACT, _SET_FACT = sa.select(FACTS.c.value).where(FACTS.c.key == _KEY), upsert(FACTS)


class Database(Protocol):
    """One connection, and what differs between the engines."""

    name: str  # For messages, so it holds no credentials.
    db: sa.Connection

    def translated(self) -> contextlib.AbstractContextManager[None]:
        """Turns the driver's errors into ones that clients retry."""

    def query(self, query: sa.Executable, parameters: dict[str, Any] | None) -> list[Any]:
        """One statement outside a transaction. It runs again if its connection is found dead."""

    def prepare(self) -> None:
        """Make the place for the tables, inside a transaction."""

    def begin(self, *, flush: bool, lock: str | None) -> None: ...
    def lock(self, key: str) -> None: ...
    def commit(self) -> None: ...
    def rollback(self) -> None: ...
    def close(self) -> None: ...


class Store:
    """Threads may share one. `alone` says that no other process serves from it, so memory may mirror it."""

    def __init__(self, database: Database, extensions: Iterable[Extension[Any]], *, alone: bool = False):
        self._database, self.name, self.alone = database, database.name, alone
        self._turn = threading.RLock()
        self._held: set[str | None] = set()
        self.extensions = [_OWN, *extensions]
        try:
            self._migrate()
        except BaseException:
            self.close()
            raise

    def _migrate(self) -> None:
        """All in one transaction under the store's lock, so replicas may start together and die at any time."""
        with contextlib.suppress(Unavailable, sa.exc.OperationalError):  # It may have no tables yet.
            stored = dict(self.read(_VERSIONS.select()))
            if all(stored.get(one.name) == 1 + len(one.migrations) for one in self.extensions):
                return
        with self.write() as db:
            self._database.prepare()
            _VERSIONS.create(db, checkfirst=True)
            stored = dict(self.read(_VERSIONS.select()))
            for extension in self.extensions:
                current = 1 + len(extension.migrations)
                if (version := stored.get(extension.name, current)) > current:
                    raise InputError(f"{self.name} was written by a newer release. Upgrade tierfed.")
                for migration in extension.migrations[version - 1 :]:
                    migration(db)
                for table in extension.tables:
                    table.create(db, checkfirst=True)
                db.execute(upsert(_VERSIONS), {"extension": extension.name, "version": current})

    @contextlib.contextmanager
    def write(self, *, flush: bool = True, lock: str | None = "") -> Iterator[sa.Connection]:
        """A transaction, committed when the block ends. One inside another is part of the outer one.

        Transactions with the same `lock` run one at a time, across all processes, and each sees all that the
        last one wrote. None takes no lock. Without `flush` a commit survives the death of the process, but
        perhaps not a power cut.
        """
        database = self._database
        with self._turn, database.translated():
            if self._held:
                if lock is not None and lock not in self._held:
                    database.lock(lock)
                    self._held.add(lock)
                yield database.db
                return
            self._held = {lock}
            try:
                database.begin(flush=flush, lock=lock)
                yield database.db
                database.commit()
            except BaseException:
                database.rollback()
                raise
            finally:
                self._held = set()

    def read(self, query: sa.Executable, parameters: dict[str, Any] | None = None) -> list[Any]:
        with self._turn, self._database.translated():
            if self._held:
                return list(self._database.db.execute(query, parameters))
            return self._database.query(query, parameters)

    def fact(self, key: str) -> bytes | None:
        """A small value that needs no table of its own."""
        rows = self.read(_FACT, {"name": key})
        return rows[0].value if rows else None

    def set_fact(self, key: str, value: bytes, *, flush: bool = True) -> None:
        with self.write(flush=flush, lock=None) as db:
            db.execute(_SET_FACT, {"key": key, "value": value})

    def _claim(self, key: str, seconds: float, burst: int, holder: bytes) -> bool:
        now, rows = time.time(), self.read(_EXPIRY, {"name": key})
        # One that ends implausibly late was taken by a clock that has since been set back.
        old = rows[0].expires if rows and rows[0].expires < now + seconds * burst + 3600 else now
        if old > now + seconds * (burst - 1):
            return False
        row = {"holder": holder, "expires": max(old, now) + seconds}
        with self.write(flush=False, lock=None) as db:
            if rows:
                return bool(db.execute(_SWAP, row | {"name": key, "old": rows[0].expires}).rowcount)
            return bool(db.execute(_MAKE, row | {"key": key}).rowcount)

    def due(self, key: str, seconds: float, burst: int = 1) -> bool:
        """True once in so many seconds, whichever process asks, after a first `burst`."""
        return self._claim(key, seconds, burst, b"")

    def lease(self, key: str, seconds: float) -> "Lease | None":
        """Sole right to `key` for at most so long, or None while another has it. It may span awaits."""
        token = os.urandom(16)
        return Lease(self, key, token, seconds) if self._claim(key, seconds, 1, token) else None

    def close(self) -> None:
        with self._turn:
            self._database.close()


class Lease:
    """It lapses by itself, so a killed or frozen holder blocks nobody for long. `with` releases it."""

    def __init__(self, store: Store, key: str, token: bytes, seconds: float) -> None:
        self._store, self._seconds, self._mine = store, seconds, {"name": key, "token": token}

    def hold(self) -> None:
        """Extend it, or raise if another has taken it. In a transaction, nobody can take it before the commit."""
        with self._store.write(flush=False, lock=None) as db:
            if not db.execute(_HOLD, self._mine | {"expires": time.time() + self._seconds}).rowcount:
                raise Unavailable("Another instance has taken over this work.")

    def release(self) -> None:
        with contextlib.suppress(Unavailable), self._store.write(flush=False, lock=None) as db:
            db.execute(_RELEASE, self._mine)

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
