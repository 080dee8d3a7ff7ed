"""An edge: it admits devices, and keeps in step with the cloud whenever requests come."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Iterable

from tierfed.core.errors import TierfedError
from tierfed.deploy.members import replays as shared
from tierfed.deploy.members.audit import AUDIT, Audit, entry
from tierfed.deploy.members.messages import BATCH, Report, Sighting, Wanted
from tierfed.deploy.members.node import Node
from tierfed.deploy.members.seats import SEATS, Seat, Seats, add_told
from tierfed.deploy.members.tidings import MEMORY, Tidings
from tierfed.deploy.net.app import App, LocalLink
from tierfed.deploy.net.errors import CutOff, DiskFull, Lapsed, NoSession, NotFound, Revoked
from tierfed.deploy.net.link import Link, RemoteLink
from tierfed.deploy.net.routes import Call, Caller, Extension
from tierfed.deploy.net.store import Store
from tierfed.deploy.storage.blobs import Vault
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


class Edge(Node):
    def __init__(
        self,
        keyring: Keyring,
        store: Store,
        vault: Vault,
        address: str,
        position: Position | None,
        app: App,
        replays: Replays,
        home: Node | None = None,
    ) -> None:
        """`home` is the cloud, if this is its own edge."""
        super().__init__(keyring, store, vault, address)
        self._position, self.home = position, home
        self.log = Audit(store, quiet=home is not None)  # The cloud logs them in this same process.
        self._local = LocalLink(app, Caller(Role.EDGE, self.id, self.name, keyring.credential_bytes))
        self._links: dict[tuple[int, str], RemoteLink] = {}
        self.cloud: Link = self._local if home else self._link(CLOUD, keyring.cloud)
        self.door = Door(keyring.key, self.id, keyring.root, replays)
        self._seats, self._tidings = Seats(store), Tidings(store)
        self._more = False  # There is more to tell than the last report held.
        self._reporting: asyncio.Task[None] | None = None

    @property
    def directory(self) -> Directory:
        if abs(time.time() - self._tidings.read_at) > FRESH:  # As after a long poll.
            self._tidings.catch_up()
        return self._tidings.known.directory

    @property
    def revoked(self) -> frozenset[int]:
        return self.home.revoked if self.home else self.directory.revoked

    @property
    def _failure(self) -> str:
        return self._tidings.known.failure

    def _age(self) -> float:
        return abs(time.time() - self._tidings.known.tried)

    @property
    def edges(self) -> dict[int, Site]:
        return {site.id: site for site in self.directory.edges}

    def present(self) -> list[int]:
        """The devices that have a session here. One that died stays until its session ends."""
        return sorted(set(self._seats.current(time.time())) - self.revoked)

    async def credentials(self, ids: Iterable[int]) -> dict[int, bytes]:
        """Credentials of enrolled members that are not revoked. Only those of absent ones need the cloud."""
        now, wanted = time.time(), set(ids) - self.revoked
        found = self._seats.credentials(wanted, now)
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
        if self.home:
            await self.home.refresh()
        if self._age() > FRESH or self._cut_off():
            self._tidings.catch_up()
        if self._age() > FRESH:
            earlier = self._reporting and not self._reporting.done()
            self.start_report()
            # An earlier report may be from before this process was frozen, and then another is needed.
            for _ in range(0 if earlier and self._failure else 2 if earlier else 1):
                waiting, patience = self._age() > STALE, None if self._cut_off() else _WAIT
                if not (waiting and (await asyncio.wait([self.start_report()], timeout=patience))[0]):
                    break
        if self._cut_off():
            raise CutOff(
                f"Edge {self.name!r} cannot learn who is revoked, so it serves nobody. {self._failure}"
            )

    def _cut_off(self) -> bool:
        return not self.home and abs(time.time() - self._tidings.known.heard) > GRACE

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
        asked, answer = time.time(), None
        try:
            with contextlib.suppress(Lapsed):
                answer = await self._exchange()
            if answer is None or (not self.home and self.keyring.credential.due(time.time())):
                self.keyring.renew(Papers.from_bytes(await self.cloud.request("POST", "/v1/members/renewal")))
                answer = await self._exchange()
            self._tidings.note(asked, answer)
        except (TierfedError, OSError) as error:
            if not self._failure:
                _LOG.warning("The edge cannot report to the cloud. %s", error)
            if isinstance(error, DiskFull):  # The cloud can still say who is revoked.
                with contextlib.suppress(TierfedError):
                    answer = await self._fetch("GET")
            self._tidings.note(asked, answer, str(error) or "It failed.", revoked=isinstance(error, Revoked))

    async def _exchange(self) -> Directory:
        """Instances may tell the same news at once, since the cloud takes it only once."""
        now, entries, told = time.time(), self.log.oldest(BATCH), self._seats.untold(BATCH)
        self._more = BATCH in (len(entries), len(told))
        sightings = [
            Sighting(id=id, seconds=seat.expires - now, **seat.details.model_dump())
            for id, seat in told.items()
        ]
        report = Report(address=self.address, position=self._position, sightings=sightings, entries=entries)
        answer = await self._fetch("POST", report)
        self._seats.told(told)
        self.log.forget(entries)
        return answer

    async def _fetch(self, method: str, report: Report | None = None) -> Directory:
        return Directory.model_validate_json(
            await self.cloud.request(method, "/v1/directory", report, timeout=5)
        )

    async def seat(self, device: Credential, details: Details, seconds: float, event: str) -> None:
        """Begin, extend or end a session."""
        with self._seats.changing(device.id) as old:
            now = time.time()
            if seconds and old and details.serial <= old.details.serial and old.expires > now - 2 * WINDOW:
                return  # A representative held this plea back, and the device has gone on without it.
            self._seats.put(device.id, Seat(device.to_bytes(), details, now + seconds))
            if (seconds > 0) != bool(old and old.expires > now):
                self.log.add([entry(event, device.name)], self.name)
        await self.tell_cloud()

    async def unseat(self, device: Caller) -> None:
        if seat := self._seats.get(device.id):
            await self.seat(Credential.from_bytes(device.credential), seat.details, 0, "left")

    async def close(self) -> None:
        if self._reporting:
            self._reporting.cancel()
        for link in self._links.values():
            await link.close()


ROUTES: Extension[Edge] = Extension(
    "edge", tables=[SEATS, MEMORY, AUDIT, *shared.TABLES], migrations=[add_told]
)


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
