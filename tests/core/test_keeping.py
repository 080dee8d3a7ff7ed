import json
from dataclasses import asdict

from hypothesis import given
from hypothesis import strategies as st

from tierfed.core.job import Job
from tierfed.core.keeping import TOLERANCE, Keeper

curves = st.lists(st.floats(0, 0.1), min_size=1, max_size=30)
rules = st.sampled_from(["auto", "best", "last"])


def follow(job, losses, keeper=None, first=1):
    keeper = keeper or Keeper()
    return keeper, [n for n, loss in enumerate(losses, first) if keeper.keeps(job, n, loss)]


@given(curves)
def test_best_is_the_first_lowest_loss(losses):
    keeper, kept = follow(Job(keep="best"), losses)
    assert keeper.kept_round == kept[-1] == losses.index(min(losses)) + 1


@given(curves)
def test_auto_is_the_latest_round_near_the_lowest_loss(losses):
    keeper, kept = follow(Job(keep="auto"), losses)
    near = [n for n, loss in enumerate(losses, 1) if loss <= min(losses) + TOLERANCE]
    assert keeper.kept_round == kept[-1] == near[-1]


def test_auto_ignores_a_small_rise_but_not_overfitting():
    assert follow(Job(keep="auto"), [0.2, 0.05, 0.055, 0.058])[0].kept_round == 4
    assert follow(Job(keep="auto"), [0.6, 0.4, 0.45, 0.7])[0].kept_round == 2


@given(curves)
def test_last_never_sets_a_model_aside(losses):
    keeper, kept = follow(Job(keep="last"), losses)
    assert (keeper.kept_round, kept) == (0, [])


def test_patience_counts_from_the_best_round():
    job = Job(keep="auto", patience=2)
    keeper, _ = follow(job, [0.5, 0.4, 0.401])
    assert not keeper.gives_up(job, 3)
    assert keeper.gives_up(job, 4)
    assert not keeper.gives_up(Job(), 1000)


@given(curves, curves, rules)
def test_a_stored_keeper_goes_on_as_an_unbroken_one(before, after, rule):
    job = Job(keep=rule)
    stored = Keeper(**json.loads(json.dumps(asdict(follow(job, before)[0]))))
    assert follow(job, after, stored, len(before) + 1)[0] == follow(job, before + after)[0]
