"""Collectors against a real broker and a real OPC UA server."""

import itertools
import json
import logging
import signal
import subprocess

import pytest
from asyncua import ua
from collect.plant_kit import (
    PASSWORD,
    START,
    Broker,
    Plc,
    certificate,
    collecting,
    collector_process,
    counts,
    publish,
    query,
    until,
)
from programs import free_port, program, wait_for_port

import tierfed
from tierfed.api.collecting import collect
from tierfed.data.collect.intake import Intake
from tierfed.data.collect.mqtt import paho
from tierfed.data.collect.table import collected


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    (folder / "password").write_text(PASSWORD + "\n")
    return {name: certificate(folder, name) for name in ("server", "client")} | {
        "password": folder / "password"
    }


@pytest.fixture(scope="module")
def broker(tmp_path_factory, keys):
    """Besides its open port, it has one that asks for TLS, a certificate and a password."""
    folder, port = tmp_path_factory.mktemp("broker"), free_port()
    (folder / "users").write_text(f"ada:{PASSWORD}\n")
    subprocess.run([program("mosquitto_passwd"), "-U", folder / "users"], check=True)
    lines = [f"listener {port} 127.0.0.1", f"password_file {folder / 'users'}", "require_certificate true"]
    lines += [f"cafile {keys['client'][0]}", f"certfile {keys['server'][0]}", f"keyfile {keys['server'][1]}"]
    with Broker(folder, *lines) as broker:
        wait_for_port(port, broker.process)
        broker.secured = {
            "mqtt": f"mqtts://127.0.0.1:{port}",
            "mqtt_ca": keys["server"][0],
            "mqtt_cert": keys["client"][0],
            "mqtt_key": keys["client"][1],
            "mqtt_user": "ada",
            "mqtt_password_file": keys["password"],
        }
        yield broker


@pytest.fixture(scope="module")
def plc(keys):
    with Plc(keys["server"]) as plc:
        plc.options = {"opcua": plc.url, "opcua_server_cert": keys["server"][0], "opcua_interval": 0.01}
        plc.options |= {"opcua_user": "ada", "opcua_password_file": keys["password"]}
        plc.options["nodes"] = {"heat": "ns=2;s=heat", "speed": "nsu=urn:press;s=speed"}
        yield plc


@pytest.fixture
def store(tmp_path):
    return tmp_path / "readings.db"


def values(store, name):
    text = f"SELECT value FROM readings JOIN channels ON id = channel WHERE name = '{name}' ORDER BY time"
    return [value for (value,) in query(store, text)]


@pytest.mark.parametrize("version", ["5", "3.1.1"])
def test_over_tls_odd_messages_are_counted_and_collection_goes_on(broker, store, version):
    options, client = broker.secured | {"mqtt_version": version, "label": "failed"}, broker.client()
    publish(client, "odd/press/kept", "5", retain=True)
    with collecting(store=store, topics="odd/{machine}/{column}", **options) as said:
        timed = [{"time": START + second, "value": second} for second in (0, 100, 100, 99, 1)]
        publish(
            client,
            "odd/press/heat",
            "{",
            *timed,
            b"\xff",
            {"time": START, "until": START + 1, "failed": True},
        )
        until(lambda: counts(store).get("labels"))
    assert counts(store) == {
        "stored": 4,
        "labels": 1,
        "repeated": 2,
        "out_of_order": 2,
        "late": 1,
        "malformed": 2,
    }
    assert "over TLS" in said[0] and "not valid JSON" in said[1] and PASSWORD not in str(said)
    rows = collected(store).frame.select("machine", "heat", "failed").rows()
    assert rows == [("press", 0, "1"), ("press", 1, "1"), ("press", 99, None), ("press", 100, None)]


def test_a_wrong_password_or_certificate_is_refused(broker, store, keys, monkeypatch):
    monkeypatch.setenv("TIERFED_MQTT_PASSWORD", "wrong horse")
    for change, message in [
        ({"mqtt_password_file": None}, "Check mqtt_user"),
        ({"mqtt_ca": keys["client"][0]}, "not trusted"),
        ({"mqtt_ca": None}, "not trusted"),
        ({"mqtt_key": keys["server"][1]}, "Cannot use"),
    ]:
        with pytest.raises(tierfed.InputError, match=message) as refusal:
            collect(store=store, topics="a", seconds=60, **broker.secured | change)
        assert "horse" not in str(refusal.value)


def test_tls_never_falls_back_to_a_plain_port(broker, store):
    with collecting(0, store=store, topics="a", mqtt=broker.url.replace("mqtt:", "mqtts:")) as said:
        until(lambda: said)
    assert all(text.startswith("Warning") for text in said) and "TLS" in said[0]


@pytest.mark.parametrize("version", ["5", "3.1.1"])
def test_a_lost_acknowledgement_doubles_nothing_and_a_failed_commit_loses_nothing(broker, store, version):
    options, client = (
        {"store": store, "topics": "ack/#", "mqtt": broker.url, "mqtt_version": version},
        broker.client(),
    )
    with pytest.MonkeyPatch.context() as patch, collecting(**options):
        patch.setattr(paho.Client, "ack", lambda *_: None)
        publish(client, "ack/bare", "7", "7", "8")
        publish(client, "ack/timed", {"time": START, "value": 1})
        until(lambda: counts(store).get("stored") == 4)

    def full(*_):
        raise tierfed.TierfedError("the disk is full")

    with collecting(**options) as said:
        until(lambda: counts(store).get("repeated") == 4)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Intake, "_size", full)
            publish(client, "ack/bare", "8")
            publish(client, "ack/new", "9")
            until(lambda: "the disk is full" in str(said))
        until(lambda: values(store, "new"))
    assert [values(store, name) for name in ("bare", "timed", "new")] == [[7, 7, 8, 8], [1], [9]]


def test_kills_of_the_collector_lose_and_double_nothing(broker, store):
    client, arguments, sent = (
        broker.client(),
        ["--store", store, "--mqtt", broker.url, "--topics", "kill/#"],
        0,
    )
    for _ in range(3):
        with collector_process(*arguments):
            for number in range(sent, sent := sent + 1500):
                timed = json.dumps({"time": START + number, "value": number})
                client.publish("kill/timed", timed, qos=1)
                client.publish("kill/bare", str(number), qos=1)
            until(lambda: counts(store).get("stored", 0) > 2 * sent - 2500)
    with collector_process(*arguments) as process:
        publish(client, "kill/end", "1")
        until(lambda: values(store, "end"))
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
    assert values(store, "timed") == values(store, "bare") == list(range(sent))


def test_a_killed_broker_that_sends_old_messages_again_doubles_nothing(store, tmp_path):
    with Broker(tmp_path, "persistence true", f"persistence_location {tmp_path}/") as broker:
        options = {"store": store, "topics": "b/#", "mqtt": broker.url}
        with collecting(**options):
            client = broker.client()
        publish(client, "b/timed", *({"time": START + number, "value": number} for number in range(50)))
        publish(client, "b/bare", *range(50))
        broker.process.send_signal(signal.SIGUSR1)  # It saves its queue, and never learns what is then taken.
        until((tmp_path / "mosquitto.db").exists)
        with collecting(**options):
            until(lambda: counts(store).get("stored") == 100)
            broker.kill()
            broker.start()
            until(lambda: counts(store).get("repeated") == 100)
            publish(broker.client(), "b/bare", 50)
            until(lambda: counts(store)["stored"] == 101)
    assert (values(store, "timed"), values(store, "bare")) == (list(range(50)), list(range(51)))


def test_opcua_is_encrypted_catches_up_from_history_and_repeats_steady_values(plc, store, caplog):
    caplog.set_level(logging.DEBUG)
    with collecting(store=store, hold=3, **plc.options) as said:
        for heat in range(1, 6):
            plc.write("heat", heat)
        until(lambda: 5 in values(store, "heat") and len(values(store, "speed")) > 1)
        plc.write("speed", 9, ua.StatusCodes.BadSensorFailure)
        until(lambda: counts(store).get("malformed"))
    for heat in range(6, 10):
        plc.write("heat", heat)
    with collecting(store=store, **plc.options):
        plc.write("heat", 10)
        until(lambda: 10 in values(store, "heat"))
    assert [heat for heat, _ in itertools.groupby(values(store, "heat"))] == list(range(11))
    assert set(values(store, "speed")) == {0}
    assert "signed and encrypted" in said[0] and "BadSensorFailure" in said[1]
    assert PASSWORD not in caplog.text + str(said)
    assert store.with_name("readings.db.opcua-key.pem").stat().st_mode & 0o77 == 0


def test_opcua_refuses_what_does_not_fit(plc, store, keys):
    own = {"opcua_cert": keys["client"][0], "opcua_key": keys["client"][1]}
    for change, message in [
        (own | {"opcua_user": "bob"}, "Check opcua_user"),
        (own | {"nodes": "heat=ns=2;s=absent"}, "BadNodeIdUnknown"),
        (own | {"nodes": "ns=2;s=heat"}, "like heat="),
        (own | {"opcua_server_cert": keys["password"]}, "Cannot use"),
    ]:
        with pytest.raises(tierfed.InputError, match=message):
            collect(store=store, seconds=60, **plc.options | change)


def test_opcua_trusts_only_the_given_certificate(plc, store, keys, monkeypatch):
    monkeypatch.setattr(
        "tierfed.data.collect.opcua._TIMEOUT", 2
    )  # This server answers such a client with silence.
    other = {"opcua_server_cert": keys["client"][0]}
    with collecting(0, store=store, **plc.options | other) as said:
        until(lambda: said)
    assert "opcua_server_cert" in said[0] and not counts(store)


def test_opcua_goes_on_after_its_server_restarts(store):
    with (
        Plc() as plc,
        collecting(store=store, opcua=plc.url, nodes="speed=ns=2;s=speed", unencrypted="opcua") as said,
    ):
        plc.do(plc.server.stop())
        until(lambda: "Trying again" in str(said))
        plc.do(plc.server.start())
        plc.write("speed", 3)
        until(lambda: 3 in values(store, "speed"))
    assert "without encryption" in said[0]
