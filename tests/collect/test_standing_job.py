"""Versions over a real federation, and predictions from the one in use."""

import os
import threading

import numpy as np
import polars as pl
import pytest
from collect.plant_kit import START, Broker, collecting, collector_process, publish, until
from deploy.crew import Crew
from hypothesis import given
from hypothesis import strategies as st

import tierfed
from tierfed.core.data_options import DataOptions, ReadOptions
from tierfed.core.events import Notice, RoundEnded
from tierfed.core.job import Job
from tierfed.data.collect.intake import Intake
from tierfed.data.collect.readings import Haul
from tierfed.data.collect.recent import Inputs, Recent
from tierfed.data.collect.settings import SECOND, Layout
from tierfed.data.collect.store import Store
from tierfed.data.collect.table import collected
from tierfed.data.load import load
from tierfed.data.partition import HOLDOUT
from tierfed.deploy.device import kept
from tierfed.deploy.device.holdings import OwnData
from tierfed.deploy.jobs.operating import Jobs
from tierfed.protocol.field import contest

QUICK = {
    "label": "state",
    "model": "linear",
    "devices": 3,
    "rounds": 2,
    "lr": 0.1,
    "local_epochs": 2,
    "every": 0,
}


def grow(store, start, rows, seed):
    rng, haul = np.random.default_rng([seed, start]), Haul()
    for second in range(start, start + rows):
        time, heat, mode = (START + second) * SECOND, rng.normal(60, 5), str(rng.choice(["idle", "run"]))
        haul.readings += [("", "heat", time, heat), ("", "mode", time, mode)]
        haul.labels.append(("", time, time, "broken" if heat + 3 * (mode == "run") > 64 else "fine"))
    with Store(store, Layout(label="state")) as opened:
        Intake(opened).commit(haul)


class Sites(Crew):
    def __init__(self, folder):
        super().__init__(folder)
        self.stores, self.rows, self.out = [folder / f"site{n}.db" for n in range(3)], 0, folder / "presses"
        self.grow()
        self.homes = [self.join(store).member.home for store in self.stores]

    def grow(self):
        for seed, store in enumerate(self.stores):
            grow(store, self.rows, 300, seed)
        self.rows += 300

    def retrain(self, stop_at=lambda event: False, **options):
        stop, options = threading.Event(), QUICK | {"out": self.out} | options
        return self.federation.retrain(
            self.stores[0], stop=stop, on_event=lambda event: stop_at(event) and stop.set(), **options
        )

    def versions(self):
        return [kept.Kept.read(kept.in_use(home, None)).version for home in self.homes]


@pytest.fixture
def sites(tmp_path):
    with Sites(tmp_path) as sites:
        yield sites


def test_a_version_replaces_the_one_in_use_only_if_it_is_no_worse(sites):
    assert (
        sites.retrain(lambda event: isinstance(event, RoundEnded), versions=1, lr=0.02)["stopped"] == "asked"
    )
    assert sites.retrain(versions=1)["in_use"] == 1
    assert len(sites.federation.status()["jobs"]) == 1 and sites.versions() == [1] * 3
    idle = sites.retrain(lambda event: isinstance(event, Notice) and "no rows are new" in event.text)
    assert len(idle["versions"]) == 1

    sites.grow()
    second = sites.retrain(versions=2, lr=0.5)["versions"][1]
    held = pl.concat(found.frame.filter(found.lots(HOLDOUT) < 0.2) for found in map(collected, sites.stores))
    losses = [tierfed.evaluate(sites.out / run, held)["metrics"]["loss"] for run in ("v1", "v2")]
    assert [second["old_loss"], second["new_loss"]] == pytest.approx(losses, rel=1e-4)
    assert (second["accepted"], second["rows"], sites.versions()) == (True, held.height, [2] * 3)

    sites.grow()
    kept.in_use(sites.homes[0], None).unlink()  # As if it had been away.
    result = sites.retrain(versions=3, lr=0.5, weight_decay=1.9)
    assert (result["versions"][2]["accepted"], result["in_use"], sites.versions()) == (False, 2, [2] * 3)
    assert (sites.out / "current").resolve().name == "v2" and not (sites.out / "v3").exists()
    with pytest.raises(tierfed.InputError, match=r"has holdout 0\.2, not 0\.5"):
        sites.retrain(holdout=0.5)


def test_it_goes_on_after_a_crash_just_before_a_job_was_submitted(sites, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Jobs, "submit", lambda *_: 1 / 0)
        sites.retrain(versions=1)
    assert sites.retrain(versions=1)["in_use"] == 1 and len(sites.federation.status()["jobs"]) == 1


def test_it_stops_when_its_own_budget_or_the_sites_runs_out(sites):
    with pytest.raises(tierfed.InputError, match="total_epsilon"):
        sites.retrain(epsilon=1)
    for store in sites.stores:
        tierfed.budget(store, epsilon=1.6)
    result = sites.retrain(epsilon=1, total_epsilon=1.5)
    assert (result["stopped"], len(result["versions"])) == ("budget", 1)
    assert tierfed.budget(sites.stores[0])["record"]["spent"] <= result["epsilon"] + 1e-6 <= 1.001

    sites.grow()
    result = sites.retrain(epsilon=1, total_epsilon=100)
    assert (result["stopped"], len(result["versions"])) == ("budget", 2)
    assert result["versions"][1]["old_loss"] is None
    assert 1 < tierfed.budget(sites.stores[0])["record"]["spent"] <= 1.6


def test_a_device_predicts_without_pytorch_or_its_edge_and_takes_up_new_versions(
    sites, tmp_path, monkeypatch
):
    store, number = sites.stores[0], iter(range(START + 10_000, START + 20_000))

    def ask(**values):
        publish(client, "press", values | {"time": next(number)})
        return heard.get(timeout=120)[1]

    def expected(run, heat, mode):
        return pytest.approx(
            tierfed.predict(sites.out / run, pl.DataFrame({"time": [0], "heat": [heat], "mode": [mode]}))
            .select("prediction", "probability_broken")
            .row(0),
            abs=1e-5,
        )

    sites.retrain(versions=1)
    with Broker(tmp_path) as broker:
        client, heard = broker.client(), broker.listen("tierfed/prediction")
        options = {
            "store": store,
            "mqtt": broker.url,
            "topics": "press,tierfed/#",
            "label": "state",
            "predict": sites.homes[0],
        }
        with collecting(**options) as said:
            first = ask(heat=50.0, mode="run")
            assert (first["prediction"], first["probability_broken"]) == expected("v1", 50.0, "run")
            sites.grow()
            sites.retrain(versions=2)
            until(lambda: "version 2 of presses" in str(said))
            until(lambda: ask(heat=50.0)["version"] == 2)

        sites.cloud.kill()
        (absent := tmp_path / "absent").mkdir()
        (absent / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
        monkeypatch.setenv("PYTHONPATH", os.fspath(absent))
        with collector_process(*(word for name, value in options.items() for word in (f"--{name}", value))):
            answers = [ask(heat=90.0) for _ in range(3)]  # The mode is remembered from before the restart.
            assert (answers[0]["prediction"], answers[0]["probability_broken"]) == expected("v2", 90.0, "run")
            assert "missing" not in answers[0]
            assert [answer["alarm"] for answer in answers] == [False, False, True]
            assert broker.listen("tierfed/alarm").get(timeout=120)[1]["version"] == 2


@given(
    seconds=st.lists(st.integers(0, 40), min_size=20, max_size=20),
    layout=st.sampled_from([Layout(hold=3), Layout(every=4, summaries=("last", "mean", "max"), hold=3)]),
)
def test_a_live_row_is_the_row_that_training_reads(seconds, layout, tmp_path_factory):
    store, first = tmp_path_factory.mktemp("live") / "s.db", [("", "y", START * SECOND, 0.0)]
    readings = first + [
        ("", *(("Oil_Heat", time * SECOND, float(n)) if n % 2 else ("mode", time * SECOND, f"m{n % 3}")))
        for n, time in enumerate(START + second for second in [0, 0, 50, 50, 60, 60, *seconds])
    ]
    with Store(store, layout) as opened:
        Intake(opened).commit(Haul(readings))
    frame = collected(store).frame.select(pl.exclude("^y.*$")).with_columns(y=pl.int_range(pl.len()) * 0.5)
    loaded = load([frame], DataOptions(label="y", ignore="time", devices=1, holdout=0))
    (recent := Recent(0)).add(readings, history=True)
    ends = sorted({(time // layout.step + 1) * layout.step - 1 for _, _, time, _ in readings})
    live = Inputs(loaded.schema, layout).at("", recent.machines[""], ends)
    np.testing.assert_allclose([one.row for one in live], loaded.fleet.train.x)


@pytest.mark.parametrize("layout", [Layout(block=100), Layout(every=1, block=100)], ids=["raw", "windows"])
def test_a_live_window_is_the_window_that_training_reads(layout, tmp_path):
    readings = [
        ("", name, (START + n) * SECOND, n + shift)
        for n in range(1500)
        for name, shift in (("a", 0.5), ("b", -0.5))
    ]
    with Store(store := tmp_path / "s.db", layout) as opened:
        Intake(opened).commit(Haul(readings))
    loaded = load([store], DataOptions(task="anomaly", window="16", devices=1))
    train, held = (shards.x[shards.rows] for shards in (loaded.fleet.train, loaded.fleet.holdout))
    assert loaded.fingerprints == [collected(store).identity]
    assert len(held) and set(train[:, 0].ravel()).isdisjoint(held[:, 0].ravel())
    inputs, recent, last = Inputs(loaded.schema, layout), Recent(0), int(held[0, 0, -1])
    for start in range(0, 2 * last + 2, 2):
        news = recent.add(readings[start : start + 2], inputs.sensors)
        recent.forget("", inputs.reach)
    np.testing.assert_allclose(inputs.at("", recent.machines[""], news[""])[0].row, held[0])


def test_a_file_that_grows_keeps_its_held_out_rows_in_a_standing_job(tmp_path):
    file, job, held = tmp_path / "rows.csv", Job(label="y", holdout=0.2), []
    for rows in (300, 500):
        pl.DataFrame({"x": np.arange(rows) / 2, "y": np.arange(rows) % 2}).write_csv(file)
        fleet = OwnData(file, ReadOptions()).steady().load(job, load([file], job).schema).fleet
        held.append({x for x in fleet.train.x[fleet.holdout.rows, 0] if x < 150})
    assert held[0] == held[1] and len(held[0]) > 30


@given(old=st.floats(0), new=st.floats(0) | st.just(np.nan))
def test_a_broken_model_never_gains_and_one_private_row_counts_for_at_most_one(old, new):
    arrays = np.array([old]), np.array([new]), np.ones(1)
    assert np.linalg.norm(contest.tally(*arrays, private=True)) <= contest.SENSITIVITY
    assert new < old or contest.tally(*arrays, private=False)[0] >= 0
