import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tierfed.core.errors import InputError
from tierfed.protocol.clusters import (
    TURN,
    Directory,
    Representative,
    Site,
    distance,
    form_clusters,
    https,
    on_duty,
    rough,
)

OSLO, ROME, LIMA = (59.91, 10.75), (41.9, 12.5), (-12.05, -77.04)
positions = st.tuples(st.floats(-90, 90), st.floats(-180, 180)).map(rough)


def sites(*places):
    return tuple(
        Site(id=id, name=f"e{id}", address="e:1", position=at) for id, at in enumerate((None, *places))
    )


def around(centre, count, seed=0):
    rng = random.Random(seed)
    return [rough((centre[0] + rng.gauss(0, 0.3), centre[1] + rng.gauss(0, 0.3))) for _ in range(count)]


def order(directory, position, device=0):
    return [site.id for site in directory.route(device, position)]


def test_centres_are_the_means_of_their_crowds_and_route_to_the_nearest_edge():
    crowds, edges = [around(city, 20) for city in (OSLO, ROME, LIMA)], sites((55, 12), (45, 9), (0, -70))
    clusters = form_clusters([spot for crowd in crowds for spot in crowd], edges)
    for cluster, crowd in zip(clusters, crowds, strict=True):
        assert cluster.centre == pytest.approx(np.mean(crowd, axis=0), abs=0.02)
    directory = Directory(edges=edges, clusters=clusters)
    assert [order(directory, city) for city in (OSLO, ROME, LIMA)] == [
        [1, 2, 3, 0],
        [2, 1, 3, 0],
        [3, 2, 1, 0],
    ]


def test_edges_without_positions_each_get_a_crowd_and_keep_it_as_it_moves():
    edges = sites(None, None, None)
    first = form_clusters(around(OSLO, 9) + around(ROME, 9) + around(LIMA, 9), edges)
    before = [order(Directory(edges=edges, clusters=first), city)[0] for city in (OSLO, ROME, LIMA)]
    assert sorted(before) == [1, 2, 3]
    second = form_clusters(around((65, 20), 9) + around(ROME, 9) + around(LIMA, 9), edges, first)
    assert [
        order(Directory(edges=edges, clusters=second), city)[0] for city in ((65, 20), ROME, LIMA)
    ] == before


def test_a_crowd_on_the_date_line_has_its_centre_there():
    crowd = [(0, 179.5), (0, -179.5), (1, 179.5), (1, -179.5)]
    assert distance(form_clusters(crowd, sites((0, 170), OSLO))[0].centre, (0.5, 180)) < 1e-3


@pytest.mark.parametrize("edges", [sites(OSLO, (0, -70)), sites(None, None)])
def test_no_centre_gives_away_one_or_two_devices(edges):
    clusters = form_clusters([*around(OSLO, 5), LIMA, LIMA], edges)
    assert clusters
    assert all(distance(cluster.centre, LIMA) > 0.1 for cluster in clusters)


def test_devices_without_positions_spread_over_the_separate_edges():
    directory = Directory(edges=sites(OSLO, None, ROME))
    assert [order(directory, None, device)[0] for device in range(6)] == [1, 2, 3, 1, 2, 3]


@given(st.lists(positions, max_size=12), st.lists(st.none() | positions, max_size=4), st.none() | positions)
def test_every_route_tries_each_edge_once_and_the_cloud_last(devices, places, position):
    edges = sites(*places)
    directory = Directory(edges=edges, clusters=form_clusters(devices, edges))
    route = order(Directory.model_validate_json(directory.model_dump_json()), position)
    assert (sorted(route), route[-1]) == (list(range(len(edges))), 0)


def test_representatives_take_turns_within_their_cluster():
    offers = [Representative(id=id, address="r:1", cluster=id // 10, edge=1) for id in (12, 10, 11, 20)]
    turns = [[one.id for one in on_duty(offers, turn * TURN)] for turn in range(4)]
    assert turns == [[10, 20], [11, 20], [12, 20], [10, 20]]


@pytest.mark.parametrize("text", ["", "1", "1,2,3", "91,0", "0,181", "nan,0", "north,east"])
def test_a_bad_position_is_named(text):
    with pytest.raises(InputError, match="not a position"):
        rough(text)


@pytest.mark.parametrize(
    "text", ["", "http://a", "a:0", "a:99999", "a/b", "u@a", "a b", "a..b", "a?x", "[::1"]
)
def test_a_bad_address_is_named(text):
    with pytest.raises(InputError, match="not an address"):
        https(text)


def test_addresses_have_one_form():
    assert [https(text) for text in ("A.org", "https://a.org:1/", "[::1]:2")] == [
        "https://a.org:443",
        "https://a.org:1",
        "https://[::1]:2",
    ]
