"""What an edge last heard from the cloud, and when. Its instances share that through the store."""

import contextlib
import time
from typing import Any

import sqlalchemy as sa

from tierfed.deploy.members.messages import Remembered
from tierfed.deploy.net.errors import Unavailable
from tierfed.deploy.net.store import Store, upsert
from tierfed.protocol.clusters import Directory

MEMORY = sa.Table(
    "remembered",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("json", sa.Text, nullable=False),
)
_READ, _SAVE = sa.select(MEMORY.c.json), upsert(MEMORY)
_SKEW = 5.0  # A stored time further ahead than this is from a clock that has since been set back.
_SLOWEST = 10.0  # A report that failed after longer was frozen, and says nothing of the present.


class _Known(Remembered):
    tried: float = 0
    failure: str = ""


class Tidings:
    """`heard` is when the answer was asked for, so one that a frozen instance gets late counts as old."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.known = self._saved = self._read()
        if store.alone:
            self.known = self.known.model_copy(update={"tried": 0, "failure": ""})

    def _read(self) -> _Known:
        self.read_at, rows = time.time(), self._store.read(_READ)
        return _Known.model_validate_json(rows[0].json) if rows else _Known()

    def catch_up(self) -> None:
        """Take what other instances have heard."""
        if not self._store.alone:
            self.known = self._read()

    def note(
        self, asked: float, answer: Directory | None, failure: str = "", *, revoked: bool = False
    ) -> None:
        now = time.time()

        def after(old: _Known) -> _Known:
            # Clocks differ a little, so an answer that knows of fewer revocations is older than it says.
            behind = _SKEW if answer and answer.revoked < old.directory.revoked else 0
            if asked - behind < old.heard < now + _SKEW:
                return old
            tried = min(now, asked + _SLOWEST) if failure else asked
            new: dict[str, Any] = {"tried": tried, "failure": failure}
            if answer:
                new |= {"directory": answer, "heard": asked}
            return old.model_copy(update=new | ({"heard": 0} if revoked else {}))

        self.known, saved, alone = after(self.known), self._saved, self._store.alone
        changed = self.known.directory != saved.directory or abs(self.known.heard - saved.heard) > 60
        if changed or not alone:
            with contextlib.suppress(Unavailable):
                with self._store.write(flush=changed, lock="tidings") as db:
                    self.known = self.known if alone else after(self._read())
                    db.execute(_SAVE, {"id": 0, "json": self.known.model_dump_json()})
                self._saved = self.known
