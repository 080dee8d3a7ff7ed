"""The audit log. An edge's entries wait in its own store until the cloud has them."""

import os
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


def entry(event: str, who: str, detail: str = "") -> Entry:
    return Entry(
        uid=os.urandom(12).hex(), time=time.time(), event=event[:32], who=who[:200], detail=detail[:300]
    )


class Audit:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._until_trim = 0

    def add(self, entries: Iterable[Entry], server: str, *, flush: bool = True) -> None:
        if not (rows := [{**one.model_dump(), "server": server} for one in entries]):
            return
        with self._store.write(flush=flush) as db:
            db.execute(_ADD, rows)
            self._until_trim -= len(rows)
            if self._until_trim < 0:
                self._until_trim = KEPT // 20
                for kind in (AUDIT.c.event == "refused", AUDIT.c.event != "refused"):
                    newest = sa.select(AUDIT.c.number).where(kind).order_by(AUDIT.c.number.desc())
                    last = newest.offset(KEPT).limit(1).scalar_subquery()
                    db.execute(AUDIT.delete().where(kind, AUDIT.c.number <= last))

    def newest(self, count: int) -> list[dict[str, Any]]:
        query = sa.select(*AUDIT.c["time", "event", "who", "detail", "server"])
        rows = self._store.read(query.order_by(AUDIT.c.number.desc()).limit(count))
        return [row._asdict() for row in reversed(rows)]

    def oldest(self, count: int) -> list[Entry]:
        return [
            Entry(**row._asdict()) for row in self._store.read(AUDIT.select().order_by("number").limit(count))
        ]

    def forget(self, entries: list[Entry]) -> None:
        if entries:
            with self._store.write(flush=False) as db:
                db.execute(AUDIT.delete().where(AUDIT.c.uid.in_([one.uid for one in entries])))
