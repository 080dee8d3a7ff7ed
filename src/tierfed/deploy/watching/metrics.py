"""A server's Prometheus metrics. No label holds a name, an id or anything else that a caller chose."""

import logging
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from tierfed.deploy.net.routes import Served
from tierfed.protocol.scene import Scene

if TYPE_CHECKING:
    from prometheus_client import Metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BOUNDS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0)
_STATES = ("queued", "running", "waiting", "done", "failed", "cancelled")
_LOG = logging.getLogger("tierfed.requests")


class Gauge(NamedTuple):
    name: str
    meaning: str
    values: Mapping[str, float] | float | None  # By the label's value, if it has a label.
    label: str = ""


class Tally:
    """This process's requests, in plain counters: a server that nobody scrapes never loads the client."""

    def __init__(self, _: object) -> None:
        self._requests: Counter[tuple[str, str, str]] = Counter()
        self._bytes: Counter[tuple[str, str]] = Counter()
        self._buckets: dict[str, list[int]] = defaultdict(lambda: [0] * (len(_BOUNDS) + 1))
        self._seconds: dict[str, float] = defaultdict(float)
        self._gauges: list[Gauge] = []

    def count(self, served: Served) -> None:
        route = f"{served.method} {served.path}" if served.path else "other"
        self._requests[route, str(served.status), served.error] += 1
        self._bytes[route, "in"] += served.received
        self._bytes[route, "out"] += served.sent
        self._buckets[route][bisect_left(_BOUNDS, served.seconds)] += 1
        self._seconds[route] += served.seconds
        if _LOG.isEnabledFor(logging.DEBUG):
            _LOG.debug("%s %s", route, served.status, extra={"fields": served._asdict()})

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client import core

        for name, meaning, labels, counts in (
            ("requests", "Requests answered.", ("route", "status", "error"), self._requests),
            ("body_bytes", "Bytes in requests' and replies' bodies.", ("route", "direction"), self._bytes),
        ):
            counter = core.CounterMetricFamily(f"tierfed_{name}", meaning, labels=labels)
            for key, count in counts.items():
                counter.add_metric(key, count)
            yield counter
        times = core.HistogramMetricFamily(
            "tierfed_request_seconds", "Time to answer, with a long poll's wait.", labels=["route"]
        )
        for route, buckets in self._buckets.items():
            below = zip([*map(str, _BOUNDS), "+Inf"], accumulate(buckets), strict=True)
            times.add_metric([route], list(below), self._seconds[route])
        yield times
        for name, meaning, values, label in self._gauges:
            gauge = core.GaugeMetricFamily(f"tierfed_{name}", meaning, labels=[label] if label else [])
            for value, number in values.items() if isinstance(values, Mapping) else [("", values)]:
                if number is not None:
                    gauge.add_metric([value] if label else [], number)
            yield gauge

    def exposition(self, gauges: Iterable[Gauge]) -> bytes:
        from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

        self._gauges, registry = list(gauges), CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        return generate_latest(registry)


def federation_gauges(scene: Scene) -> list[Gauge]:
    """The live page's own figures, so a scraper learns no more than the page shows."""
    job, privacy = scene["job"] or {}, scene["privacy"] or {}
    newest = {name: points[-1][1] for name, points in scene["curves"].items()}
    scores = {name.removeprefix("metrics/"): value for name, value in newest.items() if "/" in name}
    states = {state: float(job.get("state") == state) for state in _STATES}
    unfinished = sum(one["state"] in _STATES[:3] for one in scene["jobs"])
    return [
        Gauge("devices_enrolled", "Devices that are enrolled and not revoked.", scene["devices"]["enrolled"]),
        Gauge("devices_present", "Devices with a session at any edge.", scene["devices"]["present"]),
        Gauge("edges", "Edges, the cloud's own among them.", len(scene["edges"])),
        Gauge("jobs_unfinished", "Jobs that have not ended, of the newest twenty.", unfinished),
        Gauge("job_state", "1 for the state of the current job, or else the last.", states, "state"),
        Gauge("job_round", "Rounds that the job has finished.", job.get("round")),
        Gauge("job_rounds", "Rounds that the job is to run.", job.get("rounds")),
        Gauge("job_round_seconds", "How long the last round took.", newest.get("seconds")),
        Gauge("job_round_devices", "Devices counted in the last round.", newest.get("devices")),
        Gauge("job_declined_devices", "Devices that declined the job.", job.get("decliners")),
        Gauge("job_loss", "The training loss of the last round.", newest.get("loss")),
        Gauge("job_score", "The latest scores on held-out rows.", scores, "metric"),
        Gauge("job_epsilon_spent", "The epsilon that the job's plan has used so far.", privacy.get("spent")),
        Gauge("job_epsilon_limit", "The job's epsilon.", privacy.get("epsilon")),
        Gauge("job_traffic_bytes", "What the job has sent so far.", scene["traffic"] or {}, "link"),
    ]
