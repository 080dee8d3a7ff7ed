"""The cloud and edges as functions, and as replicas: any instance takes any request."""

import base64
import json
import os
import subprocess
import sys
import time

import pytest

if sys.platform != "linux":
    pytest.skip("the platforms fork", allow_module_level=True)

import psutil
import services
import torch
from deploy import scenarios
from deploy.probes import eventually
from deploy.scaled import Functions, Replicas, fresh_against_always_on, trained
from programs import free_port, wait_for_port
from reference import assert_same, fleet

import tierfed
from tierfed.deploy.functions.instance import Reply
from tierfed.deploy.functions.platforms import answer_event
from tierfed.deploy.net import errors, proofs
from tierfed.deploy.net.client import Client
from tierfed.deploy.trust.keyring import Keyring
from tierfed.privacy.wire import Refused
from tierfed.protocol.credentials import CLOUD


def test_a_fresh_process_for_every_request_gives_the_always_on_model(tmp_path):
    assert fresh_against_always_on(tmp_path, separate_edge=False) > 50


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    with Functions(tmp_path_factory.mktemp("warm"), "aws", "warm", services.shared()) as site:
        yield site


def test_long_vectors_fit_lambda_and_a_device_is_passed_on_between_functions(warm):
    """The third device is alone at its edge, so the other sums it."""
    data, options = fleet((8, 8, 8), (1500,)), {"model": torch.nn.Linear(1500, 800), "rounds": 1, "lr": 0.01}
    warm.edge("north", "aws")
    found = trained(warm, data, ["north", "north", CLOUD], devices=3, quorum=1, **options)
    assert_same(found.model, tierfed.train(data, executor="eager", **options).model)


def test_a_reply_counts_only_if_the_dialled_member_signed_it_for_this_request(warm):
    keyring = Keyring(warm.folder / "operator")
    root, cloud = keyring.root.public_bytes_raw(), Keyring(warm.folder / "cloud")
    for recipient, keys in ((7, root), (CLOUD, os.urandom(32))):
        with pytest.raises(errors.WrongRoot):
            Client(warm.address, recipient, keys).request("GET", "/healthz")
    reply = [b"challenge", 200, "", b"body"]
    proof = proofs.prove(cloud, *reply)
    proofs.check(proof, root, CLOUD, time.time(), *reply)
    for place, other in enumerate([b"another", 403, "00 1", b"Body"]):
        with pytest.raises(Refused):
            proofs.check(proof, root, CLOUD, time.time(), *reply[:place], other, *reply[place + 1 :])
    with pytest.raises(Refused, match="expired"):
        proofs.check(proof, root, CLOUD, time.time() + 40 * 86400, *reply)


def test_an_edge_starts_without_pytorch_and_wrong_settings_are_named(warm):
    port = free_port()
    good = warm.environment(warm.enrolled_edge("south"), "web+https://127.0.0.1:9")
    good |= {"HOST": "127.0.0.1", "PORT": str(port)}
    command = [sys.executable, "-m", "tierfed.function"]
    wrong = services.postgres().url.replace(services.PASSWORD, "not-the-password")
    for change, named in (
        ({"TIERFED_ADDRESS": "https://a.example"}, "web+https"),
        ({"TIERFED_DATABASE": wrong}, "127.0.0.1"),
    ):
        done = subprocess.run(command, env=good | change, capture_output=True, text=True, timeout=120)
        assert done.returncode and named in done.stderr and "the-password" not in done.stderr, done.stderr
    with subprocess.Popen(command, env=good, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for_port(port, process)
            eventually(lambda: "south" in [edge["name"] for edge in warm.operator.overview()["edges"]])
            (worker,) = psutil.Process(process.pid).children()
            assert not any("torch" in part.path for part in worker.memory_maps())
        finally:
            process.terminate()
        assert "Unclosed" not in process.stderr.read()
    warm.operator.revoke("south")


@pytest.mark.parametrize("newer", [True, False])
def test_events_carry_cookies_both_ways_and_other_events_are_refused(newer):
    def serve(request):
        seen = [request.method, request.path, request.query, request.headers["cookie"], request.body.decode()]
        return Reply(200, [("set-cookie", "a=1"), ("set-cookie", "b=2")], json.dumps(seen).encode())

    event = {
        "body": "text",
        "requestContext": {"http": {"method": "PUT", "sourceIp": ""}, "identity": {"sourceIp": ""}},
    }
    if newer:
        event |= {
            "version": "2.0",
            "rawPath": "/live",
            "rawQueryString": "a=1&b=2",
            "cookies": ["x=1", "y=2"],
        }
    else:
        event |= {"httpMethod": "PUT", "path": "/live", "headers": {"cookie": "x=1; y=2"}}
        event["queryStringParameters"] = {"b": "2", "a": "1"}
    answer = answer_event(serve, event)
    assert json.loads(base64.b64decode(answer["body"])) == ["PUT", "/live", "a=1&b=2", "x=1; y=2", "text"]
    assert (answer["cookies"] if newer else answer["multiValueHeaders"]["set-cookie"]) == ["a=1", "b=2"]
    with pytest.raises(tierfed.InputError, match="not a request"):
        answer_event(serve, {"Records": []})


def test_replicas_count_every_update_once_through_kills_and_the_loss_of_the_database(tmp_path):
    with Replicas(tmp_path) as rig:
        for _ in range(3):
            rig.device("north")
        with scenarios.job(rig) as figures:
            rig.until(rig.reached)
            with rig.killing(1) as moments:
                rig.until(lambda: len(moments) >= 3 and rig.reached() > moments[0] + 1)
            with services.postgres().outage():
                rig.until(
                    lambda: any(rig.members[name].said("database") for name in [*rig.replicas, *rig.data])
                )
            scenarios.all_take_part(rig)
            scenarios.all_take_part(rig)
    assert figures["counted"] >= 12
