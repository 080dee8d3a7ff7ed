"""An edge's side of one group's sum, under each kind of protection, and the plain upload's bytes.

A sum keeps no vector. It reads the stored uploads one at a time when it closes, in order of device.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tierfed.core.arrays import Floats
from tierfed.core.compression import from_int8, int8_size
from tierfed.core.job import Job
from tierfed.core.split_options import SPLIT_METHODS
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
        compressed = (
            ask.length - (job.unit is None)
            if job.compress == "int8" and job.method not in SPLIT_METHODS
            else 0
        )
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


class GroupSum(ABC):
    stages, upload_stage = 1, 0
    needed: int  # Answers, in each stage.
    largest: int  # Bytes in a message.

    @property
    def needs_peers(self) -> bool:
        """Whether this stage's request must come with the members' credentials."""
        return False

    def request(self, device: int) -> bytes:
        return b""

    def request_size(self, device: int) -> int:
        return len(self.request(device))

    @abstractmethod
    def check(self, device: int, data: Buffer) -> bytes:
        """What to `record` of an awaited device's message, or else `Refused`. It changes nothing."""

    def record(self, message: bytes) -> None:  # noqa: B027 (a sum of one stage needs no memory)
        pass

    def advance(self) -> None:  # noqa: B027
        """End a stage that has the answers it needs."""

    @abstractmethod
    def result(self, devices: list[int], stored: Stored) -> Iterable[Partial] | list[Sealed]: ...


class PlainSum(GroupSum):
    def __init__(self, form: PlainFormat, *, statistics: bool, apart: bool) -> None:
        """With `apart`, each upload is a part of its own, for a robust rule to compare."""
        self._form, self._statistics, self._apart = form, statistics, apart
        self.needed, self.largest = 1, form.size

    def check(self, device: int, data: Buffer) -> bytes:
        vector, weight = self._form.read(data)
        require(
            1 <= weight <= (1 if self._statistics else MAX_WEIGHT), "The upload's weight is out of range."
        )
        require(usable(vector[None])[0], "The upload is not finite.")
        return b""

    def result(self, devices: list[int], stored: Stored) -> Iterable[Partial]:
        return (self._sum(part, stored) for part in ([[d] for d in devices] if self._apart else [devices]))

    def _sum(self, devices: list[int], stored: Stored) -> Partial:
        total, weights = np.zeros(self._form.length), 0
        for device in devices:
            vector, weight = self._form.read(stored(device))
            weights += weight
            for start in range(0, len(total), _BLOCK):
                total[start : start + _BLOCK] += vector[start : start + _BLOCK] * np.float64(weight)
        return Partial(total, weights, np.array(devices))


class EncryptedSum(GroupSum):
    def __init__(self, job: Job, task: Task, enrolled: Enrolled) -> None:
        self._terms, self._enrolled = paillier_terms(job, task), enrolled
        self.needed, self.largest = job.min_group, self._terms.max_message_size

    def request(self, device: int) -> bytes:
        return self._terms.to_bytes()

    def check(self, device: int, data: Buffer) -> bytes:
        self._added([device], lambda _: data)
        return b""

    def result(self, devices: list[int], stored: Stored) -> list[Sealed]:
        total = self._added(devices, stored).close()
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


class MaskedSum(GroupSum):
    stages, upload_stage = int(masks.Stage.DONE), int(masks.Stage.UPLOAD)

    def __init__(
        self, members: Sequence[int], job: Job, ask: Ask, turn: int, enrolled: Enrolled, secret: bytes
    ) -> None:
        self._server = masks.Server.open(
            ask.sum_id(turn),
            members,
            enrolled,
            length=ask.length,
            min_group=job.min_group,
            statistics=ask.statistics,
            secret=secret,
        )
        self.needed, self.largest = self._server.roster.threshold, self._server.roster.max_message_size
        self._request_size = 0  # The same for all in a stage.

    @property
    def needs_peers(self) -> bool:
        return self._server.stage == masks.Stage.SHARES

    def request(self, device: int) -> bytes:
        self._request_size = len(request := self._server.request(device).to_bytes())
        return request

    def request_size(self, device: int) -> int:
        return self._request_size or len(self.request(device))

    def check(self, device: int, data: Buffer) -> bytes:
        message = Addressed.from_bytes(data)
        require(message.device == device, "The message is another device's.")
        kept = self._server.check(message)
        return kept.to_bytes() if isinstance(message, Upload) else bytes(data)

    def record(self, message: bytes) -> None:
        self._server.record(Addressed.from_bytes(message))

    def advance(self) -> None:
        self._server.advance()
        self._request_size = 0

    def result(self, devices: list[int], stored: Stored) -> list[Partial]:
        for device in self._server.missing:
            self._server.readd(Upload.from_bytes(stored(device)))
        total = self._server.result()
        return [total] if total.weight else []  # A sum of no weight has no mean.
