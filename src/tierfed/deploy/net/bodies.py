"""Moves large bodies in and out so that a server's memory does not grow with the devices that send them."""

import asyncio
import contextlib
import tempfile
import time
from collections.abc import AsyncIterator, Callable

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from tierfed.deploy.net.errors import Unavailable

_LARGE = 2**19
_IN_MEMORY = 4
_CHUNK = 2**17
_SILENCE = 30


async def _read(receive: Receive, size: int, keep: Callable[[bytes], object]) -> None:
    # The whole must come at 8 kB a second or more, so that a trickle cannot hold a place.
    left, deadline = size, time.monotonic() + _SILENCE + size / 2**13
    with contextlib.suppress(TimeoutError):
        while left > 0:
            async with asyncio.timeout(min(_SILENCE, deadline - time.monotonic())):
                message = await receive()
            keep(chunk := message.get("body", b""))
            left -= len(chunk)
            if not message.get("more_body"):
                break
    if left:
        raise Unavailable("The request's body was cut short.")


class Intake:
    """A few large bodies come straight into memory. Others come by way of a file, so slow senders block nobody."""

    def __init__(self) -> None:
        self._direct, self._from_files = asyncio.Semaphore(_IN_MEMORY), asyncio.Semaphore(2)

    @contextlib.asynccontextmanager
    async def body(self, receive: Receive, size: int) -> AsyncIterator[bytes]:
        if size > _LARGE and self._direct.locked():
            with tempfile.TemporaryFile() as file:
                await _read(receive, size, file.write)
                async with self._from_files:
                    file.seek(0)
                    yield file.read()
            return
        async with self._direct if size > _LARGE else contextlib.nullcontext():
            chunks: list[bytes] = []
            await _read(receive, size, chunks.append)
            chunks[:] = [b"".join(chunks)]
            yield chunks[0]


class _Trickled(StreamingResponse):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The server drops what is sent after a disconnection, so none is watched for.
        await self.stream_response(send)


def binary_response(data: bytes | bytearray | memoryview, *, whole: bool = False) -> Response:
    """A large reply goes a chunk at a time, as the client takes it."""
    if whole or len(data) <= _LARGE:
        return Response(bytes(data), media_type="application/octet-stream")

    async def chunks() -> AsyncIterator[bytes]:
        for start in range(0, len(data), _CHUNK):
            yield bytes(data[start : start + _CHUNK])

    return _Trickled(
        chunks(), headers={"content-length": str(len(data))}, media_type="application/octet-stream"
    )
