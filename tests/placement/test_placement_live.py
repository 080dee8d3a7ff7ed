"""The extender with a real kube-scheduler, and live readings from a real Prometheus and from psutil."""

import contextlib
import json
import os
import select
import socket
import socketserver
import subprocess
import threading
import time

import numpy as np
import psutil
import pytest
import urllib3
from kube import ControlPlane
from programs import free_port, program

from tierfed import TierfedError
from tierfed.placement import Placer, measure
from tierfed.placement.feeds import Prometheus
from tierfed.placement.fetching import Source
from tierfed.placement.kubernetes import Cluster, Node, request_of
from tierfed.placement.serving import MOST_BODY

NODES = {"small": (16, 64), "medium": (32, 128), "large": (64, 256), "busy": (96, 384)}
USED = {"small": (0.5, 2), "medium": (3, 10), "large": (9, 30), "busy": (85, 300)}


def node(name):
    size = {"cpu": str(NODES[name][0]), "memory": f"{NODES[name][1]}Gi", "pods": "110"}
    return {"metadata": {"name": name}, "status": {"capacity": size, "allocatable": size}}


def container(cpu, memory, **more):
    return {
        "name": "main",
        "image": "none",
        "resources": {"requests": {"cpu": str(cpu), "memory": memory}},
        **more,
    }


def pod(name, cpu, memory, **spec):
    return {"metadata": {"name": name}, "spec": {"containers": [container(cpu, f"{memory}Gi")], **spec}}


def write_readings(path):
    path.write_text("host,cpu_used,memory_used\n" + "".join(f"{n},{c},{m}\n" for n, (c, m) in USED.items()))
    return path


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on to a port of loopback, and can cut them."""

    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self._target, self._links = self.server_address[1], target, []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, link, address):
        self._links.append(link)
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._target)) as server:
            other = {link: server, server: link}
            while data := (ready := select.select(other, [], [])[0][0]).recv(2**16):
                other[ready].sendall(data)

    def cut(self):
        for link in self._links:
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def server_close(self):
        self.shutdown()
        super().server_close()


def call(url, body=None, **more):
    data = body if isinstance(body, bytes) or body is None else json.dumps(body)
    return urllib3.request(
        "GET" if body is None else "POST", url, body=data, timeout=120, retries=False, **more
    )


def test_a_pod_is_added_up_as_the_scheduler_does():
    sidecar, big = container("500m", "1Gi", restartPolicy="Always"), container(3, "128Mi")
    spec = {"initContainers": [sidecar, big], "overhead": {"cpu": "0.25"}}
    assert request_of(pod("p", 1, 2, **spec))[:2].tolist() == [3.75, 3]
    bare = {
        "metadata": {"annotations": {"tierfed/network": "12.5", "tierfed/disk": "?"}},
        "spec": {"containers": [{}]},
    }
    assert request_of(bare).tolist() == pytest.approx([0.1, 200 / 1024, 0, 12.5, 0])
    bare["spec"]["containers"] = [{"resources": {"requests": {"nvidia.com/gpu": "2"}}}] * 2
    assert request_of(bare)[4] == 4
    assert Node.of(node("small") | {"status": {"allocatable": {"amd.com/gpu": "8"}}}).capacity[4] == 8


def test_a_real_scheduler_binds_pods_where_the_model_says_and_is_never_blocked(
    run, serving, until, examples, tmp_path
):
    readings = write_readings(tmp_path / "readings.csv")
    with ControlPlane(tmp_path / "plane") as plane:
        for name in NODES:
            assert plane.request("POST", "/api/v1/nodes", node(name))[0] == 201

        def bound(*pods):
            pods_at = "/api/v1/namespaces/default/pods"
            for each in pods:
                assert plane.request("POST", pods_at, each)[0] == 201
            paths = [f"{pods_at}/{each['metadata']['name']}" for each in pods]
            return [
                until(lambda path=path: plane.request("GET", path)[1]["spec"].get("nodeName"))
                for path in paths
            ]

        bound(pod("old", 2, 8, nodeName="medium"))
        config = json.loads(plane.kubeconfig.read_text())
        (tmp_path / "token").write_text(config["users"][0]["user"]["token"])
        cluster, relay = config["clusters"][0]["cluster"], plane.enter_context(Relay(plane.port))
        words = (
            "--kube-api",
            f"https://127.0.0.1:{relay.port}",
            "--kube-ca",
            cluster["certificate-authority"],
            "--kube-token",
            tmp_path / "token",
        )
        live = "--metrics", readings, "--interval", 0.2, "--max-age", 3600, "--settle", 3600
        with serving("serve", "--model", run, *live, *words) as (url, log, process):
            until(lambda: call(f"{url}/status").json()["pods"] == 1)
            settings = (examples / "scheduler.yaml").read_text().replace("http://127.0.0.1:8470", url)
            settings = settings.replace("/etc/kubernetes/scheduler.conf", str(plane.kubeconfig)).replace(
                ": 2s", ": 100s"
            )
            (tmp_path / "scheduler.yaml").write_text(settings)
            plane.start(
                "kube-scheduler",
                f"--config={tmp_path}/scheduler.yaml",
                "--secure-port=0",
                "--leader-elect=false",
            )

            table = [
                {"host": n, "cpu": c, "memory": m, "cpu_used": USED[n][0], "memory_used": USED[n][1]}
                | {"cpu_allocated": 2 * (n == "medium"), "memory_allocated": 8 * (n == "medium")}
                for n, (c, m) in NODES.items()
            ]
            placer, sizes = (
                Placer(table, run),
                [(4, 4), (2, 16), (6, 6), (4, 8), (4, 4), (6, 6), (2, 16), (4, 4)],
            )
            expected = [placer.place(f"p{n}", cpu=c, memory=m).host for n, (c, m) in enumerate(sizes)]
            burst = [pod(f"p{n}", *size) for n, size in enumerate(sizes)]
            assert bound(burst[0]) + bound(*burst[1:]) == expected
            assert (
                len(set(expected)) > 1 and "busy" not in expected
            )  # The scheduler alone would begin with it.
            assert (
                call(f"{url}/status").json()["decisions"] == {"learned": 8}
                and "Warning" not in log.read_text()
            )

            os.utime(readings, (0, 0))
            offer = {"Pod": pod("probe", 0, 0), "NodeNames": list(NODES)}
            until(lambda: call(f"{url}/prioritize", offer).headers["Tierfed-Policy"] == "least-allocated")
            assert bound(pod("stale", 4, 4)) == ["busy"]
            assert "stale or missing" in log.read_text() and "ranked by least-allocated" in log.read_text()

            plane.request("DELETE", "/api/v1/namespaces/default/pods/old?gracePeriodSeconds=0")
            until(lambda: call(f"{url}/status").json()["pods"] == 9)

            def policy():
                return call(f"{url}/prioritize", offer).headers["Tierfed-Policy"]

            os.utime(readings)
            until(lambda: policy() == "learned")
            (tmp_path / "token").write_text("revoked")
            relay.cut()
            until(lambda: policy() == "least-allocated")
            assert "pods are unknown" in call(f"{url}/status").json()["warning"]
            assert set(bound(pod("blind", 4, 4), pod("deaf", 4, 4))) <= set(NODES)
            plane.request("DELETE", "/api/v1/namespaces/default/pods/p0?gracePeriodSeconds=0")
            (tmp_path / "token").write_text(config["users"][0]["user"]["token"])
            until(lambda: call(f"{url}/status").json()["pods"] == 10)
            assert policy() == "learned" and "Ranking by learned again" in log.read_text()
            bound(pod("watched", 1, 1))
            until(lambda: call(f"{url}/status").json()["pods"] == 11)

            process.kill()
            assert bound(pod("alone", 4, 4))[0] in NODES


def test_pods_are_listed_anew_when_the_watch_has_fallen_too_far_behind(until):
    def listing(*names):
        pods = [pod(name, 2, 4, nodeName="small") | {"metadata": {"uid": name}} for name in names]
        return {"metadata": {"resourceVersion": "1"}, "items": pods}

    listings = [listing("gone", "old"), listing("old", "new")]

    class Expiring(Source):
        def get(self, path, fields, seconds):
            return listings.pop(0) if path.endswith("pods") else listing()

        def lines(self, path, fields, seconds):
            if path.endswith("pods") and listings:
                yield {"type": "ERROR", "object": {"code": 410, "message": "too old resource version"}}

    cluster = Cluster(Expiring("http://127.0.0.1"))
    cluster.start()
    try:
        until(lambda: "new" in cluster.pods and not cluster.problems)
    finally:
        cluster.stop()
    assert set(cluster.pods) == {"old", "new"} and cluster.allocated["small"][:2].tolist() == [4, 8]
    assert list(cluster.recent) == ["new"]  # Readings may not show it yet.


def test_the_extender_answers_without_metrics_and_refuses_bad_calls(run, serving):
    with serving("serve", "--model", run, "--metrics", f"http://user:secret@127.0.0.1:{free_port()}") as (
        url,
        log,
        _,
    ):
        offer = {
            "pod": pod("p", 20, 4),
            "nodes": {"items": [*map(node, NODES), {"metadata": {"name": "odd"}}]},
        }
        scores = {row["Host"]: row["Score"] for row in call(f"{url}/prioritize", offer).json()}
        assert scores == {"small": 0, "medium": 7, "large": 8, "busy": 9, "odd": 0}
        filtered = call(f"{url}/filter", offer).json()
        assert (
            list(filtered["FailedAndUnresolvableNodes"]) == ["small"] and len(filtered["Nodes"]["items"]) == 4
        )
        assert call(f"{url}/prioritize", {"Pod": pod("p", 1, 1), "NodeNames": ["x"]}).json() == [
            {"Host": "x", "Score": 0}
        ]
        wrong = [
            b"",
            b"\xff",
            b"[" * 100_000,
            [],
            {},
            {"Pod": 1},
            {"Pod": pod("p", "1e999", 1), "NodeNames": []},
            offer | {"nodes": 3},
        ]
        assert [call(f"{url}/prioritize", body).status for body in wrong] == [400] * len(wrong)
        assert call(f"{url}/prioritize", offer, headers={"Origin": "null"}).status == 403
        with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as link:
            link.sendall(
                f"POST /prioritize HTTP/1.1\r\nHost: x\r\nContent-Length: {MOST_BODY + 1}\r\n\r\n".encode()
            )
            assert link.recv(100).startswith(b"HTTP/1.1 413")
        said = log.read_text() + call(f"{url}/status").data.decode()
        assert "ranked by least-allocated" in said and "secret" not in said and "Traceback" not in said


def test_psutil_reads_this_machine():
    found = measure(0.05)
    assert found["cpu"] == psutil.cpu_count() and 0 <= found["cpu_used"] <= found["cpu"]
    assert 0 < found["memory_used"] < found["memory"] == psutil.virtual_memory().total / 2**30
    placer = Placer([{"host": "localhost", "cpu": found["cpu"], "memory": found["memory"]}], metrics="psutil")
    assert placer.place("x", cpu=0, memory=0).policy == "least-used" and placer.hosts()["memory_used"][0] > 0


def test_a_real_prometheus_passes_on_what_psutil_reads_until_the_meter_stops(serving, until, tmp_path):
    with serving("meter", "--name", 'edge "1"') as (meter, _, process):
        scrape = {"job_name": "hosts", "static_configs": [{"targets": [meter.removeprefix("http://")]}]}
        (tmp_path / "p.yml").write_text(
            json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]})
        )
        address = f"127.0.0.1:{free_port()}"
        words = [
            program("prometheus"),
            "--config.file=p.yml",
            f"--web.listen-address={address}",
            "--storage.tsdb.path=data",
        ]
        server, feed = (
            subprocess.Popen(words, cwd=tmp_path, stderr=subprocess.DEVNULL),
            Prometheus(f"http://{address}"),
        )

        def complete():
            try:
                reading = feed().get('edge "1"')
            except TierfedError:
                return None
            return reading and np.isfinite(reading.used).all() and reading

        def policy():
            hosts = [{"host": 'edge "1"', "cpu": 64, "memory": 256}]
            return Placer(hosts, metrics=f"http://{address}").place("x", cpu=1, memory=1).policy

        try:
            reading = until(complete)
            assert 0 < reading.used[1] < psutil.virtual_memory().total / 2**30 and (reading.used >= 0).all()
            assert time.time() - 300 < reading.time <= time.time()
            until(lambda: policy() == "least-used")
            process.kill()
            until(lambda: policy() == "least-allocated")
        finally:
            server.kill()
            server.wait()
