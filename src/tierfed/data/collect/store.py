"""A collector's store: one SQLite file of readings, which is opened to read or to write.

Readings are kept as they came, under their time and channel, so a repeat changes nothing and a late one still
finds its place. Rows are made from them on reading. Only when space runs short are the oldest folded into rows.
"""

import json
import secrets
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np

from tierfed.core.arrays import Array
from tierfed.core.errors import InputError, TierfedError, nearest
from tierfed.data.collect.aligning import cells, typed
from tierfed.data.collect.readings import TIME, Reading, Value, key_of
from tierfed.data.collect.settings import SECOND, Layout

FORMAT = 1
NEVER = 2**62
_MARK = b"tfrs"
_FIXED = ("every", "summaries", "block")  # Changing these would mix up rows, or train on held-out ones.
_SCHEMA = (
    "CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    # `carried` is the last reading among those that are gone, which may still hold in later rows.
    """CREATE TABLE channels (
        id INTEGER PRIMARY KEY, machine TEXT, name TEXT, numbers INTEGER DEFAULT 0, texts INTEGER DEFAULT 0,
        newest INTEGER DEFAULT 0, carried_time INTEGER, carried, UNIQUE (machine, name))""",
    "CREATE TABLE readings (time INTEGER, channel INTEGER, value, PRIMARY KEY (time, channel)) WITHOUT ROWID",
    "CREATE TABLE folded (stop INTEGER PRIMARY KEY, rows BLOB NOT NULL)",
    "CREATE TABLE labels (last INTEGER, first INTEGER, machine TEXT, label TEXT, UNIQUE (last, first, machine))",
    "CREATE TABLE counts (name TEXT PRIMARY KEY, count INTEGER NOT NULL)",
    "CREATE TABLE receipts (source TEXT, packet INTEGER, digest BLOB)",
    f"PRAGMA application_id = {int.from_bytes(_MARK)}",
    f"PRAGMA user_version = {FORMAT}",
)

Carried: TypeAlias = dict[int, tuple[int, Value]]
Rows: TypeAlias = dict[str, dict[str, Array]]  # Each machine's columns, `time` among them.


def is_store(path: Path) -> bool:
    """Asks SQLite, since closing the file by any other means would drop this process's locks on it."""
    if not path.is_file():
        return False
    with suppress(sqlite3.Error):
        db = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&immutable=1", uri=True)
        try:
            db.execute("PRAGMA writable_schema = ON")  # Tolerates a file that is being written.
            return bool(db.execute("PRAGMA application_id").fetchone()[0] == int.from_bytes(_MARK))
        finally:
            db.close()
    return False


def identity_of(path: Path) -> str:
    """Drawn when the store was made, so that a privacy ledger knows it however its readings change."""
    with Store(path) as store:
        return store.identity


class Store:
    def __init__(self, path: Path, layout: Layout | None = None) -> None:
        """With `layout`, the store is made if need be."""
        self.path = path
        if layout is not None and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o600)
        if not (is_store(path) or (layout is not None and path.is_file() and not path.stat().st_size)):
            raise InputError(f"{path} is not a store of readings. Check the path.")
        with self._explained():
            self.db = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
            for setting in ("synchronous = FULL", "fullfsync = ON", f"journal_size_limit = {2**22}"):
                self.db.execute(f"PRAGMA {setting}")
        try:
            with self.transaction(write=layout is not None):
                self._prepare(layout)
                self.identity, self.layout = str(self.fact("identity")), Layout(**self.fact("layout"))
            if layout is not None:
                with self._explained():
                    self.db.execute("PRAGMA journal_mode = WAL")
        except BaseException:
            self.close()
            raise

    def _prepare(self, layout: Layout | None) -> None:
        if not (version := self.db.execute("PRAGMA user_version").fetchone()[0]):
            for statement in _SCHEMA:
                self.db.execute(statement)
            self.note("identity", secrets.token_hex(16))
        elif version != FORMAT:
            raise InputError(
                f"{self.path} has format {version}, and this release reads {FORMAT}. Upgrade tierfed."
            )
        if layout is None:
            return
        if names := {key_of(name) for (name,) in self.db.execute("SELECT DISTINCT name FROM channels")}:
            old = Layout(**self.fact("layout"))
            # A label may be added later, unless that would hide a column.
            fixed = _FIXED + ("label",) * bool(old.label or key_of(layout.label or "") in names)
            if changed := [name for name in fixed if getattr(old, name) != getattr(layout, name)]:
                raise InputError(
                    f"{self.path} was made with {changed[0]} {getattr(old, changed[0]) or 'left out'}, and its rows "
                    "must stay alike. Give the same again, or start another store."
                )
        self.note("layout", layout.model_dump())

    def fact(self, name: str) -> Any:
        found = self.db.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return found and json.loads(found[0])

    def note(self, name: str, value: Any) -> None:
        self.db.execute("REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))

    def counts(self) -> Counter[str]:
        return Counter(dict(self.db.execute("SELECT name, count FROM counts")))

    def require_machines(self, named: set[str]) -> None:
        with self.transaction():
            known = {machine for (machine,) in self.db.execute("SELECT DISTINCT machine FROM channels")}
        if unknown := sorted(named - known - {""}):
            hint = nearest(unknown[0], known) or " Check its name, or leave it out."
            raise InputError(f"{self.path} has no readings of the machine {unknown[0]!r}.{hint}")

    def text_columns(self) -> set[str]:
        """A column is what most of its readings are, so one stray word or number does not decide."""
        query = "SELECT name FROM channels GROUP BY name HAVING SUM(texts) > SUM(numbers)"
        return {name for (name,) in self.db.execute(query)}

    def carried(self) -> Carried:
        query = "SELECT id, carried_time, carried FROM channels WHERE carried IS NOT NULL"
        return {channel: (time, value) for channel, time, value in self.db.execute(query)}

    def stretch(self, start: int, size: int) -> int | None:
        """The end of a window about `size` readings after `start`. None if there are no more."""
        query = "SELECT MAX(time) FROM (SELECT time FROM readings WHERE time >= ? ORDER BY time LIMIT ?)"
        last, step = self.db.execute(query, (start, size)).fetchone()[0], self.layout.step
        return None if last is None else int(last // step + 1) * step

    def series(self, start: int, stop: int) -> dict[int, tuple[list[int], list[Value]]]:
        found: defaultdict[int, tuple[list[int], list[Value]]] = defaultdict(lambda: ([], []))
        query = "SELECT channel, time, value FROM readings WHERE time >= ? AND time < ? ORDER BY time"
        for channel, time, value in self.db.execute(query, (start, stop)):
            times, values = found[channel]
            times.append(time)
            values.append(value)
        return found

    def rows(self, start: int, stop: int, carried: Carried) -> Rows:
        """The rows of a stretch of whole windows. `carried` is moved on from its start to its end."""
        step, texts, series = self.layout.step, self.text_columns(), self.series(start, stop)
        sensors: defaultdict[str, list[tuple[str, Array, Array]]] = defaultdict(list)
        channels = self.db.execute("SELECT id, machine, name FROM channels").fetchall()
        active = {machine for channel, machine, _ in channels if channel in series}
        for channel, machine, name in (one for one in channels if one[1] in active):
            times, values = series.get(channel, ([], []))
            if channel in carried:
                times, values = [carried[channel][0], *times], [carried[channel][1], *values]
            moments, column = typed(times, values, text=name in texts)
            if len(moments):
                carried[channel] = int(moments[-1]), column[-1:].tolist()[0]
                sensors[machine].append((name, moments, column))
        rows: Rows = {}
        for machine, own in sensors.items():
            every = np.concatenate([moments for _, moments, _ in own])
            if len(starts := np.unique(every[every >= start] // step) * step):
                rows[machine] = {TIME: starts}
                for sensor in own:
                    rows[machine] |= cells(*sensor, starts + step, self.layout)
        return rows

    def recent(self, reach: int) -> list[Reading]:
        """Those within `reach` of the newest, after each channel's last before then that may still hold."""
        with self.transaction():
            start = (self.db.execute("SELECT MAX(newest) FROM channels").fetchone()[0] or 0) - reach
            query = (
                "SELECT machine, name, {}, value FROM readings JOIN channels ON id = channel "
                "WHERE time >= ? AND time < ? {}"
            )
            held = start - round(self.layout.hold * SECOND)
            before = self.db.execute(query.format("MAX(time)", "GROUP BY channel"), (held, start))
            return [*before, *self.db.execute(query.format("time", "ORDER BY time"), (start, NEVER))]

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[None]:
        with self._explained(), self.db:
            self.db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise TierfedError(
                f"The store {self.path} cannot be used ({error}). Check the disk and the folder's permissions."
            ) from error

    def close(self) -> None:
        self.db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
