"""The sessions at an edge, and which of them the cloud has not yet heard of."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa

from tierfed.deploy.net.errors import Unavailable
from tierfed.deploy.net.store import Store, upsert
from tierfed.protocol.admission import SESSION, Details

SEATS = sa.Table(
    "seats",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("credential", sa.LargeBinary, nullable=False),
    sa.Column("details", sa.Text, nullable=False),
    sa.Column("expires", sa.Float, nullable=False),
    sa.Column("told", sa.Boolean, nullable=False, index=True),
)
_S = SEATS.c
_PUT, _ONE = upsert(SEATS), SEATS.select().where(_S.id == sa.bindparam("device"))
_UNTOLD = SEATS.select().where(_S.told == sa.false()).order_by(_S.id).limit(sa.bindparam("most"))
_TOLD = (
    SEATS.update().where(_S.id == sa.bindparam("device"), _S.expires == sa.bindparam("was")).values(told=True)
)


def add_told(db: sa.Connection) -> None:
    db.exec_driver_sql("ALTER TABLE seats ADD told BOOLEAN NOT NULL DEFAULT FALSE")
    db.exec_driver_sql("CREATE INDEX ix_seats_told ON seats (told)")


class Seat(NamedTuple):
    """A session."""

    credential: bytes
    details: Details
    expires: float


def _seats(rows: Iterable[Any]) -> dict[int, Seat]:
    return {
        row.id: Seat(row.credential, Details.model_validate_json(row.details), row.expires) for row in rows
    }


class Seats:
    def __init__(self, store: Store) -> None:
        self._store, self._tidied = store, 0.0
        self._mirror: dict[int, Seat] | None = None  # Every request asks, so a lone server keeps a copy.
        if store.alone:
            # A power cut may have cost the cloud what it last heard.
            with contextlib.suppress(Unavailable), store.write(flush=False) as db:
                db.execute(SEATS.update().values(told=False))
            self._mirror = _seats(store.read(SEATS.select()))

    def get(self, device: int) -> Seat | None:
        known = _seats(self._store.read(_ONE, {"device": device})) if self._mirror is None else self._mirror
        return known.get(device)

    def current(self, now: float) -> list[int]:
        if self._mirror is None:
            return [id for (id,) in self._store.read(sa.select(_S.id).where(_S.expires > now))]
        return [id for id, seat in self._mirror.items() if seat.expires > now]

    def credentials(self, ids: set[int], now: float) -> dict[int, bytes]:
        if self._mirror is not None:
            return {
                id: seat.credential for id in ids if (seat := self._mirror.get(id)) and seat.expires > now
            }
        wanted, query = sorted(ids), sa.select(_S.id, _S.credential).where(_S.expires > now)
        batches = (wanted[start : start + 10_000] for start in range(0, len(wanted), 10_000))
        return {id: data for batch in batches for id, data in self._store.read(query.where(_S.id.in_(batch)))}

    @contextlib.contextmanager
    def changing(self, device: int) -> Iterator[Seat | None]:
        """The device's seat, in a transaction in which nobody else changes it."""
        old = self._mirror and self._mirror.get(device)
        try:
            with self._store.write(flush=False, lock=f"seat {device}"):  # After a power cut it joins again.
                yield self.get(device)
        except BaseException:
            if self._mirror is not None:
                self._mirror.pop(device, None)
                self._mirror.update({device: old} if old else {})
            raise

    def put(self, device: int, seat: Seat) -> None:
        row = {**seat._asdict(), "id": device, "details": seat.details.model_dump_json(), "told": False}
        with self._store.write(flush=False, lock=None) as db:
            db.execute(_PUT, row)
        if self._mirror is not None:
            self._mirror[device] = seat

    def untold(self, most: int) -> dict[int, Seat]:
        return _seats(self._store.read(_UNTOLD, {"most": most}))

    def told(self, seats: dict[int, Seat]) -> None:
        """Note that the cloud has these, unless they changed meanwhile. Those long over are dropped."""
        if not seats:
            return
        with self._store.write(flush=False, lock="told") as db:
            db.execute(_TOLD, [{"device": id, "was": seat.expires} for id, seat in seats.items()])
            if abs((now := time.time()) - self._tidied) > SESSION:
                self._tidied, before = now, now - SESSION
                db.execute(SEATS.delete().where(_S.expires < before))
                if self._mirror:
                    self._mirror = {id: seat for id, seat in self._mirror.items() if seat.expires >= before}
