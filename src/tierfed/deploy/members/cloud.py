"""The cloud: it enrols and revokes members, and knows which edge each device is at."""

import contextlib
import os
import time
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from tierfed.core.errors import InputError
from tierfed.deploy.members.messages import Invitation, Report, Revocation, Wanted
from tierfed.deploy.members.node import Node
from tierfed.deploy.members.registry import REVOCATIONS, Registry
from tierfed.deploy.net.errors import BadCode, Unavailable
from tierfed.deploy.net.routes import Call, Caller, Extension
from tierfed.deploy.net.store import FACTS, Store, upsert
from tierfed.deploy.storage.blobs import Vault
from tierfed.deploy.trust.keyring import Keyring
from tierfed.privacy.wire import digest
from tierfed.protocol.admission import enrolment_key, open_application
from tierfed.protocol.clusters import (
    Cluster,
    Directory,
    Representative,
    Site,
    form_clusters,
    on_duty,
)
from tierfed.protocol.credentials import CLOUD, Application, Credential, Role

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
_P = _PLACES.c
_PLACE, _SITE = upsert(_PLACES, rising="serial"), upsert(_SITES)
_PRESENT = sa.select(_P.id, _P.edge).where(_P.expires > sa.bindparam("now")).order_by(_P.id)
_POSITIONS = _PRESENT.add_columns(_P.position)
_OFFERS = _POSITIONS.add_columns(_P.offer).where(_P.offer.is_not(None))
_EDITION = "directory"  # A fact that changes with the edges and the offers.
_CHANGES = sa.select(
    REVOCATIONS.scalar_subquery(), sa.select(FACTS.c.value).where(FACTS.c.key == _EDITION).scalar_subquery()
)


class Cloud(Node):
    """All that it knows is in its store. One query tells whether what it has read from there still holds."""

    def __init__(self, keyring: Keyring, store: Store, vault: Vault, address: str) -> None:
        super().__init__(keyring, store, vault, address)
        self.registry = Registry(keyring.root_key(), store)
        self.root_key = self.registry.root_key
        self._revoked: frozenset[int] = frozenset()
        self._edition: bytes | None = None
        self._sites: dict[int, Site] | None = None
        self._directory: tuple[float, Directory] | None = None
        self.reload()

    @property
    def revoked(self) -> frozenset[int]:
        if not self.store.alone and abs(time.time() - self._checked) > 0.1:  # As after a long poll.
            self.reload()
        return self._revoked

    def _all_sites(self) -> dict[int, Site]:
        if (sites := self._sites) is None:
            rows = self.store.read(_SITES.select().order_by(_SITES.c.id))
            self._sites = sites = {id: Site.model_validate_json(site) for id, site in rows}
        return sites

    @property
    def edges(self) -> dict[int, Site]:
        """Every edge that has ever started and is not revoked. Edge 0 is the cloud's own."""
        revoked = self.revoked
        return {id: site for id, site in self._all_sites().items() if id not in revoked}

    def locations(self) -> dict[int, int]:
        """The edge of each device that has a session. One that died stays until its session ends."""
        return dict(self._present(_PRESENT))

    def credentials(self, ids: Iterable[int]) -> dict[int, bytes]:
        """Current credentials of those members that are enrolled and not revoked."""
        return self.registry.credentials(ids, time.time())

    def _present(self, query: sa.Executable) -> list[Any]:
        revoked, rows = self.revoked, self.store.read(query, {"now": time.time()})
        return [row for row in rows if revoked.isdisjoint(row[:2])] if revoked else rows

    async def refresh(self) -> None:
        # A command on this machine may have revoked someone, and so may another instance.
        if not self.store.alone or abs(time.time() - self._checked) > 1:
            self.reload()
            self.renew()

    def reload(self) -> None:
        now, ((revocations, edition),) = time.time(), self.store.read(_CHANGES)
        if revocations != len(self._revoked):
            self._revoked, self._directory = self.registry.revoked(), None
        if edition != self._edition:
            self._edition, self._sites, self._directory = edition, None, None
        self._checked: float = now

    def renew(self) -> None:
        own = self.keyring.credential
        if own.due(now := time.time()):
            with contextlib.suppress(Unavailable, OSError):  # A full disk has twenty days to be cleared.
                self.keyring.renew(self.registry.certify(own.id, own.role, own.name, own.raw_key, now))

    def hear(self, edge: Caller, report: Report) -> None:
        now = time.time()
        site = Site(id=edge.id, name=edge.name, address=report.address, position=report.position)
        places = [
            {**seen.model_dump(exclude={"seconds"}), "edge": edge.id, "expires": now + seen.seconds}
            for seen in sorted(report.sightings, key=lambda seen: seen.id)  # So that reports cannot deadlock.
        ]
        moved = site != self._all_sites().get(edge.id)
        if not (moved or places or report.entries):
            return
        # The edge deletes audit entries once they are acknowledged.
        with self.store.write(flush=moved or bool(report.entries), lock=f"edge {edge.id}") as db:
            if moved:
                db.execute(_SITE, {"id": site.id, "site": site.model_dump_json()})
            if places:
                db.execute(_PLACE, places)
            self.log.add(report.entries, edge.name)
            if changed := moved or any(place["offer"] for place in places):
                self.store.set_fact(_EDITION, os.urandom(8))
        if changed:
            self._sites = self._directory = None

    def _clusters(self, edges: list[Site]) -> tuple[Cluster, ...]:
        """K-means runs when the edges change, and now and then if the positions have."""
        if sum(edge.id != CLOUD for edge in edges) < 2:
            return ()
        rows = self.store.read(_CLUSTERS.select().order_by(_CLUSTERS.c.id))
        clusters, last = tuple(Cluster(**row._asdict()) for row in rows), self.store.fact("clustered") or b""
        basis = digest(repr(edges).encode())
        with contextlib.suppress(Unavailable):
            if self.store.due("clusters", RECLUSTER) or not last.startswith(basis):
                positions = [tuple(row.position) for row in self._present(_POSITIONS) if row.position]
                if (basis := basis + digest(repr(positions).encode())) != last:
                    clusters = form_clusters(positions, edges, clusters)
                    with self.store.write(flush=False, lock="clusters") as db:
                        db.execute(_CLUSTERS.delete())
                        for cluster in clusters:
                            db.execute(_CLUSTERS.insert(), cluster.model_dump())
                        self.store.set_fact("clustered", basis)
        return tuple(sorted(clusters, key=lambda cluster: cluster.id))

    def directory(self) -> Directory:
        """Clusters and turns of duty also change with time, so it is kept for a second at most."""
        if (kept := self._directory) and abs(time.time() - kept[0]) <= 1:
            return kept[1]
        edges = list(self.edges.values())
        base = Directory(edges=tuple(edges), clusters=self._clusters(edges), revoked=self.revoked)
        offers = [
            Representative(id=id, address=offer, cluster=base.cluster_of(position, edge), edge=edge)
            for id, edge, position, offer in self._present(_OFFERS)
        ]
        directory = base.model_copy(update={"representatives": on_duty(offers, now := time.time())})
        # A revocation that was read meanwhile must not wait behind this copy.
        self._directory = (now, directory) if directory.revoked == self._revoked else None
        return directory


ROUTES: Extension[Cloud] = Extension("cloud", tables=[_SITES, _PLACES, _CLUSTERS])
_MEMBER = (Role.DEVICE, Role.EDGE, Role.OPERATOR)


def _redeem(cloud: Cloud, call: Call, application: Application) -> bytes:
    try:
        return cloud.registry.redeem(application, time.time()).to_bytes()
    except BadCode as error:
        cloud.refused(call.address, str(error))
        raise


@ROUTES.route("POST", "/v1/members", anyone=True, limit=256)
async def enrol(cloud: Cloud, call: Call) -> bytes:
    """Redeem an invitation code for a credential and a certificate."""
    return _redeem(cloud, call, Application.from_bytes(call.body))


@ROUTES.route("GET", "/v1/members/sealed", anyone=True, limit=0)
async def sealing_key(cloud: Cloud, call: Call) -> bytes:
    """The key to which a code is sealed where a platform ends TLS."""
    return enrolment_key(cloud.root_key).public_key().public_bytes_raw()


@ROUTES.route("POST", "/v1/members/sealed", anyone=True, limit=512)
async def enrol_sealed(cloud: Cloud, call: Call) -> bytes:
    """Redeem an invitation code that is sealed to that key."""
    return _redeem(cloud, call, open_application(call.body, cloud.root_key))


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
