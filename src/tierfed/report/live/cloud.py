"""The live page at the cloud, and its login.

An operator's signed request gets a ticket, which a browser swaps once for a cookie. The store holds a hash of each,
so any replica can check them, and they end with the operator's key.
"""

import secrets
import time
from typing import Any

import sqlalchemy as sa
from starlette.requests import cookie_parser
from starlette.responses import Response

from tierfed.deploy.members.cloud import Cloud
from tierfed.deploy.net.errors import Busy, Unauthenticated
from tierfed.deploy.net.limits import Buckets
from tierfed.deploy.net.routes import Call, Caller, Extension
from tierfed.deploy.watching.routes import lookout
from tierfed.privacy.wire import digest
from tierfed.protocol.credentials import Role
from tierfed.report.live import page

COOKIE = "__Host-tierfed"
LASTS = {"ticket": 600, "cookie": 12 * 3600}
_LOCK = "passes"

PASSES = sa.Table(
    "live_passes",
    sa.MetaData(),
    sa.Column("hash", sa.LargeBinary, primary_key=True),
    sa.Column("operator", sa.BigInteger, nullable=False),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("expires", sa.Double, nullable=False),
)
ROUTES: Extension[Cloud] = Extension("live", tables=[PASSES])


class _Limits:
    def __init__(self, _: Cloud) -> None:
        self.logins, self.looks = Buckets(rate=0.2, burst=10), Buckets(rate=20, burst=100)


def _hash(kind: str, secret: str) -> bytes:
    return digest(kind.encode(), secret.encode())


def _issue(cloud: Cloud, kind: str, operator: Caller) -> str:
    secret, now = secrets.token_urlsafe(32), time.time()
    row = {"hash": _hash(kind, secret), "operator": operator.id, "name": operator.name}
    with cloud.store.write(lock=_LOCK) as db:
        db.execute(PASSES.delete().where(PASSES.c.expires < now))
        db.execute(PASSES.insert(), row | {"expires": now + LASTS[kind]})
    return secret


async def _holder(cloud: Cloud, kind: str, secret: str) -> Caller | None:
    query = PASSES.select().where(PASSES.c.hash == _hash(kind, secret), PASSES.c.expires > time.time())
    if not (rows := cloud.store.read(query)):
        return None
    await cloud.refresh()
    cloud.check_revoked(operator := Caller(Role.OPERATOR, rows[0].operator, rows[0].name))
    return operator


def _spend(cloud: Cloud, kind: str, secret: str) -> bool:
    with cloud.store.write(lock=_LOCK) as db:
        return bool(db.execute(PASSES.delete().where(PASSES.c.hash == _hash(kind, secret))).rowcount)


def _cookie(call: Call) -> str:
    return cookie_parser(call.headers.get(b"cookie", b"").decode("latin-1")).get(COOKIE, "")


def _with_cookie(text: str, cookie: str) -> Response:
    response, lasts = Response(*page.message(200, text)), LASTS["cookie"] if cookie else 0
    response.set_cookie(COOKIE, cookie, lasts, secure=True, httponly=True, samesite="strict")
    return response


@ROUTES.route("POST", "/v1/live/tickets", Role.OPERATOR, limit=0)
async def ticket(cloud: Cloud, call: Call) -> dict[str, Any]:
    """Get a ticket that signs one browser in to the live page."""
    from tierfed.deploy.trust.browsers import fingerprint

    own_tls = cloud.address.startswith("https://")  # At a web address, the platform has the certificate.
    return {
        "path": f"{page.PATH}#ticket={_issue(cloud, 'ticket', call.caller)}",
        "seconds": LASTS["ticket"],
        "fingerprint": fingerprint(cloud.keyring.folder, cloud.identity) if own_tls else None,
    }


@ROUTES.route("DELETE", "/v1/live/tickets", Role.OPERATOR, limit=0)
async def sign_all_out(cloud: Cloud, call: Call) -> None:
    """End every ticket and every browser's session."""
    with cloud.store.write(lock=_LOCK) as db:
        db.execute(PASSES.delete())
        cloud.audit("signed out", call.caller.name, "every browser")


@ROUTES.route("POST", page.PATH + "/session", anyone=True, limit=128)
async def sign_in(cloud: Cloud, call: Call) -> Any:
    """Swap the ticket in the body for a cookie."""
    if operator := await _holder(cloud, "ticket", secret := call.body.decode("latin-1")):
        with cloud.store.write(lock=_LOCK):  # As one, so that no cookie slips past a signing out of all.
            if _spend(cloud, "ticket", secret):
                cloud.audit("signed in", operator.name, f"from {call.address}")
                return _with_cookie("Signed in.", _issue(cloud, "cookie", operator))
    # Only failures count: behind a balancer, strangers share the operator's address.
    if not cloud.keep(_Limits).logins.take(call.address, time.monotonic()):
        raise Busy("Too many attempts to sign in have come from this address. Wait a minute.")
    cloud.refused(call.address, why := "This link to the live page has been used, or has expired.")
    raise Unauthenticated(why)


@ROUTES.route("DELETE", page.PATH + "/session", anyone=True, limit=0)
async def sign_out(cloud: Cloud, call: Call) -> Any:
    """End this browser's session."""
    if await _holder(cloud, "cookie", cookie := _cookie(call)):
        _spend(cloud, "cookie", cookie)
    return _with_cookie("Signed out.", "")


@ROUTES.route("GET", page.PATH + "/scene", anyone=True, limit=0)
async def scene(cloud: Cloud, call: Call) -> Any:
    """What the live page shows, for a browser that has signed in."""
    if not await _holder(cloud, "cookie", cookie := _cookie(call)):
        raise Unauthenticated("This browser is not signed in.")
    if not cloud.keep(_Limits).looks.take(cookie, time.monotonic()):
        raise Busy("This browser asks too often.")
    found = await lookout(cloud).scene(call.query.get("job") or None) | {"session": True}
    accepted = call.headers.get(b"accept-encoding", b"").decode("latin-1")
    return Response(*page.shown(found, call.query.get("roster"), accepted))


@ROUTES.route("GET", page.PATH, anyone=True, limit=0)
@ROUTES.route("GET", page.PATH + "/static/{name}", anyone=True, limit=0)
async def file(cloud: Cloud, call: Call) -> Any:
    """The live page's own files."""
    return Response(*page.file(call.params.get("name", "")))
