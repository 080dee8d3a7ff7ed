"""Servers on loopback: their commands, the operator's calls, and every route that real jobs use."""

import contextlib
import json
import re
import statistics
import threading
import time
import urllib.request
from collections import defaultdict
from pathlib import Path

from collector import Publisher, broker, counts

import tierfed
from sweeps import floors
from sweeps.calls import QUIET
from sweeps.commands import work_of
from sweeps.tools import Cost, answer, call, command, program, start, turbines
from tierfed.core.errors import TierfedError
from tierfed.deploy.jobs import servers
from tierfed.deploy.members import cloud, edge
from tierfed.deploy.members.operator import Operator
from tierfed.report.live.cloud import ROUTES as PAGE

_LOGGED = "--port", 0, "--log-format", "json", "--log-level", "debug"
_EMPTY = "GET /v1/directory"
_PLACING = ("POST /prioritize", "POST /filter", "GET /status")


def route_names() -> list[str]:
    parts = [
        cloud.ROUTES,
        edge.ROUTES,
        PAGE,
        *servers.cloud_extensions(),
        *servers.edge_extensions(in_cloud=False),
    ]
    return [
        *dict.fromkeys(f"{route.method} {route.path}" for part in parts for route in part.routes),
        *_PLACING,
    ]


def _routes(*logs: str):
    """A long poll's wait is in its time, so each route is given its lower quartile."""
    served = defaultdict(list)
    for line in (line for log in logs for line in Path(log).read_text().splitlines() if '"received"' in line):
        if (request := json.loads(line))["status"] == 200 and request["path"]:
            served[f"{request['method']} {request['path']}"].append(request)
    empty = statistics.median(request["seconds"] for request in served[_EMPTY])
    for name, requests in served.items():
        typical = sorted(requests, key=lambda request: request["seconds"])[len(requests) // 4]
        floor = Cost(empty, what="an empty signed request")
        if not name.startswith("GET"):
            flush = min(call(floors.write, typical["received"] or 1).seconds for _ in range(5))
            floor = Cost(empty + flush, what="an empty signed request, and flushing the body")
        yield name, Cost(typical["seconds"]), floor


def _federation(stack: contextlib.ExitStack, scale: int):
    """Starts a cloud, an edge and three devices. A hundred more are invited for each step of `scale`."""
    server = program(floors.imports, "uvicorn", "sqlalchemy", "cryptography.x509", "pydantic.main", "numpy")
    store = program(floors.imports, "sqlalchemy", "cryptography.x509", "pydantic.main")
    yield "tierfed init", command("init"), store
    yield "tierfed cloud", start(stack, "listening", "cloud", *_LOGGED, log="cloud.log")[0], server
    cost, codes = answer("invite", "--count", 100 * scale, "--name", "site")
    yield "tierfed invite", cost, store
    with Operator("federation") as operator:
        (code,) = operator.invite(edge=True, name="edge")
    cost, _ = start(stack, "listening", "edge", code, "--home", "edge", *_LOGGED, log="edge.log")
    yield "tierfed edge", cost, server
    for number, code in enumerate(codes.split()[:3]):
        own = turbines(f"{number}.csv", 3000 * scale, number), "--home", number, "--edge", "edge"
        cost, _ = start(stack, ".", "device", code, *own, "--allow", "plain,activations,labels")
    yield (
        "tierfed device",
        cost,
        program(floors.imports, "urllib3", "cryptography.x509", "pydantic.main", "numpy"),
    )


def _refused(work, *arguments):
    with contextlib.suppress(TierfedError):
        work(*arguments)


def field(scale):
    job = {"label": "iced", "devices": 3, "rounds": 5, "local_epochs": 1}
    flags = [word for name, value in job.items() for word in (f"--{name.replace('_', '-')}", value)]
    with contextlib.ExitStack() as stack:
        yield from _federation(stack, scale)
        client = program(floors.imports, "urllib3", "cryptography.x509", "pydantic.main")
        torch = program(floors.forward, "0.csv")
        yield "tierfed submit", command("submit", "0.csv", *flags), torch
        (federation := tierfed.Federation()).wait(**QUIET)
        yield "tierfed fetch", command("fetch", "--out", "run"), torch
        for words in ("status", "live", "prometheus", "keys", "revoke site-99"):
            yield f"tierfed {words.split()[0]}", command(*words.split()), client

        def ask():
            with Operator("federation") as operator:
                operator.request(*_EMPTY.split())

        empty = call(ask)._replace(what="connecting, and an empty signed request")
        federation.submit("0.csv", **job, method="split", **QUIET)
        federation.wait(**QUIET)
        forward = call(floors.forward, "0.csv")
        yield "Federation.wait", call(federation.wait, **QUIET), empty
        yield "Federation.fetch", call(federation.fetch), forward
        if scale == 1:
            cost = command("retrain", "0.csv", *flags, "--versions", 1, "--out", "kept")
            yield "tierfed retrain: one version", cost, program(floors.steps, "0.csv", *work_of("run", 9000))
        yield "Federation.submit", call(federation.submit, "0.csv", **job | {"devices": 4}, **QUIET), forward
        yield "Federation.status", call(federation.status), empty
        yield "Federation.trust", call(_refused, federation.trust, "site-1"), empty
        waiting = max(federation.status()["jobs"], key=lambda job: job["state"] != "done")["id"]
        yield "Federation.cancel", call(federation.cancel, waiting), empty
        yield "tierfed cancel", command("cancel", waiting), client
        with Operator("federation") as operator:
            for path in ("/v1/directory", "/healthz", "/readyz", "/v1/live", "/live", "/v1/members") * 8:
                operator.request("GET", path)
            operator.request("POST", "/v1/members/invitations", {"role": "device", "count": 10 * scale})
            ticket = json.loads(operator.request("POST", "/v1/live/tickets"))["path"].partition("=")[2]
            operator.request("POST", "/live/session", ticket.encode())
            for path in ("/live/session", "/v1/live/tickets"):
                operator.request("DELETE", path)
    yield from _routes("cloud.log", "edge.log")


def collecting(scale):
    readings = 5_000 * scale
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(broker(Path.cwd()))
        options = {"mqtt": f"mqtt://127.0.0.1:{port}", "topics": "farm/#", "label": "iced"}
        flags = [word for name, value in options.items() for word in (f"--{name}", value)]
        with contextlib.ExitStack() as own:
            cost, _ = start(own, "Collecting from", "collect", "--store", "first.db", *flags)
        yield "tierfed collect", cost, program(floors.imports, "paho.mqtt.client", "pydantic.main", "sqlite3")

        ready, stop, first = threading.Event(), threading.Event(), int(time.time()) - readings
        options |= {
            "store": "log.db",
            "stop": stop,
            "say": lambda text: "Collecting from" in text and ready.set(),
        }
        stack.callback((thread := threading.Thread(target=tierfed.collect, kwargs=options)).join)
        stack.callback(stop.set)
        thread.start()
        ready.wait(30)

        def send(topic):
            Publisher(port).send(
                (topic, b'{"value": 1.5, "time": %d}' % (first + n)) for n in range(readings)
            )

        def flood():
            send(b"farm/heat")
            while counts("log.db")["stored"] < readings:
                time.sleep(0.02)

        yield "tierfed.collect", call(flood), call(floors.receive, port, send, readings)
    Path("labels.csv").write_text(
        "time,iced\n" + "".join(f"{first + n},yes\n" for n in range(0, readings, 2))
    )
    Path("more.csv").write_text("time,iced\n" + "".join(f"{first + n},no\n" for n in range(1, readings, 2)))
    yield "tierfed label", command("label", "log.db", "labels.csv"), program(floors.read, "labels.csv")
    yield "tierfed.label", call(tierfed.label, "log.db", "more.csv"), call(floors.insert, readings // 2)


def extending(scale):
    pod = {"metadata": {"name": "pod"}, "spec": {"containers": [{"resources": {"requests": {"cpu": "1"}}}]}}
    room = {"allocatable": {"cpu": "16", "memory": "64Gi"}}
    nodes = [{"metadata": {"name": f"node{number}"}, "status": room} for number in range(100 * scale)]
    body = json.dumps({"Pod": pod, "Nodes": {"items": nodes}}).encode()
    server, direct = program(floors.imports, "aiohttp.web", "numpy"), urllib.request.ProxyHandler({})

    def ask(url, data=None):
        return min(call(lambda: urllib.request.build_opener(direct).open(url, data).read()) for _ in range(9))

    with contextlib.ExitStack() as stack:
        address = re.compile(r"http://127\.0\.0\.1:\d+")
        yield "tierfed place meter", start(stack, address, "place", "meter", "--port", 0)[0], server
        cost, found = start(stack, address, "place", "serve", "--port", 0)
        yield "tierfed place serve", cost, server
        floor = Cost(
            ask(f"{found[0]}/healthz").seconds + call(json.loads, body).seconds, 0, "parsing the body"
        )
        for name in _PLACING:
            method, path = name.split()
            yield name, ask(found[0] + path, body if method == "POST" else None), floor


PARTS = {part.__name__: part for part in (field, collecting, extending)}
