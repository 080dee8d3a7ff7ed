"""The six messages by which an enrolled device joins an edge through its cluster's representative.

    1. device -> representative   Hello
    2. representative -> device   Challenge, from a stock that the edge signed
    3. device -> representative   Plea, which seals a Claim to the edge
    4. representative -> edge     the same Plea
    5. edge -> representative     Answer, which seals a Verdict to the device
    6. representative -> device   the same Answer

The representative only carries bytes. Both sealed messages have one length, whoever joins and whatever the
verdict.
"""

import hmac
import os
from dataclasses import dataclass, field
from typing import Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from pydantic import ValidationError

from tierfed.privacy.wire import Message, Refused, digest, require
from tierfed.protocol.clusters import Address, Id, Position, Record
from tierfed.protocol.credentials import Application, Credential, Role, Signed
from tierfed.protocol.signing import EPOCH_SIZE, Replays

SESSION = 600  # Seconds.
MAX_MESSAGE = 2048
_CLAIM_SIZE, _VERDICT_SIZE = 1024, 256
_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_ENROLMENT = b"tierfed enrolment"

Outcome = Literal["admitted", "revoked", "expired"]
_OUTCOMES: dict[bytes, Outcome] = {b"admitted": "admitted", b"revoked": "revoked", b"expired": "expired"}


class Details(Record):
    """What a device tells the edge of itself."""

    serial: Id  # Rises with each join, so that the cloud can order reports from different edges.
    position: Position | None = None
    offer: Address | None = None  # Where its relay listens, if it offers to be a representative.


@dataclass(frozen=True)
class Hello(Message, kind=67):
    nonce: bytes

    def check(self) -> None:
        require(len(self.nonce) == 16, "The hello is malformed.")


@dataclass(frozen=True)
class Challenge(Signed, kind=68):
    credential: bytes  # The edge's.
    epoch: bytes
    time: int
    nonce: bytes
    sealing_key: bytes


@dataclass(frozen=True)
class Claim(Signed, kind=69):
    transcript: bytes
    provider: bytes  # The root that issued the credential.
    credential: bytes
    details: bytes
    reply_key: bytes


@dataclass(frozen=True)
class Plea(Message, kind=70):
    hello: bytes
    challenge: bytes
    sealed: bytes = field(repr=False)


@dataclass(frozen=True)
class Verdict(Signed, kind=71):
    """If admitted: for `seconds`, this edge accepts requests that the device's key signs."""

    transcript: bytes
    raw_outcome: bytes
    cluster: int
    edge: int
    seconds: int
    epoch: bytes
    time: int

    def check(self) -> None:
        require(self.raw_outcome in _OUTCOMES and len(self.epoch) == EPOCH_SIZE, "The verdict is malformed.")

    @property
    def outcome(self) -> Outcome:
        return _OUTCOMES[self.raw_outcome]


@dataclass(frozen=True)
class Answer(Message, kind=72):
    sealed: bytes = field(repr=False)


def _seal(message: Message, size: int, key: bytes, transcript: bytes) -> bytes:
    padded = (message.to_bytes() + b"\1").ljust(size, b"\0")
    try:
        return _SUITE.encrypt(padded, X25519PublicKey.from_public_bytes(key), transcript)
    except (ValueError, InvalidTag):
        raise Refused("The key to seal to is malformed.") from None


def _unseal(sealed: bytes, key: X25519PrivateKey, transcript: bytes) -> bytes:
    try:
        return _SUITE.decrypt(sealed, key, transcript).rstrip(b"\0")[:-1]
    except (ValueError, InvalidTag):
        raise Refused("The sealed message was altered, or belongs to another join.") from None


def enrolment_key(root: Ed25519PrivateKey) -> X25519PrivateKey:
    seed = hmac.digest(root.private_bytes_raw(), _ENROLMENT, "sha256")
    return X25519PrivateKey.from_private_bytes(seed)


def seal_application(application: Application, key: bytes) -> bytes:
    """Whoever ends TLS in front of the cloud could otherwise redeem the code with a key of its own."""
    return _seal(application, 0, key, _ENROLMENT)


def open_application(sealed: bytes, root: Ed25519PrivateKey) -> Application:
    return Application.from_bytes(_unseal(sealed, enrolment_key(root), _ENROLMENT))


class Joining:
    """A device's side of one attempt to join `edge`."""

    def __init__(
        self, key: Ed25519PrivateKey, credential: bytes, root: Ed25519PublicKey, edge: int, details: Details
    ) -> None:
        self._key, self._credential, self._root, self._edge = key, credential, root, edge
        self._details = details.model_dump_json().encode()
        self._reply_key = X25519PrivateKey.generate()
        self._pending: tuple[Credential, bytes] | None = None
        self.hello = Hello(os.urandom(16)).to_bytes()

    def plea(self, challenge: bytes, now: float) -> bytes:
        offered = Challenge.from_bytes(challenge)
        edge = Credential.verified(offered.credential, self._root)
        is_edge = edge.role in (Role.EDGE, Role.CLOUD)
        require(is_edge and edge.id == self._edge, "The challenge is not from the edge that was asked.")
        require(now < edge.expires, "The edge's credential has expired.")
        offered.check_signer(edge.key)
        transcript = digest(self.hello, challenge)
        reply_key = self._reply_key.public_key().public_bytes_raw()
        claim = Claim(transcript, self._root.public_bytes_raw(), self._credential, self._details, reply_key)
        sealed = _seal(claim.signed(self._key), _CLAIM_SIZE, offered.sealing_key, transcript)
        plea = Plea(self.hello, challenge, sealed).to_bytes()
        self._pending = edge, digest(plea)
        return plea

    def verdict(self, answer: bytes) -> Verdict:
        if self._pending is None:
            raise Refused("An answer came before any plea.")
        edge, transcript = self._pending
        verdict = Verdict.from_bytes(_unseal(Answer.from_bytes(answer).sealed, self._reply_key, transcript))
        verdict.check_signer(edge.key)
        require(verdict.transcript == transcript, "The verdict belongs to another join.")
        return verdict


@dataclass(frozen=True)
class Applicant:
    """A device that has proved who it is. Whether it may join is the edge's to decide."""

    credential: Credential
    details: Details
    reply_key: bytes
    transcript: bytes


class Door:
    """An edge's side. It keeps nothing between a challenge and its plea."""

    def __init__(self, key: Ed25519PrivateKey, edge: int, root: Ed25519PublicKey, replays: Replays) -> None:
        self._key, self._edge, self._root, self._replays = key, edge, root, replays

    def challenge(self, credential: bytes, now: float) -> bytes:
        sealing_key = self._replays.sealing_key().public_key().public_bytes_raw()
        challenge = Challenge(credential, self._replays.epoch, int(now), os.urandom(16), sealing_key)
        return challenge.signed(self._key).to_bytes()

    def hear(self, data: bytes, now: float) -> Applicant:
        plea = Plea.from_bytes(data)
        Hello.from_bytes(plea.hello)
        challenge = Challenge.from_bytes(plea.challenge)
        challenge.check_signer(self._key.public_key())
        transcript = digest(plea.hello, plea.challenge)
        claim = Claim.from_bytes(_unseal(plea.sealed, self._replays.sealing_key(), transcript))
        require(claim.provider == self._root.public_bytes_raw(), "The device is of another federation.")
        credential = Credential.verified(claim.credential, self._root)
        require(credential.role is Role.DEVICE, "Only a device can join an edge.")
        claim.check_signer(credential.key)
        require(claim.transcript == transcript, "The claim belongs to another join.")
        try:
            details = Details.model_validate_json(claim.details)
        except ValidationError:
            raise Refused("The device's details are malformed.") from None
        # Once for each device, so that no representative can spend a challenge that it gave to another.
        once = digest(challenge.nonce, credential.raw_key)
        self._replays.accept(challenge.epoch, challenge.time, once, now)
        return Applicant(credential, details, claim.reply_key, digest(data))

    def answer(self, applicant: Applicant, outcome: Outcome, cluster: int, seconds: int, now: float) -> bytes:
        verdict = Verdict(
            applicant.transcript,
            outcome.encode(),
            cluster,
            self._edge,
            seconds,
            self._replays.epoch,
            int(now),
        ).signed(self._key)
        return Answer(_seal(verdict, _VERDICT_SIZE, applicant.reply_key, applicant.transcript)).to_bytes()
