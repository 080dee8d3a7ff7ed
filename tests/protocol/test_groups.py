import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tierfed.protocol.groups import form_groups

placements = st.dictionaries(st.integers(0, 10**6), st.integers(0, 12), max_size=150)


def formed(placement, min_group=3, max_group=32):
    devices, edges = (np.array(list(column), np.int64) for column in (placement, placement.values()))
    groups = form_groups(devices, edges, min_group=min_group, max_group=max_group)
    return [(group.edge, group.devices.tolist()) for group in groups]


def at(*edges):
    return dict(enumerate(edges))


@given(placements, st.integers(1, 6), st.none() | st.integers(1, 32))
def test_every_device_is_in_one_even_group_within_the_bounds(placement, min_group, max_group):
    groups = formed(placement, min_group, max_group)
    expected = sorted(placement) if len(placement) >= min_group else []
    assert sorted(device for _, members in groups for device in members) == expected
    for edge in {edge for edge, _ in groups}:
        sizes = [len(members) for owner, members in groups if owner == edge]
        assert edge in placement.values()
        assert min_group <= min(sizes) >= max(sizes) - 1
        if max_group is None:
            assert len(sizes) == 1
        elif max(sizes) > max_group:
            assert sum(sizes) // (len(sizes) + 1) < min_group


@given(placements, st.randoms(use_true_random=False))
def test_the_order_of_devices_does_not_matter(placement, random):
    assert formed(dict(random.sample(list(placement.items()), len(placement)))) == formed(placement)


@given(placements)
def test_devices_go_to_the_nearest_edge_that_has_enough(placement):
    edges = list(placement.values())
    hosts = sorted(edge for edge in set(edges) if edges.count(edge) >= 3)
    for edge, members in formed(placement) if hosts else []:
        assert all(edge == min(hosts, key=lambda host: abs(host - placement[device])) for device in members)


def test_edges_that_are_all_too_small_pool_with_their_neighbours():
    assert formed(at(0, 1, 1, 5, 6, 7, 9)) == [(0, [0, 1, 2]), (5, [3, 4, 5, 6])]


def test_min_group_wins_over_max_group():
    assert formed(at(0, 0, 0, 0, 0), max_group=4) == [(0, [0, 1, 2, 3, 4])]


def test_33_devices_make_two_groups():
    assert [len(members) for _, members in formed(at(*[0] * 33))] == [17, 16]


def test_nonsense_is_refused():
    with pytest.raises(ValueError, match="at least one"):
        formed(at(0), min_group=0)
    with pytest.raises(ValueError, match="as many edges"):
        form_groups(np.arange(3), np.arange(2), min_group=1, max_group=None)
