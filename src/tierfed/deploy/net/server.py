"""Runs an application under uvicorn, over TLS unless a platform in front of it ends that."""

import asyncio
import contextlib
import socket
import ssl
import sys
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tierfed.deploy.net.app import App
from tierfed.deploy.trust.keyring import Keyring

MAX_HEAD = 2**16
_IDLE = 75  # Longer than clients keep a spare connection.


class _Protocol(HttpToolsProtocol):
    """Bounds the size of a request's head and the wait for it, which uvicorn's fast parser does not."""

    _head = 0
    _in_body = False
    _waiting: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        # TLS buffers never shrink, so their limits are what each connected device costs.
        transport.set_write_buffer_limits(2**16)
        if transport.get_extra_info("sslcontext"):
            transport.set_read_buffer_limits(2**16)
        self._await_head()

    def _await_head(self) -> None:
        self._waiting = self._waiting or self.loop.call_later(_IDLE, self.transport.abort)

    def _stop_waiting(self) -> None:
        if self._waiting:
            self._waiting.cancel()
            self._waiting = None

    def data_received(self, data: bytes) -> None:
        self._head += len(data)
        super().data_received(data)
        if self._in_body:
            self._head = 0
        elif self._head > MAX_HEAD:
            self.transport.abort()
        elif self._head:
            self._await_head()

    def on_headers_complete(self) -> None:
        self._in_body = True
        self._stop_waiting()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._in_body, self._head = False, 0
        self._stop_waiting()
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._in_body:  # It was refused early, and the rest of its body is being thrown away.
            self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        # Stopping is as safe as crashing, so there is no need to wait for long polls.
        self.transport.abort()


def _allow_many_connections() -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))


class _Uvicorn(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self.server_state.tasks:
            task.cancel()
        await super().shutdown(sockets)


class Server:
    """Its socket already listens, so `address` can be dialled before `run` begins."""

    def __init__(
        self,
        app: App,
        listener: socket.socket,
        address: str,
        tls: ssl.SSLContext | None,
        life: Callable[[], contextlib.AbstractAsyncContextManager[None]],
        keyring: Keyring,
    ) -> None:
        self.id, self.name = keyring.id, keyring.name
        self.app, self.address, self._listener, self._life = app, address, listener, life
        app.prefix = urlsplit(address).path
        config = uvicorn.Config(
            app,
            http=_Protocol,
            ws="none",
            lifespan="off",
            interface="asgi3",
            ssl_context_factory=(lambda *_: tls) if tls else None,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            backlog=4096,
            timeout_keep_alive=_IDLE,
            timeout_graceful_shutdown=2,
        )
        self._uvicorn = _Uvicorn(config)

    def run(self, on_ready: Callable[[], object] = lambda: None) -> None:
        """Serve until `stop` is called or a signal comes. At `on_ready`, a live cloud knows of this server."""

        async def serve() -> None:
            async with self._life():
                on_ready()
                await self._uvicorn.serve([self._listener])

        _allow_many_connections()
        with self._listener, asyncio.Runner(loop_factory=self._uvicorn.config.get_loop_factory()) as runner:
            runner.run(serve())

    def stop(self) -> None:
        """Any thread may call this."""
        self._uvicorn.should_exit = True
