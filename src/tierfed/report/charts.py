"""The geometry of the report's charts. The template turns it into SVG, so a report needs no script."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

WIDTH, HEIGHT = 440, 250
LEFT, RIGHT, TOP, BOTTOM = 52, 424, 12, 208
Points = Sequence[Sequence[float]]


@dataclass(frozen=True)
class Line:
    name: str
    points: Points
    style: str = "main"


@dataclass(frozen=True)
class Chart:
    title: str
    x_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line]  # In the picture's own coordinates.


class _Axis:
    """Runs from one round number to another, over all of `values`."""

    def __init__(self, values: list[float], start: float, end: float, *, whole: bool = False) -> None:
        low, high = min(values), max(values)
        rough = ((high - low) or abs(high) or 1) / 5
        power = 10 ** math.floor(math.log10(rough))
        step = max(next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough), whole)
        first = math.floor(low / step + 1e-9)
        self._marks = [step * i for i in range(first, max(math.ceil(high / step - 1e-9), first + 1) + 1)]
        self._start, self._end = start, end

    def place(self, value: float) -> float:
        share = (value - self._marks[0]) / (self._marks[-1] - self._marks[0])
        return round(self._start + share * (self._end - self._start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        return [(self.place(mark), f"{mark:.5g}") for mark in self._marks]


def chart(title: str, x_title: str, lines: list[Line], *, whole_x: bool = False) -> Chart | None:
    """None if the first line, which the others only accompany, has nothing to draw."""
    lines = [Line(n.name, [p for p in n.points if all(map(math.isfinite, p))], n.style) for n in lines]
    if not lines[0].points:
        return None
    lines = [line for line in lines if line.points]
    x = _Axis([point[0] for line in lines for point in line.points], LEFT, RIGHT, whole=whole_x)
    y = _Axis([point[1] for line in lines for point in line.points], BOTTOM, TOP)
    placed = [Line(n.name, [(x.place(a), y.place(b)) for a, b in n.points], n.style) for n in lines]
    return Chart(title, x_title, x.ticks, y.ticks, placed)
