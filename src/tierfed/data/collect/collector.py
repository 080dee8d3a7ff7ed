"""Runs a collector's sources side by side, and reports what they bring."""

import gc
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Protocol

from filelock import FileLock, Timeout

from tierfed.core.errors import InputError
from tierfed.data.collect.intake import Intake, in_words
from tierfed.data.collect.readings import Reading
from tierfed.data.collect.settings import Settings
from tierfed.data.collect.source import Source
from tierfed.data.collect.store import Store

_REPORT_EVERY = 60.0


class Watcher(Protocol):
    def see(self, readings: Sequence[Reading]) -> None:
        """Called from the sources' threads. It must not wait."""

    def run(self, stop: threading.Event) -> None: ...


def _kinds(settings: Settings) -> list[type[Source]]:
    kinds: list[type[Source]] = []
    if settings.topics:
        from tierfed.data.collect.mqtt import Mqtt

        kinds.append(Mqtt)
    if settings.nodes:
        from tierfed.data.collect.opcua import OpcUa

        kinds.append(OpcUa)
    return kinds


def run_collector(
    settings: Settings,
    say: Callable[[str], None],
    stop: threading.Event,
    seconds: float | None = None,
    watcher: Watcher | None = None,
) -> Counter[str]:
    """Collect until `stop` is set, `seconds` have passed or Ctrl-C is pressed. Returns this run's counts."""
    path, kinds, ending = Path(settings.store), _kinds(settings), threading.Event()
    with ExitStack() as stack:
        # Two with one name would throw each other off the broker. Those of different servers may share a store.
        for of in ["mqtt"] * bool(settings.topics) + ["opcua"] * bool(settings.nodes):
            mark = zlib.crc32(repr(settings.address(of)).encode())
            try:
                stack.enter_context(FileLock(f"{path}.{mark:08x}.lock", timeout=1, mode=0o600))
            except Timeout:
                raise InputError(f"Another collector reads that server into {path}. Stop it first.") from None
        store = stack.enter_context(Store(path, settings.layout))
        intake = Intake(store, settings.max_size * 2**20, settings.late)
        see = watcher.see if watcher else lambda readings: None
        sources = [kind(settings, intake, see, say, ending) for kind in kinds]
        # A full pass over all that the libraries have loaded would stop predictions for tens of milliseconds.
        gc.freeze()
        stack.callback(gc.unfreeze)
        pool = stack.enter_context(ThreadPoolExecutor(len(sources) + 1))
        stack.callback(ending.set)
        running = [pool.submit(source.run) for source in sources]
        running += [pool.submit(watcher.run, ending)] if watcher else []
        began = reported = time.monotonic()
        told: Counter[str] = Counter()
        with suppress(KeyboardInterrupt):
            while not stop.is_set() and (seconds is None or time.monotonic() - began < seconds):
                for ended in wait(running, 0.1, FIRST_EXCEPTION).done:
                    ended.result()
                if time.monotonic() - reported >= _REPORT_EVERY:
                    reported, (new, told) = time.monotonic(), ((counts := intake.counts) - told, counts)
                    say(f"In the last minute: {in_words(new)}.")
    return intake.counts
