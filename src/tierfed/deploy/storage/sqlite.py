"""SQLite, in a file of the server's folder. Every write locks the whole file, whatever lock it names."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from tierfed.deploy.net.errors import DiskFull, Unavailable
from tierfed.deploy.trust.files import damaged

_WAIT = 5


class Sqlite:
    def __init__(self, path: Path) -> None:
        self.name, self._path, self._flushing = str(path), path, True
        if not path.exists():  # Closing a file drops every lock that this process has on it.
            path.touch(mode=0o600)
        with self.translated():
            self._driver = sqlite3.connect(path, timeout=_WAIT, isolation_level=None, check_same_thread=False)
            self._use_log()
            self._driver.execute("PRAGMA synchronous = FULL")
            self.db = sa.create_engine(
                "sqlite://", creator=lambda: self._driver, poolclass=sa.NullPool, hide_parameters=True
            ).connect()

    def _use_log(self) -> None:
        """SQLite does not wait for this lock itself, and processes may make the file together."""
        until = time.monotonic() + _WAIT
        while True:
            try:
                self._driver.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > until:
                    raise
                time.sleep(0.01)

    @contextlib.contextmanager
    def translated(self) -> Iterator[None]:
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
                raise Unavailable(str(damaged(self._path))) from error
            raise

    def query(self, query: sa.Executable, parameters: dict[str, Any] | None) -> list[Any]:
        return list(self.db.execute(query, parameters))

    def prepare(self) -> None:
        pass

    def begin(self, *, flush: bool, lock: str | None) -> None:
        if flush != self._flushing:
            self._driver.execute(f"PRAGMA synchronous = {'FULL' if flush else 'NORMAL'}")
            self._flushing = flush
        self._driver.execute("BEGIN IMMEDIATE")

    def lock(self, key: str) -> None:
        pass

    def commit(self) -> None:
        self._driver.commit()

    def rollback(self) -> None:
        self._driver.rollback()

    def close(self) -> None:
        self.db.close()
