"""The plain format: tables of hosts, tasks and usage, in any form that `tierfed train` reads."""

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from typing import Any

import numpy as np
import polars as pl

from tierfed.core.arrays import Flags, Floats, Ids
from tierfed.core.data_options import ReadOptions
from tierfed.core.errors import InputError, nearest
from tierfed.data.schema import Column
from tierfed.data.sources import kind_of
from tierfed.data.tables import draft
from tierfed.data.tables.cells import Cells
from tierfed.data.tables.formats import open_table
from tierfed.data.tables.gather import Gathered, Slot
from tierfed.data.words import fold, listing, name_key, quoted, tidy
from tierfed.placement.records import MEASURES, MOST_HOSTS, MOST_TASKS, RESOURCES, Hosts, Tasks, as_use

ALLOCATED = tuple(f"{name}_allocated" for name in RESOURCES)
USED = tuple(f"{name}_used" for name in MEASURES)
_MOST_READINGS = 50_000_000
LARGEST = 1e12
_QUANTITY = re.compile(r"(\+?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)([numkMGTPE]|[KMGTPE]i)?")
_SUFFIXES = {s: 1000.0**n for n, s in enumerate(["n", "u", "m", None, *"kMGTPE"], -3)}
_SUFFIXES |= {f"{s}i": 1024.0**n for n, s in enumerate("KMGTPE", 1)}
_SUFFIXED = r"\d(m|[KMGT]i)\s*$"
_SIZES = [f"{name}{kind}" for name in ("cpu", "memory") for kind in ("", "_allocated", "_used")]


@functools.lru_cache(4096)
def quantity(text: str) -> float:
    """An amount as Kubernetes writes it.

    >>> quantity("250m"), quantity("2Ki"), quantity("1e3")
    (0.25, 2048.0, 1000.0)
    """
    if not (match := _QUANTITY.fullmatch(text)) or (value := float(match[1]) * _SUFFIXES[match[2]]) > 2**63:
        raise ValueError(f"{text!r:.40} is no quantity")
    return value


def _size(text: str, name: str) -> float:
    """Cores or GiB, from a cell such as 500m or 8Gi. It is NaN if empty, and infinite if it is no amount."""
    with contextlib.suppress(ValueError):
        return quantity(text) / (2**30 if name.startswith("memory") and text[-1].isalpha() else 1)
    return np.inf if text else np.nan


def _resembles(name: str, known: str) -> bool:
    bare = re.sub(r" ?([(\[].*|[gmk]i?b|cores)$", "", name)
    return SequenceMatcher(None, bare, known).ratio() >= 0.8 or known in (f"{bare} read", f"{bare} in")


class Sheet:
    """Some columns of a table, by name. Each error names the file, the row and the column."""

    def __init__(
        self,
        source: Any,
        what: str,
        options: ReadOptions,
        numbers: Sequence[str],
        texts: Sequence[str],
        most: int,
    ) -> None:
        if isinstance(source, Mapping | list | tuple):
            try:
                source = pl.DataFrame(source, strict=False, infer_schema_length=None)
            except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
                raise InputError(f"Cannot read {what}: {error}. Give a dict for each row.") from error
        if kind_of(source) != "table":
            raise InputError(f"{source} is not a table. Give {what} as a file such as a CSV.")
        self._table = table = open_table(source, what, options, None)
        self.source, self._known = table.source, (*texts, *numbers)
        self._slots = [name for name in self._known if table.find(name)]
        # A misspelt column that is silently ignored could drop a limit.
        absent = [name for name in self._known if name not in self._slots]
        for name in sorted(set(table.names) - {table.find(name) for name in self._slots}):
            if meant := [known for known in absent if _resembles(name_key(name), name_key(known))]:
                raise InputError(
                    f"{self.source} has a column {name!r}, which would be ignored. Name it {meant[0]!r}, with "
                    "amounts in cores, GiB, MB/s or seconds, or else remove it."
                )
        sizes = {name: table.sample[found].cast(pl.String) for name in _SIZES if (found := table.find(name))}
        self._suffixed = [name for name, cells in sizes.items() if cells.str.contains(_SUFFIXED).any()]
        self._gathered = Gathered([Slot(name, name in (*texts, *self._suffixed)) for name in self._slots])
        if self._slots and table.sample.height:
            self._gathered.add(table)
        if not self._slots:
            self._cells(self._known[0])
        if not 0 < len(self) <= most:
            raise InputError(f"{self.source} has {len(self):,} rows. Give {what} in 1 to {most:,} rows.")

    def __len__(self) -> int:
        return len(self._gathered.matrix)

    def __contains__(self, name: str) -> bool:
        return name in self._slots

    def _cells(self, name: str) -> Cells:
        if name not in self:
            names = self._table.names
            raise InputError(
                f"{self.source} has no column {name!r}, only {listing(names)}.{nearest(name, names)} "
                f"It may have {listing(self._known, 20)}."
            )
        return self._gathered.cells(self._slots.index(name))[0]

    def refuse(self, name: str, wrong: Flags, problem: str) -> None:
        if wrong.any():
            row = self._cells(name).row_number(int(wrong.argmax()))
            raise InputError(f"{self.source}, row {row}, column {name!r}: {problem}.")

    def amounts(self, name: str, default: float | None = None, *, positive: bool = False) -> Floats:
        """Numbers from 0 up. Without a `default`, every row must have one."""
        if default is not None and name not in self:
            return np.full(len(self), default, np.float64)
        if name in self._suffixed:
            codes, texts = self.coded(name)
            values = np.array([_size(text, name) for text in texts])[codes]
            self.refuse(name, np.isinf(values), "this is no amount. Write it like 2, 500m or 8Gi")
        else:
            values = self._cells(name).numbers()
        self.refuse(name, (values <= 0) & positive, "the amount must be above 0. Correct it")
        self.refuse(name, (values < 0) | (values > LARGEST), "the amount is negative or absurd. Correct it")
        if default is None:
            self.refuse(name, np.isnan(values), "the amount is missing. Fill it in")
            return values
        return np.where(np.isnan(values), default, values)

    def times(self, name: str) -> Floats:
        """Seconds, from numbers or from dates."""
        cells = self._cells(name)
        dated = draft.infer_type([cells])[0] == "date"
        values = cells.encoded(Column(name=name, type="date")) if dated else cells.numbers()
        self.refuse(
            name, ~(np.abs(values) < 1e11), "the time is missing or too large. Give seconds or a date"
        )
        if 36_526 < values.min() < values.max() < min(60_000, values.min() + 400) and (values % 1).any():
            raise InputError(
                f"{self.source}, column {name!r}: {values[0]:g} looks like a spreadsheet's count of days. Save the "
                "column as dates, or as seconds from the start."
            )
        return values

    def coded(self, name: str) -> tuple[Ids, list[str]]:
        """Each row's place among the distinct texts, and those texts."""
        cells = self._cells(name)
        spellings = [*map(tidy, [] if cells.texts is None else cells.texts), ""]
        distinct, places = np.unique(spellings, return_inverse=True)
        return places[cells.codes], distinct.tolist()

    def names(self, name: str) -> list[str]:
        codes, texts = self.coded(name)
        self.refuse(name, codes == 0, "the name is missing. Fill it in")
        names = [texts[code] for code in codes.tolist()]
        if len(names) > 1 and fold(names[-1]) in ("total", "totals", "grand total", "sum"):
            raise InputError(f"The last row of {self.source} is a total, and no {name}. Remove it.")
        repeated, times = Counter(names).most_common(1)[0]
        if times > 1:
            raise InputError(
                f"{self.source} has the {name} {quoted(repeated)} {times} times. Give each one row."
            )
        return names


def read_hosts(source: Any, options: ReadOptions, overcommit: float = 1.0) -> Hosts:
    sheet = Sheet(source, "the hosts", options, (*RESOURCES, *ALLOCATED, *USED), ("host",), MOST_HOSTS)
    capacity = [
        *(sheet.amounts(name, positive=True) for name in ("cpu", "memory")),
        *(sheet.amounts(name, np.inf, positive=True) for name in ("disk", "network")),
        sheet.amounts("gpu", 0),
    ]
    allocated = np.column_stack([sheet.amounts(name, 0) for name in ALLOCATED])
    used = np.column_stack([sheet.amounts(name, np.nan) for name in USED])
    return Hosts(sheet.names("host"), np.column_stack(capacity), allocated, used, overcommit)


def read_readings(source: Any, options: ReadOptions) -> dict[str, Floats]:
    """What each host uses, from a table with `host` and the `_used` columns."""
    sheet = Sheet(source, "the readings", options, USED, ("host",), MOST_HOSTS)
    used = np.column_stack([sheet.amounts(name, np.nan) for name in USED])
    return dict(zip(sheet.names("host"), used, strict=True))


def _task_sheet(
    source: Any, options: ReadOptions, *texts: str, numbers: Sequence[str] = ()
) -> tuple[Sheet, Floats]:
    sheet = Sheet(source, "the tasks", options, (*RESOURCES, *numbers), ("task", *texts), MOST_TASKS)
    columns = [sheet.amounts(name, None if name in ("cpu", "memory") else 0) for name in RESOURCES]
    return sheet, np.column_stack(columns)


def read_requests(source: Any, options: ReadOptions) -> tuple[list[str], Floats]:
    sheet, requests = _task_sheet(source, options)
    return sheet.names("task"), requests


def using_requests(names: list[str], request: Floats, arrival: Floats, duration: Floats, queue: Ids) -> Tasks:
    """Tasks that are taken to use just what they ask for."""
    rows, samples = np.arange(len(names)), as_use(request).astype(np.float32)
    return Tasks(names, request, arrival, duration, queue, rows, rows, np.ones_like(rows), samples)


def read_tasks(source: Any, usage: Any, options: ReadOptions, notices: list[str]) -> Tasks:
    sheet, request = _task_sheet(source, options, "arrival", "queue", numbers=("duration",))
    queue = sheet.coded("queue")[0] if "queue" in sheet else np.zeros(len(sheet), np.int64)
    duration, arrival = sheet.amounts("duration", positive=True), sheet.times("arrival")
    tasks = using_requests(sheet.names("task"), request, arrival - arrival.min(), duration, queue)
    if usage is None:
        notices.append(
            f"There is no usage beside {sheet.source}, so tasks are taken to use what they request."
        )
        return tasks
    return _with_usage(
        tasks, Sheet(usage, "the usage", options, MEASURES, ("task", "time"), _MOST_READINGS), notices
    )


def _with_usage(tasks: Tasks, sheet: Sheet, notices: list[str]) -> Tasks:
    codes, texts = sheet.coded("task")
    rows = {name: row for row, name in enumerate(tasks.names)}
    owners = np.array([rows.get(text, -1) for text in texts])[codes]
    sheet.refuse("task", owners < 0, "the table of tasks has no such task. Add it there, or remove its usage")
    times = sheet.times("time") if "time" in sheet else np.zeros(len(sheet))
    values = np.column_stack([sheet.amounts(name, None if name == "cpu" else np.nan) for name in MEASURES])
    values = np.where(np.isnan(values), tasks.samples[owners], values).astype(np.float32)
    order = np.lexsort((times, owners))
    read, firsts, counts = np.unique(owners[order], return_index=True, return_counts=True)
    if len(read) < len(tasks):
        notices.append(
            f"{len(tasks) - len(read):,} tasks have no usage, and are taken to use what they request."
        )
    for task, start, count in zip(read, firsts, counts, strict=True):
        own = order[start : start + count]
        if (since := times[own] - times[own[0]]).any():  # Each reading holds until the next.
            moments = (np.arange(count) + 0.5) * tasks.duration[task] / count
            own[:] = own[np.searchsorted(since, moments, side="right") - 1]
    first, count = tasks.first.copy(), tasks.count.copy()
    first[read], count[read] = len(tasks) + firsts, counts
    samples = np.concatenate([tasks.samples, values[order]])
    return replace(tasks, first=first, count=count, samples=samples)
