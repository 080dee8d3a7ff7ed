"""Opens a trace of any kind, keeps its parts apart, and makes workloads of them."""

import hashlib
import os
import re
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from tierfed.core.data_options import ReadOptions
from tierfed.core.errors import InputError
from tierfed.core.job import validated
from tierfed.data.sources import MAX_BYTES, kind_of, open_bytes, reading
from tierfed.data.words import listing
from tierfed.placement import alibaba, bitbrains
from tierfed.placement.options import ReplayOptions
from tierfed.placement.records import Hosts, Location, Tasks
from tierfed.placement.tables import read_hosts, read_tasks

T = TypeVar("T")
_MOST_FILES = 100_000
_MOST_RATIO = 1000  # Of an archive's contents to its own size.
_TABLES = (".csv", ".tsv", ".txt", ".parquet", ".pq", ".jsonl", ".ndjson", ".json", ".xlsx", ".xls", ".ods")
_SHARES = {"train": (0, 0.45), "validation": (0.45, 0.55), "test": (0.55, 1), "all": (0, 1)}
_HOSTS, _TASKS, _LOAD = 32, 4500, 0.5


@dataclass(frozen=True, repr=False)
class Trace:
    name: str
    hosts: Hosts
    record: Tasks | bitbrains.Machines
    published: bool  # Such a trace is far too idle, on its own hosts and clock, for placement to matter.
    notices: list[str] = field(default_factory=list)
    _kept: dict[str, tuple[Any, Any]] = field(default_factory=dict)

    def remembered(self, what: str, key: Any, make: Callable[[], T]) -> T:
        """Keeps the last result of each kind, so that trying another model does not replay everything again."""
        key = key, self.hosts.overcommit
        if what not in self._kept or self._kept[what][0] != key:
            self._kept[what] = key, make()
        found: T = self._kept[what][1]
        return found

    @cached_property
    def digest(self) -> str:
        """Tells whether a model has learned from this trace."""
        tasks = self.tasks("all", 100, np.random.default_rng(0))
        return hashlib.sha256(
            tasks.request.tobytes() + tasks.arrival.tobytes() + tasks.samples[tasks.first].tobytes()
        ).hexdigest()

    def tasks(self, part: str, count: int | None, rng: np.random.Generator) -> Tasks:
        """Recorded tasks are parted by arrival, so that training never sees a later one than testing does."""
        if isinstance(self.record, bitbrains.Machines):
            return self.record.tasks(part, count or _TASKS, rng)
        order = np.argsort(self.record.arrival, kind="stable")
        begin, end = (round(share * len(order)) for share in _SHARES[part])
        if begin == end:
            raise InputError(f"{self.name} has too few tasks to keep a {part} part. Give a longer history.")
        return self.record.take(order[begin:end][:count])

    def workload(self, part: str, options: ReplayOptions) -> tuple[Hosts, Tasks]:
        rng = np.random.default_rng([options.seed, 1])
        hosts = Hosts.idle(self.hosts.names, self.hosts.capacity, options.overcommit or self.hosts.overcommit)
        if count := options.hosts or (_HOSTS if self.published else None):
            hosts = hosts.drawn(count, rng)
        tasks = self.tasks(part, options.tasks, rng)
        if load := options.load or (_LOAD if self.published else None):
            tasks = tasks.paced(hosts, load)
        return hosts, tasks.scaled(options.cpu_scale, options.bandwidth_scale)


def _is_table(name: str) -> bool:
    path = Path(name.lower().removesuffix(".gz"))
    return path.suffix in _TABLES and not path.name.startswith((".", "~$")) and "__macosx" not in path.parts


def _members(path: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as zipped:
            for entry in zipped.infolist():
                yield entry.filename, entry.file_size, None if entry.is_dir() else zipped.open(entry)
    else:
        with tarfile.open(path) as tar:
            for member in tar:
                yield member.name, member.size, tar.extractfile(member) if member.isfile() else None


def _is_archive(path: Path) -> bool:
    return path.name.lower().endswith((".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz"))


@contextmanager
def _files(path: Path) -> Iterator[list[Path]]:
    """The tables in a folder or an archive. Only a member's last name is used, so none can land elsewhere."""
    kind_of(path)
    if path.is_dir():
        inside = sorted(file for file in path.rglob("*") if file.is_file())
        tables = [file for file in inside if _is_table(str(file.relative_to(path)))]
        archives = [file for file in inside if _is_archive(file)]
        if len(archives) != 1 or any(map(_role, tables)):
            yield tables
            return
        path = archives[0]
    if not _is_archive(path):
        yield [path]
        return
    with tempfile.TemporaryDirectory() as scratch:
        files, left = [], min(MAX_BYTES, _MOST_RATIO * path.stat().st_size)
        with reading(path, tarfile.TarError, RuntimeError):
            for number, (name, size, content) in enumerate(_members(path)):
                if (left := left - size) < 0 or number >= _MOST_FILES:
                    raise InputError(
                        f"{path} unpacks to too much for its size. If it is genuine, unpack it first."
                    )
                if content and _is_table(name):
                    files.append(file := Path(scratch, str(number), Path(name).name))
                    file.parent.mkdir()
                    with content, file.open("wb") as out:
                        shutil.copyfileobj(content, out)
        try:
            yield files
        except InputError as error:
            message = str(error)
            for file in files:
                message = message.replace(str(file), f"{file.name} in {path}")
            raise InputError(message) from None


def _role(path: Path) -> str | None:
    if (stem := path.name.lower().partition(".")[0]) in ("hosts", "tasks", "usage"):
        return stem
    with reading(path), open_bytes(path) as file:
        head = file.read(2000).replace(b"\0", b"").lower()
    marks = {b"cpu capacity provisioned": "machine", b"creation_time": "pods", b"cpu_milli": "nodes"}
    return next((role for mark, role in marks.items() if mark in head), None)


def read_trace(source: Location | list[Location], **options: Any) -> Trace:
    """A history in the plain format, or a Bitbrains or Alibaba trace: as a folder, an archive or its files.

    Give the result to `train` or `replay` in place of the path, to read it only once.
    """
    return open_trace(source, validated(ReadOptions, options), None)


def open_trace(
    source: Trace | Location | list[Location], options: ReadOptions, overcommit: float | None
) -> Trace:
    if isinstance(source, Trace):
        return replace(source, hosts=replace(source.hosts, overcommit=overcommit or source.hosts.overcommit))
    given = source if isinstance(source, list) else [source]
    if not given or not all(isinstance(each, str | os.PathLike) for each in given):
        raise InputError("A trace is a folder, an archive or a list of files. Give its path.")
    paths = [Path(each).expanduser() for each in given]
    with ExitStack() as stack:
        found: dict[str | None, list[Path]] = {}
        for file in (file for path in paths for file in stack.enter_context(_files(path))):
            found.setdefault(_role(file), []).append(file)
        home = paths[0].resolve().parent if len(paths) > 1 else paths[0].resolve()
        name = re.sub(r"(\.tar)?\.\w+$", "", home.name) if home.is_file() else home.name
        return open_trace(_assembled(name, found, options, paths[0]), options, overcommit)


def _assembled(name: str, found: dict[str | None, list[Path]], options: ReadOptions, path: Path) -> Trace:
    def one(role: str, *usual: str) -> Path:
        files = [file for file in found[role] if file.name in usual] or found[role]
        if len(files) > 1:
            raise InputError(
                f"{path} has several tables of {role}: {listing(map(str, files))}. Name one history's "
                "folder or, to train, each centre's."
            )
        return files[0]

    notices: list[str] = []
    if "hosts" in found and "tasks" in found:
        tasks = read_tasks(one("tasks"), one("usage") if "usage" in found else None, options, notices)
        return Trace(name, read_hosts(one("hosts"), options), tasks, False, notices)
    if "nodes" in found and "pods" in found:
        nodes = alibaba.read_nodes(one("nodes", "openb_node_list_all_node.csv"), options)
        pods = alibaba.read_pods(one("pods", "openb_pod_list_default.csv"), options, notices)
        return Trace(name, nodes, pods, True, notices)
    if "machine" in found:
        return Trace(name, bitbrains.made_up_hosts(), bitbrains.Machines(found["machine"], options), True)
    seen = listing(file.name for files in found.values() for file in files) or "no tables"
    raise InputError(
        f"{path} is no trace: it has {seen}. Give a folder or archive with hosts.csv, tasks.csv and usage.csv; "
        "or with Bitbrains' files; or with Alibaba's lists of nodes and of pods."
    )
