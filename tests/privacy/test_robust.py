import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tierfed.core.errors import InputError
from tierfed.core.sums import Partial, merge
from tierfed.privacy.robust import combine, fewest_parts, outliers

RULES = ["norm", "median", "trimmed", "krum"]
seeds = st.integers(0, 2**32)


def parts_of(means, weights=None):
    weights = np.ones(len(means)) if weights is None else weights
    return [
        Partial(m * w, float(w), np.array([i])) for i, (m, w) in enumerate(zip(means, weights, strict=True))
    ]


def obvious(means, rule, bad):
    if rule == "median":
        return np.median(means, axis=0)
    if rule == "trimmed":
        return np.sort(means, axis=0)[bad:-bad].mean(axis=0)
    if rule == "norm":
        bound = np.median([np.linalg.norm(mean) for mean in means])
        return np.mean([mean * min(1, bound / np.linalg.norm(mean)) for mean in means], axis=0)
    near = len(means) - bad - 2
    scores = [sum(sorted(((a - b) ** 2).sum() for b in means)[1 : near + 1]) for a in means]
    return means[np.argsort(scores)[:-bad]].mean(axis=0)


def local_updates(rng, sizes, skew):
    """One epoch of softmax regression on each device, with classes in Dirichlet proportions."""
    centres, updates = rng.normal(size=(10, 20)) * 0.4, []
    for size in sizes:
        y = rng.choice(10, size, p=rng.dirichlet(np.full(10, skew)))
        x, weights = centres[y] + rng.normal(size=(size, 20)), np.zeros((20, 10))
        for batch in np.array_split(np.arange(size), math.ceil(size / 32)):
            odds = np.exp(x[batch] @ weights)
            weights -= (
                0.05 * x[batch].T @ (odds / odds.sum(1, keepdims=True) - np.eye(10)[y[batch]]) / len(batch)
            )
        updates.append(weights.ravel())
    return np.array(updates)


@pytest.mark.parametrize("rule", RULES)
@given(seed=seeds, count=st.integers(5, 20), length=st.sampled_from([1, 7, 30_001]))
def test_each_rule_equals_its_obvious_version(rule, seed, count, length):
    means = np.random.default_rng(seed).normal(size=(count, length))
    result = combine(parts_of(means, np.full(count, 7)), rule, liars=0.2)
    np.testing.assert_allclose(result.mean, obvious(means, rule, count // 5), atol=1e-12)
    assert result.weight == 7 * (count - count // 5 if rule == "krum" else count)
    assert result.devices.tolist() == list(range(count))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("scale", [-10, -1e6, 1e90, 1e200, math.inf, math.nan])
@pytest.mark.parametrize("claim", [100, 1e12, 0, -100, math.nan])
def test_a_fifth_of_liars_cannot_turn_the_update(rule, scale, claim):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=200)
    means, weights = truth + 0.5 * rng.normal(size=(15, 200)), rng.integers(50, 150, 15).astype(float)
    means[:3], weights[:3] = means[:3] * scale, claim
    with np.errstate(invalid="ignore"):
        parts = parts_of(means, weights)
    result = combine(parts, rule, liars=0.2)
    assert np.linalg.norm(result.mean - truth) < (0.7 if rule == "norm" else 0.35) * np.linalg.norm(truth)
    assert result.weight < 2 * weights[3:].sum()


@given(weights=st.lists(st.integers(1, 10**9), min_size=3, max_size=30), liars=st.floats(0.01, 0.49))
def test_the_heaviest_parts_never_hold_half_the_weight(weights, liars):
    shares = combine(parts_of(np.eye(len(weights)), weights), "norm", liars=liars).mean
    assert shares.sum() == pytest.approx(1)
    assert np.sort(shares)[-max(1, int(liars * len(weights))) :].sum() < 0.5


def test_a_given_bound_clips_and_plausible_weights_count_in_full():
    parts = parts_of(np.random.default_rng(0).normal(size=(10, 4)), np.arange(20, 30))
    np.testing.assert_allclose(combine(parts, "norm", liars=0.2, bound=99).mean, merge(parts).mean)
    assert np.linalg.norm(combine(parts[:1], "norm", liars=0.2, bound=0.01).mean) == pytest.approx(0.01)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("liars", [0, 0.1, 0.2, 1 / 3, 0.4, 0.45])
def test_fewest_parts_is_where_a_rule_starts_to_work(rule, liars):
    fewest = fewest_parts(rule, liars)
    for count in range(fewest, fewest + 12):
        np.testing.assert_allclose(combine(parts_of(np.ones((count, 2))), rule, liars=liars).mean, 1)
    with pytest.raises(InputError, match=f"needs {fewest}"):
        combine(parts_of(np.ones((fewest - 1, 2))), rule, liars=liars)


def test_bad_arguments_are_refused():
    assert [fewest_parts(rule, 0.2) for rule in RULES] == [3, 3, 3, 5]
    parts = parts_of(np.ones((5, 2)))
    with pytest.raises(InputError, match="Did you mean 'median'"):
        combine(parts, "medain", liars=0.2)
    with pytest.raises(InputError, match="below a half"):
        combine(parts, "median", liars=0.5)
    with pytest.raises(InputError, match="bound"):
        combine(parts, "norm", liars=0.2, bound=0)
    with pytest.raises(InputError, match="lengths"):
        combine(parts + parts_of(np.ones((1, 3))), "median", liars=0.2)


@pytest.mark.parametrize("skew", [0.05, 0.5, 100])
@pytest.mark.parametrize("spread", [0, 1, 2.5])
def test_honest_devices_are_seldom_outliers(skew, spread):
    rng, alarms = np.random.default_rng(0), []
    for _ in range(8):
        sizes = np.clip(rng.lognormal(5, spread, 15), 1, 10_000).astype(int)
        alarms.append(outliers(parts_of(local_updates(rng, sizes, skew), sizes)))
    assert np.mean(alarms) <= 0.02


@pytest.mark.parametrize("skew", [0.05, 0.5, 100])
@pytest.mark.parametrize("scale", [-10, 20, -1e80, math.nan])
def test_flipped_and_scaled_updates_are_outliers(skew, scale):
    rng = np.random.default_rng(0)
    sizes = rng.integers(150, 400, 15)
    updates = local_updates(rng, sizes, skew)
    updates[:3] *= scale
    assert np.flatnonzero(outliers(parts_of(updates, sizes))).tolist() == [0, 1, 2]


def test_there_is_no_verdict_on_few_or_agreeing_parts():
    assert not outliers([]).any() and not outliers(parts_of(np.array([[1.0], [1.0], [1e9]]))).any()
    assert not outliers(parts_of(np.zeros((5, 3)))).any()
    assert not outliers(parts_of(np.array([[1.0], [1.0], [1.0], [1.1]]))).any()
    assert outliers(parts_of(np.array([[1.0], [1.0], [1.0], [-1.0]]))).tolist() == [False] * 3 + [True]
