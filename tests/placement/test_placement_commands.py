"""Training, replaying and assigning, as a user does them."""

import functools
import json
import os
import subprocess
import sys
import time

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tierfed
from tierfed import placement
from tierfed.api import placement as api
from tierfed.placement import Model, Placer

POLICIES = ["learned", "fifo", "fair", "capacity", "least-allocated", "least-used"]
TWINS = [{"host": name, "cpu": 16, "memory": 64} for name in "ab"]


def test_a_run_is_pretrained_encrypted_and_personalised(run):
    model, job = Model.load(run), (run / "job.toml").read_text()
    assert (model.summary["aggregation"], model.summary["devices"]) == ("paillier", 3)
    assert f'init_from = "{run / "public"}"' in job and model.centres == ["north", "south", "east"]


def test_numpy_gives_what_pytorch_gives(run):
    x, found = np.random.default_rng(0).normal(size=(23, 1500)).astype(np.float32), []
    for centre, device in ((None, None), ("south", "device2")):
        expected = tierfed.load(run, device=device).module(torch.from_numpy(x)[None])[0].detach().numpy()
        scores, category = Model.load(run).scorer(centre).answer(x)
        assert scores == pytest.approx(expected[:-4], abs=1e-3) and category == expected[-4:].argmax()
        found.append(scores)
    assert np.abs(found[0] - found[1]).max() > 1e-3


def test_the_model_beats_the_rules_that_read_requests_at_a_centre_that_it_never_saw(
    command, run, histories, tmp_path
):
    summary = command("place", "replay", histories["west"], "--model", run, "--out", "replay", "--json").json
    rows = summary["policies"]
    assert list(rows) == POLICIES and summary["tasks"] == 800 and not summary["notices"]
    assert all(list(row) == ["imbalance", "overload", "throughput", "mean_wait"] for row in rows.values())
    assert rows["learned"]["imbalance"] < min(rows[name]["imbalance"] for name in POLICIES[1:-1])
    assert summary["category"]["f1"] > 0.7 > 0.5 > summary["constant_guess"]["f1"]
    assert (tmp_path / "replay/report.html").read_text().count("<polyline") >= 15
    assert "nothing is overwritten" in command("place", "replay", histories["west"], "--out", "replay").err


def test_a_replay_keeps_training_and_testing_apart_or_warns(
    command, run, histories, brief_lessons, tmp_path, monkeypatch
):
    monkeypatch.setattr(api, "train", functools.partial(api.train, rounds=1, key_bits=2048))
    done = command("place", "replay", histories["north"], "--model", run, "--centre", "north", "--tasks", 50)
    assert "will look too good" in done.err and "least-allocated" in done.out
    fresh = command("place", "replay", histories["west"], "--out", "fresh", "--json").json
    assert (fresh["part"], fresh["tasks"], fresh["notices"]) == ("test", 360, [])
    assert list(Model.load(tmp_path / "fresh/model").learned_from.values()) == [["train"]]
    assert (
        command("place", "replay", histories["west"], "--model", "fresh/model", "--json").json["policies"]
        == fresh["policies"]
    )


def test_a_run_goes_on_from_new_history(command, run, histories, brief_lessons):
    words = (
        "place",
        "train",
        histories["west"],
        "--centres",
        1,
        "--method",
        "alone",
        "--rounds",
        1,
        "--lr",
        1e-6,
    )
    summary = command(*words, "--init-from", run, "--out", "next", "--json").json
    x = np.ones((23, 2), np.float32)
    assert summary["personal"] == ["west"] and len(Model.load("next").learned_from) == 5
    assert Model.load("next").scorer("west").answer(x)[0] == pytest.approx(
        Model.load(run).scorer().answer(x)[0], abs=0.05
    )
    assert "never overwritten" in command(*words, "--init-from", run, "--out", "next").err
    assert command(*words, "--init-from", run, "--out", "next", "--resume", "--json").json == summary


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train north south", "at least 3 centres"),
        ("train north --centres 2", "at least 3 centres"),
        ("train north north south", "the same history"),
        ("train", "There is no history"),
        ("train north --method pooled --aggregation paillier", "no sum to hide"),
        ("train north --federation f", "takes no history"),
        ("replay nowhere", "does not exist"),
        ("replay north/hosts.csv", "is no trace"),
        ("replay north --load 0", "Bad load"),
        ("replay north --part all", "kept to train"),
        ("replay north --model north", "There is no run"),
        ("assign north/hosts.csv north/tasks.csv --centre x", "Give that run"),
        ("assign north/hosts.csv north/tasks.csv --out north/tasks.csv", "overwrite an input"),
        ("assign north/tasks.csv north/hosts.csv", "no column 'host'"),
        ("serve --metrics ftp://127.0.0.1", "Give the server's URL"),
        ("serve --port 0 --tls-cert north/hosts.csv", "give both tls_cert and client_ca"),
    ],
)
def test_a_mistake_is_refused_and_leaves_nothing(command, histories, tmp_path, words, message, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    for name in ("north", "south"):
        (tmp_path / name).symlink_to(histories[name])
    done = command("place", *words.split())
    assert done.status == 2 and message in done.err and not (tmp_path / "runs").exists()


def test_assign_reports_what_fits_nowhere_and_carries_its_count_to_the_next_call(command, run, tmp_path):
    pl.DataFrame(TWINS).write_csv(tmp_path / "hosts.csv")
    (tmp_path / "tasks.csv").write_text("task,cpu,memory,gpu\n=x,10,4,\nhuge,17,4,\ntensor,1,1,1\n")
    done = command("place", "assign", "hosts.csv", "tasks.csv", "--model", run, "--hosts-out", "second.csv")
    rows = pl.read_csv(done.out.encode()).to_dicts()
    assert (
        rows[0]["task"] == "'=x" and rows[0]["policy"] == "learned" and "2 of 3 tasks fit nowhere" in done.err
    )
    assert (
        rows[1]["reason"] == "it needs 17 cores (cpu), and the largest host has 16"
        and "gpu" in rows[2]["reason"]
    )
    again = command("place", "assign", "second.csv", "tasks.csv", "--hosts-out", "third.csv", "--json").json
    assert {rows[0]["host"], again["assignments"][0]["host"]} == {"a", "b"}
    last = command("place", "assign", "third.csv", "tasks.csv", "--json").json["assignments"][0]
    assert last["reason"] == "it needs 10 cores (cpu), and the most left on a host is 6"


def test_a_trace_that_is_read_once_replays_as_a_fresh_one(run, histories):
    trace = placement.read_trace(histories["west"])
    for options in ({}, {"centre": "north"}, {"load": 2}, {"load": 2, "overcommit": 2}):
        again, fresh = (placement.replay(t, run, tasks=60, **options) for t in (trace, histories["west"]))
        assert again.summary == fresh.summary


def test_amounts_may_be_written_as_in_kubernetes(tmp_path):
    (hosts := tmp_path / "hosts.csv").write_text("host,cpu,memory,cpu_used\na,1500m,512Mi,250m\nb,4,8,\n")
    found = Placer(hosts).hosts()
    assert [found[n].tolist() for n in ("cpu", "memory", "cpu_used")] == [[1.5, 4], [0.5, 8], [0.25, 0]]
    hosts.write_text("host,cpu,memory\na,500m,1\nb,lots,1\n")
    with pytest.raises(tierfed.InputError, match="column 'cpu': this is no amount"):
        Placer(hosts)


def test_the_placer_keeps_room_for_a_large_task(run):
    placer = Placer([{"host": name, "cpu": 32, "memory": 128, "gpu": 8} for name in "abc"], run)
    placer.place("large", cpu=8, memory=32, gpu=8)
    placer.release("large")
    assert all(placer.place(str(n), cpu=3, memory=12, gpu=1).host for n in range(16))
    assert placer.place("large", cpu=8, memory=32, gpu=8).host


def test_placing_needs_no_pytorch(run, histories):
    program = f"""
import sys
from tierfed import placement
placement.replay({str(histories["west"])!r}, {str(run)!r}, tasks=20)
assert placement.Placer({TWINS}, {str(run)!r}).place("x", cpu=1, memory=1).category and placement.serve
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@settings(max_examples=15)
@given(seed=st.integers(0, 2**32), overcommit=st.sampled_from([1, 3]))
def test_the_placer_never_overfills_and_refuses_only_what_fits_nowhere(run, seed, overcommit):
    rng, names = np.random.default_rng(seed), ["cpu", "memory", "disk", "network", "gpu"]
    capacity = rng.choice([1.0, 2, 4], (3, 5))
    held, placed = capacity * rng.choice([0, 0.5], (3, 5)), {}
    table = dict(zip(names, capacity.T, strict=True)) | {
        f"{n}_allocated": c for n, c in zip(names, held.T, strict=True)
    }
    placer = Placer(table | {"host": list("012")}, run, overcommit=overcommit, on_event=lambda event: None)
    limit = capacity * [overcommit, overcommit, 1, 1, 1]
    for number in range(40):
        if placed and rng.random() < 0.3:
            placer.release(name := rng.choice(list(placed)))
            host, request = placed.pop(name)
            held[host] -= request
        request = rng.choice([0, 0.1, 0.3, 1.5], 5)
        fitting = ((held + request <= limit + 1e-9) & (request <= capacity)).all(axis=1)
        chosen = placer.place(str(number), **dict(zip(names, request, strict=True)))
        assert (chosen.host is not None) == fitting.any() == (chosen.reason is None)
        if chosen.host:
            assert fitting[int(chosen.host)]
            held[int(chosen.host)] += request
            placed[chosen.task] = int(chosen.host), request


@pytest.mark.parametrize("learned", [False, True])
def test_a_burst_is_spread_even_when_readings_do_not_show_it_yet(run, learned):
    hosts = [
        {"host": f"h{n}", "cpu": 64, "memory": 256, "cpu_used": 8 + n / 10, "memory_used": 16}
        for n in range(4)
    ]
    placer, chosen = Placer(hosts, run if learned else None), []
    for number in range(16):
        chosen.append(placer.place(str(number), cpu=4, memory=4).host)
        placer.observe(hosts)
    assert max(map(chosen.count, chosen)) <= 5


def test_stale_readings_are_announced_and_give_way_to_least_allocated(run, tmp_path):
    (readings := tmp_path / "now.csv").write_text("host,cpu_used,memory_used\na,1,2\nb,15,50\n")
    hosts, said = [TWINS[0] | {"cpu_allocated": 4}, TWINS[1]], []

    def choice():
        chosen = Placer(hosts, run, metrics=str(readings), on_event=said.append).place("x", cpu=4, memory=4)
        return chosen.host, chosen.policy

    assert choice() == ("a", "learned") and not said
    os.utime(readings, (time.time() - 1000,) * 2)
    assert choice() == ("b", "least-allocated") and "stale or missing" in said[0].text


def test_bad_calls_in_python_say_what_is_wrong(run, tmp_path):
    placer = Placer(TWINS)
    placer.place("x", cpu=1, memory=1)
    (tmp_path / "run").mkdir()
    for file in run.glob("*.*"):
        (tmp_path / "run" / file.name).write_bytes(file.read_bytes())
    (tmp_path / "run/placement.json").write_text(json.dumps({"format": 2, "centres": {}, "learned_from": {}}))
    for call, message in [
        (lambda: placer.place("x", cpu=1, memory=1), "already placed"),
        (lambda: placer.place("y", cpu=float("nan"), memory=1), "numbers from 0"),
        (lambda: placer.place("y", cpu="1", memory=1), "numbers from 0"),
        (lambda: placer.release("y"), "not placed"),
        (lambda: placer.observe([{"host": "c", "cpu_used": 1}]), "no host 'c'"),
        (lambda: Placer(TWINS, run, centre="nort"), "Did you mean 'north'"),
        (lambda: Placer(TWINS, overcomit=2), "Did you mean 'overcommit'"),
        (lambda: Placer([]), "Give a table"),
        (lambda: placement.assign(TWINS, [{"task": "x", "cpu": 1}]), "no column 'memory'"),
        (lambda: Model.load(tmp_path / "run"), "Upgrade tierfed"),
    ]:
        with pytest.raises(tierfed.InputError, match=message):
            call()
