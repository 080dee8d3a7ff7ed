"""Frozen messages for secure sums, checked when built, and their bytes.

The bytes are a version, the kind of message, and then its fields in order. Each message has exactly one
encoding, so signatures and tags can be computed over it.
"""

import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from tierfed.core.errors import TierfedError

VERSION = 1

Buffer: TypeAlias = bytes | memoryview
Members: TypeAlias = tuple[int, ...]  # Device ids, ascending.
Parcels: TypeAlias = tuple[tuple[int, bytes], ...]  # Bytes for or from each of some devices, ascending.
Enrolled: TypeAlias = Mapping[int, Ed25519PublicKey]

_INT = struct.Struct("<q")


class Refused(TierfedError):
    """A message that is malformed, forged or out of turn. Its receiver's state has not changed."""


class Repeated(Refused):
    """The very message that was accepted before. A driver may acknowledge it again."""


class TooFew(TierfedError):
    """So many devices have dropped out that the sum may not be opened."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refused(reason)


def digest(*parts: Buffer) -> bytes:
    state = hashes.Hash(hashes.SHA256())
    for part in parts:
        state.update(part)
    return state.finalize()


def verify(key: Ed25519PublicKey | None, signature: bytes, statement: bytes, signer: str) -> None:
    if key is None:
        raise Refused(f"The key of {signer} is not enrolled.")
    try:
        key.verify(signature, statement)
    except InvalidSignature:
        raise Refused(f"The signature of {signer} is wrong, or was made for another sum.") from None


class _Reader:
    def __init__(self, data: memoryview) -> None:
        self.rest = data

    def take(self, size: int) -> memoryview:
        require(0 <= size <= len(self.rest), "The message is cut short.")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def number(self) -> int:
        return int(_INT.unpack(self.take(8))[0])

    def buffer(self) -> memoryview:
        return self.take(self.number())

    def flag(self) -> bool:
        value = self.take(1)[0]
        require(value < 2, "The message has a flag that is neither true nor false.")
        return bool(value)

    def members(self) -> Members:
        return tuple(number for (number,) in _INT.iter_unpack(self.take(8 * self.number())))

    def parcels(self) -> Parcels:
        return tuple((device, bytes(self.buffer())) for device in self.members())


def _is_number(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_buffer(value: Any) -> bool:
    if isinstance(value, memoryview):
        return value.readonly and value.format == "B" and value.ndim == 1 and value.contiguous
    return type(value) is bytes


def _is_members(value: Any) -> bool:
    return type(value) is tuple and all(map(_is_number, value)) and all(a < b for a, b in pairwise(value))


def _is_parcels(value: Any) -> bool:
    return (
        type(value) is tuple
        and all(type(pair) is tuple and len(pair) == 2 and type(pair[1]) is bytes for pair in value)
        and _is_members(owners(value))
    )


def owners(parcels: Parcels) -> Members:
    return tuple([device for device, _ in parcels])


def _write_buffer(value: Buffer) -> list[Buffer]:
    return [_INT.pack(len(value)), value]


def _write_members(value: Members) -> list[Buffer]:
    return [struct.pack(f"<{len(value) + 1}q", len(value), *value)]


def _write_parcels(value: Parcels) -> list[Buffer]:
    return [*_write_members(owners(value)), b"".join([_INT.pack(len(data)) + data for _, data in value])]


class _Codec(NamedTuple):
    accepts: Callable[[Any], bool]
    write: Callable[[Any], list[Buffer]]
    read: Callable[[_Reader], Any]


_CODECS: dict[Any, _Codec] = {
    int: _Codec(_is_number, lambda value: [_INT.pack(value)], _Reader.number),
    bool: _Codec(lambda value: type(value) is bool, lambda value: [bytes([value])], _Reader.flag),
    bytes: _Codec(lambda value: type(value) is bytes, _write_buffer, lambda reader: bytes(reader.buffer())),
    Buffer: _Codec(_is_buffer, _write_buffer, _Reader.buffer),
    Members: _Codec(_is_members, _write_members, _Reader.members),
    Parcels: _Codec(_is_parcels, _write_parcels, _Reader.parcels),
}
_KINDS: dict[int, type["Message"]] = {}


@dataclass(frozen=True)
class Message:
    """A subclass gives its `kind`, a byte that never changes, and fields of the types above."""

    kind: ClassVar[int]

    def __init_subclass__(cls, kind: int | None = None) -> None:
        if kind is not None:
            if _KINDS.setdefault(kind, cls) is not cls:
                raise TypeError(f"{_KINDS[kind].__name__} already has kind {kind}.")
            cls.kind = kind

    def __post_init__(self) -> None:
        for name, codec in self._codecs():
            if not codec.accepts(getattr(self, name)):
                raise Refused(f"{type(self).__name__}.{name} is malformed.")
        self.check()

    def check(self) -> None:
        """Raise `Refused` if fields of the right types make no sense."""

    @classmethod
    def _codecs(cls) -> Iterator[tuple[str, _Codec]]:
        return ((field.name, _CODECS[field.type]) for field in fields(cls))

    def pieces(self, without: str = "") -> list[Buffer]:
        """The encoding, less one field, in pieces that do not copy a long vector."""
        pieces: list[Buffer] = [bytes([VERSION, self.kind])]
        for name, codec in self._codecs():
            if name != without:
                pieces += codec.write(getattr(self, name))
        return pieces

    @property
    def size(self) -> int:
        return sum(map(len, self.pieces()))

    def to_bytes(self) -> bytes:
        return b"".join(self.pieces())

    @classmethod
    def from_bytes(cls, data: Buffer) -> Self:
        """Parse a message of this class or a subclass. Raises `Refused`, whatever is wrong with `data`."""
        reader = _Reader(memoryview(data if _is_buffer(data) else bytes(data)))
        version, kind = reader.take(2)
        require(version == VERSION, f"The message has version {version}; this tierfed reads {VERSION}.")
        found = _KINDS.get(kind)
        if found is None or not issubclass(found, cls):
            raise Refused(f"A message of kind {kind} is not expected here.")
        values = {name: codec.read(reader) for name, codec in found._codecs()}
        require(not reader.rest, "The message has bytes after its end.")
        return found(**values)
