"""Instances that share a store, each with a stale memory: one list of survivors, and each update once."""

import os
import threading
import time

import numpy as np
import pytest
import services
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from deploy.crew import Crew
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import fleet, mlp

from tierfed.core.job import Job
from tierfed.deploy.device.agent import Agent
from tierfed.deploy.jobs import edge_routes
from tierfed.deploy.jobs.presence import Attendance
from tierfed.deploy.jobs.roll import Roll
from tierfed.deploy.jobs.waking import Overtaken
from tierfed.deploy.jobs.workbench import Post, Workbench
from tierfed.deploy.storage.urls import Space, Stores
from tierfed.privacy import masks
from tierfed.privacy.masks.messages import Inbox, Peers, Quorum, Survivors
from tierfed.protocol.credentials import Credential, Role
from tierfed.protocol.field.edge_step import Event, first_record
from tierfed.protocol.field.messages import Ask, Offer, Presence, Report, Seat, Standing, Task

KEYS = {device: Ed25519PrivateKey.generate() for device in range(1, 6)}
CREDENTIALS = {
    device: Credential.issue(key, device, Role.DEVICE, "d", key.public_key().public_bytes_raw(), 0).to_bytes()
    for device, key in KEYS.items()
}
OFFER = Offer.model_construct(
    id="a" * 16,
    job=Job(engine="field").to_toml(),
    dtype="float32",
    **dict.fromkeys(Offer.model_fields.keys() - {"id", "job", "dtype"}),
)
ASK = Ask(job=OFFER.id, step=1, kind="census", length=5, brief="brief-0")
TASK = Task(ask=ASK, seats=tuple(Seat(device=device, edge=0, slot=device) for device in KEYS), patience=100)


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def stores(request, tmp_path_factory):
    """Three connections to one edge's tables."""
    url = (
        f"sqlite://{tmp_path_factory.mktemp('db')}" if request.param == "sqlite" else services.postgres().url
    )
    space = Space(os.urandom(32), 1)
    yield (opened := [Stores(url).store(space, [edge_routes.ROUTES]) for _ in range(3)])
    for store in opened:
        store.close()


def benches(stores):
    old = Workbench.read(stores[0])
    old.swap(
        Post((1, 2), OFFER.id, None, TASK, 0, first_record(0, OFFER, TASK, CREDENTIALS, 0), old.version + 1)
    )
    for bench in (found := [Workbench.read(store) for store in stores]):
        bench.set_up(0, OFFER)
    return found


def answer(devices, id, stage, request):
    if stage == masks.Stage.ADVERT:
        devices[id] = masks.Device.join(masks.Roster.from_bytes(request), id, KEYS[id], joined=set())
        return devices[id].advert
    if stage == masks.Stage.SHARES:
        return devices[id].share(Peers.from_bytes(request), {d: key.public_key() for d, key in KEYS.items()})
    if stage == masks.Stage.UPLOAD:
        return devices[id].upload(Inbox.from_bytes(request), np.eye(5)[id - 1], 1)
    if stage == masks.Stage.CONFIRM:
        return devices[id].confirm(Survivors.from_bytes(request))
    return devices[id].reveal(Quorum.from_bytes(request))


@settings(max_examples=15)
@given(random=st.randoms(use_true_random=True))
def test_whatever_the_order_the_sum_is_of_just_those_that_were_thanked(stores, random):
    """Instances act on what they last read. Any may end a stage that has enough, while a last answer races it."""
    instances, devices, answers, thanked, lists = benches(stores), {}, {}, [], set()
    while not all(bench.step.turn_over for bench in instances):
        bench = random.choice(instances)
        group, id = bench.step.group(0), random.choice(list(KEYS))
        if random.random() < 0.2:
            bench.catch_up_all()
        elif random.random() < 0.3 and len(group.answered) >= group.sum.needed:
            bench.append(group, bench.step.verdict(group, lambda _: 1e9, 1))
        elif id in group.awaited:
            stage, request = group.stage, bench.fed(group).sum.request(id)
            if stage == masks.Stage.CONFIRM:
                lists.add(Survivors.from_bytes(request).members)
            if (id, stage) not in answers:
                answers[id, stage] = answer(devices, id, stage, request).to_bytes()
            data = answers[id, stage]
            if bench.append(group, Event("answer", 1, id), group.sum.check(id, data), upload=data):
                thanked += [id] * (stage == masks.Stage.UPLOAD)
    assert lists == {tuple(sorted(thanked))}
    for bench in instances:
        bench.fed(bench.step.group(0))
        (part,) = bench.step.parts(lambda group, id, bench=bench: bench.upload(None, group, id))
        np.testing.assert_allclose(part.total, [id in thanked for id in KEYS], atol=1e-9)


def test_an_instance_that_was_frozen_through_a_turn_thanks_nobody_and_moves_nothing(stores):
    frozen, *_ = benches(stores)
    benches(stores)
    with pytest.raises(Overtaken):
        frozen.append(frozen.step.group(0), Event("unable", 1, 1))
    with pytest.raises(Overtaken):
        frozen.swap(Post())


def test_a_resting_edge_s_devices_stay_present_until_it_is_overdue(stores, monkeypatch):
    now, (first, second) = [time.time()], (Roll(store, Report) for store in stores[:2])
    monkeypatch.setattr(time, "time", lambda: now[0])
    ages = {1: (0, 0), 2: (100, 200), 3: (100, 0)}
    seen = [Presence(device=d, age=age, rest=rest, standing=Standing()) for d, (age, rest) in ages.items()]
    first.hear(7, Report(position=(1, 0), devices=seen), 600)
    for later, present in ((599, {1, 2}), (5, {1, 2}), (3, set())):
        now[0] += later
        assert Attendance(second, frozenset()).present.keys() == present


def test_devices_rest_between_rounds_that_are_an_interval_apart(tmp_path, monkeypatch):
    rests, poll, resting = [], Agent._poll, threading.Event()

    def noting(agent, *reply):
        order, data = poll(agent, *reply)
        if order.rest:
            rests.append(order.rest)
            resting.set()
        return order, data

    monkeypatch.setattr(Agent, "_poll", noting)
    with Crew(tmp_path) as crew:
        crew.join((pair := fleet([20])[0]), allow="plain")
        options = {"model": mlp(), "aggregation": "plain", "devices": 1, "lr": 0.1}
        start = time.time()
        assert len(crew.train(pair, rounds=3, interval=1, **options).history) == 3
        assert time.time() - start >= 2
        crew.federation.submit(pair, rounds=2, interval=3600, **options)
        job = crew.until(lambda job: resting.is_set())
    assert (job["state"], job["round"], "due at" in job["why"]) == ("waiting", 1, True)
    assert len(rests) == 1 and 700 < rests[0] <= 900
