"""An edge: it admits devices, and keeps in step with the cloud whenever requests come."""

import asyncio
import contextlib
import json
import logging
import math
import time
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

import sqlalchemy as sa

from tierfed.core.errors import TierfedError
from tierfed.deploy.members.audit import AUDIT, entry
from tierfed.deploy.members.messages import BATCH, Remembered, Report, Sighting, Wanted
from tierfed.deploy.members.node import Node
from tierfed.deploy.net.app import App, LocalLink
from tierfed.deploy.net.errors import CutOff, DiskFull, Lapsed, NoSession, NotFound, Revoked, Unavailable
from tierfed.deploy.net.link import Link, RemoteLink
from tierfed.deploy.net.routes import Call, Caller, Extension
from tierfed.deploy.net.store import Store, upsert
from tierfed.deploy.trust.keyring import Keyring
from tierfed.privacy.wire import Refused
from tierfed.protocol.admission import MAX_MESSAGE, SESSION, Details, Door, Hello, Outcome
from tierfed.protocol.clusters import Directory, Position, Site
from tierfed.protocol.credentials import CLOUD, Credential, Papers, Role
from tierfed.protocol.signing import WINDOW, Replays

FRESH = 1.0  # After so many seconds, a request starts a report to the cloud.
STALE = 5.0  # After so many, it also waits for the answer.
GRACE = 900.0  # After so many without an answer, the edge serves nobody.
_WAIT = 2.0  # The longest that a request waits for the cloud.
_STOCK = 8

_LOG = logging.getLogger("tierfed.edge")
_META = sa.MetaData()
_SEATS = sa.Table(
    "seats",
    _META,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("credential", sa.LargeBinary, nullable=False),
    sa.Column("details", sa.Text, nullable=False),
    sa.Column("expires", sa.Float, nullable=False),
)
_MEMORY = sa.Table(
    "remembered",
    _META,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("json", sa.Text, nullable=False),
)
_SEAT = upsert(_SEATS)


class _Seat(NamedTuple):
    """A session."""

    credential: bytes
    details: Details
    expires: float


class Edge(Node):
    def __init__(
        self,
        keyring: Keyring,
        store: Store,
        address: str,
        position: Position | None,
        app: App,
        replays: Replays,
        home: Node | None = None,
    ) -> None:
        """`home` is the cloud, if this is its own edge."""
        super().__init__(keyring, store, address)
        self._position, self._home = position, home
        self._local = LocalLink(app, Caller(Role.EDGE, self.id, self.name, keyring.credential_bytes))
        self._links: dict[tuple[int, str], RemoteLink] = {}
        self.cloud: Link = self._local if home else self._link(CLOUD, keyring.cloud)
        self.door = Door(keyring.key, self.id, keyring.root, replays)
        with contextlib.suppress(Unavailable), store.write(flush=False) as db:
            db.execute(_SEATS.delete().where(_SEATS.c.expires < time.time() - SESSION))
        self._seats = {
            id: _Seat(credential, Details.model_validate_json(details), expires)
            for id, credential, details, expires in store.read(_SEATS.select())
        }
        self._untold = set(self._seats)
        stored = store.read(sa.select(_MEMORY.c.json))
        self._saved = Remembered.model_validate_json(stored[0].json) if stored else Remembered()
        self.directory, self._heard = self._saved.directory, self._saved.heard
        self._tried, self._failure = -math.inf, ""
        self._more = False  # There is more to tell than the last report held.
        self._reporting: asyncio.Task[None] | None = None

    @property
    def revoked(self) -> frozenset[int]:
        return self._home.revoked if self._home else self.directory.revoked

    @property
    def edges(self) -> dict[int, Site]:
        return {site.id: site for site in self.directory.edges}

    def present(self) -> list[int]:
        """The devices that have a session here. One that died stays until its session ends."""
        now, revoked = time.time(), self.revoked
        return sorted(id for id, seat in self._seats.items() if seat.expires > now and id not in revoked)

    async def credentials(self, ids: Iterable[int]) -> dict[int, bytes]:
        """Credentials of enrolled members that are not revoked. Only those of absent ones need the cloud."""
        now, wanted = time.time(), set(ids) - self.revoked
        found = {id: seat.credential for id in wanted if (seat := self._seats.get(id)) and seat.expires > now}
        if missing := sorted(wanted - found.keys()):
            reply = await self.cloud.request("POST", "/v1/members/credentials", Wanted(ids=missing))
            found |= {int(id): bytes.fromhex(data) for id, data in json.loads(reply).items()}
        return found

    async def peer(self, edge: int) -> Link:
        """A link to another edge, or to this one."""
        if edge == self.id:
            return self._local
        if edge == CLOUD:
            return self.cloud
        if edge not in self.edges:
            await self.tell_cloud()
        if edge not in self.edges:
            raise NotFound(f"Edge {edge} is unknown or revoked.")
        return self._link(edge, self.edges[edge].address)

    def _link(self, id: int, address: str) -> RemoteLink:
        if (id, address) not in self._links:
            self._links[id, address] = RemoteLink(address, id, self.keyring)
        return self._links[id, address]

    def check_caller(self, caller: Caller) -> None:
        self.check_revoked(caller)
        if caller.role is Role.DEVICE and caller.via is None:
            seat = self._seats.get(caller.id)
            if seat is None or seat.expires <= time.time():
                raise NoSession("The device has no session at this edge, and must join.")

    async def refresh(self) -> None:
        if self._home:
            await self._home.refresh()
        if (age := time.monotonic() - self._tried) > FRESH:
            retrying = self._failure and self._reporting and not self._reporting.done()
            report = self.start_report()
            if age > STALE and not retrying:
                await asyncio.wait([report], timeout=None if self._cut_off() else _WAIT)
        if self._cut_off():
            raise CutOff(
                f"Edge {self.name!r} cannot learn who is revoked, so it serves nobody. {self._failure}"
            )

    def _cut_off(self) -> bool:
        return not self._home and abs(time.time() - self._heard) > GRACE

    def noted(self) -> None:
        self._more = True
        if not self._failure:
            self.start_report()

    def start_report(self) -> asyncio.Task[None]:
        if self._reporting is None or self._reporting.done():
            self._reporting = asyncio.create_task(self._report())
            self._reporting.add_done_callback(self._reported)
        return self._reporting

    def _reported(self, report: asyncio.Task[None]) -> None:
        if not report.cancelled() and not report.exception() and self._more and not self._failure:
            self.start_report()

    async def tell_cloud(self) -> None:
        """Report all that has happened so far. Callers share a report, and none waits for a dead cloud."""
        earlier = self._reporting
        for _ in range(2 if earlier and not earlier.done() else 1):
            task = self.start_report()
            if self._failure or not (await asyncio.wait([task], timeout=_WAIT))[0]:
                return

    async def _report(self) -> None:
        try:
            try:
                await self._exchange()
                due = not self._home and self.keyring.credential.due(time.time())
            except Lapsed:
                due = True
            if due:
                self.keyring.renew(Papers.from_bytes(await self.cloud.request("POST", "/v1/members/renewal")))
                await self._exchange()
            self._failure = ""
        except (TierfedError, OSError) as error:
            if not self._failure:
                _LOG.warning("The edge cannot report to the cloud. %s", error)
            self._failure = str(error)
            if isinstance(error, Revoked):
                self._remember(self.directory, 0)
            elif isinstance(error, DiskFull):  # The cloud can still say who is revoked.
                with contextlib.suppress(TierfedError):
                    await self._fetch("GET")
        finally:
            self._tried = time.monotonic()

    async def _exchange(self) -> None:
        now, entries = time.time(), self.log.oldest(BATCH)
        told = {id: self._seats[id] for id in islice(self._untold, BATCH)}
        self._more = BATCH in (len(entries), len(told))
        sightings = [
            Sighting(id=id, seconds=seat.expires - now, **seat.details.model_dump())
            for id, seat in told.items()
        ]
        await self._fetch(
            "POST",
            Report(address=self.address, position=self._position, sightings=sightings, entries=entries),
        )
        self._untold -= {id for id, seat in told.items() if self._seats[id] is seat}
        self.log.forget(entries)

    async def _fetch(self, method: str, report: Report | None = None) -> None:
        reply = await self.cloud.request(method, "/v1/directory", report, timeout=5)
        self._remember(Directory.model_validate_json(reply), time.time())

    def _remember(self, directory: Directory, heard: float) -> None:
        self.directory, self._heard = directory, heard
        if directory != self._saved.directory or abs(heard - self._saved.heard) > 60:
            memory = Remembered(directory=directory, heard=heard)
            with contextlib.suppress(Unavailable):
                with self.store.write() as db:
                    db.execute(upsert(_MEMORY), {"id": 0, "json": memory.model_dump_json()})
                self._saved = memory

    async def seat(self, device: Credential, details: Details, seconds: float, event: str) -> None:
        """Begin, extend or end a session."""
        now, old = time.time(), self._seats.get(device.id)
        if seconds and old and details.serial <= old.details.serial and old.expires > now - 2 * WINDOW:
            return  # A representative held this plea back, and the device has gone on without it.
        seat = _Seat(device.to_bytes(), details, now + seconds)
        with self.store.write(flush=False) as db:  # After a power cut the device just joins again.
            db.execute(_SEAT, {**seat._asdict(), "id": device.id, "details": details.model_dump_json()})
            if (seconds > 0) != bool(old and old.expires > now):
                self.log.add([entry(event, device.name)], self.name)
        self._seats[device.id] = seat
        self._untold.add(device.id)
        await self.tell_cloud()

    async def unseat(self, device: Caller) -> None:
        await self.seat(Credential.from_bytes(device.credential), self._seats[device.id].details, 0, "left")

    async def close(self) -> None:
        if self._reporting:
            self._reporting.cancel()
        for link in self._links.values():
            await link.close()


ROUTES: Extension[Edge] = Extension("edge", tables=[_SEATS, _MEMORY, AUDIT])


@ROUTES.route("POST", "/v1/admission/hello", anyone=True, limit=MAX_MESSAGE)
async def hello(edge: Edge, call: Call) -> bytes:
    """Messages 1 and 2, with the edge as representative: a hello, and a challenge in reply."""
    Hello.from_bytes(call.body)
    await edge.refresh()
    return edge.door.challenge(edge.keyring.credential_bytes, time.time())


@ROUTES.route("GET", "/v1/admission/challenges", Role.DEVICE, limit=0)
async def challenges(edge: Edge, call: Call) -> list[str]:
    """A stock of challenges for a representative to hand out, in hexadecimal."""
    return [edge.door.challenge(edge.keyring.credential_bytes, time.time()).hex() for _ in range(_STOCK)]


@ROUTES.route("POST", "/v1/admission/plea", anyone=True, limit=MAX_MESSAGE)
async def plea(edge: Edge, call: Call) -> bytes:
    """Messages 4 and 5: a device's sealed claim, and the sealed verdict in reply."""
    await edge.refresh()
    try:
        applicant = edge.door.hear(call.body, now := time.time())
    except Refused as error:
        edge.refused(call.address, str(error))
        raise
    device, details = applicant.credential, applicant.details
    outcome: Outcome = (
        "revoked" if device.id in edge.revoked else "expired" if now >= device.expires else "admitted"
    )
    cluster = edge.directory.cluster_of(details.position, edge.id)
    answer = edge.door.answer(applicant, outcome, cluster, SESSION if outcome == "admitted" else 0, now)
    if outcome == "admitted":
        await edge.seat(device, details, SESSION, "joined")
    else:
        edge.refused(device.name, f"Its credential is {outcome}.")
    return answer


@ROUTES.route("DELETE", "/v1/admission/session", Role.DEVICE, limit=0)
async def leave(edge: Edge, call: Call) -> None:
    """End the caller's session."""
    await edge.unseat(call.caller)
