"""The Helm chart, installed in a real API server. What it stores is then run as a kubelet and a Service would."""

import base64
import contextlib
import json
import re
import secrets
import ssl
import subprocess
import sys
import threading
import tomllib
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path

import pytest
import services
from click.testing import CliRunner
from deploy.probes import eventually
from kube import ControlPlane
from programs import free_port, wait_for_port
from reference import assert_same, fleet, mlp

import tierfed
from tierfed.cli import federation as commands
from tierfed.core.data_options import ReadOptions
from tierfed.core.policy import Policy
from tierfed.deploy.device.agent import Agent
from tierfed.deploy.device.holdings import OwnData
from tierfed.deploy.members.membership import Membership
from tierfed.deploy.members.operator import Operator
from tierfed.learn.sources import as_source

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/tierfed"
CLOUD = {"address": "https://fl.example.org:8443", "keysSecret": "cloud-keys", "image": "tierfed:test"}
# Knative is not installed. This lets its Service in, and the pod inside is checked as a pod.
KNATIVE = {
    "metadata": {"name": "services.serving.knative.dev"},
    "spec": {
        "group": "serving.knative.dev",
        "scope": "Namespaced",
        "names": {"plural": "services", "kind": "Service"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
                },
            }
        ],
    },
}


class Cluster(ControlPlane):
    def get(self, group, kind, name=""):
        status, found = self.request("GET", f"/{group}/namespaces/fl/{kind}/{name}".rstrip("/"))
        assert status == 200, found
        return found

    def create(self, path, body):
        status, reply = self.request("POST", path, body)
        assert status == 201, reply

    def secret(self, name, **entries):
        self.create("/api/v1/namespaces/fl/secrets", {"metadata": {"name": name}, "stringData": entries})

    def helm(self, action, values, *more, check=True):
        arguments = [*action.split(), "fl", CHART, "--namespace=fl", "--values=-", *more]
        return self.run("helm", *arguments, text=json.dumps(values), check=check)

    def _entries(self, secret):
        return {
            key: base64.b64decode(data).decode()
            for key, data in self.get("api/v1", "secrets", secret)["data"].items()
        }

    def pod(self, template, **platform):
        """Admit a pod, and run its container's command. It gets a loopback address, and its mounts a folder."""
        name, address = secrets.token_hex(4), f"127.{secrets.randbelow(250) + 1}.{secrets.randbelow(250)}.2"
        spec = {key: value for key, value in template["spec"].items() if key != "timeoutSeconds"}
        self.create(
            "/api/v1/namespaces/fl/pods?fieldValidation=Strict", {"metadata": {"name": name}, "spec": spec}
        )
        (container,), root = spec["containers"], self.folder / name
        for mount in container["volumeMounts"]:
            (folder := Path(f"{root}{mount['mountPath']}")).mkdir(parents=True)
            volume = next(one for one in spec["volumes"] if one["name"] == mount["name"])
            for key, text in (
                self._entries(volume["secret"]["secretName"]).items() if "secret" in volume else ()
            ):
                (folder / key).write_text(text)
        env = {"PATH": str(Path(sys.executable).parent), "TMPDIR": f"{root}/tmp", "HOST": address, **platform}
        for source in container["envFrom"]:
            env |= self._entries(source["secretRef"]["name"])
        for one in container["env"]:
            value = one.get("value") or {"status.podIP": address}[one["valueFrom"]["fieldRef"]["fieldPath"]]
            env[one["name"]] = f"{root}{value}" if value.startswith("/") else value
        words = [*container["command"], *container.get("args", ())]
        command = [re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], word) for word in words]
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(command, env=env, cwd=root, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)
        process.where, process.root = (address, container["ports"][0]["containerPort"]), root
        return process

    def probe(self, pod, path, scheme):
        assert pod.poll() is None, pod.root.with_suffix(".log").read_text()
        unchecked = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # As the kubelet's.
        unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE
        link = (
            HTTPSConnection(*pod.where, context=unchecked)
            if scheme == "HTTPS"
            else HTTPConnection(*pod.where)
        )
        with contextlib.closing(link), contextlib.suppress(OSError, HTTPException):
            link.request("GET", path)
            return link.getresponse().status == 200
        return False

    def roll_out(self, name):
        """Start a Deployment's pods, wait for their probes, and balance its Service's port over them."""
        deployment, service = (
            self.get("apis/apps/v1", "deployments", name),
            self.get("api/v1", "services", name),
        )
        template, (port,) = deployment["spec"]["template"], service["spec"]["ports"]
        (container,) = template["spec"]["containers"]
        assert service["spec"]["selector"].items() <= template["metadata"]["labels"].items()
        pods = [self.pod(template) for _ in range(deployment["spec"]["replicas"])]
        for pod in pods:
            for kind in ("startup", "readiness", "liveness"):
                asked = container[f"{kind}Probe"]["httpGet"]
                assert asked["port"] == port["targetPort"] == container["ports"][0]["name"]
                eventually(lambda: self.probe(pod, asked["path"], asked["scheme"]))  # noqa: B023
        lines = [
            f"listen service\nbind 127.0.0.1:{port['port']}\nmode tcp\nbalance roundrobin\noption redispatch 1",
            "retries 3\nmaxconn 200\ntimeout connect 5s\ntimeout client 2m\ntimeout server 2m",
            *("server pod{} {}:{}".format(number, *pod.where) for number, pod in enumerate(pods)),
        ]
        (self.folder / f"{name}.cfg").write_text("global\nmaxconn 200\n" + "\n".join(lines) + "\n")
        wait_for_port(port["port"], self.start("haproxy", "-f", f"{name}.cfg"))
        return pods


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        strict = {"pod-security.kubernetes.io/enforce": "restricted"}
        cluster.create("/api/v1/namespaces", {"metadata": {"name": "fl", "labels": strict}})
        cluster.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", KNATIVE)
        yield cluster


def test_the_chart_installs_and_its_pods_train_a_model_though_replicas_die(cluster, tmp_path):
    def command(name, *arguments):
        env = services.environment(services.shared()) | {"TIERFED_FEDERATION": str(folder)}
        return CliRunner().invoke(name, arguments, env=env, catch_exceptions=False).stdout.strip()

    folder, data = tmp_path / "federation", fleet()
    values = {"cloud": CLOUD | {"address": f"https://127.0.0.1:{free_port()}"}}
    command(commands.init, str(folder), "--address", values["cloud"]["address"])
    cluster.secret("tierfed-stores", **services.environment(services.shared()))
    cluster.secret("cloud-keys", keys=command(commands.keys))
    cluster.helm("install", values)
    pods = cluster.roll_out("fl-cloud")

    values["edges"] = {
        "north": {"address": f"https://127.0.0.1:{free_port()}", "position": "-33.9,18.4"},
        "idle": {"address": f"web+https://localhost:{free_port()}", "position": "10,10", "knative": True},
        "web": {
            "address": f"web+https://localhost:{free_port()}",
            "replicas": 1,
            "ingress": {"enabled": True},
        },
    }
    for name, edge in values["edges"].items():
        edge["keysSecret"] = f"{name}-keys"
        cluster.secret(
            f"{name}-keys", keys=command(commands.keys, command(commands.invite, "--edge", "--name", name))
        )
    cluster.helm("upgrade", values)
    pods += cluster.roll_out("fl-edge-north")

    with contextlib.ExitStack() as stack:
        operator, federation = stack.enter_context(Operator(folder)), tierfed.Federation(folder)
        for number, (code, pair) in enumerate(zip(operator.invite(count=3), data, strict=True)):
            member = stack.enter_context(Membership(tmp_path / str(number), code))
            assert member.join().edge.position == (-33.9, 18.4)
            agent = Agent(member, OwnData(as_source(pair), ReadOptions()), Policy(), print)
            threading.Thread(target=agent.run, daemon=True).start()
            stack.callback(agent.stop)
        options = {"model": mlp(), "rounds": 3, "batch_size": 8, "lr": 0.1}
        federation.submit(data[0], devices=3, **options)
        eventually(lambda: federation.status()["jobs"][0]["round"])
        for pod in pods[::2]:
            pod.kill()
        eventually(lambda: federation.status()["jobs"][0]["state"] == "done")
        assert_same(
            federation.fetch(model=mlp()).model, tierfed.train(data, executor="eager", **options).model, 1e-5
        )

    revision = cluster.get("apis/serving.knative.dev/v1", "services", "fl-edge-idle")["spec"]["template"]
    pods += [cluster.pod(revision, PORT="8080"), *cluster.roll_out("fl-edge-web")]
    eventually(lambda: cluster.probe(pods[-2], "/readyz", "HTTP"))
    with Operator(folder) as operator:
        eventually(lambda: len(operator.overview()["edges"]) == 4)
        told = {edge["name"]: (edge["address"], edge["position"]) for edge in operator.overview()["edges"]}
    assert told["idle"] == (values["edges"]["idle"]["address"], [10, 10])
    (rule,) = cluster.get("apis/networking.k8s.io/v1", "ingresses", "fl-edge-web")["spec"]["rules"]
    assert rule["http"]["paths"][0]["backend"]["service"] == {"name": "fl-edge-web", "port": {"name": "http"}}

    for pod in pods:
        assert [path.name for path in pod.root.rglob("*") if path.is_file()] == ["keys"]
        log = pod.root.with_suffix(".log").read_text()
        assert not any(text in log for text in ("Traceback", "keys1_", services.PASSWORD, services.SECRET)), (
            log
        )
    cluster.run("helm", "uninstall", "fl", "--namespace=fl")
    assert not cluster.get("apis/apps/v1", "deployments")["items"]


@pytest.mark.parametrize(
    "values, why",
    [
        ({}, "cloud.address is required"),
        ({"cloud": CLOUD | {"image": ""}}, "cloud.image is required"),
        ({"cloud": CLOUD | {"address": "http://fl.example.org"}}, "address"),
        ({"cloud": CLOUD | {"replica": 3}}, "replica"),
        ({"cloud": CLOUD | {"knative": True}}, "must begin with web+https://"),
        (
            {"cloud": CLOUD, "edges": {"north": {"address": "https://n:1"}}},
            "edges.north.keysSecret is required",
        ),
        ({"cloud": CLOUD, "edges": {"North": CLOUD}}, "North"),
    ],
)
def test_wrong_values_are_refused_by_name(cluster, values, why):
    assert why in cluster.helm("template", values, check=False).stderr


def test_the_dockerfile_names_files_and_extras_that_exist():
    text, allowed = (ROOT / "Dockerfile").read_text(), (ROOT / ".dockerignore").read_text().split("\n")
    copied = [name for line in re.findall(r"^COPY (?!--)(.*) \S+$", text, re.M) for name in line.split()]
    assert copied and all((ROOT / name).exists() and f"!{name}" in allowed for name in copied)
    installed = re.findall(r'"(\.\S*)\[(.*)\]"', text)
    assert len(installed) == 2
    for project, extras in installed:
        offered = tomllib.loads((ROOT / project / "pyproject.toml").read_text())["project"]
        assert set(extras.split(",")) <= offered["optional-dependencies"].keys()
