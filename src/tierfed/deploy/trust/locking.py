"""Secrets that rest in a server's stores, encrypted so that the stores and their backups alone open none."""

import hmac
import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from tierfed.privacy.wire import Refused

_PREFIX, _NONCE = b"locked1 ", 12


def _cipher(identity: Ed25519PrivateKey) -> AESGCM:
    return AESGCM(hmac.digest(identity.private_bytes_raw(), b"tierfed at rest", "sha256"))


def locked(identity: Ed25519PrivateKey, purpose: str, secret: bytes) -> bytes:
    return (
        _PREFIX + (nonce := os.urandom(_NONCE)) + _cipher(identity).encrypt(nonce, secret, purpose.encode())
    )


def unlocked(identity: Ed25519PrivateKey, purpose: str, stored: bytes) -> bytes:
    if (data := stored.removeprefix(_PREFIX)) == stored:  # As release 0.1.0 stored it.
        return stored
    try:
        return _cipher(identity).decrypt(data[:_NONCE], data[_NONCE:], purpose.encode())
    except (InvalidTag, ValueError):
        raise Refused("A stored secret is damaged, or belongs to another server.") from None
