"""Kubernetes' nodes and pods as amounts, and a copy of them that follows the API server."""

import contextlib
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tierfed.core.arrays import Floats
from tierfed.core.errors import InputError, TierfedError
from tierfed.placement.fetching import Source
from tierfed.placement.options import ServeOptions
from tierfed.placement.ranking import Placed
from tierfed.placement.tables import LARGEST, quantity

Object = dict[str, Any]
# What reading a wrongly shaped object raises.
MALFORMED = (LookupError, TypeError, ValueError, AttributeError)
_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_UNSTATED = {"cpu": "100m", "memory": "200Mi"}  # What the scheduler's own scoring assumes.
_WATCH_SECONDS = 60


def _amounts(amounts: Object) -> Floats:
    """Cores, GiB, and GPUs of any make."""
    gpus = sum(quantity(str(amount)[:50]) for name, amount in amounts.items() if name.endswith("/gpu"))
    cpu, memory = (quantity(str(amounts.get(name, 0))[:50]) for name in ("cpu", "memory"))
    return np.array([cpu, memory / 2**30, gpus])


def _speeds(thing: Object, unstated: float) -> list[float]:
    """Kubernetes has no word for disk or network speed, so annotations give them. A bad one must stop nothing."""
    notes = thing["metadata"].get("annotations") or {}
    texts = [str(notes.get(f"tierfed/{name}", "")) for name in ("disk", "network")]
    speeds = [float(text) if re.fullmatch(r"\d+(\.\d+)?", text) else 0 for text in texts]
    return [speed if 1e-6 < speed < LARGEST else unstated for speed in speeds]


def request_of(pod: Object, *, as_scored: bool = True) -> Floats:
    """As the scheduler adds it up: init containers run one at a time, beside the sidecars started so far."""

    def asked(part: Object, unstated: Object) -> Floats:
        return _amounts(unstated | ((part.get("resources") or {}).get("requests") or {}))

    spec, unstated = pod["spec"], _UNSTATED if as_scored else {}
    sidecars = peak = np.zeros(3)
    for container in spec.get("initContainers") or ():
        peak = np.maximum(peak, sidecars + asked(container, unstated))
        if container.get("restartPolicy") == "Always":
            sidecars = sidecars + asked(container, unstated)
    total = np.maximum(peak, sum((asked(each, unstated) for each in spec["containers"]), sidecars))
    total = np.where((whole := asked(spec, {})) > 0, whole, total) + _amounts(spec.get("overhead") or {})
    return np.array([*total[:2], *_speeds(pod, 0), total[2]])


@dataclass(frozen=True)
class Node:
    capacity: Floats
    addresses: list[str]

    @classmethod
    def of(cls, node: Object) -> "Node":
        status = node.get("status") or {}
        size = _amounts(status.get("allocatable") or status.get("capacity") or {})
        addresses = [str(each["address"]) for each in status.get("addresses") or ()]
        return cls(np.array([*size[:2], *_speeds(node, np.inf), size[2]]), addresses)


class Cluster:
    """An extender is told of neither the pods on a node nor where a pod went. Hold `lock` to read this."""

    def __init__(self, source: Source) -> None:
        self._source, self.lock = source, threading.Lock()
        self.nodes: dict[str, Node] = {}
        self.pods: dict[str, Placed] = {}  # By uid. Those that were there from the start have time 0.
        self.allocated: dict[str, Floats] = {}
        self.recent: dict[str, Placed] = {}
        self.ended: deque[str] = deque(maxlen=1000)  # The uids of pods that have lately gone.
        self.problems = dict.fromkeys(("nodes", "pods"), "they have not been listed yet")
        self._stopped = threading.Event()

    @classmethod
    def of(cls, options: ServeOptions) -> "Cluster | None":
        if options.kube_api:
            return cls(Source(options.kube_api, options.kube_token, options.kube_ca))
        if options.kube_token or options.kube_ca:
            raise InputError("kube_token and kube_ca are for an API server. Give its URL as kube_api.")
        if host := os.environ.get("KUBERNETES_SERVICE_HOST"):
            address = (
                f"{f'[{host}]' if ':' in host else host}:{os.environ.get('KUBERNETES_SERVICE_PORT', 443)}"
            )
            return cls(Source(f"https://{address}", f"{_ACCOUNT}/token", f"{_ACCOUNT}/ca.crt"))
        return None

    def start(self) -> None:
        running = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"
        for work in (("nodes", "", self._note_node), ("pods", running, self._note_pod)):
            threading.Thread(target=self._follow, args=work, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _note_node(self, name: str, node: Object | None, now: float) -> None:
        if node:
            self.nodes[name] = Node.of(node)
        else:
            self.nodes.pop(name, None)

    def _note_pod(self, uid: str, pod: Object | None, now: float) -> None:
        self.recent.pop(uid, None)
        if old := self.pods.pop(uid, None):
            self.allocated[old.host] = np.maximum(self.allocated[old.host] - old.request, 0)
        if pod:
            self.pods[uid] = new = Placed(pod["spec"]["nodeName"], request_of(pod), old.time if old else now)
            self.allocated[new.host] = self.allocated.get(new.host, 0) + new.request
            if new.time:
                self.recent[uid] = new
        else:
            self.ended.append(uid)

    def _listed(self, kind: str, selector: str) -> Iterator[Object]:
        fields = {"fieldSelector": selector, "limit": "500", "continue": ""}
        while True:
            yield (page := self._source.get(f"/api/v1/{kind}", fields, seconds=60))
            if not (more := page["metadata"].get("continue")):
                return
            fields["continue"] = more

    def _follow(self, kind: str, selector: str, note: Callable[[str, Object | None, float], None]) -> None:
        key, known = ("uid", self.pods) if kind == "pods" else ("name", self.nodes)
        pause, listed = 0.5, False

        def take(thing: Object, now: float, *, gone: bool = False) -> None:
            # One odd object must not blind the extender to the rest.
            with self.lock, contextlib.suppress(*MALFORMED):
                note(thing["metadata"][key], None if gone else thing, now)

        while not self._stopped.is_set():
            try:
                left, version = set(known), ""
                for page in self._listed(kind, selector):
                    version = page["metadata"]["resourceVersion"]
                    for thing in page["items"] or ():
                        # One that came while the watch was broken may not show in the readings yet.
                        take(thing, time.time() if listed else 0)
                        left.discard(thing["metadata"][key])
                for name in left:
                    take({"metadata": {key: name}}, 0, gone=True)
                with self.lock:
                    self.problems.pop(kind, None)
                listed = True
                while not self._stopped.is_set():
                    fields = {"fieldSelector": selector, "resourceVersion": version, "watch": "true"}
                    fields |= {"allowWatchBookmarks": "true", "timeoutSeconds": str(_WATCH_SECONDS)}
                    for event in self._source.lines(f"/api/v1/{kind}", fields, seconds=_WATCH_SECONDS + 15):
                        if event["type"] == "ERROR":
                            raise TierfedError(f"the watch ended: {event['object'].get('message')}")
                        version, pause = event["object"]["metadata"]["resourceVersion"], 0.5
                        if event["type"] != "BOOKMARK":
                            take(event["object"], time.time(), gone=event["type"] == "DELETED")
                    self._stopped.wait(0.1)
            except (TierfedError, *MALFORMED) as error:
                with self.lock:
                    self.problems[kind] = str(error)
                self._stopped.wait(pause := min(2 * pause, 30))
