"""Who was heard when, and what it said: an edge's devices, or the cloud's edges. All instances share it."""

import contextlib
import time
from collections.abc import Collection
from typing import Generic, NamedTuple, TypeVar

import sqlalchemy as sa

from tierfed.deploy.net.errors import Unavailable
from tierfed.deploy.net.store import Store, upsert
from tierfed.protocol.field.messages import Message
from tierfed.protocol.field.patience import SILENCE

M = TypeVar("M", bound=Message)
ROLL = sa.Table(
    "roll",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("at", sa.Float, nullable=False),
    sa.Column("rest", sa.Float, nullable=False),
    sa.Column("here", sa.Boolean, nullable=False),
    sa.Column("said", sa.LargeBinary, nullable=False),
)
_ALL, _PUT, _LAST = ROLL.select(), upsert(ROLL, rising="at"), sa.select(sa.func.max(ROLL.c.at))
_ONE = _ALL.where(ROLL.c.id == sa.bindparam("id"))
_COARSE = 1.0  # Seconds by which a stored time may lag, so that most calls write nothing.
_GAP = SILENCE / 2
_SINCE = "hearing since"


class Heard(NamedTuple, Generic[M]):
    at: float
    rest: float  # For which it was told, or said, that it would not be heard.
    here: bool  # It called this server, and was not forwarded by another.
    said: M

    @property
    def due(self) -> float:
        return self.at + self.rest


class Roll(Generic[M]):
    """What cannot be stored is still remembered, so that a server with a full disk can say who waits for it."""

    def __init__(self, store: Store, kind: type[M]) -> None:
        self._store, self._kind = store, kind
        self._heard: dict[int, Heard[M]] = {}
        self._stored: dict[int, Heard[M]] = {}
        self._since, self._mirrored = 0.0, False

    def _read(self, ids: Collection[int] | None = None) -> None:
        if self._mirrored:
            return
        some = ids is not None and len(ids) == 1 and not self._store.alone
        for row in self._store.read(_ONE, {"id": min(ids)}) if ids and some else self._store.read(_ALL):
            if row.id not in self._stored or row.at != self._stored[row.id].at:
                self._stored[row.id] = heard = Heard(row.at, row.rest, row.here, self._kind.parse(row.said))
                if row.id not in self._heard or row.at > self._heard[row.id].at:
                    self._heard[row.id] = heard
        if not some:
            self._since = max(self._since, float(self._store.fact(_SINCE) or 0))
            self._mirrored = self._store.alone

    def last(self, id: int) -> Heard[M] | None:
        self._read([id])
        return self._heard.get(id)

    def everyone(self) -> tuple[dict[int, Heard[M]], float]:
        """And since when. A server that heard nobody may have been cut off, so silences count only from then."""
        self._read()
        return self._heard, self._since

    def hear(self, id: int, said: M, rest: float, *, here: bool = True, changed: bool = True) -> None:
        """Call `last` first. Without `changed`, what was said is as good as what is stored."""
        now, old, stored = time.time(), self._heard.get(id), self._stored.get(id)
        if (old is None or now - old.due > _GAP) and now - self._latest() > _GAP:
            self._since = now
            with contextlib.suppress(Unavailable):
                self._store.set_fact(_SINCE, repr(now).encode(), flush=False)
        self._heard[id] = heard = Heard(max(now, old.at + 1e-6) if old else now, rest, here, said)
        lagging = stored is None or abs(heard.due - stored.due) > _COARSE
        if lagging or (changed and not self._store.alone):
            with contextlib.suppress(Unavailable):
                with self._store.write(flush=False, lock=None) as db:
                    db.execute(_PUT, heard._asdict() | {"id": id, "said": said.compact()})
                self._stored[id] = heard

    def _latest(self) -> float:
        known = max((heard.at for heard in self._heard.values()), default=0.0)
        return known if self._mirrored else max(known, self._store.read(_LAST)[0][0] or 0.0)

    def forget(self, before: float) -> None:
        with contextlib.suppress(Unavailable), self._store.write(flush=False, lock=None) as db:
            db.execute(ROLL.delete().where(ROLL.c.at < before))
        for known in (self._heard, self._stored):
            for id in [id for id, heard in known.items() if heard.at < before]:
                del known[id]
