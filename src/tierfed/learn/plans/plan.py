"""A plan that has passed a device's checks, and the limits that it runs under."""

import contextlib
import hashlib
import math
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from tierfed.core.arrays import Array, Floats
from tierfed.core.errors import InputError
from tierfed.learn.plans.bundle import Rows, unpack
from tierfed.learn.plans.errors import PlanError
from tierfed.learn.plans.sandbox import Sandbox
from tierfed.privacy.cores import cores

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _half_of_memory() -> int:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**34
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path(path).read_text()))
    return total // 2


def _threads() -> int:
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(wanted), 1) if wanted.isdecimal() else min(cores(), 8)


@dataclass(frozen=True, kw_only=True)
class Limits:
    bundle: int = 2**31  # Bytes, frozen weights included.
    memory: int = field(default_factory=_half_of_memory)  # Bytes, for the process that runs the plan.
    seconds: float = 60.0  # For one step.
    threads: int = field(default_factory=_threads)

    def __post_init__(self) -> None:
        if not all(0 < value < math.inf for value in (self.bundle, self.memory, self.seconds, self.threads)):
            raise InputError(f"Each limit on a plan must be a positive number, but they are {self}.")


class Plan:
    """Raises PlanError for a bundle that must not run. Check its signature first.

    It runs in a process of its own, which `close` ends and the next use starts again.
    """

    def __init__(self, bundle: bytes, *, limits: Limits | None = None) -> None:
        self.limits = limits = limits or Limits()
        if len(bundle) > limits.bundle:
            raise PlanError(
                f"The plan was refused: it is over this device's limit of {limits.bundle:,} bytes."
            )
        self.manifest, self._parts = unpack(bundle)
        manifest = self.manifest
        self.size, self.trainable, self.dtype = manifest.size, manifest.trainable, np.dtype(manifest.kind)
        self.has_batch_norm, self.changes_buffers = manifest.has_batch_norm, manifest.changes_buffers
        self.digest = hashlib.sha256(bundle).hexdigest()
        widest = max(self.size, manifest.shift, math.prod(manifest.outputs or ()))
        if 2 * widest * self.dtype.itemsize > limits.memory:
            raise PlanError(
                f"The plan was refused: it needs more memory than the {limits.memory:,} bytes allowed here."
            )
        self._lock = threading.Lock()
        self._held: object = None
        self._sandbox = self._start()

    def _start(self) -> Sandbox:
        limits, self._held = self.limits, None
        sandbox = Sandbox(limits.seconds)
        sandbox.ask(
            "open",
            manifest=self.manifest.model_dump(),
            memory=limits.memory,
            seconds=limits.seconds,
            threads=limits.threads,
            parts=np.frombuffer(self._parts, np.uint8),
        )
        return sandbox

    @contextlib.contextmanager
    def holding(self, weights: Floats, *, keep: bool = False) -> Iterator[Sandbox]:
        """Sole use of the process, with `weights` loaded. With `keep`, neither side will change them."""
        if weights.shape != (self.size,):
            raise PlanError(f"The plan is for {self.size:,} weights, and the model has {weights.size:,}.")
        with self.running() as sandbox:
            if self._held is not weights:
                sandbox.ask("load", weights=weights.astype(self.dtype, copy=False))
            self._held = weights if keep else None
            yield sandbox

    @contextlib.contextmanager
    def running(self) -> Iterator[Sandbox]:
        """Sole use of the process, which is a new one if the last has ended."""
        with self._lock:
            if self._sandbox.process.poll() is not None:
                self._sandbox.close()
                self._sandbox = self._start()
            yield self._sandbox

    def batch(self, x: Array, y: Array) -> dict[str, Any]:
        """Inputs and labels as the graphs take them."""
        return self.inputs(x) | {"y": _fitted(y, self.manifest.y, "label")}

    def inputs(self, x: Array) -> dict[str, Any]:
        return {"x": _fitted(x, self.manifest.x, "input")}

    def close(self) -> None:
        """Give back the process's memory. From another thread, this stops a running step with a PlanError."""
        self._sandbox.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _fitted(values: Array, rows: Rows, what: str) -> Array:
    if values.shape[1:] != rows.shape or (values.dtype.kind == "f") != rows.kind.startswith("float"):
        raise InputError(
            f"The job's model takes each {what} as {rows.kind} of shape {list(rows.shape)}, and this data "
            f"has {values.dtype} of shape {list(values.shape[1:])}. Give data that fits the job's schema."
        )
    return values.astype(rows.kind, copy=False)
