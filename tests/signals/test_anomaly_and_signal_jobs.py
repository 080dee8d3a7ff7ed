import json

import numpy as np
import onnxruntime
import polars as pl
import pytest
import torch
from torch import nn

import tierfed
from tierfed.core.data_options import DataOptions
from tierfed.core.events import RoundEnded
from tierfed.data.load import load
from tierfed.privacy import guard

ANOMALY = {"task": "anomaly", "rounds": 15}


def pumps(rows, seed, faulty=0.1):
    """Flow follows speed, except in a faulty pump, whose every value is ordinary by itself."""
    rng = np.random.default_rng(seed)
    speed, fault = rng.normal(size=rows), rng.random(rows) < faulty
    speed[fault] = rng.choice([-1.2, 1.2], fault.sum())
    flow = np.where(fault, -speed, speed) + rng.normal(0, 0.1, rows)
    columns = {"speed": 1500 + 50 * speed, "flow": 20 + flow, "power": speed + rng.normal(0, 0.1, rows)}
    named = {"kind": rng.choice(["small", "large"], rows), "state": np.where(fault, "leak", "normal")}
    return pl.DataFrame(columns | named | {"valve": np.ones(rows)})


def motors(seed, readings=3000):
    """A worn motor has an overtone, and no more power."""
    rng, time = np.random.default_rng(seed), np.arange(readings) / 200
    worn = time // 2.5 % 3 == 1
    tone, overtone = (np.sin(2 * np.pi * hertz * time + seed) for hertz in (11, 37))
    shake = np.where(worn, (tone + overtone) / 2**0.5, tone) + rng.normal(0, 0.1, readings)
    return pl.DataFrame({"time": time, "shake": shake, "state": np.where(worn, "worn", "ok")})


def exported(run, rows):
    tierfed.export(run, run / "model.onnx")
    return onnxruntime.InferenceSession(run / "model.onnx").run(None, {"rows": rows})


def test_sites_without_labels_agree_a_threshold_and_the_export_matches(tmp_path):
    sites, new = [pumps(1500, seed, 0).drop("state") for seed in range(3)], pumps(4000, 9)
    result = tierfed.train(sites, false_alarms=0.05, aggregation="masked", out=tmp_path / "run", **ANOMALY)
    assert result.summary["metrics"].keys() == {"alarm_rate", "loss"}
    assert "A score above" in (tmp_path / "run/report.html").read_text()
    found = tierfed.predict(tmp_path / "run", new)
    alarms, faulty = (found["prediction"] == "anomaly").to_numpy(), (new["state"] == "leak").to_numpy()
    assert 0.025 < alarms[~faulty].mean() < 0.075 and alarms[faulty].mean() > 0.95
    assert result.evaluate(new)["metrics"]["alarm_rate"] == pytest.approx(alarms.mean())
    assert result.evaluate(new, label="state")["metrics"]["recall"] == pytest.approx(alarms[faulty].mean())
    with pytest.raises(tierfed.InputError, match="Check label and negative"):
        result.evaluate(new, label="state", negative="fine")

    odd = pl.concat(
        [
            sites[0].head(20).with_columns(change)
            for change in (pl.lit("huge").alias("kind"), pl.col("valve") * 9)
        ]
    )
    assert (result.predict(odd)["prediction"] == "anomaly").all()

    encoded = load([new], DataOptions(), schema=tierfed.load(tmp_path / "run").schema).fleet.train.x
    chosen, scores = exported(tmp_path / "run", np.ascontiguousarray(encoded))
    np.testing.assert_allclose(scores, found["score"], atol=1e-4)
    assert (chosen == alarms).mean() > 0.999


def test_anomalies_are_scored_and_never_trained_on():
    table = pumps(1500, 0)
    wild = table.with_columns(flow=pl.when(pl.col("state") == "leak").then(1e6).otherwise("flow"))
    first, second = (tierfed.train(each, label="state", **ANOMALY) for each in (table, wild))
    assert all(map(torch.equal, first.model.parameters(), second.model.parameters()))
    metrics, baseline = first.summary["metrics"], first.summary["baseline"]
    assert (
        metrics["roc_auc"] > 0.98
        and metrics["f1"] > 0.8
        and (baseline["roc_auc"], baseline["f1"]) == (0.5, 0)
    )

    mixed = tierfed.train([table, pumps(500, 1, 0).drop("state")], label="state", **ANOMALY).summary
    assert mixed["devices"] == 2 and mixed["details"]["rows"] == 300


def test_the_threshold_is_charged_and_withheld_when_it_is_noise(monkeypatch):
    paid, pay = [], guard.Guard.pay
    monkeypatch.setattr(
        guard.Guard, "pay", lambda self, charge, **k: paid.append(charge) or pay(self, charge, **k)
    )
    result = tierfed.train(pumps(12_000, 0), label="state", epsilon=3, test=pumps(3000, 1), **ANOMALY)
    assert len(paid) == 2 + 1 + 15 + 1  # Scaling, the census, the rounds and the threshold.
    assert result.summary["privacy"]["epsilon"] == pytest.approx(3, rel=0.02)
    assert result.summary["metrics"]["roc_auc"] > 0.8 and result.summary["metrics"]["false_alarms"] < 0.1

    few = tierfed.train(pumps(60, 0).drop("state"), epsilon=0.5, **ANOMALY)
    assert few.summary["details"]["score_threshold"] is None
    assert few.predict(pumps(5, 1))["prediction"].to_list() == ["unknown"] * 5


def test_tensors_and_an_own_autoencoder(tmp_path):
    torch.manual_seed(0)
    sites = [torch.randn(300, 1).expand(300, 4) + 0.05 * torch.randn(300, 4) for _ in range(3)]
    net = nn.Sequential(nn.Linear(4, 1), nn.Linear(1, 4))
    result = tierfed.train(sites, model=net, lr=0.1, out=tmp_path / "run", **ANOMALY)
    rows = torch.tensor([[1.0, 1, 1, 1], [1, -1, 1, -1]])
    assert tierfed.predict(tmp_path / "run", rows, model=net)["prediction"].to_list() == [0, 1]
    assert result.evaluate((rows, torch.tensor([0, 1])))["metrics"]["roc_auc"] == 1
    with pytest.raises(tierfed.InputError, match="must rebuild its input"):
        tierfed.train(sites, model=nn.Linear(4, 2), **ANOMALY)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "anomaly", "label": "kind"}, "which labels mean normal"),
        ({"task": "anomaly", "negative": "normal"}, "Give --label too"),
        ({"label": "state", "false_alarms": 0.1}, "false_alarms is for anomalies"),
        ({"task": "anomaly", "false_alarms": 5}, "Bad false_alarms"),
    ],
)
def test_unclear_anomaly_jobs_are_refused(options, message):
    with pytest.raises(tierfed.InputError, match=message):
        tierfed.train(pumps(100, 0), **options)


def test_signals_go_from_a_log_to_onnx_with_no_tuning(tmp_path):
    result = tierfed.train(
        [motors(seed) for seed in range(3)], label="state", window=32, out=tmp_path / "run"
    )
    assert result.summary["model"] == "cnn1d" and result.summary["metrics"]["accuracy"] > 0.95
    new = motors(7)
    assert tierfed.evaluate(tmp_path / "run", new)["metrics"]["f1"] > 0.93
    found = tierfed.predict(tmp_path / "run", new.drop("state").reverse())
    assert found["window_end"][:2].to_list() == [0.155, 0.195]
    rows = np.lib.stride_tricks.sliding_window_view(new["shake"].to_numpy(), 32)[::8, None].copy()
    np.testing.assert_allclose(
        exported(tmp_path / "run", rows)[1][:, 1], found["probability_worn"], atol=1e-4
    )


def test_a_run_on_signals_resumes_to_the_same_model(tmp_path):
    motors(0, 1500).with_columns(shift=pl.Series(["day", "night"] * 750)).write_csv(
        log := tmp_path / "log.csv"
    )
    options = {"label": "state", "window": 16, "task": "anomaly", "rounds": 3}

    def stop(event):
        if isinstance(event, RoundEnded):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tierfed.train(log, out=tmp_path / "run", on_event=stop, **options)
    assert (
        tierfed.train(resume=tmp_path / "run").summary["details"]
        == tierfed.train(log, **options).summary["details"]
    )


def test_real_processes_find_anomalies_in_signals_as_one_process_does(tmp_path):
    sites, options = [motors(seed) for seed in range(3)], {"label": "state", "window": 32, "rounds": 6}
    local, real = (
        tierfed.train(sites, task="anomaly", engine=engine, out=tmp_path / engine, **options).summary
        for engine in ("local", "processes")
    )
    assert real["executor"] == "plan" and real["metrics"]["roc_auc"] > 0.95
    assert real["details"]["rows"] == local["details"]["rows"]
    assert real["details"]["score_threshold"] == pytest.approx(local["details"]["score_threshold"], rel=0.1)
    assert "signal" in json.loads((tmp_path / "processes/schema.json").read_text())


def test_public_attacks_are_found_from_normal_rows_alone(public_data):
    data, test = (public_data / f"nsl-kdd/{name}.txt.gz" for name in ("KDDTrain+_20Percent", "KDDTest+"))
    result = tierfed.train(data, test=test, label="column42", ignore="column43", local_epochs=0.5, **ANOMALY)
    assert result.summary["metrics"]["roc_auc"] > 0.9
