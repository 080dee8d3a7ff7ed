"""Whole jobs under masks, Paillier and differential privacy, watched from the server's side."""

import json

import numpy as np
import polars as pl
import pytest
import torch
from opacus.accountants import PRVAccountant
from reference import assert_same, flat, fleet, mlp
from torch import nn

import tierfed
from tierfed.core import sums
from tierfed.core.events import RoundEnded
from tierfed.privacy.guard import Guard
from tierfed.privacy.ledger import default_path
from tierfed.simulate import masked


@pytest.fixture
def table(tmp_path):
    rng = np.random.default_rng(0)
    heat, kind = rng.normal(300, 2, 3000), rng.choice(["lathe", "mill"], 3000)
    kind = np.array([*kind[1:], "prototype-7"])
    rows = {
        "heat": heat,
        "size": rng.lognormal(9, 3, 3000),
        "kind": kind,
        "state": (heat > 302.2).astype(int),
    }
    pl.DataFrame(rows).write_csv(tmp_path / "table.csv")
    return {"data": tmp_path / "table.csv", "label": "state"}


@pytest.fixture
def received(monkeypatch):
    """(is it a statistic, vector, weight) for all that any device hands to a sum."""
    seen = []

    def watch(aggregator):
        real_open = aggregator.open

        def watched_open(self, groups, length, *, statistics=False):
            collector = real_open(self, groups, length, statistics=statistics)
            real_add = collector.add

            def add(devices, vectors, weights):
                seen.extend((statistics, v.copy(), w) for v, w in zip(vectors, weights, strict=True))
                return real_add(devices, vectors, weights)

            collector.add = add
            return collector

        monkeypatch.setattr(aggregator, "open", watched_open)

    watch(sums.PlainAggregator)
    watch(masked.MaskedAggregator)
    return seen


@pytest.fixture
def payments(monkeypatch):
    paid, real_pay = [], Guard.pay

    def pay(self, charge, devices=None):
        paid.append((charge, devices))
        real_pay(self, charge, devices=devices)

    monkeypatch.setattr(Guard, "pay", pay)
    return paid


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((1, 60_000, 300), {"aggregation": "masked", "batch_size": 8192}),
        ((1, 60_000, 300), {"aggregation": "paillier", "key_bits": 2048, "batch_size": 8192}),
        (range(1, 101), {"aggregation": "masked", "edges": 3, "edge_rounds": 2, "drop_rate": 0.1}),
        (range(1, 21), {"aggregation": "paillier", "key_bits": 2048, "edges": 2, "drop_rate": 0.1}),
        (range(1, 21), {"aggregation": "masked", "method": "scaffold", "devices_per_round": 8, "edges": 5}),
    ],
    ids=lambda value: str(value)[:60],
)
def test_hidden_sums_give_the_plain_model(sizes, options):
    data, common = fleet(sizes), {"model": mlp(), "rounds": 2, "lr": 0.1, "executor": "eager"}
    hidden = tierfed.train(data, **common, **options)
    plain = tierfed.train(data, **common, **(options | {"aggregation": "plain", "key_bits": None}))
    assert [r["devices"] for r in hidden.history] == [r["devices"] for r in plain.history]
    assert_same(hidden.model, plain.model, 1e-6)


def test_under_masks_scaling_and_scores_are_masked_too_and_come_out_the_same(table, monkeypatch):
    options = table | {"rounds": 3, "optimizer": "sgd", "devices": 4}
    plain = tierfed.train(**options)
    monkeypatch.delattr(sums.PlainAggregator, "open")
    hidden = tierfed.train(**options, aggregation="masked")
    assert hidden.summary["aggregation"] == "masked"
    assert hidden.summary["metrics"] == pytest.approx(plain.summary["metrics"], abs=1e-4)
    assert_same(hidden.model, plain.model, 1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"edge_rounds": 3, "devices": 6, "edges": 2, "devices_per_round": 2, "local_epochs": 0.5},
        {"privacy_unit": "device", "devices": 6, "devices_per_round": 4, "edge_rounds": 2},
        {"method": "scaffold"},
        {"method": "pooled"},
    ],
    ids=str,
)
def test_a_second_accountant_agrees_with_the_epsilon_of_all_that_was_released(
    table, payments, received, options
):
    spent = tierfed.train(**table, epsilon=2, rounds=6, **options).summary["privacy"]
    devices = options.get("devices", 3)
    if options.get("method") != "pooled":
        assert len(received) == sum(devices if payers is None else len(payers) for _, payers in payments)

    worst = 0
    for history in {
        tuple(c for c, payers in payments if payers is None or d in payers) for d in range(devices)
    }:
        accountant = PRVAccountant()
        accountant.history = [(c.noise, c.rate, c.count * history.count(c)) for c in set(history)]
        with np.errstate(divide="ignore"):
            worst = max(worst, accountant.get_epsilon(spent["delta"]))
    assert 1.9 < spent["epsilon"] <= 2
    assert worst == pytest.approx(spent["epsilon"], abs=0.03)


def silent_loss(outputs, y):
    return 0 * outputs.sum()


def test_the_noise_in_what_devices_send_is_what_record_privacy_was_charged_for(received, payments):
    options = {"rounds": 2, "batch_size": 50, "local_epochs": 1, "lr": 0.5, "clip": 2, "loss": silent_loss}
    tierfed.train(fleet((100, 0, 500), (3000,)), model=nn.Linear(3000, 3), epsilon=3, **options)
    charge, rows = payments[-1][0], 50 / payments[-1][0].rate
    expected = 0.5 * charge.noise * 2 * np.sqrt(charge.count) / (charge.rate * rows)
    uploads = [(vector.std(), weight) for statistic, vector, weight in received if not statistic]
    np.testing.assert_allclose(uploads, [(expected, 1)] * 6, rtol=0.05)


@pytest.mark.parametrize(
    ("options", "sharers"), [({}, 1), ({"aggregation": "masked", "colluders": 1}, 7 - 1)]
)
def test_the_noise_in_what_devices_send_is_what_device_privacy_was_charged_for(received, options, sharers):
    options |= {
        "epsilon": 3,
        "privacy_unit": "device",
        "clip": 0.01,
        "rounds": 2,
        "lr": 1,
        "executor": "eager",
    }
    data = fleet(range(0, 90, 10), (3000,))
    data[1][0][:] = torch.nan
    spent = tierfed.train(data, model=nn.Linear(3000, 3), **options).summary["privacy"]
    uploads = [(vector.std(), weight) for statistic, vector, weight in received if not statistic]
    np.testing.assert_allclose(
        uploads, [(spent["noise_multiplier"] * 0.01 / np.sqrt(sharers), 1)] * 18, rtol=0.05
    )


def test_noise_never_comes_from_the_seed():
    first, second = (flat(tierfed.train(fleet(), model=mlp(), epsilon=3, rounds=2).model) for _ in range(2))
    assert np.abs(first - second).min() > 0 or np.abs(first - second).mean() > 1e-3


def test_a_private_run_stores_no_rare_category_no_loss_and_no_hash_of_its_data(table, tmp_path):
    tierfed.train(**table, epsilon=3, rounds=3, out=tmp_path / "run")
    assert not any(b"prototype-7" in path.read_bytes() for path in (tmp_path / "run").iterdir())
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert "data_digest" not in summary
    assert "loss" not in (tmp_path / "run/history.jsonl").read_text() + str(summary["metrics"])
    assert "even all together" in (tmp_path / "run/report.html").read_text()


def test_a_resumed_private_run_stays_within_its_epsilon_and_needs_its_ledger(table, tmp_path, monkeypatch):
    def cut(event):
        if isinstance(event, RoundEnded) and event.record["round"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tierfed.train(**table, epsilon=3, rounds=6, out=tmp_path / "run", on_event=cut)
    with monkeypatch.context() as elsewhere, pytest.raises(tierfed.InputError, match="no record"):
        elsewhere.setenv("TIERFED_HOME", str(tmp_path / "other"))
        tierfed.train(resume=tmp_path / "run")
    result = tierfed.train(resume=tmp_path / "run")
    assert [record["devices"] for record in result.history] == [3, 3, 0, 3, 3, 3]
    assert 2.5 < result.summary["privacy"]["epsilon"] < 3
    assert result.summary["metrics"]


def test_a_lifetime_budget_is_remembered_and_cannot_be_got_round(table, received):
    table |= {"rounds": 2, "batch_size": 5000, "local_epochs": 1}
    assert tierfed.train(**table, epsilon=2, budget=3.2).summary["privacy"]["lifetime_epsilon"] < 2.01
    assert 2.8 < tierfed.train(**table, epsilon=2, devices=5).summary["privacy"]["lifetime_epsilon"] < 3.2
    received.clear()
    for options, message in [
        ({"epsilon": 2}, "lifetime budget"),
        ({}, "would not be charged"),
        ({"epsilon": 0.1, "privacy_unit": "device"}, "would not be charged"),
        ({"epsilon": 2, "budget": 50}, "cannot raise"),
    ]:
        with pytest.raises(tierfed.InputError, match=message):
            tierfed.train(**table, **options)
    assert not received
    tierfed.budget(table["data"], epsilon=10)
    assert tierfed.train(**table, epsilon=2).summary["privacy"]["lifetime_epsilon"] > 3.2
    assert tierfed.budget(table["data"])["record"]["budget"] == 10


def test_a_label_whose_size_is_lost_in_the_noise_is_refused_and_not_guessed(table):
    with pytest.raises(tierfed.InputError, match="size of the label"):
        tierfed.train(table["data"], label="heat", epsilon=0.1, privacy_unit="device")


def test_python_writes_no_ledger_unless_asked():
    tierfed.train(fleet(), model=mlp(), epsilon=3, rounds=1)
    assert not default_path().exists()


def test_what_would_make_epsilon_untrue_is_refused_before_any_release(table, tmp_path, received):
    tierfed.train(**table, rounds=1, out=tmp_path / "open")
    rare = pl.read_csv(table["data"]).with_columns(state=pl.col("kind"))
    received.clear()
    for options, message in [
        ({"data": fleet(), "model": nn.Sequential(nn.BatchNorm1d(5), mlp())}, "GroupNorm"),
        ({"data": fleet()[:1] * 2, "model": mlp()}, "same data"),
        ({"data": fleet()[:2], "model": mlp(), "aggregation": "masked"}, "at least 3"),
        (table | {"init_from": tmp_path / "open"}, "without noise"),
        (table | {"test": table["data"]}, "cannot be the training data"),
        (table | {"data": rare, "ignore": "kind"}, "prototype-7"),
    ]:
        with pytest.raises(tierfed.InputError, match=message):
            tierfed.train(epsilon=3, **options)
    assert not received
