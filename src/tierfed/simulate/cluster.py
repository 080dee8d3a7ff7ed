"""The executor for `--engine ray`: each node holds some devices' rows, and its workers share out their turns.

Only training is spread. Updates come back one for each device, so sums, masks and noise are as in one process.
"""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tierfed.core.arrays import Floats, Ids
from tierfed.core.batches import counting
from tierfed.core.errors import InputError, TierfedError
from tierfed.core.job import Job
from tierfed.core.work import Assignment, Executor, Trained
from tierfed.data.fleet import Shards
from tierfed.learn.executors import choose_executor
from tierfed.learn.setting import Setting
from tierfed.simulate.ray_start import connected

_IN_A_CALL = (
    2**23
)  # Values of updates. With two calls a worker under way, memory does not grow with a cohort.
_ATTEMPTS = 5


@dataclass(frozen=True)
class _Holding:
    """What a node's workers need for a job. It lies in Ray's store, which they share."""

    setting: Setting
    executor: str
    private: bool
    environment: dict[str, str]


@lru_cache(maxsize=1)
def _executor(stored: Any) -> Executor:
    import ray

    holding: _Holding = ray.get(stored)
    os.environ.update(holding.environment)
    return choose_executor(holding.setting, holding.executor, private=holding.private)


def _train(stored: list[Any], assignment: Assignment, models: Floats, drift: Floats | None) -> list[Trained]:
    """Runs in a worker, and leaves nothing there, so Ray may repeat it in another."""
    order = np.argsort(assignment.devices)

    def drift_of(devices: Ids) -> Floats:
        assert drift is not None
        return drift[order[np.searchsorted(assignment.devices, devices, sorter=order)]]

    # Arrays from Ray's store are read-only, which PyTorch objects to.
    whole = replace(assignment, models=models.copy(), drift=None if drift is None else drift_of)
    return list(_executor(stored[0]).train(whole))


def _only(shards: Shards, held: Ids) -> Shards:
    """The rows of the `held` devices alone. Every device keeps its number."""
    if len(held) == len(shards) or not isinstance(shards.x, np.ndarray):
        return shards  # Inputs that are made when asked for are made at the worker.
    sizes = np.zeros(len(shards), np.int64)
    sizes[held] = shards.sizes[held]
    rows = shards.rows[np.repeat(shards.offsets[:-1], sizes) + counting(sizes)]
    return Shards(shards.x[rows], shards.y[rows], np.arange(len(rows)), np.concatenate([[0], sizes.cumsum()]))


class Spread:
    def __init__(self, job: Job, setting: Setting, name: str, environment: dict[str, str]) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self.name, self._setting = name, setting
        kind = "GPU" if setting.network.device.type == "cuda" else "CPU"
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        alive = sorted((node["NodeID"], node["Resources"]) for node in nodes if node["Alive"])
        filled = np.flatnonzero(setting.shards.sizes)
        seats = [node for node, has in alive for _ in range(int(has.get(kind, 0)))][: len(filled)]
        if not seats:
            raise InputError(f"The Ray cluster has no {kind} to train on. Add a node, or set accelerator.")
        ids, node_of_seat, self._workers = np.unique(seats, return_inverse=True, return_counts=True)
        self._node_of = np.zeros(len(setting.shards), np.int64)
        self._node_of[filled] = np.resize(node_of_seat, len(filled))
        task: Any = ray.remote(num_gpus=int(kind == "GPU"), max_calls=0, max_retries=_ATTEMPTS)(_train)
        self._nodes: list[Callable[..., Any]] = []
        for number, node in enumerate(ids.tolist()):
            own = replace(setting, shards=_only(setting.shards, filled[self._node_of[filled] == number]))
            try:
                stored = ray.put(_Holding(own, name, job.unit is not None, environment))
            except TypeError as error:
                raise InputError(
                    f"The model, loss or data cannot be sent to Ray's workers: {error}"
                ) from error
            placed = task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True))
            self._nodes.append(
                partial(placed.remote, [stored])
            )  # In a list, Ray does not unpack it each time.

    def _shares(self, devices: Ids) -> list[tuple[int, Ids]]:
        """Nodes, each with places in `devices` for one worker, in an order that keeps all workers busy."""
        most, queues = max(_IN_A_CALL // self._setting.network.size, 1), []
        for node, workers in enumerate(self._workers.tolist()):
            members = np.flatnonzero(self._node_of[devices] == node)
            members = members[np.argsort(-self._setting.shards.sizes[devices[members]], kind="stable")]
            for own in (members[worker::workers] for worker in range(workers)):
                queues.append([(node, own[at : at + most]) for at in range(0, len(own), most)])
        return [share for shares in itertools.zip_longest(*queues) for share in shares if share]

    def train(self, assignment: Assignment) -> Iterator[Trained]:
        import ray

        # Ray's store sends large models to a node once, and is slower than the call itself for small ones.
        models = ray.put(assignment.models) if assignment.models.nbytes > 2**16 else assignment.models
        bare = replace(assignment, models=assignment.models[:0], drift=None)

        def call(node: int, members: Ids) -> Any:
            devices = assignment.devices[members]
            own = replace(bare, devices=devices, starts=assignment.starts[members])
            return self._nodes[node](own, models, assignment.drift(devices) if assignment.drift else None)

        calls = itertools.starmap(call, self._shares(assignment.devices))
        waiting = deque(itertools.islice(calls, 2 * int(self._workers.sum())))
        while waiting:
            done = _result(waiting.popleft())
            waiting.extend(itertools.islice(calls, 1))
            yield from done


def _result(call: Any) -> Any:
    import ray

    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        raise (error.cause if isinstance(error.cause, TierfedError) else error) from None
    except ray.exceptions.RayError as error:
        raise TierfedError(
            f"A Ray worker cannot go on. Each node needs tierfed and your modules. {error}"
        ) from error


@contextmanager
def spread(job: Job, setting: Setting, chosen: Executor) -> Iterator[Executor]:
    """Workers that train as `chosen` would."""
    with connected(job.ray_address) as environment:
        yield Spread(job, setting, chosen.name, environment)
