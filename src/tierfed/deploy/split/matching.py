"""Finds the ids that all parties have. The edge compares keyed hashes, and never gets the key.

1. Each party publishes a fresh public key, signed with its identity.
2. The first party seals a fresh secret to each of those.
3. Each party sends the hashes of its ids under that secret, and gets back those that every party sent.
"""

import asyncio
import hmac
import secrets
import time
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from tierfed.core.arrays import Flags
from tierfed.core.errors import InputError
from tierfed.deploy.split.wire import ABSENCE, MOST_BYTES, Answer
from tierfed.privacy.wire import Refused, require
from tierfed.protocol.credentials import Role
from tierfed.protocol.field.messages import Message

if TYPE_CHECKING:
    from tierfed.deploy.members.membership import Membership

KEYS, SECRET, HASHES = range(3)
_HASH = np.dtype("S16")
MOST_IDS = MOST_BYTES // _HASH.itemsize
_LONGEST_NOTE = 2**16
_PURPOSE = "matching"
_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


class _Note(Message):
    credential: bytes
    parts: tuple[bytes, ...]
    signature: bytes


class _Notes(Message):
    notes: tuple[bytes, ...]  # In the order of the parties.


def matched(
    ids: Sequence[str], party: int, member: "Membership", context: bytes, swap: Callable[[int, bytes], bytes]
) -> Flags:
    """Which of `ids` every party has. `swap` sends one of the three messages, and waits for the others'."""
    if len(ids) > MOST_IDS:
        raise InputError(f"A party can align at most {MOST_IDS:,} rows over a network. Give it fewer.")

    def swapped(phase: int, *parts: bytes) -> list[tuple[bytes, ...]]:
        def statement(place: int, told: Sequence[bytes]) -> bytes:
            return b"%b-%d-%d-" % (context, phase, place) + _Notes(notes=tuple(told)).framed()

        own = _Note(
            credential=member.credential,
            parts=parts,
            signature=member.keyring.sign(_PURPOSE, statement(party, parts)),
        )
        notes = [_Note.unframed(note)[0] for note in _Notes.unframed(swap(phase, own.framed()))[0].notes]
        for place, note in enumerate(notes):
            member.verify(note.credential, Role.DEVICE).vouches(
                _PURPOSE, statement(place, note.parts), note.signature
            )
        return [note.parts for note in notes]

    mine, fresh = X25519PrivateKey.generate(), secrets.token_bytes(32)
    try:
        keys = [
            X25519PublicKey.from_public_bytes(key)
            for (key,) in swapped(KEYS, mine.public_key().public_bytes_raw())
        ]
        sealed = swapped(SECRET, *(_SUITE.encrypt(fresh, key, context) for key in keys if party == 0))[0]
        secret = _SUITE.decrypt(sealed[party], mine, context)
    except (InvalidTag, ValueError, IndexError):
        raise Refused(
            "The parties could not agree on a key, as when one of them has started again."
        ) from None
    hashes = np.array([hmac.digest(secret, id.encode(), "sha256")[: _HASH.itemsize] for id in ids], _HASH)
    common = swap(HASHES, np.sort(hashes).tobytes())  # Sorted, since their order would tell that of the ids.
    require(len(common) % _HASH.itemsize == 0, "The edge's list of hashes is malformed.")
    return np.isin(hashes, np.frombuffer(common, _HASH))


class Meeting:
    """The edge's side of one of the three messages."""

    def __init__(self, phase: int, parties: int) -> None:
        self._phase, self._parties, self._began = phase, parties, time.monotonic()
        self._sent: dict[int, bytes] = {}
        self._outcome: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()

    async def attend(self, party: int, data: bytes, hold: float) -> tuple[Answer, bytes]:
        """`data` is a byte that says whether the message follows, and then the message."""
        if data[:1] == b"\1" and party not in self._sent:
            fits = (
                (len(data) - 1) % _HASH.itemsize == 0 if self._phase == HASHES else len(data) < _LONGEST_NOTE
            )
            require(fits, "The message is malformed.")
            self._sent[party] = data[1:]
            if len(self._sent) == self._parties:
                self._outcome.set_result(await asyncio.to_thread(self._combined))
                self._sent = dict.fromkeys(self._sent, b"")
        if party not in self._sent:
            return Answer(state="resend"), b""
        await asyncio.wait([self._outcome], timeout=hold)
        if self._outcome.done():
            return Answer(state="done"), self._outcome.result()
        return Answer(state="abandoned" if time.monotonic() - self._began > ABSENCE else "wait"), b""

    def _combined(self) -> bytes:
        sent = [self._sent[party] for party in range(self._parties)]
        if self._phase != HASHES:
            return _Notes(notes=tuple(sent)).framed()
        return reduce(np.intersect1d, (np.frombuffer(data, _HASH) for data in sent)).tobytes()
