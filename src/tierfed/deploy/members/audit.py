"""The audit log. An edge's entries wait in its own store until the cloud has them."""

import logging
import os
import random
import time
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from tierfed.deploy.members.messages import Entry
from tierfed.deploy.net.store import Store, insert_once

KEPT = 20_000  # Of refusals, and again of all else, so that a flood of refusals erases nothing that matters.

AUDIT = sa.Table(
    "audit",
    sa.MetaData(),
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("uid", sa.Text, nullable=False, unique=True),
    sa.Column("time", sa.Float, nullable=False),
    sa.Column("event", sa.Text, nullable=False),
    sa.Column("who", sa.Text, nullable=False),
    sa.Column("detail", sa.Text, nullable=False),
    sa.Column("server", sa.Text, nullable=False),
)
_ADD = insert_once(AUDIT)
_OLDEST = AUDIT.select().order_by("number").limit(sa.bindparam("most"))
_FORGET = AUDIT.delete().where(AUDIT.c.uid.in_(sa.bindparam("uids", expanding=True)))
_SHOWN = ("event", "who", "detail", "server")
_LOG, _CHANCE = logging.getLogger("tierfed.audit"), random.SystemRandom()


def entry(event: str, who: str, detail: str = "") -> Entry:
    return Entry(
        uid=os.urandom(12).hex(), time=time.time(), event=event[:32], who=who[:200], detail=detail[:300]
    )


def _storable(value: Any) -> Any:
    return value.replace("\0", "\ufffd") if isinstance(value, str) else value


class Audit:
    def __init__(self, store: Store, *, quiet: bool = False) -> None:
        """Unless it is `quiet`, entries also go to the process's log."""
        self._store, self._quiet = store, quiet

    def add(self, entries: Iterable[Entry], server: str, *, flush: bool = True) -> None:
        rows = [{name: _storable(value) for name, value in one} | {"server": server} for one in entries]
        if not rows:
            return
        with self._store.write(flush=flush, lock=None) as db:
            db.execute(_ADD, rows)
            # By chance, as an instance may not live to count.
            if _CHANCE.random() * (KEPT // 20) < len(rows):
                self._trim()
        for row in () if self._quiet else rows:
            fields = {name: row[name] for name in _SHOWN}
            _LOG.info("%s: %s %s", row["event"], row["who"], row["detail"], extra={"fields": fields})

    def _trim(self) -> None:
        with self._store.write(lock="audit") as db:
            for kind in (AUDIT.c.event == "refused", AUDIT.c.event != "refused"):
                newest = sa.select(AUDIT.c.number).where(kind).order_by(AUDIT.c.number.desc())
                last = newest.offset(KEPT).limit(1).scalar_subquery()
                db.execute(AUDIT.delete().where(kind, AUDIT.c.number <= last))

    def newest(self, count: int, event: str | None = None) -> list[dict[str, Any]]:
        query = sa.select(*AUDIT.c["time", *_SHOWN]).order_by(AUDIT.c.number.desc()).limit(count)
        rows = self._store.read(query if event is None else query.where(AUDIT.c.event == event))
        return [row._asdict() for row in reversed(rows)]

    def oldest(self, count: int) -> list[Entry]:
        return [Entry(**row._asdict()) for row in self._store.read(_OLDEST, {"most": count})]

    def forget(self, entries: list[Entry]) -> None:
        if entries:
            with self._store.write(flush=False, lock="audit") as db:
                db.execute(_FORGET, {"uids": [one.uid for one in entries]})
