"""A device's end of a lease: it sends batches over several connections at once, and follows the device's moves."""

import math
import secrets
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from tierfed.core.arrays import Array, Floats
from tierfed.core.errors import InputError
from tierfed.core.pipeline import Kind, Reply, pack
from tierfed.core.seeds import Keys
from tierfed.deploy.members.membership import Membership
from tierfed.deploy.net import errors
from tierfed.deploy.split import wire
from tierfed.deploy.split.lane import Lane
from tierfed.deploy.split.wire import Answer, Batch, Ending, Lesson, Opening, Task
from tierfed.privacy.fixed_point import OutOfRange
from tierfed.privacy.wire import Buffer, require
from tierfed.protocol.field.briefing import offered_job
from tierfed.protocol.field.messages import Message, Offer, Work

_PATIENCE = 60.0


class TurnLost(errors.Unavailable, status=503, code="turn-lost"):
    """The edge no longer has the server half. The agent then asks for its order again."""


@dataclass
class Line:
    """A device's way to its edge for one job, and its count of bytes."""

    member: Membership
    offer: Offer
    up: int = 0
    down: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _lane: Lane | None = None

    def _quickly(self, path: str, body: bytes) -> bytes | None:
        if (session := self.member.session) is None or time.monotonic() >= session.renew_at:
            return None
        if not ((lane := self._lane) and lane.client is session.client):
            self.close()
            lane = self._lane = Lane(session.client, self.member.keyring)
        return lane.post(path, body)

    def request(self, method: str, path: str, body: bytes | None) -> bytes:
        whole = f"/v1/split/{self.offer.id}/{path}"
        try:
            quick = self._quickly(whole, body) if body and path.startswith("batches") else None
            reply = quick or self.member.request(method, whole, body, 120, patience=_PATIENCE)
        except (errors.NotFound, errors.Unauthenticated, errors.Forbidden):
            raise
        except errors.Rejected as error:  # Asking again would not help, so the device must not.
            raise InputError(f"The edge refused: {error}") from None
        with self._lock:
            self.up, self.down = self.up + len(body or b""), self.down + len(reply)
        return reply

    def ask(self, path: str, body: bytes) -> tuple[Answer, bytes]:
        answer, data = Answer.unframed(self.request("POST", path, body))
        require(answer.state != "abandoned", "Another party has gone silent, so this step is given up.")
        if answer.state == "lost":
            raise TurnLost("The edge has lost its half of this turn, which starts again")
        return answer, data

    def close(self) -> None:
        if lane := self._lane:
            lane.close()

    def settled(self) -> tuple[int, int]:
        """The bytes up and down since this was last called."""
        with self._lock:
            passed, self.up, self.down = (self.up, self.down), 0, 0
        return passed


class Tether:
    """`core.pipeline.Link`, over the network.

    Once its `with` block has ended well, a trained server half is on the disk of the edge that sums it.
    """

    def __init__(self, line: Line, work: Work, rows: int, lesson: Lesson | None, *, labelled: bool) -> None:
        assert work.model
        self._line, self._job, self._labelled = line, offered_job(line.offer), labelled
        self._turn: dict[str, Any] = {
            "step": work.ask.step,
            "turn": work.turn,
            "attempt": secrets.randbits(52),
        }
        self._sent, self._over = 0, False
        self._unanswered: set[int] = set()
        self._call("leases", Opening(**self._turn, model=work.model, rows=rows, lesson=lesson))
        self._senders = ThreadPoolExecutor(most) if (most := self._job.in_flight or 1) > 1 else None

    def _call(self, path: str, message: Message, *parts: Buffer) -> tuple[Answer, bytes]:
        answer, data = self._line.ask(f"{path}/{self._turn['step']}", message.framed(*parts))
        self._turn = self._turn | {"holder": answer.edge}
        return answer, data

    def send(self, kind: Kind, key: Keys, values: Floats, labels: Array | None) -> Future[Reply]:
        number, sent = self._numbered(), Future[Reply]()

        def exchange() -> Reply:
            found, loss, _ = self._exchange(number, kind, int(key[0]), values, labels)
            assert found is not None
            return found, loss

        if self._senders:
            return self._senders.submit(exchange)
        sent.set_result(exchange())
        return sent

    def predict(self, values: Floats, labels: Array | None) -> tuple[Floats | None, float, int]:
        return self._exchange(self._numbered(), "predict", 0, values, labels)

    def _numbered(self) -> int:
        self._unanswered.add(self._sent)
        self._sent += 1
        return self._sent - 1

    def _exchange(
        self, number: int, task: Task, key: int, values: Floats, labels: Array | None
    ) -> tuple[Floats | None, float, int]:
        int8, state = wire.in_int8(self._job, task), "resend"
        with np.errstate(all="ignore"):
            parts = [pack(values, int8=int8)]
        if labels is not None and self._labelled:
            parts.append(labels.astype(wire.label_type(self._line.offer)).tobytes())
        while state != "done":
            if self._over:
                raise TurnLost("The turn was given up")
            heard = min(self._unanswered.copy())
            batch = Batch(**self._turn, number=number, heard=heard, task=task, key=key, rows=len(values))
            answer, data = self._call("batches", batch, *parts * (state == "resend"))
            state = answer.state
        self._unanswered.discard(number)
        found = None if answer.shape is None else wire.read_values(data, len(values), answer.shape, int8=int8)
        return found, math.nan if answer.loss is None else answer.loss, answer.counted

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._over = True
        if self._senders:
            self._senders.shutdown(wait=False, cancel_futures=True)
        while failure is None:
            answer = self._call("endings", Ending(**self._turn, batches=self._sent))[0]
            if answer.loss is None:
                raise OutOfRange("The edge's half of the update is not finite.")
            if answer.state == "done":
                return
