"""The cloud: it enrols and revokes members, and knows which edge each device is at."""

import contextlib
import math
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import sqlalchemy as sa

from tierfed.core.errors import InputError
from tierfed.deploy.members.messages import Invitation, Report, Revocation, Wanted
from tierfed.deploy.members.node import Node
from tierfed.deploy.members.registry import Registry
from tierfed.deploy.net.errors import BadCode, Unavailable
from tierfed.deploy.net.routes import Call, Caller, Extension
from tierfed.deploy.net.store import Store, upsert
from tierfed.deploy.trust.keyring import Keyring
from tierfed.protocol.clusters import (
    Cluster,
    Directory,
    Position,
    Representative,
    Site,
    form_clusters,
    on_duty,
)
from tierfed.protocol.credentials import Application, Credential, Role

RECLUSTER = 5.0  # The least seconds between two runs of k-means.

_META = sa.MetaData()
_SITES = sa.Table(
    "sites",
    _META,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("site", sa.Text, nullable=False),
)
_PLACES = sa.Table(
    "places",
    _META,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("edge", sa.Integer, nullable=False),
    sa.Column("serial", sa.BigInteger, nullable=False),
    sa.Column("expires", sa.Float, nullable=False),
    sa.Column("position", sa.JSON),
    sa.Column("offer", sa.Text),
)
_CLUSTERS = sa.Table(
    "clusters",
    _META,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("centre", sa.JSON, nullable=False),
    sa.Column("edge", sa.Integer, nullable=False),
)
_PLACE = upsert(_PLACES)


class _Place(NamedTuple):
    id: int
    edge: int
    serial: int
    expires: float
    position: Position | None
    offer: str | None


class Cloud(Node):
    def __init__(self, keyring: Keyring, store: Store, address: str) -> None:
        super().__init__(keyring, store, address)
        self.registry = Registry(self.folder, store)
        self.root_key = self.registry.root_key
        self._revoked, self._checked = self.registry.revoked(), time.monotonic()
        self._sites = {id: Site.model_validate_json(site) for id, site in store.read(_SITES.select())}
        self._places = {
            row.id: _Place(*row)._replace(position=row.position and tuple(row.position))
            for row in store.read(_PLACES.select())
        }
        self._clusters = tuple(Cluster(**row._asdict()) for row in store.read(_CLUSTERS.select()))
        self._clustered: tuple[float, list[Site], list[Position]] = (-math.inf, [], [])
        self._directory: Directory | None = None

    @property
    def revoked(self) -> frozenset[int]:
        return self._revoked

    @property
    def edges(self) -> dict[int, Site]:
        """Every edge that has ever started and is not revoked. Edge 0 is the cloud's own."""
        return {id: site for id, site in sorted(self._sites.items()) if id not in self._revoked}

    def locations(self) -> dict[int, int]:
        """The edge of each device that has a session. One that died stays until its session ends."""
        return {place.id: place.edge for place in self._present()}

    def credentials(self, ids: Iterable[int]) -> dict[int, bytes]:
        """Current credentials of those members that are enrolled and not revoked."""
        return self.registry.credentials(ids, time.time())

    def _present(self) -> list[_Place]:
        now, revoked = time.time(), self._revoked
        return [
            place
            for place in self._places.values()
            if place.expires > now and place.id not in revoked and place.edge not in revoked
        ]

    async def refresh(self) -> None:
        if time.monotonic() - self._checked > 1:  # A command on this machine may have revoked someone.
            self.reload()

    def reload(self) -> None:
        self._revoked, self._checked, self._directory = self.registry.revoked(), time.monotonic(), None
        self.renew()

    def renew(self) -> None:
        own = self.keyring.credential
        if own.due(now := time.time()):
            with contextlib.suppress(Unavailable, OSError):  # A full disk has twenty days to be cleared.
                self.keyring.renew(self.registry.certify(own.id, own.role, own.name, own.raw_key, now))

    def hear(self, edge: Caller, report: Report) -> None:
        now = time.time()
        site = Site(id=edge.id, name=edge.name, address=report.address, position=report.position)
        places = [
            _Place(seen.id, edge.id, seen.serial, now + seen.seconds, seen.position, seen.offer)
            for seen in report.sightings
            if seen.id not in self._places or seen.serial >= self._places[seen.id].serial
        ]
        moved = site != self._sites.get(edge.id)
        if not (moved or places or report.entries):
            return
        # The edge deletes audit entries once they are acknowledged.
        with self.store.write(flush=moved or bool(report.entries)) as db:
            if moved:
                db.execute(upsert(_SITES), {"id": site.id, "site": site.model_dump_json()})
            if places:
                db.execute(_PLACE, [place._asdict() for place in places])
            self.log.add(report.entries, edge.name)
        self._sites[edge.id] = site
        self._places.update({place.id: place for place in places})
        if moved or any(place.offer for place in places):
            self._directory = None

    def _recluster(self, edges: list[Site], positions: list[Position]) -> None:
        when, old_edges, old_positions = self._clustered
        if edges == old_edges and (positions == old_positions or time.monotonic() - when < RECLUSTER):
            return
        clusters = form_clusters(positions, edges, self._clusters)
        if clusters != self._clusters:
            with contextlib.suppress(Unavailable), self.store.write(flush=False) as db:
                db.execute(_CLUSTERS.delete())
                for cluster in clusters:
                    db.execute(_CLUSTERS.insert(), cluster.model_dump())
        self._clusters, self._clustered = clusters, (time.monotonic(), edges, positions)

    def directory(self) -> Directory:
        if self._directory is None:
            edges, present = list(self.edges.values()), self._present()
            self._recluster(edges, [place.position for place in present if place.position])
            base = Directory(edges=tuple(edges), clusters=self._clusters, revoked=self._revoked)
            offers = [
                Representative(id=id, address=offer, cluster=base.cluster_of(position, edge), edge=edge)
                for id, edge, _, _, position, offer in present
                if offer
            ]
            self._directory = base.model_copy(update={"representatives": on_duty(offers, time.time())})
        return self._directory


ROUTES: Extension[Cloud] = Extension("cloud", tables=[_SITES, _PLACES, _CLUSTERS])
_MEMBER = (Role.DEVICE, Role.EDGE, Role.OPERATOR)


@ROUTES.route("POST", "/v1/members", anyone=True, limit=256)
async def enrol(cloud: Cloud, call: Call) -> bytes:
    """Redeem an invitation code for a credential and a certificate."""
    try:
        return cloud.registry.redeem(Application.from_bytes(call.body), time.time()).to_bytes()
    except BadCode as error:
        cloud.refused(call.address, str(error))
        raise


@ROUTES.route("POST", "/v1/members/renewal", *_MEMBER, limit=0, lapsed=True)
async def renew(cloud: Cloud, call: Call) -> bytes:
    """Get a new credential and certificate for the caller's key."""
    old = Credential.from_bytes(call.caller.credential)
    return cloud.registry.certify(old.id, old.role, old.name, old.raw_key, time.time()).to_bytes()


@ROUTES.route("GET", "/v1/directory", *_MEMBER, limit=0, lapsed=True)
async def directory(cloud: Cloud, call: Call) -> Directory:
    """The edges, clusters, representatives and revoked ids."""
    return cloud.directory()


@ROUTES.route("POST", "/v1/directory", Role.EDGE, body=Report)
async def report(cloud: Cloud, call: Call) -> Directory:
    """Report an edge's address, sessions and audit entries, and get the directory."""
    cloud.hear(call.caller, call.parse(Report))
    return cloud.directory()


@ROUTES.route("POST", "/v1/members/credentials", Role.EDGE, Role.OPERATOR, limit=2**18, body=Wanted)
async def credentials(cloud: Cloud, call: Call) -> dict[int, str]:
    """Members' credentials by id, in hexadecimal."""
    return {id: data.hex() for id, data in cloud.credentials(call.parse(Wanted).ids).items()}


@ROUTES.route("POST", "/v1/members/invitations", Role.OPERATOR, limit=4096, body=Invitation)
async def invite(cloud: Cloud, call: Call) -> list[str]:
    """Make single-use codes."""
    return cloud.registry.invite(call.parse(Invitation), cloud.address, call.caller.name, time.time())


@ROUTES.route("POST", "/v1/members/revocations", Role.OPERATOR, limit=4096, body=Revocation)
async def revoke(cloud: Cloud, call: Call) -> None:
    """Revoke a member, or an unused invitation, by name."""
    cloud.registry.revoke(call.parse(Revocation).name, call.caller.name, time.time())
    cloud.reload()


@ROUTES.route("GET", "/v1/members", Role.OPERATOR, limit=0)
async def overview(cloud: Cloud, call: Call) -> dict[str, Any]:
    """The members, edges and clusters, and the newest `entries` of the audit log (100 by default)."""
    entries = call.query.get("entries", "100")
    if not (entries.isdecimal() and len(entries) < 9):
        raise InputError("`entries` must be a whole number of at most eight digits.")
    locations = cloud.locations()
    return {
        "members": [{**one, "edge": locations.get(one["id"])} for one in cloud.registry.members(time.time())],
        **cloud.directory().model_dump(mode="json", include={"edges", "clusters", "representatives"}),
        "audit": cloud.log.newest(int(entries)),
    }
