"""The cloud's list of members. An invitation is a member that has an id and a name, but no key yet."""

import os
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from tierfed.core.errors import InputError, nearest
from tierfed.deploy.members.audit import AUDIT, Audit, entry
from tierfed.deploy.members.messages import MAX_INVITATIONS, MAX_VALIDITY, Invitation
from tierfed.deploy.net.errors import BadCode, Revoked
from tierfed.deploy.net.routes import Extension
from tierfed.deploy.net.store import Store
from tierfed.deploy.trust import tls
from tierfed.privacy.wire import digest
from tierfed.protocol.credentials import (
    CLOUD,
    MAX_NAME,
    SECRET_SIZE,
    Application,
    Code,
    Credential,
    Papers,
    Role,
    checked_name,
    is_name,
)

MEMBERS = sa.Table(
    "members",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("role", sa.Text, nullable=False),
    sa.Column("name", sa.Text, nullable=False, index=True),
    sa.Column("code_hash", sa.LargeBinary, unique=True),
    sa.Column("code_expires", sa.Float),
    sa.Column("key", sa.LargeBinary, unique=True),
    sa.Column("credential", sa.LargeBinary),
    sa.Column("revoked", sa.Boolean, nullable=False, default=False, index=True),
)
TABLES: Extension[Any] = Extension("registry", tables=[MEMBERS, AUDIT])
_M = MEMBERS.c


def check_founded(store: Store) -> None:
    """A cloud that began afresh would give out ids again, and take back everyone who was revoked."""
    if not store.read(sa.select(_M.id).where(_M.id == CLOUD)):
        raise InputError(
            f"{store.name} holds no records of this federation. Give the database that has them, or "
            "restore it from a copy. To bring them from the cloud's folder, run `tierfed cloud --move` there."
        )


class Registry:
    def __init__(self, root_key: Ed25519PrivateKey, store: Store) -> None:
        self.root_key = root_key
        self._store, self._log = store, Audit(store)

    def _note(self, event: str, who: str, detail: str) -> None:
        self._log.add([entry(event, who, detail)], "cloud")

    def invite(self, wish: Invitation, address: str, by: str, now: float) -> list[str]:
        if not 1 <= wish.count <= MAX_INVITATIONS:
            raise InputError(f"Ask for 1 to {MAX_INVITATIONS:,} invitations at a time.")
        if not 0 < wish.expires <= MAX_VALIDITY:
            raise InputError("An invitation must expire within a year, and not at once.")
        root, codes = self.root_key.public_key().public_bytes_raw(), []
        with self._store.write() as db:
            taken = set(db.scalars(sa.select(_M.name).where(~_M.revoked, _alive(now))))
            # Members are never deleted, so the next id has never been used.
            first = db.execute(sa.select(sa.func.max(_M.id))).scalar_one() + 1
            rows = []
            for number in range(wish.count):
                name = _name(wish, number, first + number, taken)
                code = Code(Role(wish.role), root, os.urandom(SECRET_SIZE), address)
                codes.append(str(code))
                rows.append({"id": first + number, "name": name, "code_hash": digest(code.secret)})
            db.execute(MEMBERS.insert().values(role=wish.role, code_expires=now + wish.expires), rows)
            more = f", with {wish.count - 1} more" if wish.count > 1 else ""
            self._note("invited", str(rows[0]["name"]), f"by {by}{more}")
        return codes

    def redeem(self, application: Application, now: float) -> Papers:
        """The key that first used a code may use it again, in case it crashed before storing its papers."""
        key = application.raw_key
        application.check_signer(Ed25519PublicKey.from_public_bytes(key))
        with self._store.write() as db:
            row = db.execute(MEMBERS.select().where(_M.code_hash == digest(application.secret))).first()
            if row is None or row.revoked:
                raise BadCode("This code is unknown or was revoked. Ask an operator for a new one.")
            if row.key is None:
                if now >= row.code_expires:
                    raise BadCode("This code has expired. Ask an operator for a new one.")
                if db.scalar(sa.select(_M.id).where(_M.key == key)) is not None:
                    raise BadCode("This key has redeemed another code. Use that code, or a new folder.")
                self._note("enrolled", row.name, f"as {row.role} {row.id}")
            elif row.key != key:
                raise BadCode("This code has been used. Ask an operator for a new one.")
            db.execute(MEMBERS.update().where(_M.id == row.id).values(key=key))
            return self.certify(row.id, Role(row.role), row.name, key, now)

    def certify(self, id: int, role: Role, name: str, key: bytes, now: float) -> Papers:
        papers = tls.issue(self.root_key, id, role, name, key, now)
        with self._store.write() as db:
            # After a backup is restored, the id may have gone to another.
            update = MEMBERS.update().where(_M.id == id, _M.key == key, ~_M.revoked)
            if not db.execute(update.values(credential=papers.credential)).rowcount:
                raise Revoked(f"{name!r} has been revoked.")
        return papers

    def revoke(self, name: str, by: str, now: float) -> None:
        with self._store.write() as db:
            rows = db.execute(MEMBERS.select().where(_M.name == name)).all() if is_name(name) else []
            if not rows:
                hint = nearest(
                    name[:MAX_NAME], db.scalars(sa.select(_M.name).where(~_M.revoked, _alive(now)))
                )
                raise InputError(f"No member is called {name[:MAX_NAME]!r}.{hint}")
            live = [row for row in rows if not row.revoked]
            if any(row.role == Role.CLOUD for row in live):
                raise InputError("The cloud cannot be revoked. Make a new federation with `tierfed init`.")
            if any(row.role == Role.OPERATOR for row in live):
                raise InputError("To replace the operator, run `tierfed init --new-operator` at the cloud.")
            if live:
                self.strike([row.id for row in live], name, by)

    def strike(self, ids: list[int], name: str, by: str) -> None:
        with self._store.write() as db:
            db.execute(MEMBERS.update().where(_M.id.in_(ids)).values(revoked=True))
            self._note("revoked", name, f"by {by}")

    def revoked(self) -> frozenset[int]:
        return frozenset(id for (id,) in self._store.read(_REVOKED))

    def credentials(self, ids: Iterable[int], now: float) -> dict[int, bytes]:
        query = sa.select(_M.id, _M.credential).where(_M.id.in_(list(ids)), ~_M.revoked, _M.key.is_not(None))
        found = {}
        for id, data in self._store.read(query):
            old = Credential.from_bytes(data)
            if old.due(now):  # What an operator signed must stay good while the operator is away.
                data = Credential.issue(self.root_key, id, old.role, old.name, old.raw_key, now).to_bytes()
            found[id] = data
        return found

    def members(self, now: float) -> list[dict[str, Any]]:
        state = sa.case((_M.revoked, "revoked"), (_M.key.is_(None), "invited"), else_="enrolled").label(
            "state"
        )
        query = sa.select(_M.id, _M.role, _M.name, state).where(_alive(now)).order_by(_M.id)
        return [
            {"id": id, "role": role, "name": name, "state": state}
            for id, role, name, state in self._store.read(query)
        ]


_REVOKED = sa.select(_M.id).where(_M.revoked == sa.true(), _M.key.is_not(None))
REVOCATIONS = _REVOKED.with_only_columns(sa.func.count()).select_from(MEMBERS)  # It only grows.


def _alive(now: float) -> sa.ColumnElement[bool]:
    return sa.or_(_M.key.is_not(None), _M.code_expires > now)


def _name(wish: Invitation, number: int, id: int, taken: set[str]) -> str:
    if wish.name is None:
        name = f"{wish.role}-{id}"
        while name in taken:
            name += "b"
        return name
    name = checked_name(f"{wish.name}-{number + 1}" if wish.count > 1 else wish.name)
    if name in taken:
        raise InputError(f"The name {name!r} is taken. Choose another, or revoke its holder first.")
    return name
