"""One instance of a function: whole requests in, whole replies out, and nothing left running between them."""

import asyncio
import atexit
import logging
import os
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import wait
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote, urlsplit

from starlette.types import Message

from tierfed.core.errors import InputError, TierfedError
from tierfed.deploy.jobs import servers
from tierfed.deploy.jobs.waking import STARTED, settle
from tierfed.deploy.members.assembly import Parts, assemble
from tierfed.deploy.members.cloud import Cloud
from tierfed.deploy.net import errors
from tierfed.deploy.net.routes import Extension
from tierfed.deploy.storage.urls import Stores
from tierfed.deploy.trust.keyring import Keyring
from tierfed.deploy.trust.secret import keyring_from_environment
from tierfed.deploy.watching import logs
from tierfed.protocol.clusters import Position, https, rough
from tierfed.protocol.credentials import Role

T = TypeVar("T")
_LOG = logging.getLogger("tierfed.server")


class Request(NamedTuple):
    method: str
    path: str  # This and the query are as they were sent.
    query: str
    headers: dict[str, str]
    body: bytes
    client: str


class Reply(NamedTuple):
    status: int
    headers: list[tuple[str, str]]
    body: bytes


class Settings(NamedTuple):
    keyring: Keyring
    stores: Stores
    address: str
    position: Position | None

    @classmethod
    def from_environment(cls) -> "Settings":
        keyring, stores = keyring_from_environment(), Stores.given()
        if not (stores.database and stores.blobs):
            raise InputError("A function keeps nothing itself, so set TIERFED_DATABASE and TIERFED_BLOBS.")
        address = os.environ.get("TIERFED_ADDRESS") or (keyring.cloud if keyring.role is Role.CLOUD else "")
        if not address.startswith("web+https://"):
            raise InputError(
                "Set TIERFED_ADDRESS to the function's URL, written as web+https://HOST, since its platform ends TLS."
            )
        position = os.environ.get("TIERFED_POSITION")
        return cls(keyring, stores, https(address), rough(position) if position else None)


def _tracked(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    STARTED.get(set()).add(task := asyncio.Task(work, loop=loop, **options))
    return task


class Instance:
    """Threads may share one. It opens its stores at its first request, so a platform may fork it before."""

    def __init__(self, extensions: Callable[[], Sequence[Extension[Cloud]]] = tuple) -> None:
        """`extensions` gives a cloud's routes besides the usual ones."""
        self._extensions, self._starting = extensions, threading.Lock()
        self._running: tuple[asyncio.AbstractEventLoop, Parts] | None = None

    def start(self) -> tuple[asyncio.AbstractEventLoop, Parts]:
        with self._starting:
            if self._running is None:
                logs.configure()
                parts, loop = self._assemble(), asyncio.new_event_loop()
                loop.set_task_factory(_tracked)
                threading.Thread(target=loop.run_forever, daemon=True).start()  # It runs only requests.
                self._running = loop, parts
                atexit.register(lambda: wait([asyncio.run_coroutine_threadsafe(parts.edge.close(), loop)], 2))
                _run(loop, _introduce(parts))
            return self._running

    def _assemble(self) -> Parts:
        settings = Settings.from_environment()
        cloud = settings.keyring.role is Role.CLOUD
        if cloud:
            settings.keyring.redirect(settings.address)
        parts = assemble(
            *settings,
            extensions=[*servers.cloud_extensions(), *self._extensions()] if cloud else [],
            edge_extensions=servers.edge_extensions(in_cloud=cloud),
        )
        parts.app.lasting, parts.app.prefix = False, urlsplit(settings.address).path
        return parts

    def serve(self, request: Request) -> Reply:
        try:
            loop, parts = self.start()
        except TierfedError as error:  # The next request tries again, since a store may only have been away.
            _LOG.error("The function cannot start. %s", error)
            failure = errors.Unavailable("The function cannot start. Its log says why.")
            return Reply(failure.status, [("content-type", "application/json")], errors.encode(failure))
        return _run(loop, _answer(parts, request))


def _run(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    async def whole() -> T:
        STARTED.set(set())
        try:
            return await work
        finally:
            await settle()

    return asyncio.run_coroutine_threadsafe(whole(), loop).result()


async def _introduce(parts: Parts) -> None:
    """Devices are sent only to edges that the cloud has heard of."""
    edge = parts.edge
    if edge.id not in edge.edges or edge.edges[edge.id].address != edge.address:
        await edge.tell_cloud()


async def _answer(parts: Parts, request: Request) -> Reply:
    headers = {name.lower(): value for name, value in request.headers.items()}
    headers.pop("transfer-encoding", None)  # The platform has put the body together.
    headers["content-length"] = str(len(request.body))
    scope = {
        "type": "http",
        "method": request.method,
        "path": unquote(request.path),
        "raw_path": request.path.encode(errors="replace"),
        "query_string": request.query.encode(errors="replace"),
        "headers": [
            (name.encode(errors="replace"), text.encode(errors="replace")) for name, text in headers.items()
        ],
        "client": (request.client, 0),
    }
    sent: list[Message] = []

    async def receive() -> Message:
        return {"type": "http.request", "body": request.body}

    async def send(message: Message) -> None:
        sent.append(message)

    await parts.app(scope, receive, send)
    told = [(name.decode(), value.decode()) for name, value in sent[0]["headers"]]
    return Reply(sent[0]["status"], told, b"".join(message.get("body", b"") for message in sent[1:]))
