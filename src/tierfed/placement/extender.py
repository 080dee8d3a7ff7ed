"""Answers kube-scheduler's calls to an extender. No call waits on anything outside this process."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from tierfed.core.errors import InputError
from tierfed.placement.kubernetes import MALFORMED, Cluster, Node, Object, request_of
from tierfed.placement.options import ServeOptions
from tierfed.placement.policies import best
from tierfed.placement.pool import Pool
from tierfed.placement.ranking import Placed, Ranker
from tierfed.placement.records import MEASURES, MOST_HOSTS, Hosts

_TOP = 10  # The highest score that the scheduler takes.
_BINDING_SECONDS = 30  # A choice that has not been seen bound by then was not followed.
_MOST_CHOICES = 20_000
_REPEAT_SECONDS = 60


def _field(call: Object, name: str) -> Any:
    """Go's JSON ignores case, and releases of Kubernetes have differed in it."""
    return next((value for key, value in call.items() if key.lower() == name), None)


class Extender:
    def __init__(
        self, ranker: Ranker, cluster: Cluster | None, options: ServeOptions, say: Callable[[str], None]
    ) -> None:
        self.ranker, self.cluster, self._say = ranker, cluster, say
        # By then a pod shows in any reading that is still used.
        self._memory = options.max_age + options.settle
        # The scheduler asks about the next pod before it binds the last.
        self._chosen: dict[str, Placed] = {}
        self._decisions: Counter[str] = Counter()
        self._told: tuple[str | None, float] = (None, 0.0)

    def _read(self, call: Any, *, as_scored: bool) -> tuple[str, Any, dict[str, Node | None]]:
        """The pod's identity and request, and the nodes on offer. One that cannot be read is None."""
        try:
            pod, nodes, names = (_field(call, name) for name in ("pod", "nodes", "nodenames"))
            about, request = pod["metadata"], request_of(pod, as_scored=as_scored)
            uid = str(about.get("uid") or f"{about.get('namespace')}/{about['name']}")[:600]
            listed = list(names if nodes is None else nodes["items"] or ())
            if len(listed) > MOST_HOSTS:
                raise ValueError(f"it has over {MOST_HOSTS:,} nodes")
            if nodes is None:
                known = self.cluster.nodes if self.cluster else {}
                return uid, request, {str(name): known.get(name) for name in listed}
            offered: dict[str, Node | None] = {}
            for node in listed:
                offered[name := str(node["metadata"]["name"])] = None
                with contextlib.suppress(*MALFORMED):
                    offered[name] = Node.of(node)
            return uid, request, offered
        except MALFORMED as error:
            raise InputError(
                f"This is no ExtenderArgs with a Pod, and Nodes or NodeNames: {error!r:.200}."
            ) from None

    def filter(self, call: Any) -> Object:
        """Refuses only a node that is smaller than the pod. The scheduler's own filters know what is left."""
        _, request, offered = self._read(call, as_scored=False)
        failed = {
            name: f"the pod asks for {request[0]:g} cores and {request[1]:g} GiB, and the node is smaller"
            for name, node in offered.items()
            if node and node.capacity[:2].all() and (request[:2] > node.capacity[:2] * (1 + 1e-9)).any()
        }
        reply: Object = {"FailedAndUnresolvableNodes": failed}
        if (nodes := _field(call, "nodes")) is None:
            return reply | {"NodeNames": [name for name in offered if name not in failed]}
        return reply | {
            "Nodes": {"items": [n for n in nodes["items"] or () if str(n["metadata"]["name"]) not in failed]}
        }

    def prioritize(self, call: Any) -> list[Object]:
        uid, request, offered = self._read(call, as_scored=True)
        points, now = dict.fromkeys(offered, 0), time.time()
        self._chosen.pop(uid, None)
        if nodes := {name: node for name, node in offered.items() if node and node.capacity[:2].min() > 1e-6}:
            pool = self._pool(nodes, now)
            scores = self.ranker.rank(pool, request)[0]
            if (fitting := pool.fits(request)).any() or (fitting := pool.could_hold(request)).any():
                first = best(scores, fitting)
                self._chosen[uid] = Placed(pool.hosts.names[first], request, now)
                if self.ranker.policy == "least-allocated" and (not self.cluster or self.cluster.problems):
                    # The scheduler knows of pods that this does not, so leave near ties to its own least-allocated.
                    given = np.round(_TOP * scores.clip(0, 1))
                else:
                    # Eleven levels cannot keep close scores apart, so the first choice has the top one to itself.
                    worse = np.searchsorted(np.sort(scores[fitting]), scores)
                    given = 1 + (_TOP - 1) * worse // fitting.sum()
                    given[first] = _TOP
                points |= dict(zip(nodes, (given * fitting).astype(int).tolist(), strict=True))
        elif offered:
            self.ranker.fall_back(
                "The nodes' sizes are unknown (set nodeCacheCapable to false, or give kube_api)"
            )
        self._decisions[self.ranker.policy] += 1
        self._tell(now)
        return [{"Host": name, "Score": score} for name, score in points.items()]

    def _pool(self, nodes: dict[str, Node], now: float) -> Pool:
        cluster, capacity = self.cluster, np.array([node.capacity for node in nodes.values()])
        allocated, recent, problems = dict(zip(nodes, np.zeros_like(capacity), strict=True)), [], {}
        oldest = now - (_BINDING_SECONDS if cluster and not cluster.problems else self._memory)
        chosen = [item for item in self._chosen.items() if item[1].time > oldest][-_MOST_CHOICES:]
        if cluster:
            with cluster.lock:
                chosen = [
                    item for item in chosen if item[0] not in cluster.pods and item[0] not in cluster.ended
                ]
                cluster.ended.clear()
                cluster.recent = {
                    k: pod for k, pod in cluster.recent.items() if pod.time > now - self._memory
                }
                allocated |= {name: cluster.allocated[name] for name in nodes if name in cluster.allocated}
                recent, problems = list(cluster.recent.values()), dict(cluster.problems)
        self._chosen = dict(chosen)
        for pod in self._chosen.values():
            if pod.host in allocated:
                allocated[pod.host] = allocated[pod.host] + pod.request
        unread = np.zeros((len(nodes), len(MEASURES)))
        pool = Pool(Hosts(list(nodes), capacity, np.array(list(allocated.values())), unread))
        aliases = {name: node.addresses for name, node in nodes.items()}
        self.ranker.update(pool, [*recent, *self._chosen.values()], now, aliases)
        if "pods" in problems:
            self.ranker.fall_back(f"The cluster's pods are unknown ({problems['pods']})")
        return pool

    def _tell(self, now: float) -> None:
        """A warning is repeated once a minute, not for every pod."""
        state = self.ranker.warning and self.ranker.policy
        if state != self._told[0] or (state and now > self._told[1] + _REPEAT_SECONDS):
            self._told = state, now
            self._say(
                f"Warning: {self.ranker.warning}" if state else f"Ranking by {self.ranker.policy} again."
            )

    def status(self) -> Object:
        """`policy` and `warning` are those of the last decision."""
        return {
            "policy": self.ranker.policy if self._decisions else None,
            "warning": self.ranker.warning,
            "decisions": dict(self._decisions),
            "readings": len(self.ranker.readings),
            "metrics_error": self.ranker.failure,
            "pods": len(self.cluster.pods) if self.cluster and not self.cluster.problems else None,
        }
