"""The device's loop: ask the edge for an order, carry it out, and send the answer with the next asking."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tierfed.core.errors import TierfedError
from tierfed.core.policy import Policy, releases
from tierfed.deploy.device.holdings import Holdings
from tierfed.deploy.device.participant import Participant
from tierfed.deploy.device.sender import Sender
from tierfed.deploy.jobs.blobs import MAX_BLOB, download, upload
from tierfed.deploy.members.membership import Membership
from tierfed.deploy.net import errors
from tierfed.privacy.fixed_point import OutOfRange
from tierfed.privacy.ledger import BudgetSpent
from tierfed.privacy.wire import Buffer, Refused, require
from tierfed.protocol.credentials import Role
from tierfed.protocol.field.briefing import offered_job
from tierfed.protocol.field.messages import (
    INLINE,
    LEFT,
    OFFER_PURPOSE,
    Offer,
    Order,
    Poll,
    Reply,
    SignedOffer,
    Standing,
    Work,
)
from tierfed.protocol.field.patience import HEARTBEAT

_PATIENCE = 5.0  # For one request. The loop then says what is wrong, and goes on trying.
_LONGEST_PAUSE = 10.0


@dataclass(frozen=True)
class _Outgoing:
    work: Work
    parts: list[Buffer]
    withdrawn: Any = None


class Agent:
    def __init__(
        self,
        member: Membership,
        holdings: Holdings,
        policy: Policy,
        say: Callable[[str], None],
        *,
        position: Callable[[], str | None] | None = None,
    ) -> None:
        """`position` is asked now and then, and a new answer moves the device."""
        self.member, self._holdings, self._policy, self._say, self._position = (
            member,
            holdings,
            policy,
            say,
            position,
        )
        self._job: str | None = None
        self._declined: str | None = None
        self._taken: tuple[Participant, Sender] | None = None
        self._busy, self._stop = False, threading.Event()
        self.jobs_ended = 0

    def stop(self) -> None:
        self._stop.set()

    def run(self, *, jobs: int | None = None) -> None:
        """Work until stopped or revoked, or until this device has seen out `jobs` jobs."""
        threading.Thread(target=self._beat, daemon=True).start()
        outgoing, trouble, pause = None, "", 0.2
        try:
            while not self._stop.is_set() and self.jobs_ended != jobs:
                try:
                    outgoing, trouble, pause = self._exchange(outgoing), "", 0.2
                except errors.Revoked:
                    raise
                except errors.NotFound:  # The job moved on while this device was at work.
                    outgoing = None
                except (Refused, errors.HttpError, OSError) as error:
                    if trouble != (trouble := str(error)):
                        self._say(f"Warning: {trouble} Trying again.")
                    if isinstance(error, errors.Rejected) and outgoing:
                        outgoing = None if outgoing.withdrawn else _Outgoing(outgoing.work, [], "unable")
                    self._stop.wait(pause := min(2 * pause, _LONGEST_PAUSE if self._taken is None else 1))
        finally:
            self._stop.set()
            self._declined, self._busy = LEFT, True
            self._send_standing()
            if self._taken:
                self._taken[0].close()

    def _standing(self) -> Standing:
        return Standing(job=self._job, declined=self._declined, busy=self._busy, beat=time.time_ns() // 1000)

    def _send_standing(self) -> None:
        with contextlib.suppress(TierfedError, OSError):
            self.member.request("POST", "/v1/work", Poll(standing=self._standing()).framed(), 3, patience=0)

    def _beat(self) -> None:
        where = self._position() if self._position else None
        while not self._stop.wait(HEARTBEAT):
            if self._busy:
                self._send_standing()
            with contextlib.suppress(TierfedError, OSError):
                if self._position and where != (where := self._position()):
                    self._say(f"Moved, and is now at the edge {self.member.move(where).edge.name}.")

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        self._busy = True
        try:
            yield
        finally:
            self._busy = False

    def _request(self, method: str, path: str, body: bytes | None, patience: float = 60) -> bytes:
        return self.member.request(method, path, body, 60, patience=patience)

    def _fetch(self, name: str, most: int = MAX_BLOB) -> Buffer:
        return memoryview(download(self._request, f"/v1/work/{self._job}/blobs/{name}", most))

    def _exchange(self, outgoing: _Outgoing | None) -> _Outgoing | None:
        reply, parts = None, outgoing.parts if outgoing else []
        if outgoing:
            work, size = outgoing.work, sum(map(len, parts))
            if size > INLINE:
                with self._working():
                    upload(
                        self._request, f"/v1/work/{self._job}/steps/{work.ask.step}/turns/{work.turn}", parts
                    )
                parts = []
            blob_size = size if size > INLINE else None
            reply = Reply(
                step=work.ask.step,
                turn=work.turn,
                stage=work.stage,
                blob_size=blob_size,
                withdrawn=outgoing.withdrawn,
            )
        poll = Poll(standing=self._standing(), reply=reply).framed(*parts)
        timeout = 5 + HEARTBEAT + (600 if reply and reply.blob_size else 0) * bool(self._taken)
        with self._working() if reply and reply.blob_size else contextlib.nullcontext():
            order, data = Order.unframed(
                self.member.request("POST", "/v1/work", poll, timeout, patience=_PATIENCE)
            )
        if outgoing and order.receipt == "accepted" and not outgoing.withdrawn:
            self._acknowledged(outgoing.work)
        if order.job != self._job:
            self._switch(order.job)
            return None
        if order.receipt == "again":
            return outgoing
        if order.work is None or self._taken is None:
            return None
        with self._working():
            return self._carry_out(order.work, data, *self._taken)

    def _acknowledged(self, work: Work) -> None:
        if work.ask.kind == "round" and work.model:
            self._say(f"Round {work.ask.round + 1}: the edge has this device's update.")

    def _switch(self, job: str | None) -> None:
        if self._taken:
            self._taken[0].close()
            self._taken[1].forget_secrets()
            self._say(f"Job {self._job} has ended.")
            self.jobs_ended += 1
        self._job, self._taken, self._declined = job, None, None
        if job is None:
            return
        try:
            with self._working():
                self._consider(job)
        except (errors.HttpError, OSError):
            self._job = None
            raise

    def _consider(self, id: str) -> None:
        problem = "the offer is not one that an operator signed"
        try:
            signed = SignedOffer.parse(bytes(self._fetch("offer", 2**24)))
            operator = self.member.verify(signed.credential, Role.OPERATOR)
            operator.vouches(OFFER_PURPOSE, signed.offer.encode(), signed.signature)
            offer = Offer.parse(signed.offer)
            require(offer.id == id, "The offer is for another job.")
            job, folder = offered_job(offer), self.member.home / "jobs" / id
            if objection := self._policy.objection(job, offer.size, has_plan=offer.plan is not None):
                self._decline(objection, "")
                return
            problem = (
                "its data, its privacy budget or its software does not suit the job; its own log says how"
            )
            participant = Participant(
                offer, self.member.id, self._holdings, self._policy, folder, self._fetch
            )
        except errors.HttpError:
            raise
        except TierfedError as error:
            self._decline(problem, str(error))
            return
        self._taken = participant, Sender(offer, job, self.member, folder)
        for text in (*participant.notices, f"Taking job {id}: {job.method} of {job.model}. {releases(job)}"):
            self._say(text)

    def _decline(self, reason: str, detail: str) -> None:
        """Only `reason` leaves the device. `detail` may quote its data."""
        self._declined = reason
        self._say(f"Warning: declined job {self._job}: {reason}. {detail}".rstrip())

    def _carry_out(self, work: Work, data: bytes, participant: Participant, sender: Sender) -> _Outgoing:
        offer = sender.offer

        def release(group_size: int) -> tuple[np.ndarray, int]:
            weights, size = None, offer.size * np.dtype(offer.dtype).itemsize
            if work.model:
                model = bytearray(data[work.request_size :]) or self._fetch(work.model, size)
                require(len(model) == size, "The model has the wrong size.")
                weights = np.frombuffer(model, offer.dtype)
            return participant.release(work, weights, group_size)

        try:
            require(work.ask.job == offer.id, "The order is for another job.")
            return _Outgoing(work, sender.answer(work, data[: work.request_size], release))
        except errors.HttpError:
            raise
        except OutOfRange as error:
            self._say(f"Warning: sent nothing in round {work.ask.round + 1}. {error}")
            return _Outgoing(work, [], "broken")
        except (Refused, BudgetSpent) as error:
            self._say(f"Warning: refused an order. {error}")
        except TierfedError as error:
            self._decline("it cannot run the job; its own log says why", str(error))
        return _Outgoing(work, [], "unable")
