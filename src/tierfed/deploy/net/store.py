"""A server's database. Use it from the event loop's thread, and never await inside a transaction."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from tierfed.core.errors import InputError
from tierfed.deploy.net.errors import DiskFull, Unavailable
from tierfed.deploy.net.routes import Extension
from tierfed.deploy.trust.files import damaged

_VERSIONS = sa.Table(
    "versions",
    sa.MetaData(),
    sa.Column("extension", sa.Text, primary_key=True),
    sa.Column("version", sa.Integer, nullable=False),
)


def upsert(table: sa.Table) -> sa.Insert:
    """An insert that replaces the row with the same primary key."""
    insert = sqlite.insert(table)
    others = {column.name: insert.excluded[column.name] for column in table.c if not column.primary_key}
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=others)


def insert_once(table: sa.Table) -> sa.Insert:
    """An insert that leaves an existing row as it is, and then has a `rowcount` of 0."""
    return sqlite.insert(table).on_conflict_do_nothing()


class Store:
    def __init__(self, path: Path, extensions: Iterable[Extension[Any]]) -> None:
        self.path = path
        if not path.exists():  # Closing a file drops every lock that this process has on it.
            path.touch(mode=0o600)
        engine = sa.create_engine(
            "sqlite://",
            creator=lambda: sqlite3.connect(path, timeout=5, isolation_level=None, check_same_thread=False),
            poolclass=sa.NullPool,
            hide_parameters=True,
        )
        self._writing, self._flushing = False, True
        with self._translated():
            self._db = engine.connect()
            driver = self._db.connection.driver_connection
            assert isinstance(driver, sqlite3.Connection)
            self._driver = driver
            driver.execute("PRAGMA journal_mode = WAL")
            driver.execute("PRAGMA synchronous = FULL")
        with self.write() as db:
            _VERSIONS.create(db, checkfirst=True)
            for extension in extensions:
                self._migrate(db, extension)

    def _migrate(self, db: sa.Connection, extension: Extension[Any]) -> None:
        current = 1 + len(extension.migrations)
        stored = db.scalar(sa.select(_VERSIONS.c.version).where(_VERSIONS.c.extension == extension.name))
        if stored is not None and stored > current:
            raise InputError(f"{self.path} was written by a newer release. Upgrade tierfed.")
        for migration in extension.migrations[(stored or current) - 1 :]:
            migration(db)
        for table in extension.tables:
            table.create(db, checkfirst=True)
        if stored != current:
            db.execute(upsert(_VERSIONS), {"extension": extension.name, "version": current})

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.DatabaseError, sqlite3.DatabaseError) as error:
            code = getattr(getattr(error, "orig", error), "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise DiskFull(
                    "The server's disk is full or failing. Free some space, and work goes on."
                ) from error
            if code == sqlite3.SQLITE_BUSY:
                raise Unavailable("Another process holds the server's database.") from error
            if code in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
                raise Unavailable(str(damaged(self.path))) from error
            raise

    @contextmanager
    def write(self, *, flush: bool = True) -> Iterator[sa.Connection]:
        """A transaction, committed when the block ends. One inside another is part of the outer one.

        Without `flush` a commit survives the death of the process, but perhaps not a power cut.
        """
        if self._writing:
            yield self._db
            return
        with self._translated():
            if flush != self._flushing:
                self._driver.execute(f"PRAGMA synchronous = {'FULL' if flush else 'NORMAL'}")
                self._flushing = flush
            self._driver.execute("BEGIN IMMEDIATE")
            self._writing = True
            try:
                yield self._db
                self._driver.commit()
            except BaseException:
                self._driver.rollback()
                raise
            finally:
                self._writing = False

    def read(self, query: sa.Executable, parameters: dict[str, Any] | None = None) -> list[Any]:
        with self._translated():
            return list(self._db.execute(query, parameters))

    def close(self) -> None:
        self._db.close()
