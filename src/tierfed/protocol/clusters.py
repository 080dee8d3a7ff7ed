"""Where devices go: rough positions, k-means clusters, the order of edges to try, and whose turn it is."""

import math
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Literal, TypeAlias
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from tierfed.core.errors import InputError
from tierfed.protocol.credentials import CLOUD

MIN_CLUSTER = 3  # Every member can read the centres, and that of fewer devices would give a position away.
TURN = 60  # Seconds that one device represents its cluster.
MAX_ADDRESS = 280


def rough(position: str | Sequence[float]) -> tuple[float, float]:
    """Latitude and longitude to a hundredth of a degree, which is about a kilometre."""
    try:
        latitude, longitude = map(float, position.split(",") if isinstance(position, str) else position)
        if abs(latitude) <= 90 and abs(longitude) <= 180:
            return round(latitude, 2), round(longitude, 2)
    except (TypeError, ValueError):
        pass
    raise InputError(f"{position!r} is not a position. Give latitude and longitude, such as 48.14,11.58.")


def https(address: str) -> str:
    """`address` as https://HOST:PORT, or as web+https://HOST:PORT/PREFIX where a platform ends TLS."""
    try:
        url = urlsplit(address if "://" in address else f"https://{address}")
        host, port = url.hostname or "", 443 if url.port is None else url.port
        plain = host.isascii() and all(c.isalnum() or c in ".-_:" for c in host)
        prefix = url.path.rstrip("/")
        web = url.scheme == "web+https" and re.fullmatch(r"(/[A-Za-z0-9_-]{1,64}){0,4}", prefix)
        bare = not (url.query or url.fragment or "@" in url.netloc) and (
            web or (url.scheme == "https" and not prefix)
        )
        if plain and bare and port and 0 < len(host) <= 253 and host.encode("idna"):
            return f"{url.scheme}://{f'[{host}]' if ':' in host else host}:{port}{prefix}"
    except ValueError:
        pass
    raise InputError(f"{address[:MAX_ADDRESS]!r} is not an address. Write it as https://HOST:PORT.")


Position: TypeAlias = Annotated[tuple[float, float], AfterValidator(rough)]
Address: TypeAlias = Annotated[str, AfterValidator(https)]
Id: TypeAlias = Annotated[int, Field(ge=0, lt=2**63)]


class Record(BaseModel):
    """A JSON message. Its validator is built on first use, which keeps start-up short."""

    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)


class Site(Record):
    id: Id
    name: str
    address: Address
    position: Position | None = None


class Cluster(Record):
    id: Id
    centre: Position
    edge: Id


class Representative(Record):
    id: Id
    address: Address
    cluster: Id
    edge: Id


def _vector(position: Position) -> tuple[float, float, float]:
    """A point on the unit sphere, where means and distances hold across the date line and the poles."""
    latitude, longitude = map(math.radians, position)
    ring = math.cos(latitude)
    return ring * math.cos(longitude), ring * math.sin(longitude), math.sin(latitude)


def _position(x: float, y: float, z: float) -> Position:
    return rough((math.degrees(math.atan2(z, math.hypot(x, y))), math.degrees(math.atan2(y, x))))


def distance(a: Position, b: Position | None) -> float:
    return math.inf if b is None else math.dist(_vector(a), _vector(b))


class Directory(Record):
    """What every member may know of the federation."""

    format: Literal[1] = 1
    edges: tuple[Site, ...] = ()
    clusters: tuple[Cluster, ...] = ()
    representatives: tuple[Representative, ...] = ()
    revoked: frozenset[Id] = frozenset()

    def _nearest(self, position: Position | None) -> Cluster | None:
        if position is None:
            return None
        return min(self.clusters, key=lambda cluster: distance(position, cluster.centre), default=None)

    def cluster_of(self, position: Position | None, edge: int) -> int:
        """Devices that no centre claims form a cluster with the id of their edge."""
        nearest = self._nearest(position)
        return nearest.id if nearest else edge

    def route(self, device: int, position: Position | None) -> list[Site]:
        """Edges in the order to try: the cluster's, the others by distance or by id, and last the cloud's."""
        sites = [site for site in self.edges if site.id != CLOUD]
        first = device % max(len(sites), 1)
        sites = sites[first:] + sites[:first]
        if position is not None:
            own = nearest.edge if (nearest := self._nearest(position)) else None
            sites.sort(key=lambda site: (site.id != own, distance(position, site.position)))
        return sites + [site for site in self.edges if site.id == CLOUD]

    def representative(self, position: Position | None, edge: int) -> Representative | None:
        wanted = (self.cluster_of(position, edge), edge)
        return next((one for one in self.representatives if (one.cluster, one.edge) == wanted), None)


def on_duty(offers: Iterable[Representative], now: float) -> tuple[Representative, ...]:
    """One of the devices that offer, for each cluster at each edge. They take turns in order of id."""
    queues: dict[tuple[int, int], list[Representative]] = {}
    for offer in sorted(offers, key=lambda offer: offer.id):
        queues.setdefault((offer.cluster, offer.edge), []).append(offer)
    return tuple(queue[int(now // TURN) % len(queue)] for queue in queues.values())


def _seeds(
    positions: Sequence[Position], sites: Sequence[Site], earlier: Mapping[int, Position]
) -> dict[int, Position]:
    """An edge's own position, else its cluster's last centre, else the device farthest from other seeds."""
    seeds = {site.id: seed for site in sites if (seed := site.position or earlier.get(site.id))}
    if len(seeds) < len(sites):
        gaps = {
            spot: min((distance(spot, seed) for seed in seeds.values()), default=math.inf)
            for spot in sorted(set(positions))
        }
        for site in sites:
            if site.id not in seeds and any(gaps.values()):
                seed = seeds[site.id] = max(gaps, key=gaps.__getitem__)
                gaps = {spot: min(gap, distance(spot, seed)) for spot, gap in gaps.items()}
    return seeds


def form_clusters(
    positions: Sequence[Position], edges: Sequence[Site], earlier: Sequence[Cluster] = ()
) -> tuple[Cluster, ...]:
    """K-means with a cluster for each separate edge. It has no random start, so routes change little."""
    sites = {site.id: site for site in edges if site.id != CLOUD}
    if len(sites) < 2 or len(positions) < MIN_CLUSTER:
        return ()
    import numpy as np
    from scipy.cluster.vq import kmeans2

    seeds = _seeds(positions, list(sites.values()), {cluster.id: cluster.centre for cluster in earlier})
    points, start = (np.array([_vector(spot) for spot in spots]) for spots in (positions, seeds.values()))
    with warnings.catch_warnings(action="ignore"):  # An edge with no devices near it is no fault.
        centres, labels = kmeans2(points, start, iter=20, minit="matrix")
    clusters = []
    for id, mean, size in zip(seeds, centres, np.bincount(labels, minlength=len(seeds)), strict=True):
        own = sites[id].position
        if centre := (_position(*mean) if size >= MIN_CLUSTER else own):
            gaps = [(distance(centre, site.position), site.id != id, site.id) for site in sites.values()]
            clusters.append(Cluster(id=id, centre=centre, edge=min(gaps)[2] if own else id))
    return tuple(clusters)
