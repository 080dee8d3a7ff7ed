"""The messages of one masked sum. The server sends those on the left, and each device answers.

Roster      Advert      fresh keys, signed
Peers       Shares      shares of the device's two secrets, sealed to each peer
Inbox       Upload      the masked vector
Survivors   Confirm     tells each peer, past the server, which list the device was shown
Quorum      Reveal      one kind of share for each peer
"""

import hmac
import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from tierfed.privacy.fixed_point import Encoding
from tierfed.privacy.masks import shamir
from tierfed.privacy.masks.primitives import FINGERPRINT_SIZE, KEY_SIZE, NONCE_SIZE, SEAL_SIZE, tag
from tierfed.privacy.wire import (
    Buffer,
    Enrolled,
    Members,
    Message,
    Parcels,
    digest,
    owners,
    require,
    verify,
)

MAX_ROSTER = 1024  # A bound on any message. Groups are formed far smaller.
MAX_LENGTH = 2**29  # Keeps each mask within the 64 GB that GCM gives for one key.
SIGNATURE_SIZE = 64
BOX_SIZE = SEAL_SIZE + 2 * shamir.SIZE


def threshold(n: int, min_group: int) -> int:
    """How many of a group of `n` must stay to the end for its sum to be opened.

    >>> [threshold(n, 3) for n in (3, 4, 10, 32)]
    [3, 3, 7, 22]
    """
    return max(min_group, 2 * n // 3 + 1)


def _require_size(parcels: Parcels, size: int) -> None:
    fits = len(parcels) <= MAX_ROSTER and all(len(data) == size for _, data in parcels)
    require(fits, "The message has too many parts, or one of the wrong size.")


@dataclass(frozen=True)
class Roster(Message, kind=1):
    """The terms of one sum. Every key and signature in the sum is bound to all of them."""

    sum_id: bytes
    members: Members
    min_group: int
    length: int
    statistics: bool
    server_key: bytes

    def check(self) -> None:
        require(0 < len(self.sum_id) <= 128, "A sum's id takes 1 to 128 bytes.")
        require(self.min_group >= 2, "A sum over one device hides nothing: min_group must be at least 2.")
        require(
            self.min_group <= len(self.members) <= MAX_ROSTER,
            f"A masked group takes {self.min_group} to {MAX_ROSTER} devices, not {len(self.members)}.",
        )
        require(self.length <= MAX_LENGTH, f"A masked vector holds at most {MAX_LENGTH:,} values.")
        require(len(self.server_key) == KEY_SIZE, "The server's key has the wrong size.")

    @cached_property
    def context(self) -> bytes:
        return digest(b"tierfed masked sum", *self.pieces())

    @cached_property
    def threshold(self) -> int:
        return threshold(len(self.members), self.min_group)

    @cached_property
    def encoding(self) -> Encoding:
        return Encoding(self.length, len(self.members), self.statistics)

    @cached_property
    def places(self) -> dict[int, int]:
        """Each member's number as a holder of shares."""
        return {device: place for place, device in enumerate(self.members, start=1)}

    @property
    def max_message_size(self) -> int:
        """No message of this sum is longer, so a driver need buffer no more."""
        return 256 + max(8 * self.encoding.words, 192 * len(self.members))


@dataclass(frozen=True)
class Addressed(Message):
    """A message from or to one device."""

    sum_id: bytes
    device: int


@dataclass(frozen=True)
class Advert(Addressed, kind=2):
    """`keys` is the public key that boxes are sealed to, the one that masks come from, and a signature."""

    keys: bytes

    def check(self) -> None:
        require(len(self.keys) == 2 * KEY_SIZE + SIGNATURE_SIZE, "The advert's keys have the wrong size.")


def advert_statement(roster: Roster, device: int, keys: bytes) -> bytes:
    return b"tierfed advert" + roster.context + device.to_bytes(8) + keys[: 2 * KEY_SIZE]


def verify_keys(roster: Roster, enrolled: Enrolled, device: int, keys: bytes) -> None:
    require(device in roster.places, f"Device {device} is not a member of this sum.")
    statement = advert_statement(roster, device, keys)
    verify(enrolled.get(device), keys[2 * KEY_SIZE :], statement, f"device {device}")


def sealing_key(keys: bytes) -> bytes:
    return keys[:KEY_SIZE]


def masking_key(keys: bytes) -> bytes:
    return keys[KEY_SIZE : 2 * KEY_SIZE]


@dataclass(frozen=True)
class Tagged(Addressed):
    """A message authenticated by the key that its device and the server agreed for this sum."""

    tag: bytes = field(default=b"", kw_only=True)

    def tagged(self, key: bytes) -> Self:
        return replace(self, tag=tag(key, self.pieces(without="tag"), os.urandom(NONCE_SIZE)))

    def authenticate(self, key: bytes) -> None:
        require(len(self.tag) == SEAL_SIZE, "The message's tag has the wrong size.")
        expected = tag(key, self.pieces(without="tag"), self.tag[:NONCE_SIZE])
        require(hmac.compare_digest(expected, self.tag), "The message was altered, or is for another sum.")


@dataclass(frozen=True)
class Peers(Tagged, kind=3):
    """The signed keys of everyone who sent an advert."""

    keys: Parcels

    def check(self) -> None:
        _require_size(self.keys, 2 * KEY_SIZE + SIGNATURE_SIZE)


@dataclass(frozen=True)
class Shares(Tagged, kind=4):
    """A box for each peer. The fingerprints of its two shares let the server refuse a false `Reveal`."""

    boxes: Parcels
    fingerprints: Parcels

    def check(self) -> None:
        _require_size(self.boxes, BOX_SIZE)
        _require_size(self.fingerprints, 2 * FINGERPRINT_SIZE)
        require(owners(self.boxes) == owners(self.fingerprints), "Each box needs its fingerprints.")


@dataclass(frozen=True)
class Inbox(Tagged, kind=5):
    """The boxes sealed to this device, by sender. It masks with exactly these peers."""

    boxes: Parcels

    def check(self) -> None:
        _require_size(self.boxes, BOX_SIZE)


@dataclass(frozen=True)
class Upload(Tagged, kind=6):
    """Little-endian 64-bit words."""

    words: Buffer = field(repr=False)

    def check(self) -> None:
        require(len(self.words) % 8 == 0, "The upload is not a whole number of words.")


@dataclass(frozen=True)
class Survivors(Tagged, kind=7):
    """The devices whose uploads are in the sum."""

    members: Members


@dataclass(frozen=True)
class Confirm(Tagged, kind=8):
    """For each survivor, an empty box that opens only with the same list of survivors."""

    boxes: Parcels

    def check(self) -> None:
        _require_size(self.boxes, SEAL_SIZE)


@dataclass(frozen=True)
class Quorum(Tagged, kind=9):
    """The confirmations sealed to this device, by sender."""

    boxes: Parcels

    def check(self) -> None:
        _require_size(self.boxes, SEAL_SIZE)


@dataclass(frozen=True)
class Reveal(Tagged, kind=10):
    """Shares of each survivor's own mask, and of the masking key of each device that dropped out."""

    seeds: Parcels
    keys: Parcels

    def check(self) -> None:
        _require_size(self.seeds + self.keys, shamir.SIZE)
        both = set(owners(self.seeds)) & set(owners(self.keys))
        require(not both, "Both kinds of share for one device would expose its vector.")
