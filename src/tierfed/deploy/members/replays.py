"""The epoch and the nonces of a server whose instances share a database."""

import hmac
import os
import time as clock

import sqlalchemy as sa
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from tierfed.deploy.net.store import Store, insert_once
from tierfed.protocol.signing import EPOCH_SIZE, WINDOW, Replayed, Replays, Stale

# A crash of the database empties both tables at once. So nonces need no disk: a new epoch outdates them.
_META = sa.MetaData()
_EPOCH = sa.Table(
    "epoch",
    _META,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("epoch", sa.LargeBinary, nullable=False),
    sa.Column("secret", sa.LargeBinary, nullable=False),
    sa.Column("floor", sa.Integer, nullable=False),  # Nonces from before this time may have been forgotten.
    info={"volatile": True},
)
_NONCES = sa.Table(
    "nonces",
    _META,
    sa.Column("time", sa.Integer, primary_key=True),
    sa.Column("nonce", sa.LargeBinary, primary_key=True),
    sa.Column("taker", sa.LargeBinary, nullable=False),  # Tells a repeated statement from a replay.
    info={"volatile": True},
)
TABLES = [_EPOCH, _NONCES]
_E, _TIME = _EPOCH.c, sa.bindparam("at", type_=sa.Integer)
_READ = _EPOCH.select()
_ONCE, _TAKER = sa.bindparam("once", type_=sa.LargeBinary), sa.bindparam("mark", type_=sa.LargeBinary)
_ROW = sa.select(_TIME, _ONCE, _TAKER).where(_E.epoch == sa.bindparam("claimed"), _E.floor <= _TIME)
_SPEND = insert_once(_NONCES).from_select(["time", "nonce", "taker"], _ROW).returning(_NONCES.c.time)
_SPENT = _NONCES.select().filter_by(time=_TIME, nonce=_ONCE, taker=_TAKER)


class SharedReplays(Replays):
    """Whatever the instances' clocks say, no nonce is accepted twice."""

    def __init__(self, store: Store, identity: Ed25519PrivateKey) -> None:
        self._store, self._identity = store, identity
        self._load(clock.time())

    def _load(self, now: float) -> None:
        # With a floor that is still to come, the clock has been set back.
        while not (rows := self._store.read(_READ)) or now < rows[0].floor:
            fresh = {
                "epoch": os.urandom(EPOCH_SIZE),
                "secret": os.urandom(32),
                "floor": int(now) - 2 * WINDOW,
            }
            with self._store.write(lock=None) as db:
                if rows:
                    db.execute(_EPOCH.update().where(_E.epoch == rows[0].epoch).values(fresh))
                else:
                    db.execute(insert_once(_EPOCH), {"id": 0, **fresh})
        _, self.epoch, self._secret, self._floor = rows[0]
        self._loaded = now

    def sealing_key(self) -> X25519PrivateKey:
        """It takes both the server's key and its database, so that neither alone opens a plea."""
        if abs((now := clock.time()) - self._loaded) > 1:
            self._load(now)
        seed = hmac.digest(self._identity.private_bytes_raw(), b"tierfed sealing " + self._secret, "sha256")
        return X25519PrivateKey.from_private_bytes(seed)

    def accept(self, epoch: bytes, time: int, nonce: bytes, now: float) -> None:
        if epoch != self.epoch and (any(epoch) or abs(now - self._loaded) > 1):  # A new client sends zeros.
            self._load(now)
        if epoch == self.epoch and abs(time - now) <= WINDOW:
            if self._floor < now - 3 * WINDOW:
                self._forget(int(now) - 2 * WINDOW)
            # Every request waits for this, so it is one statement and not a transaction.
            row = {"at": time, "once": nonce, "claimed": epoch, "mark": os.urandom(8)}
            if self._store.read(_SPEND, row) or self._store.read(_SPENT, row):
                return
            self._load(now)
            if epoch == self.epoch and time >= self._floor:
                raise Replayed
        raise Stale("The message is too old, or was made before the server last started.")

    def _forget(self, floor: int) -> None:
        with self._store.write(flush=False, lock="nonces") as db:
            db.execute(_EPOCH.update().where(_E.floor < floor).values(floor=floor))
            db.execute(_NONCES.delete().where(_NONCES.c.time < floor))
        self._floor = floor
