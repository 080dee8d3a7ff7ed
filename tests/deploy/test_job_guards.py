"""Bad messages about a job are refused, and the round goes on as if they had not been sent."""

import contextlib
import json
import struct
import sys

import numpy as np
import pytest
import torch
from deploy import accounts
from deploy.crew import Crew
from deploy.probes import eventually
from learn.test_plan_guards import LOSS, bundle, external, model, node, squarings
from reference import assert_same, fleet, mlp

import tierfed
from tierfed.core.data_options import ReadOptions
from tierfed.core.job import GIVEN, Job
from tierfed.core.policy import Policy
from tierfed.deploy.device.agent import Agent
from tierfed.deploy.device.holdings import OwnData
from tierfed.deploy.device.participant import Participant
from tierfed.deploy.jobs.blobs import Transfer
from tierfed.deploy.jobs.declaring import declare
from tierfed.deploy.jobs.operating import Jobs
from tierfed.deploy.jobs.station import Station
from tierfed.deploy.net import errors
from tierfed.deploy.net.client import Client
from tierfed.deploy.net.routes import PIECE
from tierfed.deploy.trust.keyring import Keyring
from tierfed.learn.sources import as_source
from tierfed.privacy import accounting
from tierfed.privacy.ledger import BudgetSpent, default_path
from tierfed.privacy.wire import Refused, digest
from tierfed.protocol.credentials import CLOUD, Credential, Role
from tierfed.protocol.field import messages
from tierfed.protocol.field.briefing import offered_job
from tierfed.protocol.field.messages import Order, Part, Poll, Reply, Report, Result, SignedOffer

DATA, LOCAL = fleet((40, 7, 23)), {"rounds": 2, "batch_size": 8, "lr": 0.1}


@pytest.fixture
def crew(tmp_path):
    with Crew(tmp_path) as crew:
        yield crew


@pytest.fixture
def meddle(monkeypatch):
    """Runs a function once for each of `devices`, when it has its first update ready but has not sent it."""
    outcomes, carry_out = [], Agent._carry_out

    def install(action, devices=("site1",)):
        def hooked(agent, work, data, participant, sender):
            outgoing = carry_out(agent, work, data, participant, sender)
            if (
                agent.member.name in devices
                and work.model
                and (work.ask.kind, work.ask.round) == ("round", 0)
            ):
                try:
                    outcomes.append(action(agent, work, b"".join(outgoing.transfer.parts), data))
                except BaseException as error:
                    outcomes.append(error)
            return outgoing

        monkeypatch.setattr(Agent, "_carry_out", hooked)

    yield install
    assert outcomes
    for outcome in filter(None, outcomes):
        raise outcome


def trains_as_usual(crew, data=DATA, net=None, **options):
    options = {"model": net or mlp(), **LOCAL, **options}
    found = crew.train(data[0], **options)
    assert [record["devices"] for record in found.history] == [len(data)] * 2
    assert_same(found.model, tierfed.train(data, executor="eager", **options).model, 1e-5)


def receipt(agent, work, data, **changes):
    reply = Reply(**{"step": work.ask.step, "turn": work.turn, "stage": work.stage} | changes)
    poll = Poll(standing=agent._standing(), reply=reply).framed(data)
    for _ in range(20 if reply.step <= work.ask.step else 1):
        if (found := Order.unframed(agent.member.request("POST", "/v1/work", poll))[0].receipt) != "again":
            break
    return found


@pytest.mark.parametrize("aggregation", ["plain", "masked", "paillier"])
def test_a_bad_upload_is_refused_and_the_good_one_still_counts(crew, meddle, aggregation):
    uploads, plain = {}, aggregation == "plain"

    def send_bad_ones(agent, work, good, _):
        uploads[agent.member.name] = good
        if agent.member.name != "site1":
            return
        bad = [good + bytes(8), good * 2, good[:-4], good[:5], b"", bytes(len(good))]
        if plain:
            bad += [good[:-4] + struct.pack("<f", value) for value in (np.nan, np.inf, 1e30)]
            bad += [struct.pack("<q", weight) + good[8:] for weight in (-1, 2**40)]
        else:
            bad += [eventually(lambda: uploads.get("site2")), good[:-1] + bytes([good[-1] ^ 1])]
        for data in bad:
            with pytest.raises(errors.Rejected):
                receipt(agent, work, data)
        assert receipt(agent, work, good, step=work.ask.step - 1) == "late"
        assert receipt(agent, work, good, turn=1) == receipt(agent, work, good, stage=9) == "late"
        assert receipt(agent, work, b"", blob_size=len(good)) == "resend"
        with pytest.raises(errors.TooLarge):
            Transfer([good * 200]).send(
                agent._request, f"/v1/work/{work.ask.job}/steps/{work.ask.step}/turns/0"
            )
        assert not list(crew.folder.rglob(f"up-{work.ask.step}-0-{agent.member.id}*"))
        stranger = crew.device()
        poll = Poll(standing=agent._standing(), reply=Reply(step=work.ask.step, turn=0, stage=work.stage))
        assert Order.unframed(stranger.request("POST", "/v1/work", poll.framed(good)))[0].receipt == "late"

    meddle(send_bad_ones, ("site1", "site2"))
    for pair in DATA:
        crew.join(pair, allow="plain,paillier")
    trains_as_usual(crew, aggregation=aggregation, **{"key_bits": 2048} if aggregation == "paillier" else {})


@pytest.mark.parametrize("options", [{}, {"aggregation": "paillier", "key_bits": 2048}], ids=str)
def test_a_device_never_answers_a_round_twice(crew, meddle, options):
    def ask_again(agent, work, good, data):
        sender, request = agent._taken[1], data[: work.request_size]
        restarted = type(sender)(sender.offer, sender.job, sender.member, sender.folder)
        assert restarted.answer(work, request, None) == [good]
        later = work.ask.model_copy(update={"step": work.ask.step + 1})
        with pytest.raises(Refused, match="round is over"):
            restarted.answer(work.model_copy(update={"ask": later, "stage": 0}), request, None)

    meddle(ask_again)
    for pair in DATA:
        crew.join(pair, allow="plain,paillier")
    trains_as_usual(crew, **options)


def test_blobs_and_results_are_open_only_to_their_owners(crew, meddle):
    north = crew.edge(name="north")
    edge = crew.enter_context(contextlib.closing(Client(crew.cloud.address, CLOUD, Keyring(north.folder))))

    def overreach(agent, work, *_):
        ask, me, other = work.ask, agent.member.id, crew.agents["site2"].member.id
        blobs, own = f"/v1/jobs/{ask.job}/blobs", f"sum-{ask.step}-{north.id}-7"
        private = ["secret-paillier", f"up-{ask.step}-0-{other}", f"sum-{ask.step}-0-0"]
        for name in (*private, "..", "%2e%2e%2fkey.pem", "model-..%2f..%2fkey.pem", "turn-%00"):
            for who, path in (
                (agent.member, f"/v1/work/{ask.job}/blobs"),
                (edge, blobs),
                (crew.operator, blobs),
            ):
                with pytest.raises(errors.Rejected):
                    who.request("GET", f"{path}/{name}")
        for name in (*private, "offer", ask.brief, f"sum-99-{north.id}-0"):
            for who in (edge, crew.operator, agent.member):
                with pytest.raises(errors.Rejected):
                    who.request("PUT", f"{blobs}/{name}?size=1", b"x")

        Transfer([np.full(ask.length, np.nan, np.float32).tobytes()]).send(edge.request, f"{blobs}/{own}")
        for reason, part in {
            "others' devices": Part(blob=own, devices=(other,), weight=1),
            "malformed": Part(blob=ask.model, devices=(me,), weight=1),
            "is malformed": Part(blob=own, devices=(me,), weight=1e300),
            "not finite": Part(blob=own, devices=(me,), weight=1),
        }.items():
            result = Result(job=ask.job, step=ask.step, parts=(part,))
            with pytest.raises(errors.Rejected, match=reason):
                edge.request("POST", "/v1/edges/reports", Report(position=(0, 0), devices=(), result=result))

    meddle(overreach)
    for pair, at in zip(DATA, (north.id, CLOUD, CLOUD), strict=True):
        crew.join(pair, edge=at, allow="plain")
    trains_as_usual(crew, aggregation="plain")
    paths = json.loads(edge.request("GET", "/openapi.json"))["paths"]
    assert {"/v1/jobs", "/v1/jobs/{job}", "/v1/edges/reports", "/v1/work"} <= paths.keys()
    assert "/v1/work/{job}/steps/{step}/turns/{turn}" in paths


def test_a_broken_upload_goes_on_from_its_last_piece(crew, monkeypatch):
    data, offsets, request = fleet([8], (1500,)), [], Agent._request

    def breaking(agent, method, path, body):
        if method == "PUT":
            offsets.append(int(path.partition("offset=")[2].partition("&")[0]))
            if len(offsets) == 2:
                raise errors.Unreachable("The line broke.")
        return request(agent, method, path, body)

    monkeypatch.setattr(Agent, "_request", breaking)
    crew.join(data[0], allow="plain")
    trains_as_usual(crew, data, torch.nn.Linear(1500, 800), aggregation="plain", lr=0.01)
    assert offsets == [0, PIECE, PIECE, 0, PIECE]


def test_an_idle_edge_s_old_news_does_not_end_a_device_s_job(crew):
    idle = crew.edge(name="idle")
    visitor, asking = crew.device(edge=idle.id), Poll(standing=messages.Standing(busy=True))
    visitor.request("POST", "/v1/work", asking.framed())
    station = idle.server.app._routes["POST", "/v1/work"][3].keep(Station)
    eventually(
        lambda: station.post.position[0] and all(task.done() for task in station.uplink._exchanges.values())
    )
    id = crew.federation.submit(DATA[0], model=mlp())
    asking = Poll(standing=messages.Standing(job=id, busy=True))
    assert Order.unframed(visitor.request("POST", "/v1/work", asking.framed()))[0].job == id


@pytest.fixture(scope="module")
def offered():
    """A job whose model has the shape of the hand-made plans."""
    pair, net = (torch.ones(4, 3), torch.arange(4) % 2), torch.nn.Linear(3, 1, bias=False)
    job = Job(engine="field", model=GIVEN, aggregation="plain", devices=1, rounds=1, lr=0.1)
    return pair, *declare(job, pair, None, net, None)[:2]


def signed(operator, offer, credential=None):
    text = offer.model_dump_json()
    signature = operator.sign(messages.OFFER_PURPOSE, text.encode())
    return SignedOffer(offer=text, credential=credential or operator.credential, signature=signature)


def test_the_cloud_stores_no_offer_that_is_forged_altered_or_unreadable(crew, offered):
    (_, offer, blobs), jobs = offered, Jobs(crew.operator)
    with pytest.raises(errors.Rejected, match="altered"):
        jobs.submit(offer, blobs | {offer.plan: bundle()})
    offer = offer.model_copy(update={"id": "a" * 16})
    for change in ({"schema_text": "{"}, {"job": "["}, {"job": offer.job + "\nbudget = 9\n"}, {"size": 4}):
        with pytest.raises(errors.Rejected):
            jobs.submit(offer.model_copy(update=change), blobs)
    for change in ({"signature": bytes(64)}, {"credential": crew.device().credential}):
        with pytest.raises(errors.Rejected):
            crew.operator.request("POST", "/v1/jobs", signed(crew.operator, offer).model_copy(update=change))
    assert not jobs.all()


@pytest.mark.parametrize("fault", ["signature", "altered plan", "file", "endless"])
def test_a_device_declines_what_it_cannot_trust(crew, offered, monkeypatch, tmp_path, fault):
    (pair, offer, blobs), fetch = offered, Agent._fetch
    if fault == "endless" and sys.platform != "linux":
        pytest.skip("the time limit is prompt only on Linux")
    reading = model(LOSS, node("Identity", ["secret"], ["gradient"]))
    reading.graph.initializer.append(external(tmp_path / "key"))
    if graph := {"file": reading, "endless": squarings(2000, 2000)}.get(fault):
        offer = offer.model_copy(update={"plan": digest(plan := bundle(graph)).hex()})
        blobs = blobs | {offer.plan: plan}
    forged = (
        signed(crew.operator, offer).model_copy(update={"signature": bytes(64)}).model_dump_json().encode()
    )
    swaps = {"signature": {"offer": forged}, "altered plan": {offer.plan: bundle()}}.get(fault, {})
    monkeypatch.setattr(
        Agent, "_fetch", lambda agent, name, *rest: swaps.get(name) or fetch(agent, name, *rest)
    )
    crew.join(pair, allow="plain", step_seconds=0.5)
    Jobs(crew.operator).submit(offer, blobs)
    crew.until(lambda job: job["declined"])
    reasons = {"file": "external data", "endless": "0.5 s", "altered plan": "not the one"}
    assert reasons.get(fault, fault) in crew.said["site1"][-1]
    assert not any("Round" in line for line in crew.said["site1"])


def test_a_job_outlasts_the_credential_that_signed_it(crew, offered):
    (pair, offer, blobs), me = offered, Credential.from_bytes(crew.operator.credential)
    root = Keyring(crew.cloud.folder).root_key()
    old = Credential.issue(root, me.id, Role.OPERATOR, me.name, me.raw_key, 0).to_bytes()
    for name, data in blobs.items():
        Transfer([data]).send(crew.operator.request, f"/v1/jobs/{offer.id}/blobs/{name}")
    crew.operator.request("POST", "/v1/jobs", signed(crew.operator, offer, old))
    crew.join(pair, allow="plain")
    assert crew.until(lambda job: job["state"] == "done" or job["declined"])["round"] == 1


def test_no_order_or_brief_gets_a_private_device_to_release_more_than_it_pays_for(offered, tmp_path):
    pair, offer, blobs = offered
    job = offered_job(offer).model_copy(update={"epsilon": 1.0, "delta": 1e-5, "privacy_unit": "device"})
    offer = offer.model_copy(update={"job": job.to_toml()})
    blobs = blobs | {"early": b"{}", "final": b'{"counts": [1e6], "devices": 1000}', "other": b"{}"}
    holdings, weights = OwnData(as_source(pair), ReadOptions()), np.zeros(3, np.float32)
    device = Participant(offer, 1, holdings, Policy(), tmp_path, blobs.__getitem__)

    def release(**asked):
        ask = messages.Ask(
            **{"job": offer.id, "step": 1, "kind": "round", "length": 3, "brief": "final"} | asked
        )
        seat = messages.Seat(device=1, edge=0, slot=0)
        work = messages.Work(ask=ask, turn=0, stage=0, seat=seat, model=None, request_size=0)
        return device.release(work, weights, 1000)[0]

    with contextlib.closing(device):
        for asked in (
            {"brief": "early"},
            {"kind": "census"},
            {"kind": "check"},
            {"brief": "other"},
            {"round": 1},
        ):
            with pytest.raises(Refused):
                release(**asked)
        assert not accounts.paid(default_path())
        released = []
        with pytest.raises(BudgetSpent):
            while True:
                released.append(release())
    (charges,) = accounts.paid(default_path()).values()
    assert sum(charge.count for charge in charges) == len(released) == 1
    assert accounting.epsilon(charges, 1e-5) <= 1
