"""Histories are read back with TensorBoard's and MLflow's own libraries."""

import json
import os

import pytest
from programs import free_port
from reference import fleet, mlp

import tierfed
from tierfed.core.events import Notice, RoundEnded

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


def train(**options):
    return tierfed.train(fleet(), model=mlp(), executor="eager", rounds=6, lr=0.1, holdout=0.3, **options)


def scalars(folder, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(point.step, point.value) for point in EventAccumulator(str(folder)).Reload().Scalars(tag)]


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/runs.db"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def logged(uri, experiment):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return run, sorted(
        (point.step, point.value) for point in client.get_metric_history(run.info.run_id, "loss")
    )


def check(result, logs, uri, experiment):
    losses = [(record["round"], record["loss"]) for record in result.history]
    assert scalars(logs, "loss") == [(step, pytest.approx(value)) for step, value in losses]
    accuracy = result.summary["metrics"]["accuracy"]
    assert scalars(logs, "final/accuracy") == [(6, pytest.approx(accuracy))]
    run, history = logged(uri, experiment)
    assert history == losses and run.data.metrics["final/accuracy"] == accuracy
    assert (run.info.status, run.info.run_name, run.data.params["lr"]) == ("FINISHED", "run", "0.1")
    assert not {"data", "mlflow", "out"} & run.data.params.keys()


def test_a_run_that_is_stopped_and_resumed_has_each_round_once(tmp_path, uri):
    def stop(event):
        if isinstance(event, RoundEnded) and event.record["round"] == 4:
            raise KeyboardInterrupt

    places = {"tensorboard": "logs", "mlflow": uri}
    with pytest.raises(KeyboardInterrupt):
        train(out="run", on_event=stop, **places)
    assert logged(uri, "tierfed")[0].info.status == "KILLED"
    check(tierfed.train(fleet(), model=mlp(), resume="run", **places), tmp_path / "logs/run", uri, "tierfed")
    assert [path.name for path in (tmp_path / "logs").iterdir()] == ["run"]


def test_a_finished_run_is_sent_later_and_leaves_a_namesake_alone(tmp_path, uri, monkeypatch):
    result = train(out="run")
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    tierfed.track("run", tensorboard="logs", mlflow=uri, mlflow_experiment="later")
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
    check(result, tmp_path / "logs/run", uri, "later")
    tierfed.track("run", tensorboard="logs")
    assert scalars(tmp_path / "logs/run-2", "loss") == scalars(tmp_path / "logs/run", "loss")
    for options, words in (
        ({}, "Say where"),
        ({"tensorbord": "x"}, "tensorboard"),
        ({"mlflow": ""}, "Bad mlflow"),
    ):
        with pytest.raises(tierfed.InputError, match=words):
            tierfed.track("run", **options)


def test_a_place_that_cannot_be_written_is_refused_before_training(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    (tmp_path / "file").touch()
    dead = f"http://me:hunter2@127.0.0.1:{free_port()}"
    for options in ({"tensorboard": "file"}, {"mlflow": dead}, {"mlflow": "nonsense://x"}):
        with pytest.raises(tierfed.InputError, match="Cannot write to") as refusal:
            train(out="run", **options)
        assert "hunter2" not in str(refusal.value) and not (tmp_path / "run").exists()


def test_a_tracker_that_fails_midway_costs_only_a_warning(tmp_path):
    events = []

    def spoil(event):
        events.append(event)
        if isinstance(event, Notice) and event.text.startswith("Watch"):
            (tmp_path / "logs").rmdir()
            (tmp_path / "logs").touch()

    train(out="run", tensorboard="logs", live=True, on_event=spoil)
    assert json.loads((tmp_path / "run/summary.json").read_text())["rounds"] == 6
    assert "Cannot write to TensorBoard" in events[-1].text and "tierfed track run" in events[-1].text
