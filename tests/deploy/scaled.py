"""Federations whose servers share their stores: as functions, or as replicas behind a balancer."""

import contextlib
import datetime
import functools
import ipaddress
import json
import os
import random
import signal
import ssl
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path
from unittest import mock

import services
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from deploy.crew import Crew
from deploy.field import COMMAND
from deploy.rig import Rig, _free_port, until
from programs import program, wait_for_port
from reference import flat, fleet, mlp

import tierfed
from tierfed.core.data_options import ReadOptions
from tierfed.core.policy import Policy
from tierfed.deploy.device.agent import Agent
from tierfed.deploy.device.holdings import OwnData
from tierfed.deploy.jobs.operating import Jobs
from tierfed.deploy.members.enrolment import enrol
from tierfed.deploy.members.founding import init
from tierfed.deploy.members.membership import Membership
from tierfed.deploy.members.operator import Operator
from tierfed.deploy.net import dialling
from tierfed.deploy.storage.urls import Stores
from tierfed.deploy.trust.secret import pack
from tierfed.learn.sources import as_source
from tierfed.protocol.credentials import Role


def web_certificate(path):
    """A key and a certificate for 127.0.0.1, such as a public authority would give a platform."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=platform"), datetime.timedelta(1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem, secret = (
        serialization.Encoding.PEM,
        (serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )
    certificate = draft.add_extension(names, False).sign(key, hashes.SHA256())
    path.write_bytes(certificate.public_bytes(pem) + key.private_bytes(pem, *secret))


class Functions(contextlib.ExitStack):
    """A cloud on `kind` of platform, and any edges on others. Without `stores`, they share SQLite and a folder."""

    def __init__(self, folder, kind, life, stores=None, workers=2):
        super().__init__()
        folder.mkdir(exist_ok=True)
        self.base, self.folder, self._life, self._workers = folder, folder / "federation", life, workers
        self.stores, self.ports = stores or Stores(f"sqlite://{folder}/db", f"file://{folder}/blobs"), []
        self._kind = kind

    def __enter__(self):
        with contextlib.ExitStack() as failing:
            failing.callback(self.close)
            web_certificate(pem := self.base / "web.pem")
            self.enter_context(mock.patch.dict(os.environ, SSL_CERT_FILE=str(pem)))
            self.enter_context(
                mock.patch.object(dialling, "_web_context", functools.cache(ssl.create_default_context))
            )
            port, self.address = self._place(self._kind)
            init(self.folder, self.address, self.stores)
            self._deploy(self._kind, port, self.address, self.folder / "cloud")
            self.operator = self.enter_context(Operator(self.folder))
            failing.pop_all()
        return self

    def _place(self, kind):
        return (port := _free_port()), f"web+https://127.0.0.1:{port}" + "/prod" * (kind == "aws")

    def environment(self, home, address):
        return (
            os.environ
            | services.environment(self.stores)
            | {"TIERFED_KEYS": pack(home), "TIERFED_ADDRESS": address}
        )

    def _deploy(self, kind, port, address, home):
        command = [
            sys.executable,
            "-P",
            Path(__file__).with_name("hosting.py"),
            kind,
            port,
            self.base,
            self._workers,
            self._life,
        ]
        with (self.base / f"{port}.log").open("w") as log:
            process = subprocess.Popen(
                list(map(str, command)), env=self.environment(home, address), stderr=log
            )
        self.callback(process.wait)
        self.callback(process.send_signal, signal.SIGQUIT)  # It ends its workers at once.
        wait_for_port(port, process)
        self.ports.append(port)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(f"{address.removeprefix('web+')}/healthz", timeout=120).close()

    def enrolled_edge(self, name):
        return enrol(self.base / name, self.operator.invite(edge=True, name=name)[0], Role.EDGE).folder

    def edge(self, name, kind):
        self._deploy(kind, *self._place(kind), self.enrolled_edge(name))

    def requests(self):
        """The process, start, seconds and path of each request so far."""
        lines = (
            line for port in self.ports for line in (self.base / f"{port}.requests").read_text().splitlines()
        )
        return [json.loads(line) for line in lines]

    def logs(self):
        return "".join((self.base / f"{port}.log").read_text() for port in self.ports)


def trained(site, data, edges, **options):
    agents = []
    for pair, edge in zip(data, edges, strict=True):
        member = Membership(site.base / f"device{len(agents)}", site.operator.invite()[0], edge=edge)
        holdings = OwnData(as_source(pair), ReadOptions())
        agents.append(Agent(site.enter_context(member), holdings, Policy(allow="plain"), lambda _: None))
        member.join()
    federation = tierfed.Federation(site.folder)
    federation.submit(data[0], **options)
    threads = [threading.Thread(target=agent.run, kwargs={"jobs": 1}, daemon=True) for agent in agents]
    for agent, thread in zip(agents, threads, strict=True):
        site.callback(agent.stop)
        thread.start()
    for thread in threads:
        thread.join(600)
        assert not thread.is_alive(), (federation.status()["jobs"], site.logs())
    assert "Traceback" not in site.logs(), site.logs()
    return federation.fetch(model=options["model"])


def fresh_against_always_on(folder, *, separate_edge):
    """One masked job on a server, and on functions that exit after each request. Returns how many those took."""
    data = fleet((40, 7, 23))
    options = {"model": mlp(), "rounds": 2, "batch_size": 8, "lr": 0.1, "devices": 3, "quorum": 1}
    with Crew(folder / "server") as crew:
        for pair in data:
            crew.join(pair)
        expected = crew.train(data[0], **options)
    with Functions(folder / "functions", "either", "fresh", workers=3) as site:
        if separate_edge:
            site.edge("north", "either")
        found = trained(site, data, ["north"] * 3, **options)
        processes = [pid for pid, *_ in site.requests()]
    assert len(set(processes)) == len(processes)
    assert found.summary["aggregation"] == "masked" and [r["devices"] for r in found.history] == [3, 3]
    assert (flat(found.model) == flat(expected.model)).all()
    return len(processes)


class Replicas(Rig):
    """Replicas of the cloud, which is also the edge, on PostgreSQL and S3. haproxy deals out connections."""

    def __init__(self, folder, count=3):
        super().__init__(folder)
        self.replicas = {f"replica{number}": _free_port() for number in range(count)}

    def __enter__(self):
        with contextlib.ExitStack() as failing:
            failing.callback(self.close)
            stores, port = services.shared(), _free_port()
            init(self.folder, f"127.0.0.1:{port}", stores)
            (keys := self.base / "keys").write_text(pack(self.folder / "cloud"))
            settings = [f"{name}={value}" for name, value in services.environment(stores).items()]
            for name, own in self.replicas.items():
                self._start(name, "env", *settings, *COMMAND, "cloud", "--keys", keys, "--port", own)
            servers = "".join(f"  server {name} 127.0.0.1:{own}\n" for name, own in self.replicas.items())
            (config := self.base / "haproxy.cfg").write_text(
                "global\n  maxconn 200\n  nbthread 1\n"
                f"listen cloud\n  bind 127.0.0.1:{port}\n  mode tcp\n  balance roundrobin\n  retries 3\n"
                f"  option redispatch 1\n  timeout connect 2s\n  timeout client 90s\n  timeout server 90s\n{servers}"
            )
            wait_for_port(port, self._start("balancer", program("haproxy"), "-f", config).process)
            until(lambda: all(self.members[name].said("listening at") for name in self.replicas))
            self.jobs = Jobs(self.enter_context(Operator(self.folder)), patience=120)
            failing.pop_all()
        return self

    @contextlib.contextmanager
    def killing(self, seconds, seed=0):
        """kill -9 of one replica after another, each once the last is back. Yields the round of each kill."""
        rng, stop, moments = random.Random(seed), threading.Event(), []

        def kill():
            while not stop.wait(rng.uniform(0.5, 1.5) * seconds):
                victim = self.members[list(self.replicas)[len(moments) % len(self.replicas)]]
                victim.kill()
                moments.append(self.reached())
                lines = len(victim.lines)
                victim.start()
                while not (stop.is_set() or any("listening at" in line for line in victim.lines[lines:])):
                    time.sleep(0.05)

        (thread := threading.Thread(target=kill)).start()
        try:
            yield moments
        finally:
            stop.set()
            thread.join()
