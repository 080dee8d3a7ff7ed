"""The ASGI application: finds the route, passes the gate, reads a bounded body and calls the handler."""

import asyncio
import contextlib
import errno
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, unquote

from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

from tierfed.core.errors import InputError
from tierfed.deploy.net import errors, proofs
from tierfed.deploy.net.bodies import Intake, binary_response
from tierfed.deploy.net.dialling import CLOCK_HEADER, Dialler
from tierfed.deploy.net.gate import Gate, Host, check_role
from tierfed.deploy.net.limits import Buckets
from tierfed.deploy.net.openapi import describe
from tierfed.deploy.net.routes import Call, Caller, Extension, Route, Served, to_bytes
from tierfed.privacy.wire import Refused

MAX_TARGET = 4096
_ROOTS = ("v1/", "live", "healthz", "readyz", "metrics", "openapi.json")

_LOG = logging.getLogger("tierfed.server")


def _as_http(error: Exception) -> errors.HttpError:
    if isinstance(error, errors.Unauthenticated | errors.Revoked | errors.CutOff) and error.received:
        # That is about this server's standing with another, which its caller must not take for its own.
        return errors.Unavailable(f"Another server refused this one. {error}")
    if isinstance(error, errors.HttpError):
        return error
    if isinstance(error, InputError):
        return errors.BadRequest(str(error))
    if isinstance(error, Refused):
        return errors.Rejected(str(error))
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return errors.DiskFull("The server's disk is full. Free some space, and work goes on.")
    _LOG.error("A request failed.", exc_info=error)
    return errors.HttpError("The server failed. Its log says why.")


@dataclass
class _Visit:
    route: Route | None = None
    received: int = 0


class App:
    lasting = True  # See `Call.lasting`.
    prefix = ""  # Of the server's address. A platform may or may not have taken it off a request's path.

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._observers: list[Callable[[Served], None]] = []
        self._routes: dict[tuple[str, str], tuple[Any, dict[str, Any], Route, Host]] = {}
        self._intake = Intake()
        self._warnings = Buckets(rate=1 / 60, burst=1)

    def mount(self, host: Host, extensions: Iterable[Extension[Any]]) -> None:
        extensions = list(extensions)
        self._observers += [partial(one.observer, host) for one in extensions if one.observer]
        for route in (route for extension in extensions for route in extension.routes):
            pattern, plain, convertors = compile_path(route.path)
            if (route.method, plain) in self._routes:
                raise TypeError(f"{route.method} {route.path} is defined twice, perhaps for cloud and edge.")
            self._routes[route.method, plain] = (pattern, convertors, route, host)

    def openapi(self) -> dict[str, Any]:
        return describe(route for _, _, route, _ in self._routes.values())

    def _find(self, method: str, target: str) -> tuple[Route, Host, dict[str, Any]]:
        if len(target) > MAX_TARGET:
            raise errors.TooLarge(f"A path and its query take at most {MAX_TARGET:,} bytes.")
        path = unquote(target.partition("?")[0])
        for pattern, convertors, route, host in self._routes.values():
            if route.method == method and (found := pattern.fullmatch(path)):
                params = {name: convertors[name].convert(text) for name, text in found.groupdict().items()}
                if all(value < 2**63 for value in params.values() if isinstance(value, int)):
                    return route, host, params
        raise errors.NotFound("This server has no such route. GET /openapi.json lists them.")

    async def _handle(self, route: Route, host: Host, call: Call) -> Any:
        result = await route.handler(host, call)
        if call.sender:  # It may have been revoked during a long poll.
            host.check_revoked(call.sender)
        return result

    async def call(self, caller: Caller, method: str, target: str, body: bytes) -> bytes:
        """A request from this very process. It fails as the same request would over the network."""
        try:
            route, host, params = self._find(method, target)
            check_role(route, caller)
            _check_size(len(body), route)
            await host.refresh()
            host.check_caller(caller)
            call = Call(caller, method, target, params, _query(target), body, lasting=self.lasting)
            return to_bytes(await self._handle(route, host, call))
        except Exception as error:
            raise _as_http(error) from None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        visit, code, start, headers = _Visit(), "", time.monotonic(), dict(scope["headers"])
        challenge = headers.get(proofs.CHALLENGE_HEADER.encode())
        try:
            result = await self._serve(scope, headers, receive, visit)
            if isinstance(result, Response):
                response = result
            elif result is None or isinstance(result, bytes | bytearray | memoryview):
                response = binary_response(result or b"", whole=challenge is not None)
            else:
                response = Response(to_bytes(result), media_type="application/json")
        except asyncio.CancelledError:  # The server is stopping, and has closed the connection.
            response = Response(status_code=503)
        except Exception as cause:
            code = (error := _as_http(cause)).code
            if (
                isinstance(error, errors.DiskFull)
                and not error.received
                and self._warnings.take(None, time.monotonic())
            ):
                _LOG.warning("%s", error)
            clock = {CLOCK_HEADER: f"{self._gate.replays.epoch.hex()} {int(time.time())}"}
            response = Response(errors.encode(error), error.status, clock, "application/json")
        if challenge is not None:
            answer = response.status_code, response.headers.get(CLOCK_HEADER, ""), response.body
            response.headers[proofs.PROOF_HEADER] = proofs.prove(self._gate.keyring, challenge, *answer)
            response.headers["cache-control"] = "no-store, no-transform"
        named = (visit.route.method, visit.route.path) if visit.route else ("", "")
        for observe in self._observers:
            sizes = visit.received, int(response.headers.get("content-length", 0))
            observe(Served(*named, response.status_code, code, time.monotonic() - start, *sizes))
        await response(scope, receive, send)

    async def _serve(self, scope: Scope, headers: dict[bytes, bytes], receive: Receive, visit: _Visit) -> Any:
        query, method, raw = scope["query_string"], scope["method"], scope["raw_path"]
        if self.prefix and raw.startswith(tuple(f"{self.prefix}/{root}".encode() for root in _ROOTS)):
            raw = raw[len(self.prefix) :]
        raw += b"?" + query if query else b""
        address = (scope.get("client") or ("",))[0]
        if (challenge := headers.get(proofs.CHALLENGE_HEADER.encode())) is not None:
            proofs.check_head(challenge, method, raw, headers)
        if (method, raw) == ("GET", b"/openapi.json"):
            self._gate.admit_stranger(address)
            return self.openapi()
        target = raw.decode("latin-1")
        route, host, params = self._find(method, target)
        visit.route = route
        if b"transfer-encoding" in headers:
            raise errors.BadRequest("A request must state its Content-Length.")
        size = int(headers.get(b"content-length", 0))
        _check_size(size, route)
        caller = stamp = None
        if route.roles:
            with _noting_refusals(host, address):
                header, relayed = headers.get(b"authorization", b""), challenge is not None
                caller, stamp = await self._gate.admit(host, route, header, raw, relayed=relayed)
        else:
            self._gate.admit_stranger(address)
        async with self._intake.body(receive, size) as body:
            visit.received = size
            if challenge is not None:
                proofs.check_body(challenge, body)
            if stamp:
                try:
                    stamp.check_body(body)
                except Refused as error:
                    host.refused(address, str(error))
                    raise errors.Unauthenticated(str(error)) from None
            call = Call(caller, method, target, params, _query(target), body, address, headers, self.lasting)
            return await self._handle(route, host, call)


@contextlib.contextmanager
def _noting_refusals(host: Host, address: str) -> Iterator[None]:
    try:
        yield
    except (errors.OutOfStep, errors.NoSession, errors.Lapsed):
        raise  # Honest members meet these, and recover by themselves.
    except (errors.Unauthenticated, errors.Forbidden) as error:
        host.refused(address, str(error))
        raise


def _check_size(size: int, route: Route) -> None:
    if size > route.limit:
        raise errors.TooLarge(f"The body has {size:,} bytes, and this route takes at most {route.limit:,}.")


def _query(target: str) -> dict[str, str]:
    query = target.partition("?")[2]
    return dict(parse_qsl(query)) if query else {}


class LocalLink:
    """A `Link` to the routes of this process, as from the cloud's own edge to the cloud."""

    def __init__(self, app: App, caller: Caller) -> None:
        self._app, self._caller = app, caller

    async def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        timeout: float = 30,
        *,
        patience: float = 0,
        on_behalf: Caller | None = None,
    ) -> bytes:
        caller = on_behalf._replace(via=self._caller.id) if on_behalf else self._caller
        return await self._app.call(caller, method, Dialler.target(path), to_bytes(body))
