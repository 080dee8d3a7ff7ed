"""At a device: gathering readings, labelling them, and scoring each new one."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tierfed.api.asking import Location
from tierfed.core.data_options import ReadOptions
from tierfed.core.errors import InputError
from tierfed.core.job import validated
from tierfed.data.collect.collector import run_collector
from tierfed.data.collect.intake import COUNTED, Intake
from tierfed.data.collect.readings import Haul, Malformed
from tierfed.data.collect.settings import settings_from
from tierfed.data.collect.store import Store


def collect(
    settings: Location | None = None,
    *,
    seconds: float | None = None,
    stop: threading.Event | None = None,
    say: Callable[[str], None] = print,
    **options: Any,
) -> dict[str, int]:
    """Gather readings from MQTT and OPC UA into a store, which any command then reads as data.

    `options` override the TOML file `settings`. It runs until Ctrl-C, `stop` or the end of `seconds`, and returns
    how many readings were stored, repeated, late, malformed and so on.
    """
    from tierfed.deploy.device.running import leaving_on_sigterm

    chosen, watcher = settings_from(settings, options), None
    if chosen.predict:
        from tierfed.deploy.device.predicting import Predicting

        watcher = Predicting(chosen, say)
    with leaving_on_sigterm():
        counts = run_collector(chosen, say, stop or threading.Event(), seconds, watcher)
    return {name: counts[name] for name in COUNTED} | (watcher.counts if watcher else {})


def label(
    store: Location,
    labels: Any,
    *,
    at: Any = None,
    until: Any = None,
    machine: str | None = None,
    **options: Any,
) -> int:
    """Label rows of a store, whether or not a collector is running. Returns how many labels were new.

    With `at`, `labels` is one label for that time, or for the span up to `until`. Otherwise it is a table with
    the columns `time` and the label's, and perhaps `until` and `machine`. `options` say how to read that.
    """
    from tierfed.data.collect.labelling import label_of, labels_in

    with Store(Path(store)) as opened:
        if (name := opened.layout.label) is None:
            raise InputError(f"{store} has no label's column. Start its collector with --label NAME.")
        if at is None and (until is not None or machine is not None):
            raise InputError("until and machine go with at. A table has them as columns.")
        try:
            reading = validated(ReadOptions, options)
            found = labels_in(labels, name, reading) if at is None else [label_of(labels, at, until, machine)]
        except Malformed as fault:
            raise InputError(f"Cannot take that label: {fault}.") from None
        opened.require_machines({own for own, *_ in found})
        (intake := Intake(opened)).commit(Haul(labels=found))
    return intake.counts["labels"]
