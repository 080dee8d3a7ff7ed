"""Tallies against scikit-learn and sorted scores."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from tierfed.core.anomalies import Anomalies
from tierfed.core.marking import Marking, in_detail
from tierfed.core.metrics import Classes, by_class


@given(seed=st.integers(0, 999), size=st.floats(0.01, 30), share=st.floats(0.05, 0.9))
def test_summed_tallies_give_the_scores_of_all_rows(seed, size, share):
    rng = np.random.default_rng(seed)
    y = (rng.random(2000) < share).astype(np.float32)
    scores = size * rng.lognormal(y, 0.8)
    marking = Marking(in_detail(Anomalies(threshold=2 * size)))
    found = marking.read(
        sum(marking.tally(scores[part], y[part], 0, 0) for part in np.split(np.arange(2000), 4))
    )
    alarms = scores > 2 * size
    assert found.metrics == pytest.approx(
        {
            "roc_auc": metrics.roc_auc_score(y, scores),
            "pr_auc": metrics.average_precision_score(y, scores),
            "f1": metrics.f1_score(y, alarms),
            "accuracy": metrics.accuracy_score(y, alarms),
            "recall": alarms[y == 1].mean(),
            "false_alarms": alarms[y == 0].mean(),
            "loss": np.mean(scores[y == 0] ** 2),
        },
        abs=0.01,
    )
    assert found.baseline["f1"] == pytest.approx(metrics.f1_score(y, np.full(2000, y.mean() > 0.5)))


@pytest.mark.parametrize(("rows", "wanted"), [(30, 0.01), (200, 0.05), (5000, 0.01)])
def test_new_rows_raise_the_share_of_alarms_asked_for(rows, wanted):
    rng, rule = np.random.default_rng(0), in_detail(Anomalies(false_alarms=wanted))
    tallies = (rule.tally(rng.random(rows), np.zeros(rows)) for _ in range(300))
    passing = np.mean([1 - rule.best_threshold(tally) for tally in tallies])
    assert passing == pytest.approx(max(wanted, 1 / (rows + 1)), rel=0.2)


def test_a_noisy_histogram_gives_a_fair_threshold_or_none():
    rng, rule = np.random.default_rng(0), in_detail(Anomalies(), private=True)
    scores = 0.3 * np.sqrt(rng.chisquare(8, 10_000) / 8)
    tally = rule.tally(scores, np.zeros(len(scores)))
    shares = [(scores > rule.best_threshold(rng.normal(tally, 15), 15)).mean() for _ in range(200)]
    assert 0.004 < np.median(shares) < 0.015 and max(shares) < 0.04
    assert rule.best_threshold(rng.normal(tally, 2000), 2000) == 0
    assert rule.decide(scores[:2]).tolist() == [-1, -1]


@given(
    score=st.floats(0, allow_nan=False) | st.just(np.nan),
    label=st.integers(0, 1),
    cut=st.sampled_from([0, 1.0]),
)
def test_one_row_moves_a_tally_by_its_sensitivity(score, label, cut):
    rule = in_detail(Anomalies(cut), private=True)
    assert np.linalg.norm(rule.tally(np.array([score]), np.array([label]))) == pytest.approx(rule.sensitivity)


def test_each_class_has_the_scores_of_scikit_learn():
    rng, rule = np.random.default_rng(0), Classes(4)
    logits, y = rng.normal(size=(300, 4)), rng.integers(5, size=300)
    found = by_class(list("abcd"), rule.read(rule.tally(logits, y)).details["confusion"])
    expected = metrics.precision_recall_fscore_support(y, logits.argmax(axis=1), labels=range(4))
    for key, values in zip(("precision", "recall", "f1", "rows"), expected, strict=True):
        assert [own[key] for own in found.values()] == pytest.approx(values)
