"""Servers that were frozen, or have lost their blobs, and what they leave in their stores."""

import asyncio
import shutil
import threading
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from deploy.crew import Crew
from deploy.test_instances import CREDENTIALS, OFFER, TASK, answer
from reference import fleet, mlp

from tierfed.deploy.device.agent import Agent
from tierfed.deploy.jobs import catalogue, station
from tierfed.deploy.jobs.operating import Jobs
from tierfed.deploy.jobs.presence import Attendance
from tierfed.deploy.jobs.roll import Heard
from tierfed.deploy.jobs.station import Station
from tierfed.deploy.jobs.workbench import Post
from tierfed.deploy.members.founding import init, registry_at
from tierfed.deploy.members.messages import Invitation
from tierfed.deploy.net import errors
from tierfed.deploy.trust.keyring import Keyring
from tierfed.deploy.trust.locking import locked, unlocked
from tierfed.privacy import masks
from tierfed.privacy.paillier import PrivateKey
from tierfed.privacy.wire import Refused
from tierfed.protocol.credentials import Application, Code, Credential, Role
from tierfed.protocol.field.edge_step import EdgeStep, Event, first_record
from tierfed.protocol.field.messages import Presence, Reply, Report, Result, Standing
from tierfed.protocol.field.patience import SILENCE

DATA = fleet((8, 8, 8))


@pytest.fixture
def crew(tmp_path):
    with Crew(tmp_path) as crew:
        yield crew


@pytest.fixture
def held(monkeypatch):
    """Devices stop before their first update: `held.reached` is set, and they wait for `held.go`."""
    held, carry_out = SimpleNamespace(reached=threading.Event(), go=threading.Event()), Agent._carry_out

    def holding(agent, work, *rest):
        if work.ask.kind == "round":
            held.reached.set()
            held.go.wait()
        return carry_out(agent, work, *rest)

    monkeypatch.setattr(Agent, "_carry_out", holding)
    yield held
    held.go.set()


def test_a_server_that_is_frozen_as_it_reads_the_roll_finds_nobody_silent(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "time", lambda: now[0])

    def roll(said):
        def everyone():
            found, now[0] = {1: Heard(now[0], 0, True, said)}, now[0] + 100
            return found, 0.0

        return SimpleNamespace(everyone=everyone)

    uplink, edge = SimpleNamespace(roll=roll(Standing())), SimpleNamespace(revoked=frozenset())
    assert Station._silences(SimpleNamespace(uplink=uplink, post=Post(), _edge=edge))(1) < SILENCE
    report = Report(position=(1, 0), devices=[Presence(device=5, age=0, standing=Standing())])
    assert Attendance(roll(report), frozenset()).present.keys() == {5}


def test_a_job_whose_blobs_are_lost_can_be_cancelled_and_the_next_one_runs(crew, held):
    crew.join(DATA[0], allow="plain")
    options, jobs = {"model": mlp(), "aggregation": "plain", "rounds": 1, "lr": 0.1}, Jobs(crew.operator, 0)
    lost = crew.federation.submit(DATA[0], devices=1, **options)
    assert held.reached.wait(120)
    crew.cloud.kill()
    for blobs in ("jobs", "work"):
        shutil.rmtree(crew.cloud.folder / blobs)
    crew.cloud.start()
    held.go.set()
    with pytest.raises(errors.LostBlobs, match=f"tierfed cancel {lost}"):
        Jobs(crew.operator, 1).all()
    jobs.cancel(lost)
    assert [record["devices"] for record in crew.train(DATA[0], **options).history] == [1]
    assert lost not in [job.id for job in jobs.all()]
    with pytest.raises(errors.NotFound, match="no job"):
        jobs.status("f" * 16)


def test_the_stores_alone_do_not_open_the_paillier_key_and_it_goes_with_the_job(crew, held):
    for pair in DATA:
        crew.join(pair, allow="plain,paillier")
    id = crew.federation.submit(DATA[0], model=mlp(), aggregation="paillier", key_bits=2048, devices=3)
    assert held.reached.wait(120)
    path, identity = crew.cloud.folder / "jobs" / id / "secret-paillier", Keyring(crew.cloud.folder).key
    key = unlocked(identity, id, stored := path.read_bytes())
    assert PrivateKey.from_bytes(key).public.n.bit_length() == 2048 and key[-64:] not in stored
    assert unlocked(identity, id, key) == key and locked(identity, id, key) != stored
    for other in ((crew.operator.keyring.key, id), (identity, "another job")):
        with pytest.raises(Refused):
            unlocked(*other, stored)
    assert sum("could open those updates" in notice for notice in crew.newest()["notices"]) == 1
    crew.federation.cancel(id)
    assert not path.exists()
    cloud = crew.cloud.server.app._routes["GET", "/v1/jobs"][3]
    for late in ("secret-paillier", "sum-3-0-1"):
        cloud.vault.blobs(id).write(late, b"from an instance that was frozen")
    cloud.vault.sweep(catalogue.leftovers(cloud.store), 0)
    assert {item.name.partition("-")[0] for item in cloud.vault.blobs(id).items()} >= {"offer", "brief"}
    assert not list(path.parent.glob("s[eu][cm]*"))


def test_no_count_of_bytes_that_devices_state_makes_a_result_that_cannot_be_sent():
    record = replace(first_record(0, OFFER, TASK, CREDENTIALS, 0), bytes_up=2**53 - 2**39)
    (step := EdgeStep(0, OFFER, TASK, record)).group(0).apply(Event("unable", 1, 1, 2**40), 100)
    assert Result(job=OFFER.id, step=1, parts=(), bytes_up=step.counted().bytes_up).bytes_up == 2**53 - 1


def test_a_long_upload_whose_stage_ends_while_it_is_checked_is_late_and_not_refused(monkeypatch):
    group = (step := EdgeStep(0, OFFER, TASK, first_record(0, OFFER, TASK, CREDENTIALS, 0))).group(0)

    def overtaken(*_):
        group.apply(Event("give up", 1), 100)
        raise Refused("The Upload message is too late.")

    monkeypatch.setattr(station, "checked", overtaken)
    edge = Station(SimpleNamespace(store=SimpleNamespace(alone=True), vault=None))
    edge.bench.post, edge.bench.step = Post(position=(1, 2)), step
    assert asyncio.run(edge.receipt(1, Reply(step=1, turn=0, stage=0, blob_size=9), b"", None)) == "late"


def test_a_member_that_a_restored_database_forgot_cannot_take_over_the_next_holder_of_its_id(tmp_path):
    init(tmp_path)
    with registry_at(tmp_path / "cloud") as (registry, _):
        (code,) = registry.invite(Invitation(), "https://127.0.0.1:9", "operator", 0)
        forgotten = partial(registry.certify, 2, Role.DEVICE, "old", bytes(32), 0)
        with pytest.raises(errors.Revoked):
            forgotten()
        raw = (key := Ed25519PrivateKey.generate()).public_key().public_bytes_raw()
        registry.redeem(Application(Code.parse(code).secret, raw).signed(key), 0)
        with pytest.raises(errors.Revoked):
            forgotten()
        assert Credential.from_bytes(registry.credentials([2], 0)[2]).raw_key == raw


def test_a_masked_sum_of_no_weight_gives_no_part(monkeypatch):
    upload = masks.Device.upload
    monkeypatch.setattr(
        masks.Device, "upload", lambda device, inbox, *_: upload(device, inbox, np.zeros(5), 0)
    )
    task = TASK.model_copy(update={"ask": TASK.ask.model_copy(update={"kind": "round"})})
    step, devices, sent = EdgeStep(0, OFFER, task, first_record(0, OFFER, task, CREDENTIALS, 0)), {}, {}
    found = step.group(0).sum
    for stage in range(found.stages):
        for id in CREDENTIALS:
            sent[stage, id] = data = answer(devices, id, stage, found.request(id)).to_bytes()
            found.record(found.check(id, data))
        found.advance()
    assert found.result(list(CREDENTIALS), lambda id: sent[found.upload_stage, id]) == []
