"""Devices that break, lag, fail or lie, and runs that stop early or are cut off."""

import numpy as np
import polars as pl
import pytest
import torch
from reference import assert_same, fedavg, flat, fleet, mlp

import tierfed
from tierfed.core.events import RoundEnded
from tierfed.data.factories import FACTORIES, machine_log
from tierfed.simulate import training

LOCAL = {"batch_size": 8, "lr": 0.1}


def train(data, **options):
    return tierfed.train(data, **({"model": mlp(), **LOCAL} | options))


@pytest.mark.parametrize(
    "options", [{}, {"executor": "eager"}, {"aggregation": "masked", "min_group": 3}], ids=str
)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_device_with_no_finite_update_is_left_out_and_named(options, poison):
    data = fleet((40, 7, 23, 12))
    data[1][0][3] = poison
    result = train(data, rounds=2, **options)
    assert result.summary["left_out"] == result.history[0]["left_out"] == ["device2"]
    assert "device2" in result.summary["notices"][0]
    data[1] = data[1][0][:0], data[1][1][:0]
    assert_same(result.model, fedavg(mlp(), data, rounds=2, **LOCAL))


def test_a_round_with_no_usable_update_keeps_the_old_model():
    result = train([(x * torch.nan, y) for x, y in fleet()], rounds=2)
    assert_same(result.model, mlp(), 0)
    assert [record["devices"] for record in result.history] == [0, 0]
    assert "untrained" in result.summary["notices"][-1]


def test_a_deadline_leaves_out_the_slow_and_a_quorum_then_holds_the_model():
    data, slow = fleet([20] * 10), {"rounds": 2, "slow_share": 0.2}
    assert train(data, **slow).history[-1]["simulated_seconds"] == pytest.approx(0.4)
    hurried = train(data, deadline=0.05, **slow).history[-1]
    assert (hurried["devices"], hurried["simulated_seconds"]) == (8, pytest.approx(0.1))
    held = train(data, deadline=0.05, quorum=0.9, **slow)
    assert_same(held.model, mlp(), 0)
    assert "only 8 of 10" in held.history[0]["unchanged"]


def test_devices_drop_out_at_the_given_rate():
    history = train(fleet([4] * 100), rounds=20, drop_rate=0.3).history
    assert np.mean([record["devices"] for record in history]) == pytest.approx(70, abs=4)


def test_devices_that_join_leave_and_move_cost_little():
    *data, test = fleet([60] * 15 + [2000])
    options = {"rounds": 12, "edges": 2, "edge_rounds": 2, "test": test, "aggregation": "masked"}
    still, restless = train(data, **options), train(data, churn=1 / 3, **options)
    present = [record["devices"] for record in restless.history]
    assert (present[0], present[-1]) == (13, 13)
    assert restless.summary["metrics"]["accuracy"] > still.summary["metrics"]["accuracy"] - 0.01


def test_fedbuff_does_not_wait_for_slow_devices():
    data, options = fleet([40] * 20), {"slow_share": 0.1, "test": fleet([40] * 20 + [500])[-1], "lr": 0.05}
    waiting = train(data, rounds=10, **options).history[-1]
    history = train(data, rounds=80, method="fedbuff", **options).history
    reached = next(r for r in history if r["metrics"]["loss"] <= waiting["metrics"]["loss"])
    assert reached["simulated_seconds"] < waiting["simulated_seconds"] / 3


def test_int8_sends_a_quarter_and_ends_near_the_same_model():
    options = {"model": mlp(400), "rounds": 30, "edges": 2, "edge_rounds": 2, "lr": 0.02}
    full, small = (train(fleet(shape=(400,)), compress=how, **options) for how in ("none", "int8"))
    for way in ("bytes_up", "bytes_down"):
        assert full.summary["cost"][way] > 3.5 * small.summary["cost"][way]
    assert 0 < np.abs(flat(full.model) - flat(small.model)).max() < 1e-3


def test_the_best_round_is_chosen_by_validation_rows_and_never_by_test_rows():
    rng = torch.Generator().manual_seed(0)
    noisy = [
        (x, torch.where(torch.rand(len(y), generator=rng) < 0.5, y.roll(1), y))
        for x, y in fleet([40] * 3, (30,))
    ]
    options = {"model": mlp(30), "validation": 0.3, "lr": 0.3}
    tests = fleet([50], (30,), seed=1)[0], fleet([50], (30,), seed=2)[0]
    first, second = (train(noisy, rounds=200, patience=5, test=test, **options) for test in tests)
    best = int(np.argmin([record["validation_loss"] for record in first.history])) + 1
    assert (first.summary["kept_round"], first.summary["rounds"]) == (best, best + 5)
    assert_same(first.model, second.model, 0)
    assert_same(first.model, train(noisy, rounds=best, keep="last", **options).model, 0)


@pytest.mark.parametrize("rule", ["norm", "median", "trimmed", "krum"])
def test_a_robust_rule_withstands_liars_and_isolates_them(rule):
    *data, test = fleet([60] * 10 + [1000])

    def accuracy(**options):
        result = train(data, rounds=25, test=test, **options)
        return result.summary["metrics"]["accuracy"], result.summary["isolated"]

    defended, isolated = accuracy(liar_share=0.2, robust=rule)
    assert accuracy(liar_share=0.2)[0] < 0.6 < accuracy()[0] - 0.02 < defended
    assert len(isolated) == 2
    assert accuracy(liar_share=0.2, robust=rule, trust=isolated[0])[1] == isolated[1:]
    assert accuracy(robust=rule)[1] == []


def test_an_honest_device_is_not_isolated_as_training_settles():
    logs = [machine_log(factory, 2500, np.random.default_rng(1)) for factory in FACTORIES.values()]
    options = {"label": "failure", "devices": 10, "robust": "norm", "rounds": 600, "local_epochs": 1}
    assert tierfed.train(pl.concat(logs), **options).summary["isolated"] == []


def test_under_masks_the_rule_compares_groups():
    *data, test = fleet([40] * 21 + [1000])
    options = {"rounds": 12, "test": test, "aggregation": "masked", "liar_share": 0.1, "executor": "eager"}
    assert train(data, **options).summary["metrics"]["accuracy"] < 0.6
    assert train(data, robust="median", robust_over="groups", **options).summary["metrics"]["accuracy"] > 0.8


class PowerCut(Exception):
    pass


def cut_after(number):
    def listen(event):
        if isinstance(event, RoundEnded) and event.record["round"] == number:
            raise PowerCut

    return listen


@pytest.mark.parametrize("gap", [0, 1e9], ids=["checkpoint each round", "stale checkpoint"])
@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "adam", "schedule": "cosine", "edges": 2, "edge_rounds": 2, "drop_rate": 0.2},
        {"method": "fedyogi", "devices_per_round": 3, "compress": "int8", "executor": "eager"},
        {"method": "scaffold", "devices_per_round": 3, "server_momentum": 0.5, "executor": "eager"},
        {"method": "fedbuff", "slow_share": 0.2, "drop_rate": 0.2, "executor": "eager"},
        {"method": "alone", "executor": "eager"},
        {"keep": "best", "lr": 3.0, "personalize_epochs": 1, "executor": "eager"},
        {"robust": "median", "liar_share": 0.15, "executor": "eager"},
    ],
    ids=str,
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch, options, gap):
    class Clock:
        perf_counter = staticmethod(training.time.perf_counter)
        monotonic = staticmethod(lambda: 0.0)

    monkeypatch.setattr(training, "time", Clock)
    monkeypatch.setattr(training, "_CHECKPOINT_GAP", gap)
    data, options = fleet((40, 17, 23, 30, 25, 19)), {"rounds": 8, "holdout": 0.2, **options}
    unbroken = train(data, **options)
    with pytest.raises(PowerCut):
        train(data, out=tmp_path / "run", on_event=cut_after(3), **options)
    with pytest.raises(PowerCut):
        tierfed.train(data, model=mlp(), resume=tmp_path / "run", on_event=cut_after(6))
    resumed = train(data, resume=tmp_path / "run", **options)

    assert_same(resumed.model, unbroken.model, 0)
    assert [r | {"seconds": 0} for r in resumed.history] == [r | {"seconds": 0} for r in unbroken.history]
    for key in ("metrics", "isolated", "kept_round"):
        assert resumed.summary[key] == unbroken.summary[key]
    assert resumed.summary["cost"]["bytes_up"] == unbroken.summary["cost"]["bytes_up"]


def test_a_resume_refuses_other_data_and_other_options(tmp_path):
    with pytest.raises(PowerCut):
        train(fleet(), rounds=5, out=tmp_path, on_event=cut_after(2))
    with pytest.raises(tierfed.InputError, match="data has changed"):
        train(fleet(seed=1), resume=tmp_path)
    with pytest.raises(tierfed.InputError, match="keeps its options"):
        train(fleet(), resume=tmp_path, rounds=9)
    with pytest.raises(tierfed.InputError, match="Give the model again"):
        tierfed.train(fleet(), resume=tmp_path)
    with pytest.raises(tierfed.InputError, match="pass it again"):
        train(fleet(), resume=tmp_path, loss=torch.nn.functional.nll_loss)
