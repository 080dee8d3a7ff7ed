"""Stopwatches, and the sweep's data."""

import contextlib
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import psutil

from sweeps import floors

TIERFED = [sys.executable, "-m", "tierfed"]


class Cost(NamedTuple):
    seconds: float
    megabytes: float = 0.0  # A process's peak, or how far a call raised this one's.
    what: str = ""


@contextlib.contextmanager
def _sizes(process: psutil.Process) -> Iterator[list[float]]:
    def sample() -> None:
        with contextlib.suppress(psutil.Error):
            while not done.wait(0.02):
                sizes.append(process.memory_info().rss / 2**20)

    sizes, done = [process.memory_info().rss / 2**20], threading.Event()
    threading.Thread(target=sample, daemon=True).start()
    try:
        yield sizes
    finally:
        done.set()


def call(work: Callable, *arguments: object, **options: object) -> Cost:
    with _sizes(psutil.Process()) as sizes:
        start = time.perf_counter()
        work(*arguments, **options)
        seconds = time.perf_counter() - start
    return Cost(seconds, max(sizes) - sizes[0], work.__doc__ if work.__module__ == floors.__name__ else "")


def _run(words: list, what: str = "") -> tuple[Cost, str]:
    start, pipes = time.perf_counter(), {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen(list(map(str, words)), **pipes) as process, _sizes(process) as sizes:
        output, errors = process.communicate()
    if process.returncode:
        sys.exit(f"{words} failed:\n{errors}")
    return Cost(time.perf_counter() - start, max(sizes), what), output


def command(*words: object) -> Cost:
    return answer(*words)[0]


def answer(*words: object) -> tuple[Cost, str]:
    return _run([*TIERFED, *words])


def program(floor: Callable, *arguments: object) -> Cost:
    """A floor in a process of its own, imports and all."""
    return _run([sys.executable, floors.__file__, floor.__name__, *arguments], floor.__doc__)[0]


def start(stack: contextlib.ExitStack, ready: str, *words: object, log: str = "") -> tuple[Cost, re.Match]:
    """A command that stays, timed until it prints `ready`. With `log`, that file gets its standard error."""
    began = time.perf_counter()
    with Path(log).open("w") if log else contextlib.nullcontext(subprocess.STDOUT) as errors:
        process = psutil.Popen([*TIERFED, *map(str, words)], stdout=subprocess.PIPE, stderr=errors, text=True)
    stack.enter_context(process)
    stack.callback(lambda: process.poll() is None and process.kill())
    for line in process.stdout:
        if found := re.search(ready, line):
            return Cost(time.perf_counter() - began, process.memory_info().rss / 2**20), found
    sys.exit(f"{words} ended before it was ready.")


def turbines(name: str, rows: int, seed: int = 0) -> str:
    """A wind farm's log: an id, a time, a category, twelve readings of which one has gaps, and `iced`."""
    rng = np.random.default_rng(seed)
    readings = {f"gauge{i}": rng.normal(10 * i, 1 + i, rows).round(2) for i in range(12)}
    cold = readings["gauge0"] + (readings["gauge1"] - 10) * (readings["gauge2"] - 20) / 6
    readings["gauge11"][rng.random(rows) < 0.05] = np.nan
    pl.DataFrame(readings, nan_to_null=True).with_columns(
        event_id=pl.format("E{}", pl.int_range(rows) + seed * rows),
        seen=pl.from_epoch(1_700_000_000 + 60 * pl.int_range(rows)).dt.strftime("%F %T"),
        maker=pl.Series(rng.choice(["Aeolus", "Boreas", "Notus", "Zephyr"], rows)),
        iced=pl.Series(np.where(cold + rng.normal(0, 0.3, rows) > 1.2, "yes", "no")),
    ).write_csv(name)
    return name


def arrays(rows: int, width: int = 16) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).standard_normal((rows, width), np.float32)
    return x, (x[:, 0] * x[:, 1] > 0).astype(np.int64)
