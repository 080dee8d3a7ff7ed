"""The Bitbrains trace (Shen, van Beek and Iosup 2015): a file of readings for each virtual machine.

It has no hosts and no tasks. So hosts are made up, and a task is a slice of one machine's record: it asks for
what the machine was given when the slice begins, and uses what the machine went on to use.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np

from tierfed.core.arrays import Floats, Ids
from tierfed.core.data_options import ReadOptions
from tierfed.core.errors import InputError
from tierfed.placement.records import Hosts, Tasks
from tierfed.placement.tables import Sheet

COLUMNS = (
    "Timestamp [ms]",  # In seconds, despite its name.
    "CPU cores",
    "Memory capacity provisioned [KB]",
    "CPU usage [%]",
    "Memory usage [KB]",
    "Disk read throughput [KB/s]",
    "Disk write throughput [KB/s]",
    "Network received throughput [KB/s]",
    "Network transmitted throughput [KB/s]",
)
_PERIOD = 300
_TO_UNITS = np.array([1, 1, 2**-20, 0.01, 2**-20, 1e-3, 1e-3, 1e-3, 1e-3])
# Machines are dealt to the parts in order of size, so each part gets some of every size.
_DEAL = np.array(["train", "test", "validation", "test", "train"])
_DAYS = {"train": (0, 0.5), "validation": (0.5, 0.7), "test": (0.7, 1), "all": (0, 1)}
_QUEUES = 4
# Cores and GiB, from small edge hosts to large cloud ones. Links are thin, so that bandwidth can run out.
_SHAPES = [(16, 64), (16, 64), (16, 128), (24, 96), (32, 128), (32, 256), (48, 192), (64, 512)]
_DISK_A_CORE, _NETWORK_A_CORE = 12.5, 0.5


def made_up_hosts() -> Hosts:
    capacity = [(cpu, memory, cpu * _DISK_A_CORE, cpu * _NETWORK_A_CORE, 0) for cpu, memory in _SHAPES]
    return Hosts.idle([f"host-{n + 1}" for n in range(len(capacity))], np.array(capacity), overcommit=4)


def _record(paths: list[Path], options: ReadOptions) -> Floats:
    """One machine's rows while it was on, at most one for each period."""
    sheets = [Sheet(path, "a machine's readings", options, COLUMNS, (), 10**7) for path in paths]
    rows = np.concatenate([np.column_stack([s.amounts(name, np.nan) for name in COLUMNS]) for s in sheets])
    rows = rows[(rows[:, 1] > 0) & (rows[:, 2] > 0) & ~np.isnan(rows).any(axis=1)] * _TO_UNITS
    if len(rows):
        rows = rows[np.unique(np.round((rows[:, 0] - rows[:, 0].min()) / _PERIOD), return_index=True)[1]]
    rows[:, 3] = np.minimum(rows[:, 3], 1) * rows[:, 1]
    return np.asarray(rows)


class Machines:
    def __init__(self, paths: list[Path], options: ReadOptions) -> None:
        files = defaultdict(list)
        for path in paths:  # Some editions have a folder for each month.
            files[path.name.partition(".")[0]].append(path)
        records = {name: rows for name in sorted(files) if len(rows := _record(files[name], options))}
        if not records:
            raise InputError("No machine in the trace was ever on. Check that its files are complete.")
        self.names = sorted(records, key=lambda name: tuple(np.median(records[name][:, 1:3], axis=0)))
        rows = np.concatenate([records[name] for name in self.names])
        self._machine = np.repeat(np.arange(len(records)), [len(records[name]) for name in self.names])
        self._when = (rows[:, 0] - rows[:, 0].min()) / (np.ptp(rows[:, 0]) + 1)
        self._request, self._samples = rows[:, 1:3].copy(), rows[:, 3:].astype(np.float32)
        # A task never runs across a gap in the record, or a change in the machine's cores.
        self._breaks = (
            (np.diff(self._machine) != 0) | (np.diff(rows[:, 0]) > 3 * _PERIOD) | (np.diff(rows[:, 1]) != 0)
        )

    def rows_of(self, part: str) -> Ids:
        """The parts share no machine and no moment."""
        begin, end = _DAYS[part]
        ours = (_DEAL[self._machine % len(_DEAL)] == part) | (part == "all")
        return np.flatnonzero(ours & (begin <= self._when) & (self._when < end))

    def tasks(self, part: str, count: int, rng: np.random.Generator) -> Tasks:
        """Slices of about an hour, from machines chosen evenly, that arrive at random."""
        if not len(rows := self.rows_of(part)):
            raise InputError(f"The trace has too few machines or days to keep a {part} part. Add more files.")
        _, firsts, sizes = np.unique(self._machine[rows], return_index=True, return_counts=True)
        chosen = rng.integers(len(firsts), size=count)
        starts = firsts[chosen] + rng.integers(sizes[chosen])
        stops = np.flatnonzero(np.append(self._breaks[rows[:-1]] | (np.diff(rows) > 1), True)) + 1
        wanted = np.clip(rng.lognormal(np.log(3600 / _PERIOD), 0.8, count).round(), 2, 144).astype(np.int64)
        lengths = np.minimum(wanted, stops[np.searchsorted(stops, starts, side="right")] - starts)
        machines = self._machine[rows[starts]]
        return Tasks(
            [f"{self.names[machine]}/{n + 1}" for n, machine in enumerate(machines)],
            np.pad(self._request[rows[starts]], ((0, 0), (0, 3))),
            rng.exponential(size=count).cumsum(),
            lengths * float(_PERIOD),
            chosen % _QUEUES,
            machines,
            starts,
            lengths,
            self._samples[rows],
        )
