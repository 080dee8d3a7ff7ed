import hashlib
import json
import math
import os
import stat
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import tierfed
from tierfed.api.audit import audit
from tierfed.cli.audit import audit as command
from tierfed.learn.audit import membership
from tierfed.learn.audit.likeness import Judge, Rows, verdict
from tierfed.learn.audit.smooth import Smoothed
from tierfed.simulate import audit as replay

HOSTILE = "<script>alert(1)</script>"


@pytest.fixture(autouse=True)
def short_searches(monkeypatch):
    monkeypatch.setattr(replay, "_STEPS", (5, 5))


def patients(rows=300, seed=0):
    rng = np.random.default_rng(seed)
    columns = {f"c{i}": rng.normal(size=rows).round(3) for i in range(6)}
    columns[HOSTILE] = rng.normal(300, 2, rows).round(1)
    columns["ward"] = rng.choice(["east", "west", "north"], rows)
    return pl.DataFrame(columns | {"ill": rng.choice(["no", "yes"], rows)})


def table_run(folder, **options):
    patients().write_csv(folder / "rows.csv")
    options = {"rounds": 2, "lr": 0.1} | options
    tierfed.train(folder / "rows.csv", label="ill", out=folder / "run", **options)
    return folder / "run"


def views(result, scene=0):
    return result["reconstruction"]["scenes"][scene]["views"]


def contents(*folders):
    files = [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def pairs(shape=(6,), rows=60, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [
        (torch.randn(rows, *shape, generator=generator), torch.randint(2, (rows,), generator=generator))
        for _ in range(3)
    ]


def test_an_unprotected_row_comes_back_in_its_own_units(tmp_path):
    result = audit(table_run(tmp_path))
    assert list(views(result)) == ["unprotected"]
    found = views(result)["unprotected"]
    assert (found["verdict"], found["technique"]) == ("recovered", "first layer")
    assert found["recovered"] == found["scored"]
    for example in result["reconstruction"]["scenes"][0]["examples"]:
        original, rebuilt = example["original"], example["unprotected"]
        assert original["ward"] == rebuilt["ward"]
        assert float(rebuilt[HOSTILE]) == pytest.approx(float(original[HOSTILE]), abs=0.02)
        assert float(original[HOSTILE]) in patients()[HOSTILE]
    assert views(result, 2)["unprotected"]["rows"] == 80


def test_adam_does_not_hide_a_row_from_gradient_matching(tmp_path, monkeypatch):
    monkeypatch.setattr(replay, "_STEPS", (100, 100))
    found = views(audit(table_run(tmp_path, optimizer="adam", lr=0.01)))["unprotected"]
    assert (found["verdict"], found["technique"]) == ("recovered", "gradient matching")


@pytest.mark.parametrize("unit", ["record", "device"])
def test_noise_stops_it_and_the_audit_changes_nothing(tmp_path, unit):
    run = table_run(tmp_path, epsilon=0.5, privacy_unit=unit)
    before = contents(run, os.environ["TIERFED_HOME"])
    result = audit(run)
    assert contents(run, os.environ["TIERFED_HOME"]) == before
    assert views(result)["unprotected"]["error"] < 0.05
    assert views(result)["protected"]["error"] > 0.7
    assert not result["notes"]
    ceiling = result["membership"]["ceiling"]["auc"]
    assert ceiling == pytest.approx(1 / (1 + math.exp(-0.5 if unit == "record" else -1)), abs=0.01)

    patients(seed=1).write_csv(tmp_path / "rows.csv")
    with pytest.raises(tierfed.InputError, match="not the data"):
        audit(run)


@pytest.mark.parametrize(
    ("options", "fewest", "real"),
    [
        ({"aggregation": "masked", "devices": 9}, 7, 9),
        ({"aggregation": "masked", "devices": 8, "edges": 2}, 3, 4),
        ({"aggregation": "paillier", "devices": 4, "key_bits": 2048, "model": "linear"}, 3, 4),
    ],
)
def test_a_sum_is_over_the_devices_that_the_job_would_add(tmp_path, options, fewest, real):
    data = pairs(rows=200)[0]
    tierfed.train(data, out=tmp_path / "run", rounds=1, lr=0.1, **options)
    result = audit(tmp_path / "run", data)
    assert (views(result)["protected"]["devices"], views(result, 2)["protected"]["devices"]) == (fewest, real)
    assert views(result)["protected"]["error"] > 10 * views(result)["unprotected"]["error"]


def test_devices_that_really_hold_a_row_or_two_are_recovered(tmp_path):
    result = audit(table_run(tmp_path, devices=150))
    assert views(result, 2)["unprotected"]["verdict"] == "recovered"


def test_int8_blurs_a_row_but_hides_nothing(tmp_path):
    found = views(audit(table_run(tmp_path, compress="int8")))
    assert found["protected"]["verdict"] == "recovered"
    assert found["protected"]["error"] > found["unprotected"]["error"]


def test_an_overfitted_model_fails_the_membership_test_until_it_has_noise(tmp_path):
    data, options = pairs((40,), rows=200), {"method": "pooled", "holdout": 0.5, "model": "mlp"}
    tierfed.train(
        data, out=tmp_path / "plain", rounds=10, local_epochs=5, optimizer="adam", lr=0.01, **options
    )
    tierfed.train(data, out=tmp_path / "noisy", rounds=10, epsilon=0.3, **options)
    plain, noisy = (audit(tmp_path / name, data) for name in ("plain", "noisy"))
    assert plain["membership"]["verdict"] == "leaks"
    assert plain["membership"]["auc_interval"][0] > 0.65
    assert noisy["membership"]["auc"] < 0.63
    assert plain["membership"]["ceiling"] is None
    assert "sends no updates" in plain["reconstruction"]["skipped"]


def test_pictures_are_rebuilt_through_the_default_cnn(tmp_path, monkeypatch):
    monkeypatch.setattr(replay, "_STEPS", (80, 80))
    every_scene = replay.CuriousServer.scenes
    monkeypatch.setattr(replay.CuriousServer, "scenes", lambda self: every_scene(self)[:1])
    rng = np.random.default_rng(0)
    for number in range(160):
        (folder := tmp_path / "images" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(rng.integers(256, size=(4, 4), dtype=np.uint8))
        coarse.resize((12, 12), Image.Resampling.BILINEAR).save(folder / f"{number}.png")
    tierfed.train(tmp_path / "images", out=tmp_path / "run", rounds=1, holdout=0.5)
    result = audit(tmp_path / "run", out=tmp_path / "page.html")
    assert views(result)["unprotected"]["verdict"] == "recovered"
    assert (tmp_path / "page.html").read_text().count('src="data:image/png;base64,') == 18


def test_the_command_writes_a_private_page_beside_the_run(tmp_path):
    run, page = table_run(tmp_path), tmp_path / "run-audit.html"
    page.write_text("old")
    page.chmod(0o666)
    before = contents(run)
    said = CliRunner().invoke(command, [str(run)], catch_exceptions=False).stdout
    assert "proves nothing" in said and "real rows" in said and "recovered" in said
    assert contents(run) == before
    assert stat.S_IMODE(page.stat().st_mode) == 0o600
    text = page.read_text()
    assert "proves nothing" in text and "&lt;script&gt;" in text
    assert "<script" not in text and 'src="http' not in text

    printed = CliRunner().invoke(command, [str(run), "--json"], catch_exceptions=False).stdout
    assert json.loads(printed, parse_constant=pytest.fail)["page"] == str(page)
    for out in (run / "report.html", tmp_path / "rows.csv", tmp_path / "absent" / "a.html"):
        with pytest.raises(tierfed.InputError):
            audit(run, out=out)


def test_changed_data_is_refused_and_moved_data_is_not(tmp_path):
    run = table_run(tmp_path)
    moved = (tmp_path / "rows.csv").rename(tmp_path / "moved.csv")
    assert audit(run, moved)["membership"]["rows"] > 40
    patients().with_columns(pl.col("c0").replace(patients()["c0"][7], 9.0)).write_csv(moved)
    with pytest.raises(tierfed.InputError, match="not the data"):
        audit(run, moved)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Dropout(0.1), nn.Flatten())
        self.last = nn.Linear(12, 2)

    def forward(self, x):
        return self.last(self.layers(x / 255 if x.max() > 100 else x))


def test_what_was_given_in_python_is_asked_for_again(tmp_path):
    data, net, run = pairs((2, 5)), Branching(), tmp_path / "run"
    tierfed.train(data, model=net, out=run, rounds=1, method="scaffold")
    with pytest.raises(tierfed.InputError, match="data was given in Python"):
        audit(run, model=net)
    with pytest.raises(tierfed.InputError, match="Give the model again"):
        audit(run, data)
    state = torch.get_rng_state()
    result = audit(run, data, model=net)
    assert torch.equal(state, torch.get_rng_state())
    assert views(result)["unprotected"]["technique"] == "gradient matching"
    assert "no held-out rows" in result["membership"]["skipped"]


def test_a_forgotten_loss_is_noticed(tmp_path):
    data, loss = pairs(), nn.CrossEntropyLoss(torch.tensor([1.0, 5.0]), reduction="none")
    tierfed.train(data, loss=loss, out=tmp_path / "run", rounds=1, lr=0.1, holdout=0.3)
    assert "Give the same loss" in audit(tmp_path / "run", data)["notes"][0]
    result = audit(tmp_path / "run", data, loss=loss)
    assert not result["notes"]
    assert views(result)["unprotected"]["verdict"] == "recovered"


def test_it_says_why_tokens_cannot_be_rebuilt(tmp_path):
    data = [((x.abs() * 2).long(), y) for x, y in pairs()]
    net = nn.Sequential(nn.Embedding(20, 3), nn.Flatten(), nn.Linear(18, 2))
    tierfed.train(data, model=net, out=tmp_path / "run", rounds=1, holdout=0.3)
    result = audit(tmp_path / "run", data, model=net, out=tmp_path / "page.html")
    assert "whole numbers" in result["reconstruction"]["skipped"]
    assert result["membership"]["rows"] > 40


@pytest.mark.parametrize(
    "options",
    [
        {"method": "fedbuff", "label": "ill"},
        {"method": "alone", "label": "ill"},
        {"method": "fedprox", "label": "c0", "weight_decay": 0.01},
        {"label": "ward", "partition": "classes:2", "personalize_epochs": 1},
    ],
)
def test_other_methods_and_labels(tmp_path, options):
    tierfed.train(patients(), out=tmp_path / "run", rounds=2, lr=0.1, **options)
    result = audit(tmp_path / "run", patients(), out=tmp_path / "page.html")
    alone = options.get("method") == "alone"  # Its model is one device's, and so are the rows to test.
    assert result["membership"]["rows"] == pytest.approx(20 if alone else 60, abs=2)
    if alone:
        assert result["reconstruction"]["skipped"]
    else:
        assert views(result)["unprotected"]["error"] < 0.05


def test_candidates_that_know_only_the_distribution_recover_nothing():
    rng = np.random.default_rng(0)
    for width in (1, 3, 30):
        outside, inside, candidates = (
            Rows(rng.normal(size=(n, width)), np.zeros(n, int)) for n in (800, 200, 64)
        )
        judge = Judge(outside, pictures=False)
        decoys = judge.decoys(inside, rng)

        def judged(found, judge=judge, inside=inside, decoys=decoys):
            return verdict(judge.errors(inside, found)[1], judge.errors(decoys, found)[1])["verdict"]

        assert judged(candidates.x) == "none found"
        assert width == 1 or judged(inside.x[:64]) == "recovered"


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=10, max_size=60))
def test_separation_agrees_with_counting_pairs(scores):
    members, others = np.array(scores, float).T
    found = membership.separation(members, others)
    assert found["auc"] == pytest.approx(np.mean([(m > o) + (m == o) / 2 for m in members for o in others]))
    allowed = [t for t in range(-1, 7) if (others > t).sum() <= int(0.1 * len(others))]
    assert found["true_positive_rate"] == max((members > t).mean() for t in allowed)
    assert (
        found["true_positive_interval"][0]
        <= found["true_positive_rate"]
        <= found["true_positive_interval"][1]
    )


def test_the_membership_test_seldom_cries_wolf():
    rng = np.random.default_rng(0)
    verdicts = [membership.separation(*rng.normal(size=(2, 200)))["verdict"] for _ in range(200)]
    assert verdicts.count("leaks") <= 4


@given(st.lists(st.integers(0, 3)), st.lists(st.integers(0, 3)))
def test_both_sides_of_the_membership_test_have_the_same_classes(members, others):
    members, others = np.array(members, int), np.array(others, int)
    left, right = membership.matched(members, others, np.random.default_rng(0))
    assert members[left].tolist() == others[right].tolist()
    assert (
        len(set(left)) == len(set(right)) == sum(min(sum(members == c), sum(others == c)) for c in range(4))
    )


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_a_smoothed_model_tends_to_the_true_one(ceil_mode):
    net = nn.Sequential(nn.MaxPool2d(2, ceil_mode=ceil_mode), nn.ReLU())
    x = torch.randn(2, 3, 7, 6, generator=torch.Generator().manual_seed(0))
    exact = net(x)
    Smoothed(net, 1e-4)
    torch.testing.assert_close(net(x), exact, atol=1e-3, rtol=0)
