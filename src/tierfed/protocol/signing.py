"""Signed requests, and the memory that refuses their replay.

A server draws a new random epoch each time that it starts, and a request names the epoch. So the nonces that
it has seen can stay in memory: what was signed before a crash is refused after it. Times are the server's. A
client learns both from its first refusal, so its own clock may be wrong.
"""

import base64
import os
import struct
from typing import NamedTuple, Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from tierfed.privacy.wire import Buffer, Refused, digest, require
from tierfed.protocol.credentials import Credential, sign

WINDOW = 30  # Seconds for which a request or a challenge is fresh.
EPOCH_SIZE = 16

# Packed by hand, since this is the one message that every request carries.
_HEAD = struct.Struct(f"<Bq{EPOCH_SIZE}sq16s32sHH")
_SCHEME = b"Tierfed "
_VERSION = 1


class Stale(Refused):
    """Signed for another time, or before the server last started. The sender should sign afresh."""


class Replayed(Refused):
    def __init__(self) -> None:
        super().__init__("The message is a replay.")


class Stamp(NamedTuple):
    """The Authorization header."""

    recipient: int
    epoch: bytes
    time: int
    nonce: bytes
    body_hash: bytes
    credential: bytes
    on_behalf: bytes  # The credential of the device whose request an edge forwards, or nothing.
    signature: bytes

    def _packed(self) -> bytes:
        head = _HEAD.pack(_VERSION, *self[:5], len(self.credential), len(self.on_behalf))
        return head + self.credential + self.on_behalf

    def statement(self, method: str, target: bytes) -> bytes:
        return self._packed() + method.encode() + b" " + target

    def header(self) -> str:
        return (_SCHEME + base64.b64encode(self._packed() + self.signature)).decode()

    @classmethod
    def parse(cls, header: bytes) -> Self:
        require(header.startswith(_SCHEME), "The request is not signed.")
        try:
            data = base64.b64decode(header[len(_SCHEME) :], validate=True)
            version, recipient, epoch, time, nonce, body_hash, first, second = _HEAD.unpack_from(data)
        except (ValueError, struct.error):
            raise Refused("The request's signature is malformed.") from None
        require(version == _VERSION, f"The request has version {version}; this tierfed reads {_VERSION}.")
        rest = data[_HEAD.size :]
        require(len(rest) == first + second + 64, "The request's signature is malformed.")
        return cls(recipient, epoch, time, nonce, body_hash, rest[:first], rest[first:-64], rest[-64:])

    def verify(self, sender: Credential, recipient: int, method: str, target: bytes) -> None:
        require(self.recipient == recipient, "The request was signed for another server.")
        sender.vouches("request", self.statement(method, target), self.signature)

    def check_body(self, body: Buffer) -> None:
        require(digest(body) == self.body_hash, "The request's body is not the one that was signed.")


def stamp(
    key: Ed25519PrivateKey,
    credential: bytes,
    method: str,
    target: str,
    body: Buffer,
    *,
    recipient: int,
    epoch: bytes,
    now: float,
    on_behalf: bytes = b"",
) -> Stamp:
    draft = Stamp(recipient, epoch, int(now), os.urandom(16), digest(body), credential, on_behalf, b"")
    return draft._replace(signature=sign(key, "request", draft.statement(method, target.encode())))


class Replays:
    """Accepts each nonce once. It remembers only the fresh ones, since the rest are refused as stale."""

    def __init__(self) -> None:
        self.epoch = os.urandom(EPOCH_SIZE)
        self._seen: dict[int, set[bytes]] = {}
        self._now = 0.0
        self._sealing_key = X25519PrivateKey.generate()

    def sealing_key(self) -> X25519PrivateKey:
        """What pleas are sealed to. Like the epoch, it is the same for all that share this memory."""
        return self._sealing_key

    def accept(self, epoch: bytes, time: int, nonce: bytes, now: float) -> None:
        if now < self._now - 1:  # The clock was set back, so forgotten nonces would be fresh again.
            self.epoch = os.urandom(EPOCH_SIZE)
            self._seen, self._now = {}, now
        self._now = max(self._now, now)
        if epoch != self.epoch or abs(time - self._now) > WINDOW:
            raise Stale("The message is too old, or was made before the server last started.")
        if time not in self._seen:
            self._seen = {when: seen for when, seen in self._seen.items() if when >= self._now - WINDOW}
        seen = self._seen.setdefault(time, set())
        if nonce in seen:
            raise Replayed
        seen.add(nonce)
