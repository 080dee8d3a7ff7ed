"""`tierfed demo`: three factories train pooled, federated and alone."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from tierfed.api.training import train
from tierfed.core.errors import InputError
from tierfed.core.events import Listener
from tierfed.data.factories import FACTORIES, LABEL, machine_log

ROWS = 2_500
METHODS = {"pooled": "pooled", "federated": "fedavg", "alone": "alone"}


def demo(out: Path, listen: Listener) -> dict[str, dict[str, Any]]:
    """Write the synthetic logs and a run for each way to train under `out`. Returns the runs' summaries."""
    if any((out / name).exists() for name in ("data", *METHODS)):
        raise InputError(
            f"{out} already holds a demo's files, and they are never overwritten. Choose another out."
        )
    (out / "data").mkdir(parents=True)
    rng, files, test = np.random.default_rng(0), [], out / "data" / "test.csv"
    for name, factory in FACTORIES.items():
        files.append(out / "data" / f"{name}.csv")
        machine_log(factory, ROWS, rng).write_csv(files[-1])
    pl.concat(machine_log(factory, ROWS, rng) for factory in FACTORIES.values()).write_csv(test)
    return {
        name: train(files, label=LABEL, test=test, method=method, out=out / name, on_event=listen).summary
        for name, method in METHODS.items()
    }
