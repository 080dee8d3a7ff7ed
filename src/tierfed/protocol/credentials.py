"""Who is who: invitation codes, and the credentials that the federation's root signs."""

import base64
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from tierfed.core.errors import InputError
from tierfed.privacy.wire import Buffer, Message, Refused, digest, require

CLOUD = 0  # The id of the cloud, and of the edge that it also runs.
LIFETIME = 30 * 86400
RENEW_WITHIN = 20 * 86400
MAX_NAME = 100  # Bytes of UTF-8.
SECRET_SIZE = 16


class Role(StrEnum):
    CLOUD = "cloud"
    EDGE = "edge"
    DEVICE = "device"
    OPERATOR = "operator"


_ROLES = {role.encode(): role for role in Role}


class Expired(Refused):
    """A genuine credential that its holder has not renewed."""


def _statement(purpose: str, data: Buffer) -> bytes:
    # The purpose keeps a signature from being used for anything else, TLS and X.509 included.
    return b"tierfed " + purpose.encode() + b"\0" + digest(data)


def sign(key: Ed25519PrivateKey, purpose: str, data: Buffer) -> bytes:
    return key.sign(_statement(purpose, data))


def check_signature(key: Ed25519PublicKey, purpose: str, data: Buffer, signature: bytes) -> None:
    try:
        key.verify(signature, _statement(purpose, data))
    except InvalidSignature:
        raise Refused(f"The signature on this {purpose} is wrong.") from None


@dataclass(frozen=True)
class Signed(Message):
    """A message that is built without a signature, and then `signed`."""

    signature: bytes = field(default=b"", kw_only=True, repr=False)

    def signed(self, key: Ed25519PrivateKey) -> Self:
        return replace(self, signature=sign(key, type(self).__name__.lower(), self._unsigned))

    def check_signer(self, key: Ed25519PublicKey) -> None:
        check_signature(key, type(self).__name__.lower(), self._unsigned, self.signature)

    @property
    def _unsigned(self) -> bytes:
        return b"".join(self.pieces(without="signature"))


def is_name(name: str) -> bool:
    return name.isprintable() and name == name.strip() and 0 < len(name.encode()) <= MAX_NAME


def checked_name(name: str) -> str:
    if not is_name(name):
        raise InputError(
            f"A name takes 1 to {MAX_NAME} bytes of printable text, with no space at either end."
        )
    return name


@dataclass(frozen=True)
class Credential(Signed, kind=64):
    """The root's word that a key belongs to a member. Anyone who has the root's public key can check it."""

    id: int
    raw_role: bytes
    raw_name: bytes
    raw_key: bytes = field(repr=False)
    expires: int

    def check(self) -> None:
        require(self.raw_role in _ROLES and len(self.raw_key) == 32, "The credential is malformed.")
        require(is_name(self.name), "The credential's name is malformed.")

    @classmethod
    def issue(cls, root: Ed25519PrivateKey, id: int, role: Role, name: str, key: bytes, now: float) -> Self:
        return cls(id, role.encode(), name.encode(), key, int(now + LIFETIME)).signed(root)

    @classmethod
    def verified(cls, data: bytes, root: Ed25519PublicKey) -> Self:
        credential = cls.from_bytes(data)
        try:
            credential.check_signer(root)
        except Refused:
            raise Refused("The credential was not signed by this federation's root.") from None
        return credential

    @property
    def role(self) -> Role:
        return _ROLES[self.raw_role]

    @cached_property
    def name(self) -> str:
        return self.raw_name.decode(errors="surrogateescape")

    @cached_property
    def key(self) -> Ed25519PublicKey:
        return Ed25519PublicKey.from_public_bytes(self.raw_key)

    def check_current(self, now: float) -> None:
        if now >= self.expires:
            raise Expired(f"The credential of {self.name!r} has expired.")

    def due(self, now: float) -> bool:
        return now >= self.expires - RENEW_WITHIN

    def vouches(self, purpose: str, data: Buffer, signature: bytes) -> None:
        """Raise `Refused` unless this member made `signature` with `sign`."""
        check_signature(self.key, purpose, data, signature)


@dataclass(frozen=True)
class Application(Signed, kind=65):
    """Redeems a code. It is signed with the key that it asks the root to certify."""

    secret: bytes = field(repr=False)
    raw_key: bytes

    def check(self) -> None:
        require(len(self.secret) == SECRET_SIZE and len(self.raw_key) == 32, "The application is malformed.")


@dataclass(frozen=True)
class Papers(Message, kind=66):
    """What the root gives a member: its credential, and a TLS certificate (PEM) for the same key."""

    credential: bytes
    certificate: bytes


@dataclass(frozen=True)
class Code:
    """An invitation, as one word that survives a shell, a chat window and a double click."""

    role: Role
    root: bytes
    secret: bytes = field(repr=False)
    address: str

    def __str__(self) -> str:
        data = self.root + self.secret + self.address.removeprefix("https://").encode()
        word = base64.b32encode(digest(self.role.encode(), data)[:3] + data).decode()
        return f"{self.role}1_{word.rstrip('=').lower()}"

    @classmethod
    def parse(cls, text: str) -> Self:
        role, _, word = (text := text.strip()).partition("1_")
        try:
            data = base64.b32decode(word.upper() + "=" * (-len(word) % 8))
            code = cls(
                Role(role),
                data[3:35],
                data[35:51],
                "https://" * (b"://" not in data[51:]) + data[51:].decode(),
            )
            if len(data) > 51 and str(code) == text:
                return code
        except ValueError:
            pass
        raise InputError("This is not a whole invitation code. Copy all that `tierfed invite` printed.")
