"""Jobs over real TLS: they give what one process gives, and obey each device's policy."""

import numpy as np
import polars as pl
import pytest
import torch
from deploy.crew import Crew
from deploy.probes import eventually
from reference import assert_same, fleet, mlp

import tierfed
from tierfed.deploy.device.participant import Participant
from tierfed.deploy.jobs import station, waking
from tierfed.deploy.jobs.desk import Desk
from tierfed.deploy.jobs.shelf import StoredJob

DATA, LOCAL = fleet((40, 7, 23, 16)), {"rounds": 3, "batch_size": 8, "lr": 0.1}


@pytest.fixture
def crew(tmp_path):
    with Crew(tmp_path) as crew:
        yield crew


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    """One federation for many jobs in turn."""
    with Crew(tmp_path_factory.mktemp("four")) as crew:
        for pair in DATA:
            crew.join(pair, allow="plain,paillier")
        yield crew


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "aggregation": "plain",
            "optimizer": "adam",
            "lr": 0.01,
            "devices_per_round": 2,
            "schedule": "cosine",
        },
        {"aggregation": "paillier", "key_bits": 2048, "method": "fedprox", "mu": 0.5},
        {"method": "scaffold", "devices_per_round": 3, "rounds": 5},
        {"method": "fedyogi", "edge_rounds": 2},
        {"aggregation": "plain", "robust": "median"},
    ],
    ids=str,
)
def test_the_field_trains_the_model_that_one_process_does(four, options):
    options = {"model": mlp(), **LOCAL, **options}
    found, expected = four.train(DATA[0], **options), tierfed.train(DATA, executor="eager", **options)
    assert found.summary["aggregation"] == options.get("aggregation", "masked")
    assert_same(found.model, expected.model, 1e-5)
    assert [r["loss"] for r in found.history] == pytest.approx(
        [r["loss"] for r in expected.history], abs=1e-5
    )


def test_long_vectors_travel_in_pieces_and_int8_shortens_them(crew):
    data, net = fleet((8, 8, 8), (1500,)), torch.nn.Linear(1500, 800)
    for pair in data:
        crew.join(pair, allow="plain")
    options = {"model": net, "rounds": 2, "lr": 0.01}
    expected = tierfed.train(data, executor="eager", **options).model
    assert_same(crew.train(data[0], **options).model, expected)
    full, small = (
        crew.train(data[0], aggregation="plain", compress=how, **options) for how in ("none", "int8")
    )
    assert_same(full.model, expected)
    assert_same(small.model, expected, 1e-4)
    assert full.summary["cost"]["bytes_up"] > 3.5 * small.summary["cost"]["bytes_up"]
    assert not list(crew.folder.rglob("up-*"))


def test_separate_edges_run_their_own_rounds_and_a_small_one_hands_its_devices_on(crew):
    data, edges = fleet(range(10, 31, 3)), [crew.edge(name=name).id for name in ("north", "south", "tiny")]
    for pair, edge in zip(data, [0, 0, 0, 0, 1, 1, 1], strict=True):
        crew.join(pair, edge=edges[edge])
    options = {"model": mlp(), "edge_rounds": 2, **LOCAL}
    expected = tierfed.train(data, edges=2, executor="eager", **options).model
    assert_same(crew.train(data[0], **options).model, expected, 1e-5)
    crew.agents["site7"].member.move(None, edge=edges[2])
    crew.agents["site4"].member.move(None, edge=edges[2])
    options["edge_rounds"] = 1
    result = crew.train(data[0], **options)
    assert [record["devices"] for record in result.history] == [7] * 3
    assert_same(result.model, tierfed.train(data, executor="eager", **options).model, 1e-5)


def test_a_device_that_moves_in_the_middle_of_a_masked_round_counts_once(crew, monkeypatch):
    data, north, south = fleet([20] * 6), crew.edge(name="north"), crew.edge(name="south")
    agents = [crew.join(pair, edge=(north, south)[number // 3].id) for number, pair in enumerate(data)]
    release = Participant.release

    def release_on_the_move(self, work, *rest):
        if work.seat.slot == 0 and work.ask.kind == "round":
            agents[0].member.move(None, edge=(south, north)[work.ask.round % 2].id)
        return release(self, work, *rest)

    monkeypatch.setattr(Participant, "release", release_on_the_move)
    result = crew.train(data[0], model=mlp(), **LOCAL)
    assert [record["devices"] for record in result.history] == [6] * 3
    assert_same(result.model, tierfed.train(data, model=mlp(), executor="eager", **LOCAL).model, 1e-5)


def test_devices_join_and_leave_and_status_says_what_the_job_waits_for(crew):
    first, _ = crew.join(DATA[0]), crew.join(DATA[1])
    id = crew.federation.submit(DATA[0], model=mlp(), **LOCAL | {"rounds": 100_000})
    assert crew.until(lambda job: "1 more of the 3" in job["why"])["state"] == "waiting"
    crew.join(DATA[2])
    crew.until(lambda job: job["round"] >= 2)
    crew.join(DATA[3])
    crew.until(lambda job: any("Round" in line for line in crew.said["site4"]))
    first.stop()
    left = crew.until(lambda job: "site1" in job["declined"])["round"]
    crew.until(lambda job: job["round"] >= left + 3)
    crew.operator.revoke("site2")
    crew.until(lambda job: job["state"] == "waiting" and "revoked" in crew.said["site2"][-1])

    second = crew.federation.submit(DATA[0], model=mlp(), **LOCAL)
    assert (crew.newest()["state"], id in crew.newest()["why"]) == ("queued", True)
    crew.federation.cancel(id)
    result = crew.federation.fetch(id, model=mlp())
    counts = [record["devices"] for record in result.history if record["devices"]]
    assert (counts[0], max(counts), counts[-1], result.summary["stopped"]) == (3, 4, 3, "cancelled")
    crew.join(DATA[0])
    assert (crew.finish(model=mlp()).summary["job"], crew.newest()["state"]) == (second, "done")


@pytest.mark.parametrize(
    ("policy", "options", "reason"),
    [
        ({}, {"aggregation": "plain"}, "does not allow plain"),
        ({}, {"aggregation": "paillier"}, "does not allow paillier"),
        ({"min_group": 5}, {}, "min_group 5"),
        ({"max_epsilon": 2}, {}, "epsilon at most 2"),
        ({"max_epsilon": 2}, {"epsilon": 3}, "epsilon at most 2"),
        ({"max_epsilon": 2}, {"epsilon": 1, "delta": 0.01}, "delta 1e-05"),
        ({"privacy_unit": "device"}, {"epsilon": 1}, "for each device"),
        ({}, {"method": "tierfed:Method"}, "import tierfed:Method"),
        ({"max_parameters": 10}, {}, "at most 10"),
    ],
    ids=str,
)
def test_a_job_cannot_override_a_policy(crew, policy, options, reason):
    crew.join(DATA[0], **policy)
    crew.federation.submit(DATA[0], model=mlp(), **options)
    job = crew.until(lambda job: job["declined"])
    assert reason in job["declined"]["site1"] and reason in crew.said["site1"][-1]
    assert (job["state"], job["round"]) == ("waiting", 0)


class Branching(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def branching(shape, outputs):
    return Branching(shape[0], outputs)


def test_a_model_with_no_plan_runs_only_where_a_policy_names_its_factory(crew):
    name = f"{__name__}:branching"
    for pair in DATA[:3]:
        crew.join(pair, imports=name)
    crew.join(DATA[3])
    with pytest.raises(tierfed.InputError, match="--imports"):
        crew.federation.submit(DATA[0], model=Branching(5, 3))
    result = crew.train(DATA[0], model=name, devices=3, **LOCAL)
    assert_same(result.model, tierfed.train(DATA[:3], model=name, **LOCAL).model, 1e-5)
    assert "does not let it import" in crew.said["site4"][0]


def site(rows, seed, kinds):
    rng = np.random.default_rng(seed)
    heat = rng.normal(300, 2, rows)
    return pl.DataFrame(
        {"heat": heat, "kind": rng.choice(kinds, rows), "state": np.where(heat > 302, "broken", "fine")}
    )


def test_sites_files_line_up_and_nothing_of_theirs_reaches_the_cloud(crew, tmp_path):
    site(50, 0, ["lathe", "mill"]).write_csv(tmp_path / "sample.csv")
    site(777, 1, ["lathe", "prototype-7"]).write_csv(tmp_path / "a.csv", separator=";")
    site(400, 2, ["Mill"]).rename(str.upper).select(pl.all().exclude("HEAT"), "HEAT").write_csv(
        tmp_path / "b.csv"
    )
    site(300, 3, ["mill"]).filter(state="fine").write_parquet(tmp_path / "c.parquet")
    (tmp_path / "d.csv").write_text("heat,kind,state\n" + "300,mill,fine\n" * 50 + "Mrs-Secret,mill,fine\n")
    for name in ("a.csv", "b.csv", "c.parquet", "d.csv"):
        crew.join(tmp_path / name)
    tierfed.inspect(tmp_path / "sample.csv", label="state", schema=tmp_path / "schema.json")
    crew.federation.submit(schema=tmp_path / "schema.json", rounds=8)
    summary = crew.finish(out=tmp_path / "run").summary
    assert summary["metrics"]["f1"] > 0.85 and summary["devices"] == 3
    assert tierfed.evaluate(tmp_path / "run", tmp_path / "sample.csv")["metrics"]["accuracy"] > 0.9
    assert "Mrs-Secret" in crew.said["site4"][0] and "masked" in " ".join(crew.said["site1"])
    told = (
        b"".join(path.read_bytes() for path in crew.folder.rglob("*") if path.is_file())
        + str(crew.newest()).encode()
    )
    assert b"prototype-7" not in told and b"Mrs-Secret" not in told


@pytest.mark.parametrize("unit", ["record", "device"])
def test_each_device_keeps_its_own_ledger(crew, tmp_path, unit):
    for seed in range(3):
        site(400, seed, ["mill"]).write_csv(tmp_path / f"{seed}.csv")
        crew.join(tmp_path / f"{seed}.csv", max_epsilon=3)
    tierfed.budget(tmp_path / "0.csv", epsilon=3.2, unit=unit)
    options = {"label": "state", "epsilon": 3, "privacy_unit": unit, "rounds": 2, "batch_size": 400}
    stated = crew.train(site(200, 9, ["mill"]), **options).summary["privacy"]["epsilon"]
    assert 2.9 < stated <= 3
    assert tierfed.budget(tmp_path / "1.csv")[unit]["spent"] == pytest.approx(stated, abs=0.01)
    crew.federation.submit(site(200, 9, ["mill"]), **options)
    assert list(crew.until(lambda job: job["declined"])["declined"]) == ["site1"]


def test_a_device_with_no_finite_update_is_named_and_the_rest_go_on(crew):
    for pair in (*DATA[:3], (DATA[3][0] * torch.nan, DATA[3][1])):
        crew.join(pair)
    result = crew.train(DATA[0], model=mlp(), **LOCAL)
    assert result.summary["left_out"] == ["site4"]
    assert_same(result.model, tierfed.train(DATA[:3], model=mlp(), **LOCAL).model, 1e-5)


def test_a_liar_is_isolated_and_an_operator_can_undo_that(crew, monkeypatch):
    data, release, lying = fleet([40] * 6), Participant.release, [True]

    def lie(self, work, *rest):
        vector, weight = release(self, work, *rest)
        return vector * (-10 if lying and work.seat.slot == 2 and work.ask.kind == "round" else 1), weight

    monkeypatch.setattr(Participant, "release", lie)
    for pair in data:
        crew.join(pair, allow="plain")
    crew.federation.submit(
        data[0], model=mlp(), aggregation="plain", robust="norm", devices=6, **LOCAL | {"rounds": 100_000}
    )
    assert crew.until(lambda job: job["isolated"])["isolated"] == ["site3"]
    assert {"event": "isolated", "who": "site3"}.items() <= next(
        e for e in crew.federation.status()["audit"] if e["event"] == "isolated"
    ).items()
    lying.clear()
    crew.federation.trust("site3")
    then = crew.newest()["round"]
    crew.federation.cancel(crew.until(lambda job: job["round"] > then + 3)["id"])
    assert crew.finish(model=mlp()).history[-1]["devices"] == 6


def test_devices_keep_validation_rows_when_the_census_calls_for_them(crew):
    for seed in range(3):
        crew.join(site(200, seed, ["mill"]))
    history = crew.train(site(50, 9, ["mill"]), label="state", rounds=2).history
    assert all(record["validation_loss"] > 0 for record in history)


def test_everyone_is_still_heard_while_a_server_closes_a_long_step(crew, monkeypatch):
    def until_heard_twice(close, heard):
        def slowly(self, *arguments):
            for _ in range(2 * (len(waited) < 2)):
                before = heard()
                eventually(lambda before=before: heard() > before)
            waited.append(close.__name__)
            return close(self, *arguments)

        return slowly

    waited, polls, hear = [], [], Desk.hear
    monkeypatch.setattr(waking, "_HEAVY", 0)
    monkeypatch.setattr(Desk, "hear", lambda *told: polls.extend(told[2].devices) or hear(*told))
    for owner, name in ((station, "end_turn"), (StoredJob, "close_step")):
        newest = lambda: max(seen.standing.beat for seen in list(polls))  # noqa: E731
        monkeypatch.setattr(owner, name, until_heard_twice(getattr(owner, name), newest))
    crew.join(DATA[0], allow="plain")
    assert len(crew.train(DATA[0], model=mlp(), aggregation="plain", **LOCAL).history) == 3
    assert waited[:2] == ["end_turn", "close_step"]
