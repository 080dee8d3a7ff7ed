"""Errors that cross the network: a handler raises one, and the client raises the same class."""

import json
from typing import ClassVar

from tierfed.core.errors import InputError, TierfedError
from tierfed.privacy.wire import Refused

_BY_CODE: dict[str, type["HttpError"]] = {}


class HttpError(TierfedError):
    status: ClassVar[int] = 500
    code: ClassVar[str] = "failed"
    received = False  # From another server, rather than raised here.

    def __init_subclass__(cls, status: int, code: str) -> None:
        cls.status, cls.code = status, code
        _BY_CODE[code] = cls


class Rejected(HttpError, Refused, status=409, code="refused"):
    """The server will not do this, and asking again will not help. A handler's `Refused` arrives as this."""


class BadRequest(Rejected, InputError, status=400, code="bad-request"):
    """A handler's `InputError` arrives as this."""


class Unauthenticated(Rejected, status=401, code="unauthenticated"):
    """The request is unsigned, altered, replayed or from another federation."""


class OutOfStep(Unauthenticated, status=401, code="stale"):
    """Clients take the server's time and epoch from this reply, and sign again."""


class Lapsed(Unauthenticated, status=401, code="expired"):
    """The caller must renew its credential."""


class NoSession(Unauthenticated, status=401, code="no-session"):
    """The device must join this edge."""


class Forbidden(Rejected, status=403, code="forbidden"):
    """The caller's role may not do this."""


class Revoked(Forbidden, status=403, code="revoked"):
    """An operator has revoked the caller."""


class BadCode(Forbidden, InputError, status=403, code="bad-code"):
    """The invitation is unknown, used or expired."""


class NotFound(Rejected, status=404, code="not-found"):
    """There is no such route or thing."""


class NoSuchJob(NotFound, InputError, status=404, code="no-such-job"):
    """No job of that id was submitted."""


class TooLarge(Rejected, status=413, code="too-large"):
    """The body is above the route's limit."""


class Unavailable(HttpError, status=503, code="unavailable"):
    """It may work later. Clients retry, and raise this when their patience ends."""


class Busy(Unavailable, status=429, code="busy"):
    """The caller is above its rate limit."""


class DiskFull(Unavailable, status=507, code="disk-full"):
    """The server could not store the request, and has changed nothing."""


class LostBlobs(Unavailable, status=503, code="lost-blobs"):
    """A job's record names blobs that are not there."""


class CutOff(Unavailable, status=503, code="cut-off"):
    """The edge cannot tell who is revoked, or is revoked itself. Devices go to another."""


class Unreachable(Unavailable, status=502, code="unreachable"):
    """No reply came, so the request may or may not have been carried out."""


class WrongRoot(Unreachable, status=502, code="wrong-root"):
    """Whoever answers at the address has no certificate from the pinned root for the member that was dialled."""


def encode(error: HttpError) -> bytes:
    # An edge that cannot reach the cloud must not look dead to its own devices.
    code = Unavailable.code if isinstance(error, Unreachable) else error.code
    return json.dumps({"error": code, "message": str(error)}).encode()


def decode(status: int, body: bytes) -> HttpError:
    try:
        fields = json.loads(body[:8192])
        return _BY_CODE[fields["error"]](str(fields["message"]))
    except (ValueError, KeyError, TypeError, RecursionError):
        kind = Unavailable if status >= 500 or status == 429 else Rejected
        return kind(f"The server answered with status {status}.")
