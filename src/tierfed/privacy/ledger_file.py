"""The SQLite file behind a privacy ledger: its tables, and transactions that are on disk when they end."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tierfed.core.errors import InputError, TierfedError

_FORMAT = 1
_APPLICATION = int.from_bytes(b"tfpl")
_SCHEMA = (
    """CREATE TABLE spent (
        dataset TEXT, unit TEXT, job TEXT, noise REAL, rate REAL, device INTEGER, count INTEGER NOT NULL,
        PRIMARY KEY (dataset, unit, job, noise, rate, device)) WITHOUT ROWID""",
    "CREATE INDEX spent_by_job ON spent (job)",
    """CREATE TABLE holds (
        job TEXT, unit TEXT, dataset TEXT, owner TEXT, plan TEXT NOT NULL, epsilon REAL, delta REAL,
        PRIMARY KEY (job, unit, dataset, owner)) WITHOUT ROWID""",
    "CREATE INDEX holds_by_dataset ON holds (dataset, unit)",
    """CREATE TABLE budgets (
        dataset TEXT, unit TEXT, epsilon REAL NOT NULL, delta REAL NOT NULL,
        PRIMARY KEY (dataset, unit)) WITHOUT ROWID""",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {_FORMAT}",
)
# A file of this format may lack this table.
_PLACES = "CREATE TABLE IF NOT EXISTS places (path BLOB PRIMARY KEY, dataset TEXT NOT NULL) WITHOUT ROWID"


class LedgerFile:
    """With no `path` it is in memory."""

    def __init__(self, path: Path | None) -> None:
        self.path = path and path.resolve()
        self._mutex = threading.Lock()
        with self._explained():
            if self.path:
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                # Closing a file that SQLite has open elsewhere in this process would drop its locks.
                with suppress(FileExistsError):
                    self.path.touch(mode=0o600, exist_ok=False)
            self._db = sqlite3.connect(
                self.path or ":memory:", timeout=120, isolation_level=None, check_same_thread=False
            )
            # A rollback journal also works in a home folder on a network, which a write-ahead log does not.
            for setting in ("journal_mode = TRUNCATE", "synchronous = FULL", "fullfsync = ON"):
                self._db.execute(f"PRAGMA {setting}")
        with self._transaction():
            self._prepare()

    def _prepare(self) -> None:
        application, version, tables = self._db.execute(
            "SELECT *, (SELECT COUNT(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not tables:
            for statement in _SCHEMA:
                self._db.execute(statement)
        elif application != _APPLICATION:
            raise InputError(f"{self.path} is not a privacy ledger. Move it, or set TIERFED_HOME elsewhere.")
        elif version != _FORMAT:
            raise InputError(
                f"The privacy ledger {self.path} has the newer format {version}. Upgrade tierfed."
            )
        self._db.execute(_PLACES)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._mutex, self._explained(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise TierfedError(
                f"The privacy ledger {self.path} cannot be used ({error}), so nothing may be released. Check "
                "the disk and the file's permissions, or restore a copy. Deleting it forgets what was spent."
            ) from error


def charged_with(path: Path, noise: float) -> set[str]:
    """The data sets that have paid for a release with this noise, if the file can be read. It is not written."""
    address = f"{path.resolve().as_uri()}?mode=ro"
    with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as db:
        return {name for (name,) in db.execute("SELECT dataset FROM spent WHERE noise = ?", (noise,))}
    return set()
