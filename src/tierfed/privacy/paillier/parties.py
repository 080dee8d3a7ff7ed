"""What a device, an edge and the cloud each do in one encrypted sum. None of it does I/O."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from gmpy2 import gcd, mpz

from tierfed.core.arrays import Floats
from tierfed.core.sums import Partial
from tierfed.privacy.fixed_point import MAX_MEMBERS, Encoding
from tierfed.privacy.paillier import packing
from tierfed.privacy.paillier.blinding import Big
from tierfed.privacy.paillier.cipher import MAX_BITS, MIN_BITS, PrivateKey, PublicKey
from tierfed.privacy.wire import (
    Enrolled,
    Members,
    Message,
    Refused,
    Repeated,
    TooFew,
    digest,
    require,
    verify,
)


@dataclass(frozen=True)
class Certificate(Message, kind=32):
    """The cloud's public key, signed by the federation's root so that no edge can put in its own."""

    n: bytes = field(repr=False)
    base: bytes = field(repr=False)
    signature: bytes

    def check(self) -> None:
        key = self.key
        require(MIN_BITS <= key.n.bit_length() <= MAX_BITS, f"A key takes {MIN_BITS} to {MAX_BITS} bits.")
        hides = key.base < key.square and gcd(2 * key.base * (key.base**2 - 1), key.n) == 1
        require(hides, "This is not a Paillier key.")

    @classmethod
    def issue(cls, key: PublicKey, root: Ed25519PrivateKey) -> Self:
        n, base = (int(number).to_bytes(-(-number.bit_length() // 8)) for number in (key.n, key.base))
        return cls(n, base, root.sign(cls(n, base, b"").statement))

    @cached_property
    def key(self) -> PublicKey:
        return PublicKey(mpz.from_bytes(self.n), mpz.from_bytes(self.base))

    @property
    def statement(self) -> bytes:
        return b"tierfed paillier key" + digest(*self.pieces(without="signature"))


@dataclass(frozen=True)
class Terms(Message, kind=33):
    """One sum. `members` counts the devices under all edges, and sets the room left for carries."""

    sum_id: bytes
    certificate: bytes = field(repr=False)
    members: int
    min_group: int
    length: int
    statistics: bool

    def check(self) -> None:
        require(0 < len(self.sum_id) <= 128, "A sum's id takes 1 to 128 bytes.")
        require(self.min_group >= 2, "A sum over one device hides nothing: min_group must be at least 2.")
        require(1 <= self.members <= MAX_MEMBERS, f"A sum takes 1 to {MAX_MEMBERS:,} devices.")
        require(self.certified, "The sum has no key.")

    @cached_property
    def certified(self) -> Certificate:
        return Certificate.from_bytes(self.certificate)

    @property
    def key(self) -> PublicKey:
        return self.certified.key

    @cached_property
    def encoding(self) -> Encoding:
        return Encoding(self.length, self.members, self.statistics)

    @property
    def max_message_size(self) -> int:
        """No upload or edge's sum is longer, so a driver need buffer no more."""
        return 256 + 8 * self.members + packing.packed_size(self.key, self.encoding.words)

    def statement(self, device: int, ciphertexts: bytes) -> bytes:
        return b"tierfed paillier upload" + digest(*self.pieces(), device.to_bytes(8), ciphertexts)


@dataclass(frozen=True)
class Upload(Message, kind=34):
    sum_id: bytes
    device: int
    ciphertexts: bytes = field(repr=False)
    signature: bytes


@dataclass(frozen=True)
class EdgeSum(Message, kind=35):
    sum_id: bytes
    devices: Members
    ciphertexts: bytes = field(repr=False)


def encrypt_upload(
    terms: Terms,
    device: int,
    identity: Ed25519PrivateKey,
    vector: Floats,
    weight: float,
    *,
    root: Ed25519PublicKey,
    min_group: int = 3,
) -> Upload:
    """A device's one message. `root` and `min_group` are its own. Raises `Refused` or `OutOfRange`."""
    verify(root, terms.certified.signature, terms.certified.statement, "the federation's root")
    require(
        terms.min_group >= min_group,
        f"This sum could be opened over {terms.min_group} devices; the policy asks for {min_group}.",
    )
    plaintexts = packing.pack(terms.key, terms.encoding.encode(vector, weight))
    ciphertexts = packing.write(terms.key, terms.key.encrypt(plaintexts))
    return Upload(terms.sum_id, device, ciphertexts, identity.sign(terms.statement(device, ciphertexts)))


class Edge:
    """Adds one group's uploads. It holds no secret: after a crash, give a new one the stored uploads."""

    def __init__(self, terms: Terms, members: Iterable[int], enrolled: Enrolled) -> None:
        self.terms, self._members, self._enrolled = terms, frozenset(members), enrolled
        self._signatures: dict[int, bytes] = {}
        self._total: list[Big] = []
        self._closed = False

    def receive(self, upload: Message) -> None:
        """Add a device's upload, or raise `Refused` and change nothing."""
        if not isinstance(upload, Upload):
            raise Refused(f"Devices send no {type(upload).__name__} message.")
        terms, device = self.terms, upload.device
        require(upload.sum_id == terms.sum_id, "The message is for another sum.")
        require(device in self._members, f"Device {device} is not a member of this sum.")
        ciphertexts = packing.read(terms.key, upload.ciphertexts, terms.encoding.words)
        statement = terms.statement(device, upload.ciphertexts)
        verify(self._enrolled.get(device), upload.signature, statement, f"device {device}")
        if self._signatures.get(device) == upload.signature:
            raise Repeated("This upload has been accepted.")
        require(device not in self._signatures, f"Device {device} has already sent another upload.")
        require(not self._closed, "The upload is too late.")
        self._total = terms.key.add(self._total, ciphertexts) if self._total else ciphertexts
        self._signatures[device] = upload.signature

    def close(self) -> EdgeSum:
        """Fix the members for good: two sums that differ by a device would expose it. Raises `TooFew`."""
        self._closed = True
        devices, terms = tuple(sorted(self._signatures)), self.terms
        if len(devices) < terms.min_group:
            raise TooFew(f"Only {len(devices)} devices remain, and an edge's sum needs {terms.min_group}.")
        return EdgeSum(terms.sum_id, devices, packing.write(terms.key, self._total))


def open_total(key: PrivateKey, terms: Terms, sums: Iterable[EdgeSum]) -> Partial:
    """Add the edges' sums, and decrypt only their total. Raises `Refused`, `TooFew` or `ImplausibleSum`."""
    require(key.public.n == terms.key.n, "The sum was encrypted to another key.")
    devices: set[int] = set()
    total: list[Big] = []
    for part in sums:
        require(part.sum_id == terms.sum_id, "An edge's sum belongs to another sum.")
        require(len(part.devices) >= terms.min_group, "An edge's sum covers too few devices.")
        require(devices.isdisjoint(part.devices), "A device is counted by two edges.")
        ciphertexts = packing.read(terms.key, part.ciphertexts, terms.encoding.words)
        total = terms.key.add(total, ciphertexts) if total else ciphertexts
        devices.update(part.devices)
    if not devices:
        raise TooFew("No edge had enough devices for a sum.")
    require(len(devices) <= terms.members, "The edges added more devices than the sum has room for.")
    words = packing.unpack(terms.key, key.decrypt(total), terms.encoding.words)
    values, weight = terms.encoding.decode(words, terms=len(devices))
    return Partial(values, float(weight), np.array(sorted(devices), np.int64))
