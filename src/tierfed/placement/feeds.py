"""Live readings of hosts: from Prometheus, from a table that something keeps rewriting, or from psutil."""

import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tierfed.core.arrays import Floats
from tierfed.core.errors import InputError, TierfedError, nearest
from tierfed.core.job import read_toml
from tierfed.placement.fetching import Source
from tierfed.placement.meter import measure
from tierfed.placement.options import LiveOptions
from tierfed.placement.records import MEASURES
from tierfed.placement.tables import read_readings

_BY = "by (instance, node, nodename)"
_DISKS, _LINKS = (
    '{device!~"(loop|ram|dm-|md).*"}',
    '{device!~"lo|(veth|docker|br-|cni|cali|flannel|lxc|cilium).*"}',
)
# irate takes the last two scrapes, so these suit any scrape interval up to two minutes.
QUERIES = {
    "cpu": f'sum {_BY} (irate(node_cpu_seconds_total{{mode!~"idle|iowait|steal"}}[5m]))',
    "memory": f"max {_BY} (node_memory_MemTotal_bytes - node_memory_MemAvailable_bytes) / 2^30",
    "disk_read": f"sum {_BY} (irate(node_disk_read_bytes_total{_DISKS}[5m])) / 1e6",
    "disk_write": f"sum {_BY} (irate(node_disk_written_bytes_total{_DISKS}[5m])) / 1e6",
    "network_in": f"sum {_BY} (irate(node_network_receive_bytes_total{_LINKS}[5m])) / 1e6",
    "network_out": f"sum {_BY} (irate(node_network_transmit_bytes_total{_LINKS}[5m])) / 1e6",
    # A query's answer carries the time of the query, however old the sample behind it.
    "age": f"min {_BY} (time() - timestamp(node_memory_MemAvailable_bytes))",
}


@dataclass(frozen=True)
class Reading:
    time: float  # When it was taken, in seconds since 1970 by this machine's clock.
    used: Floats  # [measure], NaN where unknown.


Readings = dict[str, Reading]
Feed = Callable[[], Readings]  # Raises TierfedError if it cannot be read.


class Prometheus:
    def __init__(self, url: str, queries: str | None = None) -> None:
        self._source, own = Source(url), read_toml(Path(queries)) if queries else {}
        for name, query in own.items():
            if name not in QUERIES or not isinstance(query, str):
                raise InputError(
                    f"{queries} has a wrong entry, {name!r}.{nearest(name, QUERIES)} Give PromQL for any of "
                    f"{', '.join(QUERIES)}."
                )
        self._queries = QUERIES | own

    def _ask(self, name: str) -> dict[str, float]:
        """A value under each name that its host may go by."""
        reply = self._source.get("/api/v1/query", {"query": self._queries[name]}, seconds=3)
        values: dict[str, float] = {}
        try:
            for series in reply["data"]["result"]:
                labels = series["metric"]
                address = labels.get("instance", "")
                names = (
                    address.rpartition(":")[0].strip("[]"),
                    address,
                    labels.get("nodename"),
                    labels.get("node"),
                )
                values |= dict.fromkeys(filter(None, names), float(series["value"][1]))
        except (LookupError, TypeError, ValueError, AttributeError):
            raise TierfedError(
                f"{self._source.url} gave no value for each host to the query for {name}"
            ) from None
        return values

    def __call__(self) -> Readings:
        now, ages, columns = time.time(), self._ask("age"), [self._ask(name) for name in MEASURES]
        return {
            host: Reading(now - age, np.array([column.get(host, np.nan) for column in columns]))
            for host, age in ages.items()
        }


def _this_machine() -> Readings:
    used = np.array([value for name, value in measure().items() if name.endswith("_used")])
    return dict.fromkeys((socket.gethostname(), "localhost"), Reading(time.time(), used))


def open_feed(options: LiveOptions) -> Feed | None:
    where = options.metrics
    if where and "://" in where:
        return Prometheus(where, options.queries)
    if options.queries:
        raise InputError("Queries are for Prometheus. Give its URL as metrics, or leave them out.")
    if where == "psutil":
        measure(0)  # A missing package shows now.
        return _this_machine

    def table() -> Readings:
        assert where
        try:
            written = Path(where).stat().st_mtime
        except OSError as error:
            raise TierfedError(f"{where} cannot be read ({error.strerror})") from error
        return {host: Reading(written, used) for host, used in read_readings(where, options).items()}

    return table if where else None
