"""No sum may show one device's layers, whatever cuts devices ask for."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tierfed.core.cuts import Cut
from tierfed.core.job import Job
from tierfed.protocol.field import cuts
from tierfed.protocol.field.messages import Ask, Offer, Seat, Task
from tierfed.protocol.field.splitting import Division, Piece, Splitting, places, taken

COST = Cut("a", 1, 1, 0, 1, 1)
PIECES = [Piece(digest="0" * 64, place=(0, 1), spans=((0, size),)) for size in (2, 5, 9)]
SPLIT = Splitting(cuts=tuple(Division(cut=COST, front=piece) for piece in PIECES), uncut=COST)
OFFER = Offer.model_construct(split=SPLIT, size=9)
ASK = Ask(job="0" * 16, step=1, kind="round", length=10, brief="b")
FLEETS = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), min_size=5, max_size=40)


def seated(job, fleet):
    edges, wishes = (dict(enumerate(column)) for column in zip(*fleet, strict=True))
    found = cuts.seating(job, OFFER, edges, wishes, statistics=False)
    return Task(
        ask=ASK, seats=[Seat(slot=-seat["device"] % 100, **seat) for seat in found], patience=1
    ), wishes


@given(FLEETS, st.integers(3, 5))
def test_every_group_has_one_cut_and_enough_members_and_nobody_gets_more_than_it_asked(fleet, fewest):
    job = Job(method="splitfed", engine="field", min_group=fewest)
    task, wishes = seated(job, fleet)
    seats, grouped = {seat.device: seat for seat in task.seats}, []
    for edge in {seat.edge for seat in task.seats}:
        own = [seat.device for seat in task.seats if seat.edge == edge]
        for group in cuts.edge_groups(job, task, own, own, 0):
            assert len(group) >= fewest
            (length,) = {cuts.narrowed(OFFER, ASK, seats[device]).length for device in group}
            assert length == PIECES[seats[group[0]].cut].size + 1
            grouped += group
    assert sorted(grouped) == sorted(wishes) and all(seats[d].cut <= wish for d, wish in wishes.items())
    if min(Counter(wishes.values()).values()) >= fewest:
        assert {device: seat.cut for device, seat in seats.items()} == wishes


@given(FLEETS)
def test_statistics_of_a_device_with_the_whole_model_are_masked_only_among_its_like(fleet):
    job, (edges, wishes) = (
        Job(method="splitfed", engine="field"),
        (dict(enumerate(c)) for c in zip(*fleet, strict=True)),
    )
    seats = [Seat(slot=0, **seat) for seat in cuts.seating(job, OFFER, edges, wishes, statistics=True)]
    task, cut_of = (
        Task(ask=ASK.model_copy(update={"kind": "census"}), seats=seats, patience=1),
        {s.device: s.cut for s in seats},
    )
    at_edges = [
        [seat.device for seat in seats if seat.edge == edge] for edge in {seat.edge for seat in seats}
    ]
    groups = [group for own in at_edges for group in cuts.edge_groups(job, task, own, own, 0)]
    assert sum(map(len, groups)) == len(fleet)
    assert all(len(group) >= 3 and len({cut_of[device] for device in group}) == 1 for group in groups)


@given(FLEETS)
def test_in_a_relay_each_device_at_an_edge_has_one_turn_in_the_order_of_slots(fleet):
    job = Job(method="split", engine="field")
    task, _ = seated(job, fleet)
    for edge in {seat.edge for seat in task.seats}:
        seats = sorted((seat for seat in task.seats if seat.edge == edge), key=lambda seat: seat.slot)
        own = sorted(seat.device for seat in seats)
        turns = [cuts.edge_groups(job, task, own, own, turn) for turn in range(cuts.turns(ASK, seats[0]))]
        assert turns == [[[seat.device]] for seat in seats]


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 5)), max_size=5))
def test_spans_place_weights_where_they_were_taken(runs):
    spans, whole = tuple((start, start + length) for start, length in runs), np.arange(40.0)
    own = taken(whole, spans)
    assert own.tolist() == [value for start, stop in spans for value in range(start, stop)]
    assert all(np.array_equal(whole[there], own[here]) for there, here in places(spans))
