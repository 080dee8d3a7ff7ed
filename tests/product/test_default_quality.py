"""With no training option given, models come close to the best that the data allows. Margins are wide."""

import numpy as np
import polars as pl
import pytest

import tierfed


def train(x, y, rows, **options):
    frame = pl.from_numpy(x).with_columns(y=y)
    return tierfed.train(frame[:rows], test=frame[rows:], label="y", **options).summary


def normal(rows, columns):
    return np.random.default_rng(0).normal(size=(rows, columns))


def noisy_linear(rows):
    """Rows, labels, and the accuracy of the rule that made them."""
    x, rng = normal(rows, 20), np.random.default_rng(1)
    odds = x @ rng.normal(size=20) / 2
    y = odds + rng.logistic(size=rows) > 0
    return x, y.astype(int), np.mean((odds > 0) == y)


@pytest.mark.parametrize("method", ["fedavg", "fedprox", "fedadam", "fedyogi", "scaffold", "fedbuff"])
def test_every_method_learns_a_curved_boundary_from_few_rows(method):
    x = normal(1300, 4)
    summary = train(x, (x[:, 0] * x[:, 1] > 0).astype(int), 300, method=method)
    assert summary["metrics"]["accuracy"] > 0.85


def test_noisy_labels_are_not_learned_by_heart():
    x, y, best = noisy_linear(6000)
    summary = train(x, y, 3000)
    assert summary["metrics"]["accuracy"] > best - 0.04
    assert summary["kept_round"] < summary["rounds"]
    assert summary["executor"] == "cohort"


def test_a_regression_in_any_units():
    x = normal(1500, 5)
    y = 1e6 + 1e4 * (np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2])
    assert train(300 + x / 100, y, 500)["metrics"]["r2"] > 0.7


@pytest.mark.parametrize("model", ["linear", "mlp", "cnn1d"])
def test_many_columns_that_move_together_do_not_make_training_diverge(model):
    x = normal(500, 151)
    summary = train(x[:, 1:] / 3 + x[:, :1], x[:, 0], 300, model=model, rounds=10)
    assert summary["metrics"]["r2"] > 0.8


def test_a_rare_class_is_found():
    x = normal(7000, 5)
    assert train(x, (np.hypot(x[:, 0], x[:, 1]) > 2.7).astype(int), 3000)["metrics"]["f1"] > 0.7


def test_devices_with_one_class_each():
    y = np.arange(1500) % 5
    summary = train(
        normal(1500, 5) + 4 * np.eye(5)[y], y, 500, task="classify", devices=5, partition="classes:1"
    )
    assert summary["metrics"]["accuracy"] > 0.9


def test_private_records_cost_little_on_an_easy_table():
    x, y, best = noisy_linear(11_000)
    assert train(x, y, 8000, epsilon=3)["metrics"]["accuracy"] > best - 0.08


def test_machine_failures(public_data):
    path = public_data / "ai4i2020/predictive_maintenance.csv"
    metrics = tierfed.train(path, label="Target", ignore="Failure Type").summary["metrics"]
    assert metrics["accuracy"] > 0.975 and metrics["f1"] > 0.62


def test_four_hospitals(public_data):
    files = sorted((public_data / "heart-disease").glob("processed.*.data"))
    runs = [tierfed.train(files, label="column14", negative="0", seed=seed) for seed in range(3)]
    assert np.mean([run.summary["metrics"]["accuracy"] for run in runs]) > 0.77
