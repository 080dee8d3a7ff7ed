"""The device's loop: ask the edge for an order, carry it out, and send the answer with the next asking."""

import contextlib
import math
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tierfed.core.errors import TierfedError
from tierfed.core.lite import left_out
from tierfed.core.policy import Policy, releases
from tierfed.deploy.device.holdings import Holdings
from tierfed.deploy.device.participant import Participant
from tierfed.deploy.device.sender import Sender, forget_secrets
from tierfed.deploy.jobs.blobs import Transfer, download
from tierfed.deploy.members.membership import FAIL_OVER, Membership
from tierfed.deploy.net import errors
from tierfed.deploy.split.joining import participant_for
from tierfed.deploy.storage.blobs import MAX_BLOB
from tierfed.privacy.fixed_point import OutOfRange
from tierfed.privacy.ledger import BudgetSpent
from tierfed.privacy.wire import Buffer, Refused, require
from tierfed.protocol.credentials import CLOUD, Role
from tierfed.protocol.field import cuts
from tierfed.protocol.field.briefing import Unanswered, offered_job
from tierfed.protocol.field.messages import (
    INLINE,
    LEFT,
    OFFER_PURPOSE,
    SPENT,
    Offer,
    Order,
    Poll,
    Reply,
    SignedOffer,
    Standing,
    Work,
)
from tierfed.protocol.field.patience import HEARTBEAT, MOST_HOLD

_PATIENCE = 5.0  # For one request. The loop then says what is wrong, and goes on trying.
_LONGEST_PAUSE = 3.0  # Short enough for the device to stay in sight.
_LOOK_AGAIN = 5.0  # Seconds between tries to get from the cloud's own edge to another.
_OWN_EDGE = (
    "it can reach only the cloud's own edge, which could open its Paillier uploads; add an edge, use masked "
    "aggregation, or run the device with --allow plain,paillier"
)


@dataclass(frozen=True)
class _Outgoing:
    work: Work
    transfer: Transfer
    withdrawn: Literal["broken", "unable"] | None = None
    aside: tuple[int, int] = (0, 0)


def _of_the_disk(error: Exception) -> bool:
    """The ledger reports a failing disk as a bare `TierfedError`."""
    cause = error.__cause__ if type(error) is TierfedError else error
    return isinstance(cause, OSError | sqlite3.Error)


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
        self._outgoing: _Outgoing | None = None
        self._trouble: str | None = None
        self._busy, self._stop = False, threading.Event()
        self._hold = HEARTBEAT
        self._asked = math.inf  # When the poll that is under way was sent.
        self._polls, self._quiet = 0, 0.0  # The edge expects no sign of life before the second.
        self._next_move = 0.0
        self.jobs_ended = 0

    def stop(self) -> None:
        self._stop.set()

    def run(self, *, jobs: int | None = None) -> None:
        """Work until stopped or revoked, or until this device has seen out `jobs` jobs."""
        threading.Thread(target=self._beat, daemon=True).start()
        told, pause = "", 0.05
        try:
            while not self._stop.is_set() and self.jobs_ended != jobs:
                try:
                    self._exchange()
                    told, pause = "", 0.05
                    continue
                except errors.Revoked:
                    raise
                except errors.NotFound:  # The job moved on while this device was at work.
                    self._outgoing = None
                except (TierfedError, OSError) as error:
                    full = "The disk is full or failing: " * isinstance(error, OSError)
                    if told != (told := f"{full}{getattr(error, 'strerror', None) or error}".rstrip(".")):
                        self._say(f"Warning: {told}. Trying again.")
                    self._recover(error)
                self._stop.wait(pause := min(2 * pause, _LONGEST_PAUSE if self._taken is None else 1))
        finally:
            self._stop.set()
            self._declined, self._busy = LEFT, True
            self._send_standing()
            if self._taken:
                self._taken[0].close()

    def _recover(self, error: Exception) -> None:
        if _of_the_disk(error):
            self._trouble = "its disk is full or failing; its own log says more"
        refused = isinstance(error, errors.Rejected) and not isinstance(error, errors.Unauthenticated)
        if refused and (sent := self._outgoing):
            self._outgoing = None if sent.withdrawn else _Outgoing(sent.work, Transfer([]), "unable")

    def _standing(self) -> Standing:
        beat = time.time_ns() // 1000  # Read first, so that an older standing never has the later beat.
        return Standing(
            job=self._job,
            declined=self._declined,
            busy=self._busy,
            trouble=self._trouble,
            beat=beat,
            cut=taken[0].wish if (taken := self._taken) else None,
        )

    def _send_standing(self, patience: float = 0) -> None:
        with contextlib.suppress(TierfedError, OSError):
            polls, standing = self._polls, self._standing()
            poll = Poll(standing=standing, hold=self._hold, only_beat=not standing.busy)
            order, _ = Order.unframed(
                self.member.request("POST", "/v1/work", poll.framed(), 4, patience=patience)
            )
            if (
                polls == self._polls
            ):  # Else the edge may have heard the later call, and expects what it said then.
                self._quiet = time.monotonic() + max(order.rest, poll.hold - HEARTBEAT)

    def _beat(self) -> None:
        where = self._position() if self._position else None
        while not self._stop.wait(HEARTBEAT):
            # A function answers only when the sum that a poll has completed is done, which may take long.
            overdue = (now := time.monotonic()) - self._asked > self._hold + HEARTBEAT and self._job
            if (self._busy or overdue) and now >= self._quiet:
                self._send_standing(FAIL_OVER + 1)
            with contextlib.suppress(TierfedError, OSError, ValueError):
                if self._position and where != (where := self._position()):
                    self._say(f"Moved, and is now at the edge {self.member.move(where).edge.name}.")

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        self._busy = True
        try:
            yield
        finally:
            self._busy = False

    @property
    def _wary(self) -> bool:
        """The cloud holds the Paillier key, so to its own edge a ciphertext is a plain upload."""
        encrypts = self._taken is not None and self._taken[1].job.protection == "paillier"
        return encrypts and "plain" not in self._policy.allow

    def _keep_from_cloud(self) -> None:
        """Move to a separate edge, or else decline until there is one."""
        if self.member.edge == CLOUD and time.monotonic() >= self._next_move:
            self._next_move = time.monotonic() + _LOOK_AGAIN
            self.member.move(self.member.position)
        if (edge := self.member.edge) == CLOUD:
            self._outgoing = None
            if not self._declined:
                self._decline(_OWN_EDGE, "")
        elif edge is not None and self._declined == _OWN_EDGE:
            self._declined = None
            self._say(f"Taking job {self._job} after all, at a separate edge.")

    def _send(self, method: str, path: str, body: bytes | None, timeout: float, patience: float) -> bytes:
        secret = self._wary and self._outgoing is not None
        return self.member.request(method, path, body, timeout, patience=patience, not_cloud=secret)

    def _request(self, method: str, path: str, body: bytes | None, patience: float = 60) -> bytes:
        return self._send(method, path, body, 60, patience)

    def _fetch(self, name: str, most: int = MAX_BLOB) -> Buffer:
        return memoryview(download(self._request, f"/v1/work/{self._job}/blobs/{name}", most))

    def _reply(self, outgoing: _Outgoing) -> tuple[Reply, list[Buffer]]:
        """The reply and its bytes. Long ones are sent ahead."""
        work, transfer = outgoing.work, outgoing.transfer
        reply = Reply(
            step=work.ask.step,
            turn=work.turn,
            stage=work.stage,
            withdrawn=outgoing.withdrawn,
            aside=outgoing.aside,
        )
        if transfer.size <= INLINE:
            return reply, transfer.parts
        with self._working():
            transfer.send(self._request, f"/v1/work/{self._job}/steps/{work.ask.step}/turns/{work.turn}")
        return reply.model_copy(update={"blob_size": transfer.size}), []

    def _poll(self, reply: Reply | None, parts: list[Buffer]) -> tuple[Order, bytes]:
        poll = Poll(standing=self._standing(), reply=reply, hold=self._hold)
        self._polls, self._asked = self._polls + 1, time.monotonic()
        self._quiet = self._asked + poll.hold - HEARTBEAT
        try:
            answer = self._send("POST", "/v1/work", poll.framed(*parts), 5 + poll.hold, _PATIENCE)
        finally:
            self._asked = math.inf
        order, data = Order.unframed(answer)
        self._hold = min(max(order.hold, HEARTBEAT), MOST_HOLD)
        return order, data

    def _exchange(self) -> None:
        if self._wary:
            self._keep_from_cloud()
        reply, parts = self._reply(self._outgoing) if self._outgoing else (None, [])
        order, data = self._poll(reply, parts)
        if self._outgoing and order.receipt == "accepted" and not self._outgoing.withdrawn:
            self._acknowledged(self._outgoing.work)
        if self._outgoing and order.job == self._job and order.receipt in ("again", "resend"):
            if order.receipt == "resend":
                self._outgoing.transfer.offset = 0
            self._stop.wait(min(order.rest, HEARTBEAT))
            return
        self._outgoing = None
        if order.job != self._job:
            self._switch(order.job)
        elif order.work and self._taken and not self._declined:
            with self._working():
                outgoing = self._carry_out(order.work, data, *self._taken)
            self._outgoing, self._trouble = replace(outgoing, aside=self._taken[0].aside()), None
        else:
            self._stop.wait(order.rest)

    def _acknowledged(self, work: Work) -> None:
        if work.ask.kind == "round" and work.model:
            self._say(f"Round {work.ask.round + 1}: the edge has this device's update.")

    def _switch(self, job: str | None) -> None:
        if self._taken:
            self._taken[0].close()
            self._say(f"Job {self._job} has ended.")
            self.jobs_ended += 1
        try:
            with self._working():
                self._job, self._taken, self._declined = job, None, None
                self._tidy()
                if job:
                    self._consider(job)
        except (TierfedError, OSError):
            self._job = None
            raise
        self._trouble = None

    def _tidy(self) -> None:
        with contextlib.suppress(OSError, Refused):
            forget_secrets(self.member.home / "jobs", self._job)

    def _consider(self, id: str) -> None:
        problem = "the offer is not one that an operator signed"
        try:
            signed = SignedOffer.parse(bytes(self._fetch("offer", 2**24)))
            # A job may outlast the credential that signed it.
            operator = self.member.verify(signed.credential, Role.OPERATOR, lapsed=True)
            operator.vouches(OFFER_PURPOSE, signed.offer.encode(), signed.signature)
            offer = Offer.parse(signed.offer)
            require(offer.id == id, "The offer is for another job.")
            job, folder = offered_job(offer), self.member.home / "jobs" / id
            if objection := self._policy.objection(
                job, cuts.smallest(offer), has_plan=offer.plan is not None
            ):
                self._decline(objection, "")
                return
            problem = (
                "its data, its privacy budget or its software does not suit the job; its own log says how"
            )
            sender = Sender(offer, job, self.member, folder)
            participant = participant_for(
                offer, self.member, self._holdings, self._policy, folder, self._fetch
            )
        except Exception as error:  # Whatever a server sends, the device lives on.
            if isinstance(error, errors.HttpError) or _of_the_disk(error):
                raise
            self._decline(SPENT if isinstance(error, BudgetSpent) else problem, left_out(error) or str(error))
            return
        self._taken = participant, sender
        for text in (*participant.notices, f"Taking job {id}: {job.method} of {job.model}. {releases(job)}"):
            self._say(text)

    def _decline(self, reason: str, detail: str) -> None:
        """Only `reason` leaves the device. `detail` may quote its data."""
        self._declined = reason
        self._say(
            f"Warning: declined job {self._job}: {reason.partition('; its own log')[0]}. {detail}".rstrip()
        )

    def _carry_out(self, work: Work, data: bytes, participant: Participant, sender: Sender) -> _Outgoing:
        offer = sender.offer

        def release(group_size: int) -> tuple[np.ndarray, int]:
            return participant.release(work, participant.weights(work, data[work.request_size :]), group_size)

        try:
            require(work.ask.job == offer.id, "The order is for another job.")
            require(
                not (self._wary and work.seat.edge == CLOUD), "The cloud's own edge would add this upload."
            )
            return _Outgoing(work, Transfer(sender.answer(work, data[: work.request_size], release)))
        except OutOfRange as error:
            self._say(f"Warning: sent nothing in round {work.ask.round + 1}. {error}")
            return _Outgoing(work, Transfer([]), "broken")
        except Exception as error:  # Whatever a server sends, the device lives on.
            if _of_the_disk(error) or (
                isinstance(error, errors.HttpError) and type(error) is not errors.TooLarge
            ):
                raise
            if isinstance(error, Refused | BudgetSpent | Unanswered):
                self._say(f"Warning: refused an order. {error}")
            else:
                self._decline("it cannot run the job; its own log says why", str(error) or repr(error))
        return _Outgoing(work, Transfer([]), "unable")
