"""What both servers need so that requests, and no timer, drive their work."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import TypeVar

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


async def compute(values: int, work: Callable[[], T]) -> T:
    return await asyncio.to_thread(work) if values > _HEAVY else work()
