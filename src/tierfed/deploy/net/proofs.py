"""Signed replies, for a server behind a platform that ends TLS. Each is bound to one request and its sender."""

import base64
import os
from functools import lru_cache

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from tierfed.deploy.net.errors import Unauthenticated
from tierfed.deploy.trust.keyring import Keyring
from tierfed.privacy.wire import Buffer, Refused, digest, require
from tierfed.protocol.credentials import Credential

CHALLENGE_HEADER, PROOF_HEADER = "tierfed-challenge", "tierfed-proof"
_PURPOSE = "reply"
_SIGNATURE = 64


def _request(method: str, target: bytes, body: Buffer) -> str:
    return digest(digest(body), method.encode(), b" ", target).hex()


def challenge(method: str, target: bytes, body: Buffer) -> str:
    """A nonce, and the request's hash, which covers the requests that are not signed too."""
    return os.urandom(16).hex() + _request(method, target, body)


def check_challenge(sent: bytes, method: str, target: bytes, body: Buffer) -> None:
    if not sent.endswith(_request(method, target, body).encode()):
        raise Unauthenticated("The request was altered on its way. Does a gateway treat bodies as text?")


def _statement(asked: bytes, status: int, clock: str, body: Buffer) -> bytes:
    return digest(asked) + digest(body) + f"{status} {clock}".encode()


def prove(keyring: Keyring, asked: bytes, status: int, clock: str, body: Buffer) -> str:
    """`asked` is the request's challenge, and then its Authorization header."""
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
