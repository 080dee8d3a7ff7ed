"""A real Kubernetes control plane on loopback: etcd and kube-apiserver, with no nodes and no controllers.

with ControlPlane(folder) as plane:
    plane.kubectl("get", "pods")
"""

import contextlib
import json
import os
import secrets
import ssl
import subprocess
import time
from http.client import HTTPException, HTTPSConnection

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from programs import free_port, program


class ControlPlane(contextlib.ExitStack):
    """`kubeconfig` is a file that gives every right. `start` runs another program until the block ends."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.kubeconfig = folder, folder / "kubeconfig"
        self.port, self._token, self._started = free_port(), secrets.token_hex(16), {}
        self._certificate = folder / "certificates" / "apiserver.crt"
        # Nothing of the user's own, such as their cluster or their proxy, is to be seen.
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "KUBECONFIG": str(self.kubeconfig),
        }

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._start_servers()
        except BaseException:
            self.close()
            raise
        return self

    def start(self, name, *arguments):
        command = [program(name), *map(str, arguments)]
        with (self.folder / f"{name}.log").open("ab") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder, env=self.environment)
        self._started[name] = process
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def _start_servers(self):
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self.start(
            "etcd",
            *f"--data-dir=etcd --unsafe-no-fsync --log-level=warn --initial-cluster=default={peers}".split(),
            *f"--listen-client-urls={clients} --advertise-client-urls={clients}".split(),
            *f"--listen-peer-urls={peers} --initial-advertise-peer-urls={peers}".split(),
        )
        (self.folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        (self.folder / "accounts.pem").write_bytes(
            ec.generate_private_key(ec.SECP256R1()).private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.TraditionalOpenSSL,
                serialization.NoEncryption(),
            )
        )
        self.start(
            "kube-apiserver",
            *f"--etcd-servers={clients} --secure-port={self.port} --cert-dir=certificates".split(),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *("--token-auth-file=tokens.csv", "--authorization-mode=RBAC"),
            *("--service-account-key-file=accounts.pem", "--service-account-signing-key-file=accounts.pem"),
            *("--service-account-issuer=https://127.0.0.1", "--service-cluster-ip-range=10.96.0.0/24"),
            # These wait for controllers, which do not run here.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            *("--enable-priority-and-fairness=false", "--profiling=false"),
        )
        cluster = {
            "server": f"https://127.0.0.1:{self.port}",
            "certificate-authority": str(self._certificate),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(mode=0o600)
        self.kubeconfig.write_text(json.dumps(config))
        until = time.monotonic() + 300
        while not self._ready():
            for name, process in self._started.items():
                going = process.poll() is None and time.monotonic() < until
                assert going, (self.folder / f"{name}.log").read_text()[-2000:]
            time.sleep(0.2)

    def _ready(self):
        with contextlib.suppress(OSError, HTTPException):
            return all(
                self.request("GET", path)[0] == 200 for path in ("/readyz", "/api/v1/namespaces/default")
            )
        return False

    def request(self, method, path, body=None, content_type="application/json"):
        """The status and the reply, parsed if it is JSON. Far cheaper than `kubectl`."""
        trust = ssl.create_default_context(cafile=self._certificate)
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": content_type}
        with contextlib.closing(HTTPSConnection("127.0.0.1", self.port, timeout=60, context=trust)) as link:
            link.request(method, path, None if body is None else json.dumps(body), headers)
            data = (reply := link.getresponse()).read()
        return reply.status, json.loads(data) if "json" in reply.getheader("Content-Type", "") else data

    def run(self, name, *arguments, text=None, check=True):
        command = [program(name), *map(str, arguments)]
        done = subprocess.run(command, input=text, capture_output=True, text=True, env=self.environment)
        assert not (check and done.returncode), done.stderr
        return done

    def kubectl(self, *arguments, text=None):
        return self.run("kubectl", *arguments, text=text).stdout
