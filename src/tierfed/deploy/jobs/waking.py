"""What both servers need so that requests, and no timer, drive their work.

A request may start a task, but nothing counts on one: what a task leaves undone is still due in the store,
and a later request starts it again. A function finishes a request's tasks before it answers.
"""

import asyncio
import contextlib
import logging
import math
import random
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from tierfed.core.errors import TierfedError
from tierfed.deploy.net.errors import HttpError, Unavailable
from tierfed.deploy.net.store import Lease, Store
from tierfed.protocol.field.patience import HEARTBEAT, SILENCE

T = TypeVar("T")
STARTED: ContextVar[set[asyncio.Future[Any]]] = ContextVar("started")  # In a function, this request's tasks.
JITTER = random.SystemRandom()
_HEAVY = 2**17  # Values, past which work goes to a thread, so that heartbeats are still answered.
_LEASE = 3.0


class Overtaken(Exception):
    """Another instance has moved the work on first."""


def attempt() -> str:
    """For the name of a blob, so that instances that race for one piece of work never write the same one."""
    return f"{JITTER.randrange(10**12):012}"


class Bell:
    """Wakes the requests that this instance holds."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def ring(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def wait(self, until: float, hold: float = HEARTBEAT) -> None:
        """Until a ring or `until`, and for a part of `hold` at most, since deadlines and replicas ring no bell."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(until - time.monotonic(), JITTER.uniform(0.1, hold / 3))):
                await self._event.wait()


async def settle() -> None:
    """In a function, wait for the tasks that this request has started."""
    while running := [task for task in STARTED.get(set()) if not task.done()]:
        await asyncio.wait(running)


class Errands(Generic[T]):
    """Work that may outlast the request that began it. The same request, repeated, collects the outcome."""

    def __init__(self) -> None:
        self._begun: dict[Hashable, asyncio.Task[T]] = {}
        self._running: set[asyncio.Task[T]] = set()

    async def outcome(
        self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]], until: float | None
    ) -> T | None:
        if (task := self._begun.get(key)) is None:
            task = self._begun[key] = asyncio.create_task(work())
            self._running.add(task)
            task.add_done_callback(self._ended)
        await asyncio.wait([task], timeout=until and until - time.monotonic())
        if not task.done():
            return None
        self._begun.pop(key, None)
        return task.result()

    def _ended(self, task: asyncio.Task[T]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()  # Nobody may come to collect it.

    def forget(self) -> None:
        self._begun.clear()


class Trouble:
    """What holds an instance up. It is logged once, and told for as long as it keeps happening."""

    def __init__(self, log: logging.Logger) -> None:
        self._log, self._text, self._at = log, "", -math.inf

    def note(self, error: Exception) -> None:
        foreseen = isinstance(error, TierfedError | OSError)
        text = str(error)[:900] if foreseen else "A fault in the server. Its log says more."
        if isinstance(error, OSError):
            text = f"Its disk is full or failing ({error.strerror}). Free some space, and work goes on."
        elif isinstance(error, HttpError) and error.received:
            text = f"The cloud answers: {text}"
        if text != self.text:
            self._log.warning("Work is held up. %s", text, exc_info=None if foreseen else error)
        self._text, self._at = text, time.monotonic()

    def clear(self) -> None:
        self._at = -math.inf

    @property
    def text(self) -> str | None:
        return self._text if time.monotonic() - self._at < SILENCE else None


async def compute(store: Store, work: Callable[[], T], values: int = 0) -> T:
    """Shared stores are across a network, so work on their blobs always goes to a thread."""
    return work() if store.alone and values <= _HEAVY else await asyncio.to_thread(work)


async def _renew(lease: Lease) -> None:
    while True:
        await asyncio.sleep(_LEASE / 4)
        with contextlib.suppress(Unavailable):
            lease.hold()


@contextlib.asynccontextmanager
async def sole(store: Store, work: str) -> AsyncIterator[bool]:
    """Whether no other instance is at `work`. This only saves effort: the commit decides whose work counts."""
    if store.alone or not (lease := store.lease(work, _LEASE)):
        yield store.alone
        return
    with lease:
        renewing = asyncio.create_task(_renew(lease))
        try:
            yield True
        finally:
            renewing.cancel()
