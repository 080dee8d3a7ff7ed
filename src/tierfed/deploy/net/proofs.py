"""Signed replies, for a server behind a platform that ends TLS. Each is bound to one request and its sender."""

import base64
import os
from collections.abc import Mapping
from functools import lru_cache

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from tierfed.deploy.net.errors import Unavailable
from tierfed.deploy.trust.keyring import Keyring
from tierfed.privacy.wire import Buffer, Refused, digest, require
from tierfed.protocol.credentials import Credential

CHALLENGE_HEADER, PROOF_HEADER = "tierfed-challenge", "tierfed-proof"
_PURPOSE = "reply"
_SIGNATURE = 64


def _head(method: str, target: bytes, size: bytes, authorization: bytes) -> str:
    return digest(*map(digest, (method.encode(), target, size, authorization))).hex()


def challenge(method: str, target: bytes, body: Buffer, authorization: str) -> str:
    """A nonce, and hashes of the request's head and body. So it also covers requests that are not signed."""
    head = _head(method, target, b"%d" % len(body), authorization.encode())
    return f"{os.urandom(16).hex()}.{head}.{digest(body).hex()}"


def _unaltered(challenge: bytes, place: int, found: str) -> None:
    # The client tries again. A refusal would let the platform put words in the server's mouth.
    if challenge.split(b".")[place : place + 1] != [found.encode()]:
        raise Unavailable("The request was altered on its way. Does a gateway treat bodies as text?")


def check_head(challenge: bytes, method: str, target: bytes, headers: Mapping[bytes, bytes]) -> None:
    """Before all else, since a refusal is signed too."""
    size = b"" if b"transfer-encoding" in headers else headers.get(b"content-length", b"0")
    _unaltered(challenge, 1, _head(method, target, size, headers.get(b"authorization", b"")))


def check_body(challenge: bytes, body: Buffer) -> None:
    _unaltered(challenge, 2, digest(body).hex())


def _statement(asked: bytes, status: int, clock: str, body: Buffer) -> bytes:
    return digest(asked) + digest(body) + f"{status} {clock}".encode()


def prove(keyring: Keyring, asked: bytes, status: int, clock: str, body: Buffer) -> str:
    """`asked` is the request's challenge."""
    signature = keyring.sign(_PURPOSE, _statement(asked, status, clock, body))
    return base64.b64encode(keyring.credential_bytes + signature).decode()


@lru_cache(maxsize=64)
def _signer(credential: bytes, root: bytes) -> Credential:
    return Credential.verified(credential, Ed25519PublicKey.from_public_bytes(root))


def check(
    proof: str, root: bytes, member: int, now: float, asked: bytes, status: int, clock: str, body: Buffer
) -> None:
    """Raise `Refused` unless `member` gave this very reply to that request."""
    try:
        data = base64.b64decode(proof, validate=True)
    except ValueError:
        raise Refused("Its signature is malformed.") from None
    signer = _signer(data[:-_SIGNATURE], root)
    require(signer.id == member, "It is signed by another member.")
    signer.check_current(now)
    signer.vouches(_PURPOSE, _statement(asked, status, clock, body), data[-_SIGNATURE:])
