"""Key agreement, sealed boxes, tags and mask streams, all from the `cryptography` library."""

import os
from collections.abc import Iterable, Sequence

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from tierfed.privacy.fixed_point import Words
from tierfed.privacy.wire import Buffer, Refused, digest

KEY_SIZE = 32
NONCE_SIZE = 12
SEAL_SIZE = NONCE_SIZE + 16
FINGERPRINT_SIZE = 16
WORD = np.dtype("<i8")
_BLOCK = 1 << 16  # Words masked at a time, so that they stay in the processor's cache.


class KeyPair:
    """An X25519 key that serves one sum, named by `context`."""

    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self._private = X25519PrivateKey.from_private_bytes(secret)
        self.public = self._private.public_key().public_bytes_raw()

    def agree(self, public: bytes, context: bytes) -> bytes:
        """The key that only we and the owner of `public` can derive."""
        try:
            shared = self._private.exchange(X25519PublicKey.from_public_bytes(public))
        except ValueError:
            raise Refused("A public key is one that would give a known shared secret.") from None
        info = b"tierfed masks" + min(self.public, public) + max(self.public, public)
        return HKDF(hashes.SHA256(), KEY_SIZE, context, info).derive(shared)


def seal(key: bytes, content: bytes, label: bytes) -> bytes:
    nonce = os.urandom(NONCE_SIZE)
    return nonce + AESGCM(key).encrypt(nonce, content, label)


def unseal(key: bytes, box: bytes, label: bytes) -> bytes:
    try:
        return AESGCM(key).decrypt(box[:NONCE_SIZE], box[NONCE_SIZE:], label)
    except InvalidTag:
        raise Refused("A sealed box was altered, or made for another device, sum or list.") from None


def tag(key: bytes, pieces: Iterable[Buffer], nonce: bytes) -> bytes:
    """The nonce and a GMAC, which covers a long upload ten times faster than a signature's hash."""
    state = Cipher(algorithms.AES(key), modes.GCM(nonce)).encryptor()
    for piece in pieces:
        for start in range(0, len(piece), 1 << 30):  # OpenSSL counts bytes in a 32-bit integer.
            state.authenticate_additional_data(piece[start : start + (1 << 30)])
    state.finalize()
    return nonce + state.tag


def fingerprint(share: bytes) -> bytes:
    return digest(b"tierfed share", share)[:FINGERPRINT_SIZE]


def apply_masks(words: Words, *, plus: Sequence[bytes], minus: Sequence[bytes]) -> None:
    """Add or subtract, in place and modulo 2**64, the AES-256 counter-mode stream of each key.

    The stream is drawn through GCM, whose code in OpenSSL is the better vectorised. Its tag is never made.
    """
    streams = [
        (operation, Cipher(algorithms.AES(key), modes.GCM(bytes(NONCE_SIZE))).encryptor())
        for operation, keys in ((np.add, plus), (np.subtract, minus))
        for key in keys
    ]
    longest = min(_BLOCK, len(words))
    zeros = memoryview(bytes(8 * longest))
    scratch = np.empty(longest + 2, WORD)  # `update_into` wants a spare cipher block.
    output = scratch.data.cast("B")
    for start in range(0, len(words), _BLOCK):
        block = words[start : start + _BLOCK]
        source, mask = zeros[: block.nbytes], scratch[: len(block)]
        for operation, stream in streams:
            stream.update_into(source, output)
            operation(block, mask, out=block)
