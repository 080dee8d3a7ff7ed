"""A real PostgreSQL and a real S3 server on loopback. Each starts once in a test process, when first wanted."""

import atexit
import contextlib
import functools
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path

from programs import program

from tierfed.deploy.storage.urls import Stores

PASSWORD, KEY, SECRET = "pg-pass-5e1f", "tierfedtests", "s3-secret-9c4d"


def _ports(count):
    """Below the range that outgoing connections use, so that none takes one while its server restarts."""
    found = set()
    while len(found) < count:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := 10_000 + secrets.randbelow(22_000)))
            found.add(port)
    return list(found)


class _Service:
    """`stop` and `start` make an outage. What was stored stays."""

    def __init__(self):
        self.folder, self.process, self._as = Path(tempfile.mkdtemp(prefix="tierfed-")), None, {}
        atexit.register(self._close, os.getpid())

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                list(map(str, self._command())), stdout=log, stderr=log, cwd=self.folder, **self._as
            )
        until = time.monotonic() + 120
        while not self._ready():
            assert self.process.poll() is None and time.monotonic() < until, (
                self.folder / "log"
            ).read_text()[-2000:]
            time.sleep(0.1)

    def stop(self):
        self.process.send_signal(self._CRASH)
        self.process.wait()

    @contextlib.contextmanager
    def outage(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    def _close(self, owner):
        if os.getpid() == owner:
            if self.process:
                self.stop()
            shutil.rmtree(self.folder, ignore_errors=True)


class Postgres(_Service):
    _CRASH = signal.SIGQUIT

    def __init__(self):
        initdb = program("initdb")
        super().__init__()
        (self.port,) = _ports(1)
        self.url = f"postgresql://tierfed:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        (self.folder / "password").write_text(PASSWORD)
        if not os.geteuid():  # PostgreSQL refuses to run as root.
            self._as = {"user": "nobody", "group": "nogroup", "extra_groups": []}
            shutil.chown(self.folder, "nobody")
        flags = "-D data -U tierfed --pwfile password -A md5 -E UTF8 --no-locale --no-sync"
        subprocess.run([initdb, *flags.split()], cwd=self.folder, check=True, capture_output=True, **self._as)
        self.start()

    def _command(self):
        settings = "listen_addresses=127.0.0.1 unix_socket_directories= fsync=off shared_buffers=16MB"
        return [program("postgres"), "-D", "data", "-p", self.port, *(f"--{one}" for one in settings.split())]

    def _ready(self):
        import psycopg

        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self.url):
            return True
        return False


class S3(_Service):
    _CRASH = signal.SIGKILL

    def __init__(self):
        program("weed")
        super().__init__()
        self._ports = _ports(8)
        self.endpoint = f"http://127.0.0.1:{self._ports[6]}"
        self.url = self.url_of("tierfed")
        user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
        identities = {"identities": [user | {"actions": ["Read", "Write", "List"]}]}
        (self.folder / "s3.json").write_text(json.dumps(identities))
        self.start()

    def stop(self):
        super().stop()
        for port in self._ports:
            for left in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                left.unlink()

    def url_of(self, path, secret=SECRET):
        return f"s3://{KEY}:{secret}@{path}?endpoint={self.endpoint}"

    def _command(self):
        # With its old election on disk, the master waits many seconds for peers that it never had.
        shutil.rmtree(self.folder / f"m{self._ports[0]}", ignore_errors=True)
        kinds = [
            f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        ]
        flags = (
            "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.raftHashicorp "
            "-master.electionTimeout=200ms -master.heartbeatInterval=100ms -master.volumeSizeLimitMB=512 "
            "-volume.max=100 -volume.minFreeSpace=0 -volume.preStopSeconds=0 -filer -filer.localSocket=filer.sock "
            "-s3 -s3.config=s3.json -s3.port.iceberg=0 -s3.iam=false -s3.localSocket=s3.sock"
        )
        ports = [f"-{kind}={port}" for kind, port in zip(kinds, self._ports, strict=True)]
        return [program("weed"), "server", f"-dir={self.folder}", *flags.split(), *ports]

    def _ready(self):
        from tierfed.deploy.net.errors import Unavailable
        from tierfed.deploy.storage.s3 import Bucket

        with contextlib.suppress(OSError, Unavailable):
            socket.create_connection(("127.0.0.1", self._ports[6]), 1).close()
            with contextlib.closing(HTTPConnection("127.0.0.1", self._ports[4], timeout=10)) as filer:
                filer.request("POST", "/buckets/tierfed/")  # A bucket is a folder there.
                filer.getresponse().read()
            blobs = Bucket(self.url, "probe").blobs("probe")
            return blobs.read(blobs.write("probe", b"ready")) == b"ready"
        return False


postgres, s3 = functools.cache(Postgres), functools.cache(S3)


def shared():
    """URLs of both. Federations never mix in them, so tests need nothing of their own."""
    return Stores(postgres().url, s3().url)


def environment(stores):
    """What gives a process these stores."""
    urls = {"TIERFED_DATABASE": stores.database, "TIERFED_BLOBS": stores.blobs}
    return {name: url for name, url in urls.items() if url} | {"AWS_EC2_METADATA_DISABLED": "true"}
