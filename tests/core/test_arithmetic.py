"""Sums, batches, compression and metrics, each against its plain definition."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from tierfed.core.batches import plan_batches
from tierfed.core.compression import int8_size, through_int8, with_feedback
from tierfed.core.metrics import Classes, Numbers
from tierfed.core.seeds import derive, scramble, uniform
from tierfed.core.sums import Partial, PlainAggregator, Traffic, merge

trees = st.recursive(
    st.integers(1, 60_000), lambda below: st.lists(below, min_size=1, max_size=5), max_leaves=40
)


@given(trees)
def test_a_tree_of_any_shape_gives_the_flat_weighted_mean(tree):
    rng, vectors, weights = np.random.default_rng(0), [], []

    def summed(node):
        if isinstance(node, list):
            return merge([summed(child) for child in node])
        vectors.append(rng.normal(size=7))
        weights.append(node)
        return Partial(node * vectors[-1], node, np.array([len(weights)]))

    np.testing.assert_allclose(summed(tree).mean, np.average(vectors, axis=0, weights=weights), atol=1e-12)


@given(st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=1, max_size=30), st.integers(1, 5))
def test_a_plain_sum_keeps_groups_apart_and_leaves_out_the_silent(devices, pieces):
    rng = np.random.default_rng(1)
    home, speaks = np.array(devices).T
    vectors, weights = rng.normal(size=(len(home), 4)), rng.integers(1, 99, len(home)).astype(float)
    collector = PlainAggregator(Traffic()).open([np.flatnonzero(home == g) for g in np.unique(home)], 4)
    for piece in np.array_split(rng.permutation(np.flatnonzero(speaks)), pieces):
        collector.add(piece, vectors[piece], weights[piece])
    for partial, group in zip(collector.close(), np.unique(home[speaks == 1]), strict=True):
        members = np.flatnonzero((home == group) & (speaks == 1))
        assert partial.devices.tolist() == members.tolist()
        np.testing.assert_allclose(
            partial.mean, np.average(vectors[members], axis=0, weights=weights[members])
        )


@given(st.lists(st.integers(0, 70), min_size=1, max_size=6), st.integers(1, 20), st.integers(1, 3))
def test_each_epoch_uses_every_row_once_whoever_else_trains(sizes, batch_size, epochs):
    keys, sizes = derive(5, np.arange(len(sizes))), np.array(sizes)
    together = plan_batches(keys, sizes, batch_size, epochs)
    for device, rows in enumerate(sizes):
        alone = plan_batches(keys[device : device + 1], sizes[device : device + 1], batch_size, epochs)
        assert together.positions[together.member == device].tolist() == alone.positions.tolist()
        used = [row for batch, size in zip(alone.positions, alone.sizes, strict=True) for row in batch[:size]]
        assert np.sort(np.reshape(used, (epochs, rows))).tolist() == [list(range(rows))] * epochs


def test_a_part_epoch_takes_that_share_of_the_steps_and_epochs_differ():
    assert len(plan_batches(derive(1), np.array([300]), 10, 0.1).step) == 3
    first, second = plan_batches(derive(1), np.array([50]), 50, 2).positions
    assert first.tolist() != second.tolist()


def test_a_part_epoch_of_large_devices_is_the_start_of_the_whole_one():
    keys, rows = derive(1, np.arange(3)), np.array([30_000, 0, 41])
    part, whole = plan_batches(keys, rows, 64, 0.1), plan_batches(keys, rows, 64, 1)
    assert (
        part.positions.tolist() == whole.positions[whole.step < np.array([47, 0, 1])[whole.member]].tolist()
    )


def test_derived_randomness_is_even_and_unrelated_between_keys():
    assert np.histogram(uniform(derive(0, np.arange(100_000))), 10)[0] == pytest.approx(
        [10_000] * 10, rel=0.05
    )
    words = scramble(derive(0, np.arange(4))[:, None], np.arange(50_000)).astype(float)
    assert np.abs(np.corrcoef([*words, np.roll(words[0], 1)]) - np.eye(5)).max() < 0.03


@given(st.integers(1, 700), st.floats(1e-20, 1e10))
def test_int8_errs_by_half_a_step_at_most(length, size):
    vectors = (np.random.default_rng(2).normal(size=(2, length)) * size).astype(np.float32)
    assert np.abs(through_int8(vectors) - vectors).max() <= np.abs(vectors).max() / 253


def test_error_feedback_delivers_what_rounding_drops():
    vector, residuals = np.array([[1.0, 0.001, 0.0]]), np.zeros((1, 3))
    assert through_int8(vector)[0, 1] == 0
    sent = sum(with_feedback(residuals, np.array([0]), vector) for _ in range(200))
    np.testing.assert_allclose(sent, 200 * vector, atol=0.005)
    assert 4 * 10**6 / int8_size(10**6) > 3.9


@pytest.mark.parametrize("count", [2, 5, 100])
def test_class_scores_from_summed_tallies_are_scikit_learns(count):
    rng = np.random.default_rng(3)
    y = rng.choice(count, 4000, p=np.arange(count, 0, -1) ** 3 / (np.arange(count, 0, -1) ** 3).sum())
    logits, rule = rng.normal(size=(4000, count)) * 2 + 3 * np.eye(count)[y], Classes(count, bins=2048)
    scores = rule.read(sum(rule.tally(logits[rows], y[rows]) for rows in np.array_split(np.arange(4000), 7)))
    guess, constant = logits.argmax(1), np.full(4000, np.bincount(y).argmax())
    for found, answers in ((scores.metrics, guess), (scores.baseline, constant)):
        assert found["accuracy"] == pytest.approx(metrics.accuracy_score(y, answers))
        assert found["macro_f1"] == pytest.approx(metrics.f1_score(y, answers, average="macro"))
    if count == 2:
        assert scores.metrics["f1"] == pytest.approx(metrics.f1_score(y, guess))
        odds = logits[:, 1] - logits[:, 0]
        assert scores.metrics["pr_auc"] == pytest.approx(metrics.average_precision_score(y, odds), abs=0.003)


def test_noise_in_empty_cells_invents_no_class():
    rule = Classes(2)
    scores = rule.read(np.array([900.0, 0, 0, 100, 6, -4]), noise=5)
    assert scores.metrics["macro_f1"] == 1


def test_a_tuned_threshold_finds_a_rare_class_that_even_odds_never_call():
    rng, rule = np.random.default_rng(4), Classes(2, bins=2048)
    odds = rng.normal(-6, 1.3, 200_000)
    y = (rng.random(len(odds)) < 1 / (1 + np.exp(-odds))).astype(int)
    threshold = rule.best_threshold(rule.tally(np.stack([0 * odds, odds], 1), y))
    best = max(metrics.f1_score(y, odds > cut) for cut in np.arange(-5, -1, 0.25))
    assert metrics.f1_score(y, odds > threshold) > 0.95 * best > metrics.f1_score(y, odds > 0)


def test_regression_scores_are_in_the_labels_own_unit():
    rng, rule = np.random.default_rng(5), Numbers(centre=500, scale=80, bins=240)
    y = rng.normal(size=1000)
    outputs = y + rng.normal(0, 0.3, 1000)
    scores, truth, guess = rule.read(rule.tally(outputs, y)), y * 80 + 500, outputs * 80 + 500
    assert scores.metrics == pytest.approx(
        {
            "rmse": metrics.root_mean_squared_error(truth, guess),
            "mae": metrics.mean_absolute_error(truth, guess),
            "r2": metrics.r2_score(truth, guess),
        }
    )
    assert scores.baseline["mae"] == pytest.approx(np.abs(truth - 500).mean())
