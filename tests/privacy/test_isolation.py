import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tierfed.core.errors import InputError
from tierfed.core.sums import Partial
from tierfed.privacy.isolation import Isolation

ALONE = [[device] for device in range(9)]
GROUPS = [[0, 1, 2], [3, 4, 5], [6, 7, 8]]


def observe(isolation, groups, liars):
    parts = [Partial(np.zeros(1), 1.0, np.array(group)) for group in groups]
    flags = np.array([bool(set(group) & set(liars)) for group in groups])
    return isolation.observe(parts, flags).tolist()


def test_a_device_goes_after_four_outliers_and_is_reported_once():
    isolation = Isolation(9)
    assert [observe(isolation, ALONE, [2]) for _ in range(6)] == [[], [], [], [2], [], []]
    assert np.flatnonzero(isolation.isolated).tolist() == [2]


def test_now_and_then_is_forgiven_but_most_of_the_time_is_not():
    isolation = Isolation(9)
    for turn in range(200):
        observe(isolation, ALONE, [0] * (turn % 3 == 0) + [1] * (turn % 4 != 0))
    assert np.flatnonzero(isolation.isolated).tolist() == [1]


def test_sitting_out_clears_nothing():
    isolation = Isolation(9)
    for _ in range(4):
        observe(isolation, ALONE, [0])
        observe(isolation, ALONE[1:], [])
    assert isolation.isolated[0]


def test_a_fixed_group_goes_together_and_later():
    isolation = Isolation(9)
    assert [observe(isolation, GROUPS, [4]) for _ in range(12)] == [[]] * 11 + [[3, 4, 5]]


@given(seed=st.integers(0, 2**32))
def test_changing_groups_single_out_the_liars(seed):
    rng, isolation = np.random.default_rng(seed), Isolation(30)
    for _ in range(30):
        present = rng.permutation(np.flatnonzero(~isolation.isolated))
        observe(isolation, np.array_split(present, len(present) // 3), [5, 6, 7])
    assert np.flatnonzero(isolation.isolated).tolist() == [5, 6, 7]


@given(st.lists(st.tuples(st.sampled_from([ALONE, GROUPS]), st.sets(st.integers(0, 8))), max_size=8))
def test_only_a_minority_goes_and_a_checkpoint_changes_nothing(history):
    steady, resumed = Isolation(9), Isolation(9)
    for isolation in (steady, resumed):
        isolation.trust([8])
    for groups, liars in history * 5:
        state, resumed = resumed.state(), Isolation(9)
        resumed.restore(state)
        assert observe(steady, groups, liars) == observe(resumed, groups, liars)
    assert steady.isolated.sum() <= 4 and not resumed.isolated[8]


def test_trust_readmits_for_good():
    isolation = Isolation(9)
    for _ in range(4):
        observe(isolation, ALONE, [1, 2])
    isolation.trust([1])
    for _ in range(20):
        observe(isolation, ALONE, [1, 2])
    assert np.flatnonzero(isolation.isolated).tolist() == [2]


def test_unknown_devices_and_foreign_checkpoints_are_refused():
    with pytest.raises(InputError, match="no device -1"):
        Isolation(9).trust([-1])
    with pytest.raises(InputError, match="9 devices"):
        Isolation(9).restore(Isolation(8).state())
