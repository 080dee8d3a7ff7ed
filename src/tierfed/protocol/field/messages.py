"""What operators, the cloud, edges and devices say to each other about a job.

A job is a numbered series of steps, and each step is one sum, or one for each of a round's turns. Weights,
plans and long uploads travel apart from these messages, as named blobs.
"""

import struct
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tierfed.core.metrics import Classes, Numbers
from tierfed.privacy.wire import Buffer, Refused
from tierfed.protocol.field.patience import HEARTBEAT
from tierfed.protocol.field.splitting import Splitting

JobId = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
BlobName = Annotated[str, Field(pattern=r"^[0-9a-z][0-9a-z-]{0,79}$")]
Count = Annotated[int, Field(ge=0, lt=2**53)]
Seconds = Annotated[float, Field(ge=0)]
Rest = Annotated[float, Field(ge=0, le=3600)]  # Seconds for which someone will not be heard.
_Bytes = Annotated[int, Field(ge=0, lt=2**40)]  # Small enough that an edge's total stays a `Count`.
Reason = Annotated[str, Field(max_length=1000)]

# Accepted means on disk. After `again` the reply must be repeated, and after `resend` so must its blob.
Receipt = Literal["accepted", "late", "again", "resend"]

MAX_WEIGHTS = 2**29
INLINE = 2**18  # Bytes of a model or an upload that go with their message, and not as a blob.
OFFER = "offer"  # The blob with the signed offer.
OFFER_PURPOSE = "job"
LEFT = "it has left"
SPENT = "its privacy budget does not cover the job; its own log says how"
_LENGTH = struct.Struct("<I")


class Message(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        ser_json_bytes="base64",
        val_json_bytes="base64",
        defer_build=True,  # A function builds only the validators that its request needs.
    )

    def compact(self) -> bytes:
        return self.model_dump_json(exclude_defaults=True).encode()

    def framed(self, *parts: Buffer) -> bytes:
        """The length of this message's JSON, the JSON, and then any raw bytes."""
        text = self.compact()
        return b"".join([_LENGTH.pack(len(text)), text, *parts])

    @classmethod
    def parse(cls, text: bytes | str) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"]))
            raise Refused(
                f"The {cls.__name__} message is malformed: {where:.80}: {problem['msg']:.200}"
            ) from None

    @classmethod
    def unframed(cls, data: bytes) -> tuple[Self, bytes]:
        end = _LENGTH.size + (_LENGTH.unpack_from(data)[0] if len(data) >= _LENGTH.size else 0)
        if len(data) < end:
            raise Refused(f"The {cls.__name__} message is cut short.")
        return cls.parse(data[_LENGTH.size : end]), data[end:]


class Contest(Message):
    """Makes a job one version of a standing job. The first weights are the model in use, if there is one."""

    name: BlobName  # Of the standing job.
    version: Count
    holder: Count | None = None  # The version in use.
    rare: Count = 1  # How that version decides.
    threshold: float = 0.0
    counts: tuple[float, ...] | None = None  # The last census. The same again means no new rows.


class Offer(Message):
    """A job as its operator signed it. `plan` and `start` are blobs named by their SHA-256."""

    format: Literal[1]
    id: JobId
    job: str
    schema_text: str
    architecture: str
    plan: BlobName | None
    start: BlobName
    size: Annotated[int, Field(ge=1, le=MAX_WEIGHTS)]
    trainable: Annotated[int, Field(ge=1, le=MAX_WEIGHTS)]
    dtype: Literal["float32", "float64"]
    classes: Count | None  # How many the model scores; 0 for numbers; None if only its loss can be told.
    label_shape: tuple[Count, ...]
    whole_labels: bool
    whole_inputs: bool
    own_loss: bool
    delta_given: bool
    contest: Contest | None = Field(None, exclude_if=lambda given: given is None)
    split: Splitting | None = Field(None, exclude_if=lambda given: given is None)

    @property
    def kind_of_rule(self) -> Classes | Numbers | None:
        return None if self.classes is None else Classes(self.classes) if self.classes else Numbers()


class SignedOffer(Message):
    offer: str  # JSON, so that the signed bytes are kept exactly.
    credential: bytes
    signature: bytes


class Brief(Message):
    """The sums that a job has opened so far and that devices need to know."""

    scaling: tuple[tuple[tuple[float, ...], float], ...] = ()  # Each answer, and its noise.
    counts: tuple[float, ...] | None = None
    devices: Count = 0


class Exam(Message):
    """Which of a device's rows to score, and how."""

    rows: Literal["train", "validation", "holdout"]
    scores: Literal["loss", "plain", "detailed", "personal"]


class Ask(Message):
    """One step, as every device in it sees it."""

    job: JobId
    step: Count
    kind: Literal["scaling", "census", "round", "check", "threshold", "scores", "comparison"]
    length: Annotated[int, Field(ge=1, le=2 * MAX_WEIGHTS + 1)]
    brief: BlobName
    model: BlobName | None = None
    shared: BlobName | None = None  # The state that a method sends down with the model.
    round: Count = 0
    turns: Count = 1
    exams: tuple[Exam, ...] = ()
    threshold: float = 0.0

    @property
    def statistics(self) -> bool:
        return self.kind != "round"

    def sum_id(self, turn: int) -> bytes:
        return f"{self.job}-{self.step}-{turn}".encode()


class Seat(Message):
    device: Count
    edge: Count
    slot: Count  # The device's place in the job, from which its batches are drawn.
    counted: Count | None = None  # The last round in which its update was used.
    cut: Count | None = None  # Its place in the offer's cuts.
    relay: Count = 1  # Devices that take turns with it.


class Task(Message):
    """One step, as the cloud gives it to the edges. A seat's edge sums it, wherever the device now is."""

    ask: Ask
    seats: tuple[Seat, ...]
    patience: Seconds
    certificate: bytes = b""  # The cloud's Paillier key.


class Part(Message):
    """A sum for the cloud. Its blob holds the mean, or under Paillier the ciphertexts."""

    blob: BlobName
    devices: tuple[Count, ...]
    weight: Annotated[float, Field(gt=0)]


class Result(Message):
    """An edge's share of a step."""

    job: JobId
    step: Count
    parts: tuple[Part, ...]
    broken: tuple[Count, ...] = ()  # Devices with no finite update.
    slowest: Seconds = 0.0
    cut_off: bool = False  # A device was still at work when patience ran out.
    seconds: Seconds = 0.0
    bytes_up: Count = 0
    bytes_down: Count = 0


class Standing(Message):
    """Where a device stands on the current job."""

    job: JobId | None = None
    declined: Reason | None = None
    busy: bool = False  # Still reading its data, or working on an order.
    trouble: Reason | None = None  # What holds it up for now. It keeps trying.
    beat: Count = 0  # Rises with each call.
    cut: Count | None = None  # The cut that the device asks for.

    def ready_for(self, job: str | None) -> bool:
        return self.job == job and not (self.declined or self.busy)

    def same_as(self, other: "Standing") -> bool:
        return vars(self) | {"beat": 0} == vars(other) | {"beat": 0}

    def after(self, old: "Standing") -> "Standing":
        """This one, unless it is a heartbeat that was overtaken by the answer that it announced."""
        return old if self.busy and self.beat < old.beat else self


class Presence(Message):
    device: Count
    age: Seconds
    rest: Rest = 0.0  # From when it was last heard.
    standing: Standing


class Report(Message):
    """An edge to the cloud. A position is a job's number and its step plus one, and only rises."""

    position: tuple[Count, Count]
    devices: tuple[Presence, ...]
    waiting: tuple[Count, ...] = ()  # For these devices.
    trouble: Reason | None = None
    result: Result | None = None
    hold: bool = False
    rests: bool = False  # The edge is a function, which runs only when a device calls.


class News(Message):
    """The cloud to an edge. One that is at this position already is not told the task again."""

    position: tuple[Count, Count]
    rest: Rest = 0.0  # The edge and its devices may stay away for so long.
    job: JobId | None = None
    task: Task | None = None


class Reply(Message):
    """Goes with a device's answer to an order: the bytes after it, or a blob sent beforehand."""

    step: Count
    turn: Count
    stage: Count
    blob_size: Count | None = None
    withdrawn: Literal["broken", "unable"] | None = None
    aside: tuple[_Bytes, _Bytes] = (0, 0)  # Bytes of activations up and down since its last reply.


def upload_name(step: int, turn: int, device: int) -> str:
    return f"up-{step}-{turn}-{device}"


class Poll(Message):
    """A device to its edge. Unless the device is busy, the answer is held back until there is work."""

    standing: Standing
    reply: Reply | None = None
    hold: Rest = HEARTBEAT  # The longest that the device expects to be held, in a job.
    only_beat: bool = False  # Another of its calls is under way, so this one wants no work.


class Work(Message):
    """Followed by the protocol's request, of `request_size` bytes, and then the model if it is short."""

    ask: Ask
    turn: Count
    stage: Count
    seat: Seat
    model: BlobName | None
    request_size: Count
    credentials: tuple[bytes, ...] = ()


class Order(Message):
    """An edge to a device. `job` is the current one."""

    job: JobId | None = None
    receipt: Receipt | None = None
    work: Work | None = None
    rest: Rest = 0.0  # Before the next call, unless there is work.
    hold: Rest = HEARTBEAT  # For its next polls. A crowded edge wants them further apart.


class Status(Message):
    """A job, as an operator sees it. It is `running` only while all that it waits for is known to be at work."""

    id: JobId
    state: str
    why: str | None  # What it waits for, or why it failed.
    round: Count
    rounds: Count | None
    description: str
    aggregation: str
    declined: dict[str, str]
    isolated: list[str]
    notices: list[str]
    history: list[dict[str, Any]] = []
    rest: Rest = Field(0.0, exclude_if=lambda seconds: not seconds)  # Before it is worth asking again.
