"""An edge's side of one group's sum, under each kind of protection, and the plain upload's bytes.

A sum remembers which devices uploaded, and reads their stored uploads when it closes, in order of device.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from tierfed.core.arrays import Floats
from tierfed.core.compression import from_int8, int8_size
from tierfed.core.job import Job
from tierfed.core.sums import Partial
from tierfed.privacy import masks
from tierfed.privacy.fixed_point import MAX_WEIGHT
from tierfed.privacy.masks.messages import Addressed, Upload
from tierfed.privacy.wire import Buffer, Enrolled, require
from tierfed.protocol.field.messages import Ask, Task
from tierfed.protocol.tiers import usable

if TYPE_CHECKING:
    from tierfed.privacy import paillier

Stored = Callable[[int], Buffer]
_WEIGHT = struct.Struct("<q")
_BLOCK = 2**16  # Values added at a time, so that no temporary is as long as the model.


@dataclass(frozen=True)
class PlainFormat:
    """The weight, and then the values: as floats, or the model as int8 and the loss as a float."""

    length: int
    dtype: np.dtype
    compressed: int  # How many of the values are int8.

    @classmethod
    def of(cls, job: Job, ask: Ask, dtype: str) -> "PlainFormat":
        if ask.statistics:
            return cls(ask.length, np.dtype("<f8"), 0)
        compressed = ask.length - (job.unit is None) if job.compress == "int8" else 0
        return cls(ask.length, np.dtype(dtype).newbyteorder("<"), compressed)

    @property
    def size(self) -> int:
        return (
            _WEIGHT.size + int8_size(self.compressed) + (self.length - self.compressed) * self.dtype.itemsize
        )

    def write(self, vector: Floats, weight: int, codes: bytes = b"") -> list[Buffer]:
        rest = np.ascontiguousarray(vector[self.compressed :], self.dtype)
        return [_WEIGHT.pack(weight), codes, rest.data.cast("B")]

    def read(self, data: Buffer) -> tuple[Floats, int]:
        require(len(data) == self.size, f"The upload has {len(data):,} bytes, not {self.size:,}.")
        end = _WEIGHT.size + int8_size(self.compressed)
        vector: Floats = np.frombuffer(data, self.dtype, offset=end)
        if self.compressed:
            vector = np.concatenate(
                [from_int8(memoryview(data)[_WEIGHT.size : end], self.compressed), vector]
            )
        return vector, _WEIGHT.unpack_from(data)[0]


@dataclass(frozen=True)
class Sealed:
    """A Paillier sum, which only the cloud can open."""

    data: bytes
    devices: tuple[int, ...]


class GroupSum(Protocol):
    upload_stage: int
    largest: int  # Bytes in a message.

    @property
    def needs_peers(self) -> bool:
        """Whether this stage's request must come with the members' credentials."""

    @property
    def stage(self) -> int: ...
    @property
    def ended(self) -> bool: ...
    @property
    def needed(self) -> int: ...
    @property
    def invited(self) -> Sequence[int]: ...
    @property
    def awaited(self) -> Sequence[int]: ...

    def request(self, device: int) -> bytes: ...

    def receive(self, device: int, data: Buffer) -> None:
        """Take in an awaited device's message, or raise `Refused` and change nothing."""

    def advance(self) -> None:
        """End a stage that has the answers it needs."""

    def result(self, stored: Stored) -> list[Partial] | list[Sealed]: ...

    def save(self) -> bytes: ...


class _OneStage:
    upload_stage = stage = 0
    needs_peers = False

    def __init__(self, members: Sequence[int], needed: int, saved: bytes | None) -> None:
        self.invited, self.needed = members, needed
        self.ended = bool(saved and saved[0])
        self._uploaded = set(np.frombuffer(saved, "<i8", offset=1).tolist()) if saved else set()

    @property
    def awaited(self) -> Sequence[int]:
        return [] if self.ended else [device for device in self.invited if device not in self._uploaded]

    def advance(self) -> None:
        self.ended = True

    def save(self) -> bytes:
        return bytes([self.ended]) + np.array(sorted(self._uploaded), "<i8").tobytes()


class PlainSum(_OneStage):
    def __init__(
        self, members: Sequence[int], form: PlainFormat, *, statistics: bool, apart: bool, saved: bytes | None
    ) -> None:
        """With `apart`, each upload is a part of its own, for a robust rule to compare."""
        super().__init__(members, 1, saved)
        self._form, self._statistics, self._apart, self.largest = form, statistics, apart, form.size

    def request(self, device: int) -> bytes:
        return b""

    def receive(self, device: int, data: Buffer) -> None:
        vector, weight = self._form.read(data)
        require(
            1 <= weight <= (1 if self._statistics else MAX_WEIGHT), "The upload's weight is out of range."
        )
        require(usable(vector[None])[0], "The upload is not finite.")
        self._uploaded.add(device)

    def result(self, stored: Stored) -> list[Partial]:
        devices = sorted(self._uploaded)
        return [self._sum(part, stored) for part in ([[d] for d in devices] if self._apart else [devices])]

    def _sum(self, devices: list[int], stored: Stored) -> Partial:
        total, weights = np.zeros(self._form.length), 0
        for device in devices:
            vector, weight = self._form.read(stored(device))
            weights += weight
            for start in range(0, len(total), _BLOCK):
                total[start : start + _BLOCK] += vector[start : start + _BLOCK] * np.float64(weight)
        return Partial(total, weights, np.array(devices))


class EncryptedSum(_OneStage):
    def __init__(
        self, members: Sequence[int], job: Job, task: Task, enrolled: Enrolled, saved: bytes | None
    ) -> None:
        super().__init__(members, job.min_group, saved)
        self._terms, self._enrolled = paillier_terms(job, task), enrolled
        self.largest = self._terms.max_message_size

    def request(self, device: int) -> bytes:
        return self._terms.to_bytes()

    def receive(self, device: int, data: Buffer) -> None:
        self._added([device], lambda _: data)
        self._uploaded.add(device)

    def result(self, stored: Stored) -> list[Sealed]:
        total = self._added(sorted(self._uploaded), stored).close()
        return [Sealed(total.to_bytes(), total.devices)]

    def _added(self, devices: list[int], stored: Stored) -> "paillier.Edge":
        from tierfed.privacy import paillier

        edge = paillier.Edge(self._terms, devices, self._enrolled)
        for device in devices:
            edge.receive(paillier.Upload.from_bytes(bytes(stored(device))))
        return edge


def paillier_terms(job: Job, task: Task) -> "paillier.Terms":
    from tierfed.privacy.paillier import Terms

    ask = task.ask
    return Terms(ask.sum_id(0), task.certificate, len(task.seats), job.min_group, ask.length, ask.statistics)


class MaskedSum:
    upload_stage = int(masks.Stage.UPLOAD)

    def __init__(
        self, members: Sequence[int], job: Job, ask: Ask, turn: int, enrolled: Enrolled, saved: bytes | None
    ) -> None:
        self._server = (
            masks.Server.restore(saved, enrolled)
            if saved
            else masks.Server.open(
                ask.sum_id(turn),
                members,
                enrolled,
                length=ask.length,
                min_group=job.min_group,
                statistics=ask.statistics,
            )
        )
        self.needed, self.largest = self._server.roster.threshold, self._server.roster.max_message_size

    @property
    def stage(self) -> int:
        return int(self._server.stage)

    @property
    def needs_peers(self) -> bool:
        return self._server.stage == masks.Stage.SHARES

    @property
    def ended(self) -> bool:
        return self._server.stage >= masks.Stage.DONE

    @property
    def invited(self) -> Sequence[int]:
        return self._server.invited

    @property
    def awaited(self) -> Sequence[int]:
        return self._server.awaited

    def request(self, device: int) -> bytes:
        return self._server.request(device).to_bytes()

    def receive(self, device: int, data: Buffer) -> None:
        message = Addressed.from_bytes(bytes(data))
        require(message.device == device, "The message is another device's.")
        self._server.receive(message)

    def advance(self) -> None:
        self._server.advance()

    def result(self, stored: Stored) -> list[Partial]:
        for device in self._server.missing:
            self._server.readd(Upload.from_bytes(bytes(stored(device))))
        return [self._server.result()]

    def save(self) -> bytes:
        return self._server.save()
