"""A device's personal model. It is trained after the last round, and never leaves the device's folder."""

from pathlib import Path

import numpy as np

from tierfed.core.arrays import Floats
from tierfed.core.job import Job
from tierfed.core.personal import personal_file
from tierfed.core.stored import restore, store
from tierfed.core.work import Assignment, Executor
from tierfed.protocol.tiers import personal_turn

_ME = np.zeros(1, np.int64)


def personalise(job: Job, id: str, executor: Executor, shared: Floats, slot: int, home: Path) -> Floats:
    (trained,) = executor.train(Assignment(_ME, shared[None], _ME, *personal_turn(job), slot=slot))
    changes = trained.updates if np.isfinite(trained.updates).all() else np.zeros_like(trained.updates)
    (file := personal_file(home, id)).parent.mkdir(mode=0o700, exist_ok=True)
    store(file, {"changes": changes}, {"job": id})
    own: Floats = shared + changes[0]
    return own


def gathered(homes: list[Path], job: str, shared: Floats) -> Floats:
    """The personal models of devices whose folders are all on this machine."""
    files = [personal_file(home, job) for home in homes]
    # One that missed the last step has the shared model, as it would in the field.
    return np.stack([shared + restore(file)[0]["changes"][0] if file.exists() else shared for file in files])
