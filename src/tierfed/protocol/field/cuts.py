"""Which device holds which layers in a step, and who is summed with whom.

A device uploads only the layers that it holds. So a group has one cut, and a cut is given to enough devices
for a group or to none: a sum in which some layer came from one device alone would show that device's update.
"""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from tierfed.core.job import Job
from tierfed.protocol.field.messages import Ask, Offer, Seat, Task
from tierfed.protocol.groups import Group
from tierfed.protocol.questions import groups_for


def granted(wishes: Mapping[int, int], fewest: int) -> dict[int, int]:
    """Each device's cut: its wish, or a shallower one, which it can also hold, so that `fewest` share each.

    >>> granted({1: 0, 2: 0, 3: 1, 4: 2, 5: 2, 6: 2}, 3)
    {1: 0, 2: 0, 3: 0, 4: 2, 5: 2, 6: 2}
    """
    order = sorted(wishes, key=lambda device: (wishes[device], device))
    cuts, start = dict[int, int](), 0
    while start < len(order):
        cut, end = wishes[order[start]], start + fewest
        while end < len(order) and wishes[order[end]] == cut:
            end += 1
        end = len(order) if len(order) - end < fewest else end
        cuts |= dict.fromkeys(order[start:end], cut)
        start = end
    return cuts


def groups_by_cut(
    job: Job, edges: Mapping[int, int], cuts: Mapping[int, int | None], *, statistics: bool
) -> list[Group]:
    """The groups of the devices in `edges`."""
    # An edge knows the rows and scores of devices with a cut, so they would not hide one that has none.
    together = statistics and job.protection == "plain"
    alike: dict[int | None, list[int]] = {}
    for device in edges:
        alike.setdefault(None if together else cuts.get(device), []).append(device)
    return [
        group
        for devices in alike.values()
        for group in groups_for(
            job, np.array(devices), np.array([edges[d] for d in devices]), statistics=statistics
        )
    ]


def seating(
    job: Job, offer: Offer, edges: Mapping[int, int], wishes: Mapping[int, int | None], *, statistics: bool
) -> list[dict[str, int]] | str:
    """The fields of a `Seat` for each device in `edges`, or else what the step waits for."""
    cuts: dict[int, int] = {}
    if splitting := offer.split:
        cuts = {device: min(wishes.get(device) or 0, len(splitting.cuts) - 1) for device in edges}
        if job.method == "vertical":
            holders = Counter(cuts.values())
            for place, party in enumerate(division.party for division in splitting.cuts):
                if party and holders[place] != 1:
                    return f"one device with the column {party.name!r}, where there are {holders[place]}"
            edges = dict.fromkeys(edges, min(edges.values()))
        elif job.unit:  # Only noised activations may leave, so a device scores with the whole model.
            cuts = dict.fromkeys(cuts, int(statistics))
        else:
            cuts = granted(cuts, 1 if job.protection == "plain" else job.min_group)
    hosts = {
        device: group.edge
        for group in groups_by_cut(job, edges, cuts, statistics=statistics)
        for device in group.devices.tolist()
    }
    relays = Counter(hosts.values() if job.method == "split" and not statistics else ())
    return [
        {"device": device, "edge": edge, "relay": relays[edge] or 1} | ({"cut": cuts[device]} if cuts else {})
        for device, edge in hosts.items()
    ]


def edge_groups(job: Job, task: Task, own: list[int], devices: list[int], turn: int) -> list[list[int]]:
    """An edge's groups in a turn, from those `devices` of its `own` that are there."""
    if job.method == "split" and not task.ask.statistics:
        in_order = [seat.device for seat in sorted(task.seats, key=lambda s: s.slot) if seat.device in own]
        return [[in_order[turn % len(own)]]]
    cuts = {seat.device: seat.cut for seat in task.seats}
    groups = groups_by_cut(job, dict.fromkeys(devices, 0), cuts, statistics=task.ask.statistics)
    return [group.devices.tolist() for group in groups]


def turns(ask: Ask, seat: Seat) -> int:
    """How many turns a step has at a seat's edge."""
    return ask.turns * seat.relay


def narrowed(offer: Offer, ask: Ask, seat: Seat) -> Ask:
    """A step as one seat sees it."""
    if offer.split is None or seat.cut is None or ask.statistics:
        return ask
    return ask.model_copy(update={"length": ask.length - offer.size + offer.split.cuts[seat.cut].size})


def smallest(offer: Offer) -> int:
    """The fewest weights that a device can hold in a job."""
    return min(cut.size for cut in offer.split.cuts) if offer.split else offer.size
