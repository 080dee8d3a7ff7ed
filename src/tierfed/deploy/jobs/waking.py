"""What both servers need so that requests, and no timer, drive their work."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from tierfed.core.errors import TierfedError
from tierfed.deploy.net.errors import HttpError
from tierfed.protocol.field.patience import SILENCE

T = TypeVar("T")
_HEAVY = 2**17  # Values, past which work goes to a thread, so that heartbeats are still answered.


class Bell:
    """Wakes held requests."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def ring(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def wait(self, until: float) -> None:
        """Until a ring or `until`, and for half a second at most, since deadlines ring no bell."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(until - time.monotonic(), 0.5)):
                await self._event.wait()


class Errands(Generic[T]):
    """Work that may outlast the request that began it. The same request, repeated, collects the outcome."""

    def __init__(self) -> None:
        self._begun: dict[Hashable, asyncio.Task[T]] = {}
        self._running: set[asyncio.Task[T]] = set()

    async def outcome(
        self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]], until: float
    ) -> T | None:
        if (task := self._begun.get(key)) is None:
            task = self._begun[key] = asyncio.create_task(work())
            self._running.add(task)
            task.add_done_callback(self._ended)
        await asyncio.wait([task], timeout=until - time.monotonic())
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
    """What holds a server up. It is logged once, and told for as long as it keeps happening."""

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


class Hearing:
    """A server that heard nobody may itself have been cut off, so silences count only from when that ended."""

    def __init__(self) -> None:
        self.since = self._last = time.monotonic()

    def heard(self) -> float:
        if (now := time.monotonic()) - self._last > SILENCE:
            self.since = now
        self._last = now
        return now


async def compute(values: int, work: Callable[[], T]) -> T:
    return await asyncio.to_thread(work) if values > _HEAVY else work()
