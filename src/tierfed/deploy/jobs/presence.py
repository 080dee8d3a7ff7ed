"""Who is there, as the cloud sees it from each edge's last report."""

import math
import time
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from tierfed.deploy.jobs.roll import Roll
from tierfed.protocol.field.messages import Report, Standing
from tierfed.protocol.field.patience import SILENCE


class Sighted(NamedTuple):
    at: float
    silence: float
    edge: int
    standing: Standing


class Attendance:
    """One moment's view. The devices of an edge that was given a rest are as it last saw them, until that ends."""

    def __init__(self, roll: Roll[Report], revoked: frozenset[int]) -> None:
        self.now = time.time()  # First, so that a pause in this process makes nobody silent.
        (self.edges, self.since), self.revoked = roll.everyone(), revoked

    def silence(self, edge: int) -> float:
        if edge in self.revoked:
            return math.inf
        return self.now - (self.edges[edge].due if edge in self.edges else self.since)

    def unheard(self, edge: int) -> float:
        """Its silence while the cloud could hear."""
        return math.inf if edge in self.revoked else min(self.silence(edge), self.now - self.since)

    @cached_property
    def devices(self) -> dict[int, Sighted]:
        """Each at the edge that heard it last."""
        found: dict[int, Sighted] = {}
        for edge, heard in self.edges.items():
            overdue = max(self.unheard(edge), 0)
            for seen in heard.said.devices:
                sighted = Sighted(
                    heard.at - seen.age, max(seen.age - seen.rest, 0) + overdue, edge, seen.standing
                )
                if seen.device not in found or found[seen.device].at < sighted.at:
                    found[seen.device] = sighted
        return found

    @cached_property
    def present(self) -> dict[int, Sighted]:
        return {
            d: seen for d, seen in self.devices.items() if seen.silence < SILENCE and d not in self.revoked
        }

    def troubles(self, edges: Iterable[int], devices: Iterable[int]) -> list[tuple[int, str]]:
        """Those of these that are there and say that they cannot work."""
        told = [
            (e, self.edges[e].said.trouble) for e in edges if e in self.edges and self.silence(e) < SILENCE
        ]
        told += [
            (device, self.present[device].standing.trouble) for device in devices if device in self.present
        ]
        return [(who, text) for who, text in told if text]
