"""What the live page is told. It has no place for a device's position, rows or scores.

A scene is JSON. Drivers fill in its parts, and `report/live/static/page.js` draws them.
"""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

from tierfed.core.sums import Traffic

Scene = dict[str, Any]
FORMAT = 1
MOST_DRAWN = 20_000
AWAY = -1  # The edge of a device that has no session.
LOGGED = 40
_POINTS = 400
_FIGURES = ("loss", "validation_loss", "devices", "seconds")


class Doing(IntEnum):
    IDLE = 0
    WORKING = 1
    DECLINED = 2
    ISOLATED = 3


def figures(record: Mapping[str, Any]) -> dict[str, float]:
    """A round's numbers by name.

    >>> figures({"round": 2, "loss": 0.5, "left_out": ["a"], "metrics": {"f1": 0.9, "r2": None}})
    {'loss': 0.5, 'metrics/f1': 0.9}
    """
    found = {name: record.get(name) for name in _FIGURES}
    found |= {f"metrics/{name}": value for name, value in record.get("metrics", {}).items()}
    return {k: v for k, v in found.items() if isinstance(v, int | float) and math.isfinite(v)}


class Curves:
    """Each figure's points, evenly thinned as they grow. The first and the newest are always there."""

    def __init__(self) -> None:
        self.round = 0
        self._points: dict[str, list[tuple[int, float]]] = {}
        self._seen: dict[str, tuple[int, int, tuple[int, float]]] = {}  # Count, stride and newest.

    def add(self, number: int, values: Mapping[str, float]) -> None:
        self.round = number
        for name, value in values.items():
            points, point = self._points.setdefault(name, []), (number, float(f"{value:.7g}"))
            count, stride, _ = self._seen.get(name, (0, 1, point))
            if count % stride == 0:
                points.append(point)
            if len(points) >= _POINTS:
                points[:], stride = points[::2], stride * 2
            self._seen[name] = count + 1, stride, point

    def drawn(self) -> dict[str, list[tuple[int, float]]]:
        return {name: sorted({*points, self._seen[name][2]}) for name, points in self._points.items()}


def sample(devices: int) -> slice:
    """Those of so many devices that are drawn."""
    return slice(0, devices, max(-(-devices // MOST_DRAWN), 1))


def roster(names: Sequence[str]) -> Scene:
    """Names seldom change, so a page that has this `version` is not sent them again."""
    return {"version": hashlib.sha256(json.dumps(names).encode()).hexdigest()[:16], "names": names}


def traffic(spent: Traffic) -> dict[str, int]:
    return {name: int(getattr(spent, name)) for name in ("device_up", "device_down", "edge_up", "edge_down")}


def blank() -> Scene:
    return {
        "format": FORMAT,
        "cloud": None,  # The id of the edge that the cloud also is.
        "edges": [],
        "clusters": [],
        "roster": roster([]),
        "devices": {"present": 0, "enrolled": 0, "edge": [], "doing": []},  # Lists follow the roster.
        "job": None,
        "jobs": [],
        "curves": {},
        "privacy": None,
        "traffic": None,
        "log": [],
        "refusals": [],
    }
