"""The newest readings in memory, and a model's input from them, made just as a store's rows are."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
import polars as pl

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.data_options import ReadOptions
from tierfed.core.errors import InputError
from tierfed.data.collect.aligning import cells, typed
from tierfed.data.collect.intake import MAX_CHANNELS
from tierfed.data.collect.readings import MACHINE, TIME, Reading, Value, key_of, now
from tierfed.data.collect.settings import SECOND, Layout
from tierfed.data.schema import Column, Schema
from tierfed.data.signals.grid import latest
from tierfed.data.tables.cells import Cells, blanked
from tierfed.data.tables.notation import Notation
from tierfed.data.tables.table import Table

Sensors: TypeAlias = dict[str, tuple[list[int], list[Value]]]  # By their names' keys, sorted by time.


class Input(NamedTuple):
    time: int
    row: Floats
    missing: list[str]


class Recent:
    def __init__(self, ahead: int) -> None:
        """A reading more than `ahead` of this clock is passed over, or it would stop its machine's time."""
        self.machines: dict[str, Sensors] = {}
        self._newest: dict[str, int] = {}
        self._ahead, self._channels = ahead, 0

    def add(
        self, readings: Iterable[Reading], wanted: Container[str] = (), *, history: bool = False
    ) -> dict[str, list[int]]:
        """For each machine heard from, the times of news from `wanted` sensors. Delayed news has the newest time."""
        news: defaultdict[str, dict[int, None]] = defaultdict(dict)
        soon = now() + self._ahead
        for machine, name, time, value in readings:
            series = self.machines.get(machine, {}).get(key := key_of(name))
            if time > soon or (series is None and self._channels >= MAX_CHANNELS):
                continue
            if series is None:
                series = self.machines.setdefault(machine, {})[key] = [], []
                self._channels += 1
            times, values = series
            at = len(times) if not times or time > times[-1] else bisect_left(times, time)
            if at < len(times) and (times[at] == time or not (at or history)):
                continue  # A repeat, or too old to matter.
            times.insert(at, time)
            values.insert(at, value)
            self._newest[machine] = newest = max(time, self._newest.get(machine, 0))
            news[machine] |= {newest: None} if key in wanted else {}
        return {machine: list(times) for machine, times in news.items()}

    def forget(self, machine: str, reach: int) -> None:
        """Keep what is within `reach` of the newest reading, and each sensor's last before that."""
        start = self._newest[machine] - reach
        for times, values in self.machines[machine].values():
            if (old := bisect_left(times, start) - 1) > 0:
                del times[:old], values[:old]


class Inputs:
    """Encoded rows for one schema."""

    def __init__(self, schema: Schema, layout: Layout) -> None:
        self._schema, self._layout = schema, layout
        self._keys = [key_of(column.name) for column in schema.columns]
        self.reach = layout.step + (
            round(1.25 * schema.signal.seconds * SECOND) + layout.step if schema.signal else 0
        )
        self.sensors = {
            key.removesuffix(f" {kind}") for key in self._keys for kind in ("", *layout.summaries)
        }
        self._worded = {
            key for key, c in zip(self._keys, schema.columns, strict=True) if c.type != "number" or c.unit
        }
        notation = Notation.start(ReadOptions(decimal="point"), schema)
        self._table = Table("a reading", [], pl.DataFrame(), lambda _: iter(()), notation, [])
        self._sentinels = notation.sentinels
        self._code = lru_cache(maxsize=2**14)(self._encoded)

    def at(self, machine: str, sensors: Sensors, times: Sequence[int]) -> list[Input]:
        """An input for each of `times` that has one."""
        if self._schema.signal is None:
            rows, gaps = self._rows(machine, sensors, np.array(times) + 1)
            return list(map(Input, times, rows, map(self._named, gaps)))
        return [found for time in times if (found := self._window(machine, sensors, time))]

    def _named(self, gaps: Array) -> list[str]:
        return [self._schema.columns[place].name for place in np.flatnonzero(gaps)]

    def _window(self, machine: str, sensors: Sensors, time: int) -> Input | None:
        step = self._layout.step
        if self._layout.every:
            ends = time + 1 - step * np.arange(self.reach // step)[::-1]
        else:
            every = np.unique(np.concatenate([np.array(times, np.int64) for times, _ in sensors.values()]))
            ends = every[every <= time] + 1
        rows, gaps = self._rows(machine, sensors, ends)
        window = latest(self._schema, (ends - time) / SECOND, rows)
        return None if window is None else Input(time, window[0], self._named(gaps[-1]))

    def _rows(self, machine: str, sensors: Sensors, ends: Ids) -> tuple[Floats, Array]:
        """Encoded rows, and which of their cells are missing."""
        layout, found = self._layout, dict[str, Array]()
        for key in self.sensors & sensors.keys():
            for text in (False, True) if key in self._worded else (False,):
                own = cells(key, *typed(*sensors[key], text=text), ends, layout)
                found |= {key_of(name): column for name, column in own.items()}
        found |= {TIME: (ends - layout.step) / SECOND, MACHINE: np.full(len(ends), machine, object)}
        rows = np.empty((len(ends), len(self._keys)))
        gaps = np.zeros(rows.shape, bool)
        for place, (key, column) in enumerate(zip(self._keys, self._schema.columns, strict=True)):
            values = found[key] if key in found else np.full(len(ends), np.nan)
            if values.dtype == object or column.type == "category":
                given = [value if value == value else None for value in values.tolist()]
                rows[:, place] = [self._code(column, value) for value in given]
                gaps[:, place] = [value is None for value in given]
            else:
                rows[:, place] = blanked(values, self._sentinels) if self._sentinels else values
        return rows, gaps | np.isnan(rows)

    def _encoded(self, column: Column, value: Value | None) -> float:
        try:
            return float(Cells.of(self._table, pl.Series(column.name, [value]), [0]).encoded(column)[0])
        except InputError:
            return math.nan
