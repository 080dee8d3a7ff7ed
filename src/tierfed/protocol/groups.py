"""Which devices are summed together."""

from dataclasses import dataclass

import numpy as np

from tierfed.core.arrays import Ids


@dataclass(frozen=True)
class Group:
    """Devices, in ascending order, whose vectors `edge` adds into one sum."""

    edge: int
    devices: Ids


def form_groups(devices: Ids, edges: Ids, *, min_group: int, max_group: int | None) -> list[Group]:
    """Split each edge's devices into even groups of `min_group` to `max_group`; `edges[i]` has `devices[i]`.

    The result depends only on who is at which edge, so groups are stable between rounds. `min_group` wins
    where both bounds cannot hold, and `max_group=None` gives one group an edge. An edge with too few
    devices hands them to the edge with the nearest number.

    >>> groups = form_groups(np.arange(7), np.array([0, 0, 0, 0, 0, 0, 4]), min_group=3, max_group=4)
    >>> [(group.edge, group.devices.tolist()) for group in groups]
    [(0, [0, 1, 2, 3]), (0, [4, 5, 6])]
    """
    if min_group < 1 or (max_group is not None and max_group < 1):
        raise ValueError("A group needs room for at least one device.")
    if len(devices) != len(edges):
        raise ValueError(f"{len(devices)} devices need as many edges, not {len(edges)}.")
    if len(devices) < min_group:
        return []
    numbers, places, counts = np.unique(edges, return_inverse=True, return_counts=True)
    hosts = _hosts(numbers, counts, min_group)[places]
    order = np.lexsort((devices, hosts))
    owners, starts = np.unique(hosts[order], return_index=True)
    groups = []
    for edge, members in zip(owners.tolist(), np.split(devices[order], starts[1:]), strict=True):
        wanted = 1 if max_group is None else -(-len(members) // max_group)
        parts = np.array_split(members, min(wanted, len(members) // min_group))
        groups += [Group(edge, part) for part in parts]
    return groups


def _hosts(numbers: Ids, counts: Ids, min_group: int) -> Ids:
    """For each of the ascending edge `numbers`, the edge that sums its devices."""
    hosts = numbers[counts >= min_group]
    if not len(hosts):
        return _pooled(numbers, counts, min_group)
    above = np.searchsorted(hosts, numbers).clip(max=len(hosts) - 1)
    lower, upper = hosts[(above - 1).clip(min=0)], hosts[above]
    nearest: Ids = np.where(abs(numbers - lower) <= abs(upper - numbers), lower, upper)
    return nearest


def _pooled(numbers: Ids, counts: Ids, min_group: int) -> Ids:
    """No edge has enough alone, so runs of neighbours pool theirs at the first of each run."""
    hosts = numbers.copy()
    start = pooled = 0
    for place, count in enumerate(counts.tolist()):
        pooled += count
        if pooled >= min_group:
            # Written to the end, so that a last run that stays too short joins this one.
            hosts[start:] = numbers[start]
            start, pooled = place + 1, 0
    return hosts
