"""An operator's side of a job: offer it, follow it, and fetch what it made. Needs no PyTorch."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from tierfed.core.arrays import Floats
from tierfed.core.errors import InputError, TierfedError
from tierfed.core.events import Listener, Notice, RoundEnded, Started
from tierfed.deploy.jobs.blobs import Transfer, download
from tierfed.deploy.members.operator import Operator
from tierfed.privacy.wire import Buffer
from tierfed.protocol.field.briefing import Briefing
from tierfed.protocol.field.course import ENDED, Course
from tierfed.protocol.field.messages import OFFER_PURPOSE, Brief, Offer, SignedOffer, Status

_LOOK_EVERY = 0.2
_WORTH_TELLING = 3.0  # Seconds of waiting.


@dataclass(frozen=True)
class Fetched:
    briefing: Briefing
    course: Course
    weights: Floats
    history: list[dict[str, Any]]


class Jobs:
    def __init__(self, operator: Operator, patience: float = 5) -> None:
        self.operator, self._patience = operator, patience

    def _request(self, method: str, path: str, body: Any = None) -> bytes:
        return self.operator.request(method, path, body, 120, patience=self._patience)

    def submit(self, offer: Offer, blobs: dict[str, Buffer]) -> None:
        for name, data in blobs.items():
            Transfer([data]).send(self._request, f"/v1/jobs/{offer.id}/blobs/{name}")
        text, me = offer.model_dump_json(exclude_defaults=True), self.operator
        signed = SignedOffer(
            offer=text, credential=me.credential, signature=me.sign(OFFER_PURPOSE, text.encode())
        )
        self._request("POST", "/v1/jobs", signed)

    def all(self) -> list[Status]:
        return [Status(**entry) for entry in json.loads(self._request("GET", "/v1/jobs"))]

    def named(self, id: str | None) -> str:
        """`id`, checked; or else the newest job's."""
        if id is None:
            if not (jobs := self.all()):
                raise InputError("This federation has no job yet. Start one with `tierfed submit`.")
            return jobs[-1].id
        if not (id.isascii() and id.isalnum()):
            raise InputError(f"{id!r} is not a job's id. `tierfed status` lists them.")
        return id

    def status(self, id: str, after: int = 0) -> Status:
        return Status.parse(self._request("GET", f"/v1/jobs/{id}?after={after}"))

    def cancel(self, id: str) -> None:
        self._request("DELETE", f"/v1/jobs/{id}")

    def trust(self, name: str) -> None:
        self._request("POST", "/v1/trusted", {"name": name})

    def follow(
        self, id: str, listen: Listener, watch: Callable[[Status], None] = lambda status: None
    ) -> None:
        """Tell `listen` of each round until the job ends. `watch` sees every status, and may raise."""
        seen, started, told, moved = 0, False, set(), time.monotonic()
        while True:
            watch(status := self.status(id, seen))
            if (
                not started
                and status.rounds
                and (status.history or status.state == "running")
                and status.description
            ):
                listen(Started(status.description, status.rounds, 0))
                started = True
            for record in status.history:
                listen(RoundEnded(record))
            seen += len(status.history)
            moved = time.monotonic() if status.state == "running" else moved
            notices = [
                *status.notices,
                *(f"Warning: {name} declined: {why}." for name, why in status.declined.items()),
            ]
            if status.state not in ENDED and time.monotonic() - moved > _WORTH_TELLING:
                notices.append(f"Waiting for {status.why}.")
            for notice in notices:
                if notice not in told:
                    told.add(notice)
                    listen(Notice(notice))
            if status.state in ENDED and not status.history:
                return
            time.sleep(0 if status.state in ENDED else max(_LOOK_EVERY, status.rest))

    def fetch(self, id: str) -> Fetched:
        status = self.status(id)
        if status.state == "failed":
            raise TierfedError(f"Job {id} failed. {status.why}")
        if status.state not in ENDED:
            raise InputError(
                f"Job {id} is {status.state}, at round {status.round}. Wait for it, or cancel it."
            )
        if not status.round:
            raise InputError(f"Job {id} was cancelled before its first round, so it has no model.")
        history = list(status.history)
        while more := self.status(id, len(history)).history:
            history += more
        briefing, course = self.account(id)
        weights = np.frombuffer(self._blob(id, course.kept or course.model), briefing.offer.dtype)
        return Fetched(briefing, course, weights, history)

    def account(self, id: str) -> tuple[Briefing, Course]:
        """The cloud's record of an ended job, however it ended."""
        course = TypeAdapter(Course).validate_json(self._request("GET", f"/v1/jobs/{id}/course"))
        offer = Offer.parse(SignedOffer.parse(bytes(self._blob(id, "offer"))).offer)
        return Briefing(offer, Brief.parse(bytes(self._blob(id, course.brief_blob)))), course

    def _blob(self, id: str, name: str) -> bytearray:
        return download(self._request, f"/v1/jobs/{id}/blobs/{name}")
