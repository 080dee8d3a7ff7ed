"""The table that a device releases has the noise that it is charged for."""

import math

import numpy as np
import pytest
from scipy.stats import norm

from tierfed.data.fleet import Shards
from tierfed.data.schema import Schema
from tierfed.privacy.accounting import Charge
from tierfed.privacy.activations import Release, noised_labels, release

SCHEMA = Schema(kind="tensor", classes=("0", "1"), shape=(4,))
FAINT = Charge(1e-4)


def released(x, y, cost, clip=2.0):
    shards = Shards(x, y, np.arange(len(y)), np.array([0, len(y)]))
    return release(np.copy, shards, shards.rows, SCHEMA, clip, cost)


def test_activations_get_noise_for_any_two_points_of_the_ball():
    x, y = np.zeros((20_000, 4), "f"), np.zeros(20_000, np.int64)
    activations, _ = released(x, y, Release(FAINT, Charge(1.5), FAINT))
    assert activations.std(axis=0) == pytest.approx(2 * 2.0 * 1.5, rel=0.04)


def test_no_row_lies_outside_the_ball_and_their_order_is_secret():
    x = np.float32([[1e30, 0, 0, 0], [0, np.nan, 0, 0], [0, 0, -50, 0], *[[0, 0, 0, 1]] * 97])
    activations, labels = released(x, np.arange(100) // 50, Release(FAINT, FAINT, FAINT))
    spread = np.linalg.norm(activations[:, None] - activations, axis=2)
    assert np.isfinite(spread).all() and spread.max() < 2 * 2.0 + 0.01
    assert labels.sum() == 50 and (np.diff(labels) < 0).sum() > 5


def test_the_number_of_rows_is_noised_even_for_a_device_with_none():
    x, y = np.ones((200, 4), "f"), np.ones(200, np.int64)
    counts = [len(released(x, y, Release(Charge(20.0), FAINT, FAINT))[1]) for _ in range(200)]
    assert np.std(counts) == pytest.approx(20, rel=0.35)
    shards = Shards(x, y, np.arange(0), np.array([0, 0]))
    assert len(release(np.copy, shards, shards.rows, SCHEMA, 1.0, Release(Charge(5.0), FAINT, FAINT))[1]) >= 1


def test_labels_change_as_often_as_their_charge_implies():
    real = np.ones(40_000, bool)
    changed = noised_labels(np.zeros(40_000, np.int64), real, 2, Charge(0.7)).mean()
    assert changed == pytest.approx(norm.cdf(-1 / (2 * 0.7)), abs=0.015)
    numbers = noised_labels(np.full(40_000, 1e9), real, 1, Charge(0.5))
    assert (numbers.mean(), numbers.std()) == pytest.approx((3, 3), rel=0.04)


def test_activations_and_labels_together_cost_one_release():
    cost = Release.at(2.0, FAINT)
    assert math.hypot(1 / cost.activations.noise, 1 / cost.labels.noise) == pytest.approx(1 / 2.0)
    assert Release.stated(cost.activations.noise).labels.noise == pytest.approx(cost.labels.noise)
