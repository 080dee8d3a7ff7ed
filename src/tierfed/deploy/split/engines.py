"""The processes in which an edge runs server halves. It checks and confines their plans as a device does."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from tierfed.learn.plans.plan import Limits, Plan
from tierfed.privacy.cores import cores

T = TypeVar("T")
MOST_ENGINES = min(cores(), 8)  # For one plan.


class Engine:
    """One process, which many leases share, and the thread that waits for it."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.leases, self.used = plan, 0, time.monotonic()
        self._thread = ThreadPoolExecutor(1)

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    def release(self, tidy: Callable[[], object]) -> None:
        self.leases, self.used = self.leases - 1, time.monotonic()
        self._thread.submit(tidy)

    def close(self) -> None:
        self._thread.submit(self.plan.close)
        self._thread.shutdown(wait=False)


class Engines:
    def __init__(self) -> None:
        self.limits = Limits(seconds=600)
        self._running: dict[str, list[Engine]] = {}
        self._starting: dict[str, asyncio.Lock] = {}

    async def least_busy(self, digest: str, bundle: Callable[[], Awaitable[bytes]], *, alone: bool) -> Engine:
        """With `alone`, devices take turns, so one process may have every core."""
        most = 1 if alone else MOST_ENGINES
        async with self._starting.setdefault(digest, asyncio.Lock()):
            running = self._running.get(digest, [])
            if len(running) < most and all(engine.leases for engine in running):
                limits, data = (
                    replace(self.limits, threads=max(self.limits.threads // most, 1)),
                    await bundle(),
                )
                engine = Engine(await asyncio.to_thread(lambda: Plan(data, limits=limits)))
                running = self._running[digest] = [*self._running.get(digest, []), engine]
            chosen = min(running, key=lambda engine: engine.leases)
            chosen.used = time.monotonic()
            return chosen

    def close_idle(self, seconds: float) -> None:
        for digest, running in list(self._running.items()):
            for engine in [e for e in running if not e.leases and time.monotonic() - e.used >= seconds]:
                running.remove(engine)
                engine.close()
            if not running:
                del self._running[digest]

    def __bool__(self) -> bool:
        return bool(self._running)
