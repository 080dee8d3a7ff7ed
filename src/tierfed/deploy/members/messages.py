"""The JSON bodies of membership's routes."""

from typing import Annotated, Literal

from pydantic import Field

from tierfed.protocol.clusters import Address, Directory, Id, Position, Record

BATCH = 1000  # Seats or audit entries in one report.
MAX_INVITATIONS = 10_000
MAX_VALIDITY = 366 * 86400


class Invitation(Record):
    role: Literal["device", "edge"] = "device"
    name: str | None = None
    count: int = 1
    expires: float = 86400


class Revocation(Record):
    name: str


class Entry(Record):
    """A line of the audit log."""

    uid: Annotated[str, Field(max_length=32)]
    time: float
    event: Annotated[str, Field(max_length=32)]
    who: Annotated[str, Field(max_length=200)]
    detail: Annotated[str, Field(max_length=300)]


class Sighting(Record):
    """A device's session at the edge that reports it."""

    id: Id
    serial: Id
    seconds: float  # That are left of it. Servers' clocks need not agree.
    position: Position | None
    offer: Address | None


class Report(Record):
    """What an edge has not yet told the cloud."""

    address: Address
    position: Position | None
    sightings: Annotated[list[Sighting], Field(max_length=BATCH)]
    entries: Annotated[list[Entry], Field(max_length=BATCH)]


class Wanted(Record):
    ids: Annotated[list[Id], Field(max_length=10_000)]


class Remembered(Record):
    """What a device or an edge keeps on disk, so that it can go on while the cloud is away."""

    directory: Directory = Field(default_factory=Directory)
    serial: Id = 0
    heard: float = 0
