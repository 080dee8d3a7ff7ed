"""How long a crowd of devices takes to join one edge, and what a signed request costs.

    python benchmarks/admission.py [--devices 500] [--representatives 0]

The cloud and the edge are processes. Each device is a thread of this one, with its own key, folder and TLS
connections. All start at the same moment, from their codes or already enrolled. The servers use
the stores in TIERFED_DATABASE and TIERFED_BLOBS, if those are set.
"""

import argparse
import contextlib
import json
import multiprocessing
import random
import resource
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tierfed.deploy.members.founding import init
from tierfed.deploy.members.membership import Membership
from tierfed.deploy.members.operator import Operator
from tierfed.deploy.net.routes import Extension
from tierfed.deploy.storage.urls import Stores
from tierfed.protocol.credentials import Role

CLOCK = Extension("clock")


@CLOCK.route("POST", "/cpu", Role.DEVICE)
async def cpu(edge, call):
    return time.process_time()


def serve(ready, folder, code):
    from tierfed.deploy.members.serving import cloud_server, edge_server

    where = {"port": 0, **vars(Stores.given())}
    server = edge_server(folder, code, extensions=[CLOCK], **where) if code else cloud_server(folder, **where)
    server.run(ready.set)


def start(stack, folder, code=None):
    context = multiprocessing.get_context("spawn")
    ready, began = context.Event(), time.perf_counter()
    process = context.Process(target=serve, args=(ready, folder, code))
    process.start()
    stack.callback(process.join)
    stack.callback(process.kill)
    assert ready.wait(60)
    return time.perf_counter() - began


def at_once(work, items):
    """The results, and the seconds until the last one."""
    began = []
    barrier = threading.Barrier(len(items), lambda: began.append(time.perf_counter()))

    def run(item):
        barrier.wait()
        return work(item), time.perf_counter()

    with ThreadPoolExecutor(len(items)) as pool:
        results, ends = zip(*pool.map(run, items), strict=True)
    return results, max(ends) - began[0]


def request_cost(device, count=3000):
    server, client, wall = (
        json.loads(device.request("POST", "/cpu")),
        time.process_time(),
        time.perf_counter(),
    )
    for _ in range(count):
        last = json.loads(device.request("POST", "/cpu", bytes(200)))
    spent = {
        "wall": time.perf_counter() - wall,
        "device": time.process_time() - client,
        "edge": last - server,
    }
    return {f"request_{name}_ms": 1000 * seconds / count for name, seconds in spent.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--devices", type=int, default=500)
    parser.add_argument("--representatives", type=int, default=0)
    options, rng = parser.parse_args(), random.Random(0)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2**16), hard))
    with contextlib.ExitStack() as stack:
        base = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        init(base / "federation", stores=Stores.given())
        start(stack, base / "federation")
        operator = stack.enter_context(Operator(base / "federation"))
        figures = {"edge_start_s": start(stack, base / "edge", operator.invite(edge=True)[0])}

        def enrol(code, **more):
            return Membership(
                tempfile.mkdtemp(dir=base), code, (rng.uniform(47, 49), rng.uniform(10, 12)), **more
            )

        def enrol_and_join(code):
            device = enrol(code)
            return device, device.join()

        for _ in range(options.representatives):
            enrol(operator.invite()[0], represent="127.0.0.1:0").join()
        enrolled = [enrol(code) for code in operator.invite(count=options.devices)]
        observer = enrol(operator.invite()[0])
        before = json.loads(observer.request("POST", "/cpu"))
        sessions, figures["join_s"] = at_once(Membership.join, enrolled)
        figures["join_edge_cpu_s"] = json.loads(observer.request("POST", "/cpu")) - before
        fresh, figures["enrol_and_join_s"] = at_once(enrol_and_join, operator.invite(count=options.devices))
        sessions += tuple(session for _, session in fresh)
        figures["not_at_the_edge"] = sum(session.edge.id == 0 for session in sessions)
        figures["relayed"] = sum(session.representative is not None for session in sessions)
        figures |= request_cost(observer)
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}, indent=1))


if __name__ == "__main__":
    main()
