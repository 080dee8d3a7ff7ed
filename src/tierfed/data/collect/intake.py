"""Commits readings to a store, counts what is odd about them, and keeps the store within its bound."""

import json
import threading
import zlib
from collections import Counter
from dataclasses import dataclass
from itertools import chain

from tierfed.data.collect.readings import Haul, Label, Malformed, Value, now
from tierfed.data.collect.settings import SECOND
from tierfed.data.collect.store import Store
from tierfed.data.words import name_key, quoted

COUNTED = ("stored", "labels", "repeated", "out_of_order", "late", "ahead", "expired", "malformed", "evicted")
MAX_COLUMNS, MAX_CHANNELS = 2_000, 100_000
RECEIPTS = 8_192  # More than a broker may have in flight, and fewer than it has packet numbers.
_FOLDED_AT_ONCE = 10_000
_LABEL_BYTES = 64
_AT_ONCE = 128
_INSERT = "INSERT OR IGNORE INTO readings VALUES (?, ?, ?)"


def in_words(counts: Counter[str]) -> str:
    """
    >>> in_words(Counter(stored=1200, out_of_order=2))
    '1,200 stored, 2 out of order'
    """
    names = [name for name in dict.fromkeys([*COUNTED, *counts]) if counts[name] or name == "stored"]
    return ", ".join(f"{counts[name]:,} {name.replace('_', ' ')}" for name in names)


@dataclass(slots=True)
class _Channel:
    id: int
    numbers: int = 0
    texts: int = 0
    newest: int = 0


class Intake:
    """Threads may share one, and several processes a store."""

    def __init__(self, store: Store, max_bytes: float = float("inf"), late: float = 60) -> None:
        self.store, self._db, self._most, self._late = store, store.db, max_bytes, round(late * SECOND)
        self.counts: Counter[str] = Counter()
        self._lock, self._current = threading.Lock(), False

    def _read_channels(self) -> None:
        self._channels: dict[tuple[str, str], _Channel] = {}
        self._names: dict[str, str] = {}
        self._newest: dict[str, int] = {}
        for machine, name, *facts in self._db.execute(
            "SELECT machine, name, id, numbers, texts, newest FROM channels"
        ):
            self._channels[machine, name], self._names[name_key(name)] = _Channel(*facts), name
            self._newest[machine] = max(self._newest.get(machine, 0), facts[-1])

    def commit(self, haul: Haul) -> None:
        """All of `haul` is on disk when this returns, or else none. Faults that it finds are added to it."""
        with self._lock:
            with self.store.transaction(write=True):
                if not self._current:
                    self._read_channels()
                self._current = False  # After a rollback, memory would be ahead of the disk.
                counts = Counter(repeated=haul.repeats)
                self._add_readings(haul, counts)
                for label in haul.labels:
                    counts["labels" if self._add_label(label) else "repeated"] += 1
                if haul.receipts:
                    self._db.executemany("INSERT INTO receipts VALUES (?, ?, ?)", haul.receipts)
                    old = "DELETE FROM receipts WHERE rowid <= (SELECT MAX(rowid) FROM receipts) - ?"
                    self._db.execute(old, (RECEIPTS,))
                while self._size() > self._most and self._shrink(counts):
                    pass
                counts["malformed"] = len(haul.faults)
                self._db.executemany(
                    "INSERT INTO counts VALUES (?, ?) ON CONFLICT DO UPDATE SET count = count + excluded.count",
                    (+counts).items(),
                )
            self._current = True
            self.counts = self.counts + counts

    def receipts(self, source: str, *, resumed: bool) -> dict[int, bytes]:
        """A new session numbers its packets afresh, so older receipts are void."""
        with self._lock, self.store.transaction(write=not resumed):
            if not resumed:
                self._db.execute("DELETE FROM receipts WHERE source = ?", (source,))
            query = "SELECT packet, digest FROM receipts WHERE source = ? ORDER BY rowid"
            return dict(self._db.execute(query, (source,)))

    def newest(self, machine: str, name: str) -> int:
        with self._lock, self.store.transaction():
            query = "SELECT name, newest FROM channels WHERE machine = ?"
            found = {name_key(own): newest for own, newest in self._db.execute(query, (machine,))}
        return int(found.get(name_key(name), 0))

    def _channel(self, machine: str, name: str) -> _Channel:
        key = name_key(name)
        if len(self._channels) >= MAX_CHANNELS or (
            key not in self._names and len(self._names) >= MAX_COLUMNS
        ):
            raise Malformed(
                f"{quoted(name)}: a store takes {MAX_COLUMNS:,} columns, and {MAX_CHANNELS:,} over all machines"
            )
        first = machine, self._names.setdefault(key, name)
        if first not in self._channels:
            self._db.execute("INSERT OR IGNORE INTO channels (machine, name) VALUES (?, ?)", first)
            query = "SELECT id FROM channels WHERE machine = ? AND name = ?"
            self._channels[first] = _Channel(*self._db.execute(query, first).fetchone())
        self._newest.setdefault(machine, 0)
        return self._channels.setdefault((machine, name), self._channels[first])

    def _add_readings(self, haul: Haul, counts: Counter[str]) -> None:
        floor, soon, newest = self.store.fact("floor") or 0, now() + self._late, self._newest
        fresh: list[tuple[int, int, Value]] = []
        touched: dict[int, _Channel] = {}

        def flush() -> None:
            stored = 0
            # Many in a statement, since each statement must wait its turn for the interpreter's lock.
            for start in range(0, len(fresh), _AT_ONCE):
                some = fresh[start : start + _AT_ONCE]
                stored += self._db.execute(
                    _INSERT + ", (?, ?, ?)" * (len(some) - 1), [*chain(*some)]
                ).rowcount
            counts.update(stored=stored, repeated=len(fresh) - stored)
            fresh.clear()

        for machine, name, time, value in haul.readings:
            if time < floor:
                counts["expired"] += 1
                continue
            try:
                channel = self._channels.get((machine, name)) or self._channel(machine, name)
            except Malformed as fault:
                haul.faults.append(str(fault))
                continue
            if channel.newest < time <= soon:
                fresh.append((time, channel.id, value))
                channel.newest = time
            else:  # A time far ahead is not taken as the newest, or all that follow would seem late.
                flush()
                if not self._db.execute(_INSERT, (time, channel.id, value)).rowcount:
                    counts["repeated"] += 1
                    continue
                counts.update(("stored", "ahead" if time > soon else "out_of_order"))
            if newest[machine] < time <= soon:
                newest[machine] = time
            elif time < newest[machine] - self._late:
                counts["late"] += 1
            if not isinstance(value, str):
                channel.numbers += 1
            else:
                channel.texts += 1
                if channel.texts <= channel.numbers:
                    haul.faults.append(f"{quoted(name)} holds numbers, and {quoted(value)} is none")
            touched[channel.id] = channel
        flush()
        self._db.executemany(
            "UPDATE channels SET numbers = ?, texts = ?, newest = MAX(newest, ?) WHERE id = ?",
            [(c.numbers, c.texts, c.newest, c.id) for c in touched.values()],
        )

    def _add_label(self, label: Label) -> bool:
        """The label that came last wins, so one that is sent again after another must move to the end."""
        machine, first, last, text = label
        span = "last = ? AND first = ? AND machine = ?"
        old = self._db.execute(f"SELECT label FROM labels WHERE {span}", (last, first, machine)).fetchone()
        self._db.execute("REPLACE INTO labels VALUES (?, ?, ?, ?)", (last, first, machine, text))
        return bool(old != (text,))

    def _size(self) -> int:
        query = (
            "SELECT (page_count - freelist_count) * page_size "
            "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
        return int(self._db.execute(query).fetchone()[0])

    def _shrink(self, counts: Counter[str]) -> bool:
        """Free some space, if any can be. Folded rows and labels may have half of it."""
        db, size = self._db, int(min(_FOLDED_AT_ONCE, self._most / 400))
        folded, oldest = db.execute("SELECT TOTAL(LENGTH(rows)), MIN(stop) FROM folded").fetchone()
        (labels,) = db.execute("SELECT COUNT(*) FROM labels").fetchone()
        floor = self.store.fact("floor") or 0
        stop = self.store.stretch(floor, size)
        if stop is not None and folded + labels * _LABEL_BYTES <= self._most / 2:
            carried = dict(before := self.store.carried())
            rows = self.store.rows(floor, stop, carried)
            if self.store.layout.every:
                plain = {
                    m: {name: column.tolist() for name, column in own.items()} for m, own in rows.items()
                }
                db.execute(
                    "INSERT INTO folded VALUES (?, ?)", (stop, zlib.compress(json.dumps(plain).encode(), 1))
                )
            else:
                db.execute("DELETE FROM labels WHERE last < ?", (stop,))
            last = [(*reading, channel) for channel, reading in carried.items() - before.items()]
            db.executemany("UPDATE channels SET carried_time = ?, carried = ? WHERE id = ?", last)
            counts["evicted"] += db.execute("DELETE FROM readings WHERE time < ?", (stop,)).rowcount
            self.store.note("floor", stop)
        elif oldest is not None:
            db.execute("DELETE FROM folded WHERE stop = ?", (oldest,))
            db.execute("DELETE FROM labels WHERE last < ?", (oldest,))
        else:
            query = "DELETE FROM labels WHERE rowid IN (SELECT rowid FROM labels ORDER BY last LIMIT ?)"
            return db.execute(query, (size,)).rowcount > 0
        return True
