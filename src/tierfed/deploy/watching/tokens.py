"""Tokens that let a scraper read one server's metrics. An operator signs them, and servers check them offline."""

import base64
import struct

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from tierfed.deploy.trust.keyring import Keyring
from tierfed.privacy.wire import Refused, require
from tierfed.protocol.credentials import Credential, Role

_PREFIX, _PURPOSE = "metrics1_", "metrics token"
_CLAIM = struct.Struct("<QQ")  # The server, so that an edge cannot use its token at another; and the expiry.
_SIGNATURE = 64


def issue(operator: Keyring, server: int, expires: float) -> str:
    claim = _CLAIM.pack(server, int(expires))
    data = claim + operator.sign(_PURPOSE, claim) + operator.credential_bytes
    return _PREFIX + base64.urlsafe_b64encode(data).decode().rstrip("=")


def signer(token: str, root: Ed25519PublicKey, server: int, now: float) -> Credential:
    """The operator behind a good token. Its credential may have been renewed since, so only revocation ends it."""
    try:
        data = base64.urlsafe_b64decode(token.removeprefix(_PREFIX) + "==")
    except ValueError:
        data = b""
    start = _CLAIM.size + _SIGNATURE
    if not token.startswith(_PREFIX) or len(data) <= start:
        raise Refused("Metrics need a bearer token. An operator gets one with `tierfed prometheus`.")
    operator = Credential.verified(data[start:], root)
    require(operator.role is Role.OPERATOR, "Only an operator may sign a metrics token.")
    operator.vouches(_PURPOSE, data[: _CLAIM.size], data[_CLAIM.size : start])
    meant, expires = _CLAIM.unpack_from(data)
    require(meant == server, "This metrics token is for another server.")
    require(now < expires, "This metrics token has expired. Run `tierfed prometheus` again.")
    return operator
