"""The two small HTTP servers: the scheduler's extender, and the meter that Prometheus scrapes."""

import asyncio
import ipaddress
import json
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from tierfed.core.errors import InputError
from tierfed.core.job import validated
from tierfed.deploy.net.listening import listen
from tierfed.placement.extender import Extender
from tierfed.placement.feeds import open_feed
from tierfed.placement.kubernetes import Cluster
from tierfed.placement.meter import exposition
from tierfed.placement.model import Model, scorer_of
from tierfed.placement.options import ServeOptions
from tierfed.placement.ranking import Ranker
from tierfed.placement.records import Location

MOST_BODY = 64 << 20  # 5,000 whole node objects.
_BODY_SECONDS = 10
_MOST_CALLS = 8  # At once. The scheduler makes one at a time.
Handler = Callable[[web.Request], Awaitable[web.Response]]


def _refusal(status: int, why: str) -> web.Response:
    return web.json_response({"Error": why}, status=status)


def _application(extender: Extender) -> web.Application:
    places = asyncio.Semaphore(_MOST_CALLS)
    too_large = (
        f"A call may have {MOST_BODY >> 20} MiB. Set nodeCacheCapable to true, so that it holds only names."
    )

    def verb(answer: Callable[[Any], Any]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            if "Origin" in request.headers:  # A web page could otherwise post to a port on loopback.
                return _refusal(403, "Calls from browsers are not taken.")
            if (request.content_length or 0) > MOST_BODY:
                return _refusal(413, too_large)
            if places.locked():
                return _refusal(429, f"At most {_MOST_CALLS} calls are taken at once.")
            try:
                async with places, asyncio.timeout(_BODY_SECONDS):
                    body = await request.read()
                reply = answer(json.loads(body))
                return web.json_response(reply, headers={"Tierfed-Policy": extender.ranker.policy})
            except web.HTTPRequestEntityTooLarge:
                return _refusal(413, too_large)
            except (TimeoutError, ConnectionError):
                return _refusal(408, f"The body must come within {_BODY_SECONDS} s.")
            except InputError as error:
                return _refusal(400, str(error))
            except (ValueError, RecursionError):
                return _refusal(400, "The body is not JSON, or is nested too deeply.")

        return handle

    async def status(request: web.Request) -> web.Response:
        return web.json_response(extender.status())

    app = web.Application(client_max_size=MOST_BODY)
    app.router.add_post("/prioritize", verb(extender.prioritize))
    app.router.add_post("/filter", verb(extender.filter))
    app.router.add_get("/status", status)
    app.router.add_get("/healthz", status)
    return app


def _run(app: web.Application, listener: socket.socket, tls: ssl.SSLContext | None = None) -> None:
    on_main = threading.current_thread() is threading.main_thread()
    quiet: dict[str, Any] = {"print": None, "access_log": None, "auto_decompress": False}
    web.run_app(app, sock=listener, ssl_context=tls, shutdown_timeout=1, handle_signals=on_main, **quiet)


def _url(listener: socket.socket, scheme: str = "http") -> str:
    host, port = listener.getsockname()[:2]
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"


def _tls(options: ServeOptions, listener: socket.socket) -> ssl.SSLContext | None:
    if not (options.tls_cert and options.client_ca):
        if (
            options.tls_cert
            or options.client_ca
            or not ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        ):
            raise InputError(
                "Whoever can call the extender can steer pods and probe the model. Run it on loopback beside the "
                "scheduler, or give both tls_cert and client_ca."
            )
        return None
    try:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=options.client_ca)
        context.load_cert_chain(options.tls_cert)
    except OSError as error:
        raise InputError(
            f"Cannot read {options.tls_cert} or {options.client_ca}: {error}. Give PEM files."
        ) from error
    context.verify_mode = ssl.CERT_REQUIRED
    return context


def serve(
    model: Location | Model | None = None, *, say: Callable[[str], None] = print, **options: Any
) -> None:
    """Run a kube-scheduler extender until the process is stopped. Without a `model` the rule is least-used."""
    chosen = validated(ServeOptions, options)
    ranker, cluster = Ranker(scorer_of(model, chosen.centre), chosen, open_feed(chosen)), Cluster.of(chosen)
    stopped = threading.Event()

    def keep_reading() -> None:
        while not stopped.wait(chosen.interval):
            ranker.fetch()

    with listen(chosen.host, chosen.port) as listener:
        tls = _tls(chosen, listener)
        ranker.fetch()
        threading.Thread(target=keep_reading, daemon=True).start()
        if cluster:
            cluster.start()
        say(f"The extender is at {_url(listener, 'https' if tls else 'http')}, and ranks by {ranker.policy}.")
        if ranker.failure:
            say(f"Warning: {ranker.failure}. Until there are metrics, hosts are ranked by least-allocated.")
        if not cluster:
            say("Warning: without kube_api, the only pods known are those lately placed from here.")
        try:
            _run(_application(Extender(ranker, cluster, chosen, say)), listener, tls)
        finally:
            stopped.set()
            if cluster:
                cluster.stop()


def serve_meter(name: str | None, host: str, port: int, say: Callable[[str], None]) -> None:
    """Let Prometheus scrape this machine, where there is no node_exporter."""
    exposition(label := name or socket.gethostname())  # A missing package shows now.

    async def metrics(request: web.Request) -> web.Response:
        return web.Response(text=exposition(label), headers={"Content-Type": "text/plain; version=0.0.4"})

    app = web.Application()
    app.router.add_get("/metrics", metrics)
    with listen(host, port) as listener:
        say(f"The metrics of {label} are at {_url(listener)}/metrics.")
        _run(app, listener)
