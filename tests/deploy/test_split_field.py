"""Split jobs over real TLS: they give what one process gives, through moves and crashes, within each policy."""

import contextlib
import itertools
import threading

import numpy as np
import polars as pl
import psutil
import pytest
import torch
from deploy.crew import Crew
from reference import assert_same, fleet
from torch import nn

import tierfed
from tierfed.core.cuts import Means
from tierfed.deploy.net import errors
from tierfed.deploy.split import joining, leases, tether
from tierfed.deploy.split.wire import Batch
from tierfed.privacy.fixed_point import OutOfRange

DATA, LOCAL = fleet((41, 9, 23, 16)), {"rounds": 2, "batch_size": 8, "lr": 0.1}
ALL = "plain,activations,labels"


def net(inputs=5, outputs=3):
    torch.manual_seed(0)
    front = nn.Linear(inputs, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2)
    return nn.Sequential(*front, nn.Linear(8, 60), nn.Tanh(), nn.Dropout(0.1), nn.Linear(60, outputs))


@pytest.fixture
def crew(tmp_path):
    with Crew(tmp_path) as crew:
        yield crew


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    """Four devices at one edge, with another edge to move to."""
    with Crew(tmp_path_factory.mktemp("split")) as crew:
        crew.north, crew.south = (crew.edge(name=name) for name in ("north", "south"))
        for pair in DATA:
            crew.join(pair, edge=crew.north.id, allow=ALL)
        yield crew


@pytest.fixture
def spy(monkeypatch):
    """Notes each turn of training that a device opens, and runs `spy.before[device, batch]` once."""

    class Spy:
        before, opened, paths = {}, [], []

    request = tether.Line.request

    def watched(line, method, path, body, **more):
        name = line.member.name
        Spy.paths.append((name, path, body))
        if path.startswith("leases") and b"recipe" in body:
            Spy.opened.append(name)
        if path.startswith("batches") and (
            action := Spy.before.pop((name, Batch.unframed(body)[0].number), None)
        ):
            action(line, body)
        return request(line, method, path, body, **more)

    monkeypatch.setattr(tether.Line, "request", watched)
    return Spy


def test_devices_in_turn_train_the_model_that_one_process_does(four):
    options = {"model": net(), **LOCAL, "method": "split", "cut": "3", "edge_rounds": 2, "decorrelation": 0.1}
    found = four.train(DATA[0], **options)
    assert_same(found.model, tierfed.train(DATA, **options).model, 1e-4)
    assert found.summary["aggregation"] == "plain"
    assert found.summary["split"]["devices_by_cut"] == {"3": 4}
    assert "activations and label IN THE CLEAR" in next(t for t in four.said["site1"][::-1] if "Taking" in t)


def test_a_move_takes_the_half_along_with_batches_in_flight_and_labels_stay(four, spy):
    options = {"model": net(), **LOCAL, "method": "u-split", "cut": "1", "in_flight": 3, "local_epochs": 2}
    options |= {"optimizer": "adam", "lr": 0.01, "weight_decay": 0.1}
    spy.before["site1", 5] = lambda line, _: line.member.move(None, edge=four.south.id)
    spy.before["site1", 17] = lambda line, _: line.member.move(None, edge=four.north.id)
    spy.before["site3", 4] = lambda line, _: line.member.move(None, edge=four.south.id)
    found, expected = four.train(DATA[0], **options), tierfed.train(DATA, **options)
    four.agents["site3"].member.move(None, edge=four.north.id)
    assert not spy.before and len(spy.opened) == 8, "No turn was done twice."
    assert_same(found.model, expected.model, 1e-4)
    assert [r["loss"] for r in found.history] == pytest.approx(
        [r["loss"] for r in expected.history], abs=1e-4
    )
    batches = [Batch.unframed(body) for _, path, body in spy.paths if path.startswith("batches")]
    assert {len(data) // (4 * batch.rows) for batch, data in batches if data} == {8, 60}
    assert all(len(data) % (4 * batch.rows) == 0 for batch, data in batches)


def test_a_crashed_edge_or_process_costs_the_turn_and_a_bad_batch_harms_nobody(four, spy):
    options = {"model": net(), **LOCAL, "method": "splitfed", "cut": "3", "momentum": 0.9, "compress": "int8"}
    refused = []

    def misbehave(line, body):
        batch, data = Batch.unframed(body)
        for wrong, values in [
            ({"rows": 9}, data),
            ({}, data[:-1]),
            ({"number": 1000}, data),
            ({"task": "backward"}, data),
        ]:
            with pytest.raises(tierfed.InputError, match="The edge refused") as refusal:
                line.ask(f"batches/{batch.step}", batch.model_copy(update=wrong).framed(values))
            refused.append(refusal)
        for method, path in [
            ("POST", f"parcels/{batch.step}/0/{batch.attempt}"),
            ("PUT", f"halves/{batch.step}/0"),
        ]:
            with pytest.raises(errors.Forbidden):
                line.request(method, path, None)

    def crash(*_):
        four.north.kill()
        four.north.start()

    def end_processes(*_):
        for keeper in kept:
            for engine in itertools.chain(*keeper.engines._running.values()):
                engine.plan.close()

    kept, start = [], leases.Leases.__init__
    spy.before |= {("site1", 1): misbehave, ("site1", 2): crash, ("site1", 4): end_processes}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(leases.Leases, "__init__", lambda self, edge: start(self, edge) or kept.append(self))
        found = four.train(DATA[0], **options)
    assert len(refused) == 4 and spy.opened.count("site1") == 4
    assert [record["devices"] for record in found.history] == [4, 4]
    assert_same(found.model, tierfed.train(DATA, **options).model, 2e-3)
    assert not list(four.base.rglob("half-*"))


def test_devices_wait_for_a_lease_and_the_half_of_one_that_drops_out_is_not_counted(four, monkeypatch):
    monkeypatch.setattr(leases, "MOST_LEASES", 2)
    release = joining.SplitParticipant.release

    def dropping(participant, work, *more):
        released = release(participant, work, *more)
        if work.ask.kind == "round" and work.seat.slot == 3:
            raise OutOfRange("It has stored its half, and sends nothing.")
        return released

    monkeypatch.setattr(joining.SplitParticipant, "release", dropping)
    found = four.train(DATA[0], model=net(), method="splitfed", cut="3", **LOCAL)
    assert_same(found.model, tierfed.train(DATA[:3], model=net(), executor="eager", **LOCAL).model, 1e-4)


def test_strong_devices_train_the_whole_model_and_weak_ones_move_only_their_slice(crew, spy, monkeypatch):
    monkeypatch.setattr(joining, "measured", lambda echo, memory: Means(1e9, 1e6, memory=memory))
    data = fleet((20, 9, 23, 16, 12, 30, 11))
    for number, pair in enumerate(data):
        crew.join(pair, allow="activations,labels", **({"max_parameters": 100} if number < 2 else {}))
    found = crew.train(data[0], model=net(), method="splitfed", cut="auto", **LOCAL)
    assert_same(found.model, tierfed.train(data, model=net(), executor="eager", **LOCAL).model, 1e-4)
    assert found.summary["aggregation"] == "masked"
    # Two weak devices cannot mask alone, so a strong one joins them.
    assert found.summary["split"]["devices_uncut"] == 4 and set(spy.opened) == {"site1", "site2", "site3"}
    assert len({path for name, path, _ in spy.paths if name == "site1" and path.startswith("plans")}) == 1


def test_a_device_declines_what_its_policy_does_not_allow(crew):
    policies = [
        {},
        {"allow": "activations"},
        {"allow": ALL, "max_memory": 0.0001},
        {"allow": ALL, "max_memory": 0.001},
    ]
    for pair, policy in zip(DATA, policies, strict=True):
        crew.join(pair, **policy)
    crew.federation.submit(DATA[0], model=net(), method="splitfed", cut="3", **LOCAL)
    declined = crew.until(lambda job: len(job["declined"]) == 4)["declined"]
    assert declined["site1"] == "its policy does not allow activations or labels (--allow activations,labels)"
    assert "does not allow labels" in declined["site2"] and "0.0001 MB" in declined["site3"]
    assert "No cut fits in 0.001 MB" in crew.said["site4"][-1]


def test_under_privacy_only_one_noised_table_leaves(crew, spy):
    data = fleet((300, 300, 300), classes=2)
    for pair in data:
        crew.join(pair, allow="activations,labels", max_epsilon=50)
    model = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 2))
    options = {
        "method": "splitfed",
        "epsilon": 50,
        "rounds": 3,
        "local_epochs": 1,
        "batch_size": 100,
        "lr": 0.5,
    }
    found = crew.train(data[0], model=model, holdout=0.2, **options)
    assert 45 < found.summary["privacy"]["epsilon"] <= 50 and found.summary["metrics"]["accuracy"] > 0.5
    assert torch.equal(found.model[0].weight, model[0].weight)
    assert not torch.equal(found.model[1].weight, model[1].weight)
    sent = [
        Batch.unframed(body) for name, path, body in spy.paths if (name, path[:7]) == ("site1", "batches")
    ]
    rows = np.concatenate([np.frombuffer(d, "<f4", 4 * b.rows).reshape(-1, 4) for b, d in sent])
    assert {batch.task for batch, _ in sent} == {"learn"} and len(rows) == 3 * len(np.unique(rows, axis=0))
    exact = model[0](data[0][0]).detach().numpy()
    assert np.abs(rows[:, None] - exact).max(axis=2).min() > 1e-4


def test_real_processes_that_are_killed_in_a_turn_still_train_the_same_model(tmp_path):
    options, killed = {"model": net(), **LOCAL, "method": "splitfed", "cut": "3", "local_epochs": 8}, []
    before, done = set(psutil.Process().children()), threading.Event()

    def kill():
        """A member has a child only while it runs a plan. The cloud, which is the edge too, starts first."""
        while len(killed) < 2 and not done.wait(0.01):
            with contextlib.suppress(psutil.Error):
                started = set(psutil.Process().children()) - before
                members = sorted(
                    (p for p in started if "member" in "".join(p.cmdline()[-1:])), key=lambda p: p.pid
                )
                if len(members) == 4 and members[0].children() and members[-1].children():
                    killed.extend(member.kill() for member in (members[0], members[-1]))

    (killer := threading.Thread(target=kill)).start()
    try:
        found = tierfed.train(DATA[:3], engine="processes", out=tmp_path / "run", **options)
    finally:
        done.set()
        killer.join()
    assert len(killed) == 2 and [record["devices"] for record in found.history] == [3, 3]
    assert_same(found.model, tierfed.train(DATA[:3], **options).model, 1e-3)


def tables(rows=120):
    rng = np.random.default_rng(0)
    a, b, c = rng.standard_normal((3, rows))
    whole = pl.DataFrame({"id": [f"person{n}" for n in range(rows)], "a": a, "b": b, "c": c})
    whole = whole.with_columns(y=pl.Series(np.where(a + c > 0, "yes", "no")))
    return [whole["id", "a", "b"][:-7], whole["id", "c"].reverse()[:-5], whole["id", "y"]]


VERTICAL = {"method": "vertical", "id_column": "id", "label": "y", "rounds": 3, "batch_size": 16, "lr": 0.3}


def test_parties_align_by_hashed_ids_and_survive_a_restart_of_one_turn(crew, spy):
    parties, edge = tables(), crew.edge()
    for table, allow, at in zip(
        parties, ("plain,activations", "plain,activations", ALL), (None, edge.id, None), strict=True
    ):
        crew.join(table, allow=allow, edge=at)

    def forget(*_):
        raise tether.TurnLost("As after a crash")

    spy.before["site2", 3] = forget
    options = VERTICAL | {"holdout": 0, "local_epochs": 1, "in_flight": 2}
    crew.federation.submit(parties, **options)
    found = crew.finish()
    assert not spy.before and [record["devices"] for record in found.history] == [3, 3, 3]
    assert_same(found.model, tierfed.train(parties, **options).model, 1e-4)
    assert not any(b"person" in (body or b"") for _, _, body in spy.paths)


def test_real_processes_train_and_score_a_vertical_model_as_one_process_does():
    parties = [tables()[0], tables()[1].join(tables()[2], "id")]
    found, expected = (tierfed.train(parties, engine=engine, **VERTICAL) for engine in ("processes", "local"))
    assert_same(found.model, expected.model, 1e-4)
    assert found.summary["metrics"] == pytest.approx(expected.summary["metrics"], abs=1e-3)
