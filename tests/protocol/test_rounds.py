import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tierfed.protocol.buffered import Buffer
from tierfed.protocol.rounds import Turn, invite, most_invitations


@given(st.integers(1, 40), st.integers(1, 45), st.integers(1, 30), st.integers(0, 9))
def test_no_device_is_invited_more_often_than_privacy_plans_for(devices, count, rounds, seed):
    cohorts = [invite(seed, number, np.arange(devices), count) for number in range(rounds)]
    assert all(len(set(cohort.tolist())) == min(count, devices) for cohort in cohorts)
    assert np.bincount(np.concatenate(cohorts)).max() <= most_invitations(rounds, devices, count)


def hear(turn, device, now, succeeded=True):
    return turn.hear(np.array([device]), np.array([now]), succeeded=np.array([succeeded]))


def test_late_repeated_and_uninvited_updates_do_not_count():
    turn = Turn.open(np.array([2, 4, 6, 8]), 100, patience=10, quorum=0.5)
    for device, now, succeeded in [
        (2, 101, True),
        (4, 102, False),
        (4, 103, True),
        (5, 104, True),
        (6, 111, True),
    ]:
        turn = hear(turn, device, now, succeeded)
    assert (turn.arrived.tolist(), turn.needed, turn.closes_at) == ([2], 2, 110)


def test_a_turn_closes_as_soon_as_everyone_is_heard_of():
    turn = hear(Turn.open(np.array([0, 1]), 0, patience=None, quorum=0), 0, 3)
    assert turn.closes_at == np.inf
    assert hear(turn, 1, 7, succeeded=False).closes_at == 7


def test_a_buffer_holds_each_device_once_with_the_version_it_started_from():
    buffer, everyone = Buffer(3, size=2, concurrency=2), np.arange(3)
    assert buffer.start(everyone, 0).tolist() == [0, 1]
    buffer.hear(0, succeeded=True)
    assert buffer.start(everyone, 0).tolist() == [2]
    buffer.hear(2, succeeded=True)
    assert buffer.full
    assert np.array(buffer.flush()).tolist() == [[0, 2], [0, 0]]
    buffer.start(everyone, 1)
    buffer.hear(0, succeeded=True)
    buffer.hear(1, succeeded=True)
    assert np.array(buffer.flush()).tolist() == [[0, 1], [1, 0]]
