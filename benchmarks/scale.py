"""Functions, replicas and crowds, on loopback. Linux only; needs PostgreSQL, SeaweedFS and haproxy.

python benchmarks/scale.py fresh          a masked job with a new process for every request
python benchmarks/scale.py cold           an edge function's cold start
python benchmarks/scale.py billed         billed seconds for hourly rounds of 100 devices
python benchmarks/scale.py replicas       three replicas, one killed every few seconds
python benchmarks/scale.py crowd [N] [ROUNDS] [PARAMETERS]    2,000 devices on one server, masked
"""

import base64
import json
import math
import multiprocessing
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path

import crowd as crowds
import numpy as np
import psutil
from torch import nn

import tierfed

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import services
from deploy import scenarios
from deploy.field import Field
from deploy.scaled import Functions, Replicas, fresh_against_always_on
from programs import free_port, wait_for_port

from tierfed.deploy.jobs.operating import Jobs
from tierfed.deploy.members.membership import Membership
from tierfed.protocol.field.messages import Poll, Standing
from tierfed.protocol.field.patience import MOST_REST

SAMPLE = np.random.default_rng(0).standard_normal((8, 99), np.float32), np.arange(8) % 2
INSTANCES = 4
LAMBDA = """
import json, sys
from tierfed.function import handler
print(handler(json.load(sys.stdin))["statusCode"], "torch" in sys.modules, flush=True)
"""


def submit(folder, devices, parameters=10**4, **options):
    model = nn.Sequential(nn.Linear(99, hidden := parameters // 102), nn.Linear(hidden, 2))
    (federation := tierfed.Federation(folder)).submit(SAMPLE, model=model, devices=devices, lr=0.1, **options)
    return federation


def _cold_starts(site, count=5):
    """From starting Python to the answer to a device's signed poll, which makes the edge report to its cloud."""
    site.edge("north", "aws")
    member = site.enter_context(Membership(site.base / "cold", site.operator.invite()[0], edge="north"))
    session, body = member.join(), Poll(standing=Standing()).framed()
    environment = site.environment(site.base / "north", session.edge.address)

    def signed():
        time.sleep(1.1)  # So that the edge's last report is old.
        return session.client.headers("POST", "/v1/work", body), time.monotonic()

    def on_lambda():
        headers, start = signed()
        context = {"http": {"method": "POST", "sourceIp": "127.0.0.1"}}
        event = {"version": "2.0", "rawPath": "/v1/work", "headers": headers, "requestContext": context}
        event |= {"body": base64.b64encode(body).decode(), "isBase64Encoded": True}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", LAMBDA], env=environment, **pipes) as process:
            process.stdin.write(json.dumps(event))
            process.stdin.close()
            assert process.stdout.readline().split() == ["200", "False"]
            return time.monotonic() - start

    def on_google():
        (headers, start), port = signed(), free_port()
        where = environment | {"HOST": "127.0.0.1", "PORT": str(port)}
        with subprocess.Popen([sys.executable, "-m", "tierfed.function"], env=where) as process:
            try:
                wait_for_port(port, process)
                (connection := HTTPConnection("127.0.0.1", port)).request("POST", "/v1/work", body, headers)
                assert connection.getresponse().status == 200
                connection.close()
                return time.monotonic() - start
            finally:
                process.terminate()

    return {
        start.__name__: sorted(round(start(), 2) for _ in range(count)) for start in (on_lambda, on_google)
    }


def fresh(folder):
    print(
        "the same model, bit for bit, from", fresh_against_always_on(folder, separate_edge=True), "processes"
    )


def cold(folder):
    with Functions(folder, "aws", "warm", services.shared()) as site:
        print("seconds:", _cold_starts(site))


def _bills(requests):
    """Lambda bills each request by the millisecond. Cloud Run bills an instance's busy time, by the 100 ms."""
    busy, end = 0.0, -math.inf
    for _, start, seconds, _ in sorted(requests, key=lambda request: request[1]):
        if start > end:
            busy, end = math.ceil(busy * 10) / 10, start
        busy, end = busy + max(start + seconds - end, 0), max(end, start + seconds)
    return np.array(
        [sum(math.ceil(request[2] * 1000) for request in requests) / 1000, math.ceil(busy * 10) / 10]
    )


def billed(folder, cold_start=1.0):
    """One round and one waking are measured, and an hour is made of them, erring against the function.

    The hour has two sums (a round and its check), and every waking joins afresh and starts every instance cold.
    """
    wakings, left = 0, 3600.0
    while left > 0:  # With the shortest rests that an edge can give.
        wakings, left = wakings + 1, left - (0.8 * min(left, MOST_REST) if left > 30 else left)
    with Functions(folder, "aws", "warm", services.shared(), workers=INSTANCES) as site:
        devices = crowds.gather(folder, crowds.invite(site.operator, 100), threads=2)
        federation, marks = submit(site.folder, 100, rounds=9, interval=3600), []

        def resting():
            marks.extend([time.time()] * (not marks and any(device.in_round for device in devices)))
            return all(device.rest > 60 for device in devices)

        crowds.until(devices, resting, 0.02)
        in_round = [request for request in site.requests() if request[1] >= marks[0] - 0.3]
        (job,) = federation.status()["jobs"]
        assert job["round"] == 1 and all(len(device.acknowledged) == 1 for device in devices), job
        start = time.time()
        for device in devices[
            :10
        ]:  # Far enough apart that none shares a report or a billed tenth of a second.
            time.sleep(1.1)
            with Membership(device.member.home) as member:
                member.request("POST", "/v1/work", Poll(standing=Standing(job=job["id"])).framed())
                member.session = None
        waking = [request for request in site.requests() if request[1] >= start]
    one, each = _bills(in_round), _bills(waking) / 10
    hour = 2 * one + wakings * (100 * each + INSTANCES * float(cold_start))
    print(
        f"a round: {len(in_round)} requests, median {1000 * statistics.median(r[2] for r in in_round):.0f} ms"
    )
    print(f"a waking: {len(waking) / 10} requests; {wakings} an hour")
    for name, *figures in zip(("by the request", "by the busy instance"), one, each, hour, strict=True):
        print("{}: {:.1f} s a round, {:.3f} s a waking, {:.0f} s an hour".format(name, *figures), end=", ")
        print(f"{1 - figures[2] / 3600:.1%} fewer than always on")


def replicas(folder, kills=12):
    with Replicas(folder) as rig:
        for _ in range(4):
            rig.device("north")
        with scenarios.job(rig) as figures:
            rig.until(rig.reached)
            with rig.killing(2) as moments:
                rig.until(lambda: len(moments) >= int(kills), 900)
            with services.s3().outage():
                time.sleep(3)
            scenarios.all_take_part(rig)
            scenarios.all_take_part(rig)
    print(f"killed in rounds {moments}, and the bucket once:", figures)


def _half(folder, codes, first, ready, stop, waits):
    devices = crowds.gather(folder, codes, threads=4)
    ready.wait()
    if first:  # Three take the census and the first round, which are not measured.
        crowds.until(devices[:3], lambda: all(device.finished for device in devices[:3]), 0.02)
    ready.wait()
    crowds.until(devices, stop.is_set)
    waits.put([wait for device in devices[3 * first :] for wait in device.acknowledged])


def crowd(folder, count=2000, rounds=2, parameters=10**4):
    """The devices are in two processes. Another device is timed as it gives signs of life."""
    count, rounds, limit = int(count), int(rounds), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(limit, 2**16), limit))
    context, beats, used = multiprocessing.get_context("fork"), [], None
    ready, stop, waits = context.Barrier(3), context.Event(), context.Queue()
    with Field(folder, processes=True) as field:
        start, codes = time.monotonic(), crowds.invite(field.operator, count)
        for half in range(2):
            arguments = folder / str(half), codes[half::2], not half, ready, stop, waits
            context.Process(target=_half, args=arguments, daemon=True).start()
        submit(field.folder, 3, int(parameters), rounds=rounds + 9, interval=3 + count / 200)
        jobs, server, probe = (
            Jobs(field.operator, 60),
            psutil.Process(field.cloud.process.pid),
            field.device(),
        )
        ready.wait()
        print(f"{count} devices enrolled and joined in {time.monotonic() - start:.0f} s", flush=True)
        job, beat = jobs.named(None), Poll(standing=Standing(busy=True)).framed()
        ready.wait()
        began = time.monotonic()
        while len(history := (status := jobs.status(job)).history[1:]) < rounds:
            if used or (status.round and status.state == "running"):
                used = used or sum(server.cpu_times()[:2])
            print(f"{time.monotonic() - began:.0f} s: {status.state} for {status.why:.60}", file=sys.stderr)
            for _ in range(20):
                start = time.monotonic()
                probe.request("POST", "/v1/work", beat)
                beats += [time.monotonic() - start] * bool(used)
                time.sleep(0.05)
        cpu, memory = sum(server.cpu_times()[:2]) - used, server.memory_info().rss / 2**20
        stop.set()
        receipts = waits.get() + waits.get()
    counted, seconds = ([record[key] for record in history] for key in ("devices", "seconds"))
    print(
        f"counted {counted} in {np.round(seconds, 1)} s: {sum(counted) / sum(seconds):.0f} updates a second"
    )
    for name, times in (("an update's receipt", receipts), ("a sign of life", beats)):
        print("{}: median {:.3f} s, 99th percentile {:.3f} s".format(name, *np.percentile(times, [50, 99])))
    print(f"the server: {1000 * cpu / sum(counted):.1f} ms of CPU an update, {memory:.0f} MB")


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in ("fresh", "cold", "billed", "replicas", "crowd"):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        globals()[sys.argv[1]](Path(scratch), *sys.argv[2:])
