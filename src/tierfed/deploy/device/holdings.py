"""A device's own data, read through a job's schema."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tierfed.core.data_options import ReadOptions
from tierfed.core.job import Job
from tierfed.core.stored import restore, store
from tierfed.data.fleet import Fleet, Shards
from tierfed.data.load import Loaded
from tierfed.data.schema import Schema
from tierfed.data.windows import packed, unpacked
from tierfed.learn.plans.reading import identity_apart, load_apart

_ROLES = ("train", "validation", "holdout")


class Holdings(Protocol):
    def load(self, job: Job, schema: Schema) -> Loaded:
        """One device's rows."""

    def identity(self) -> str:
        """What the privacy ledger knows them by."""

    def steady(self) -> "Holdings":
        """The same rows, split so that each keeps its role however many others come and go."""


@dataclass(frozen=True)
class OwnData:
    source: Any
    reading: ReadOptions  # How this site's file is written, which the job cannot know.
    by_lot: bool = False

    def load(self, job: Job, schema: Schema) -> Loaded:
        local = {"devices": 1, "partition": "iid"} | self.reading.model_dump(exclude_unset=True)
        alone = self.by_lot or job.unit is not None  # Private reading draws each row's role on its own.
        return load_apart(self.source, job.model_copy(update=local), private=alone, schema=schema)

    def identity(self) -> str:
        return identity_apart(self.source, self.reading)

    def steady(self) -> "OwnData":
        return replace(self, by_lot=True)


@dataclass(frozen=True)
class DealtShard:
    """Encoded rows that `--engine processes` has dealt to one device, just as the local engine would."""

    path: Path

    def write(self, fleet: Fleet, device: int, identity: str) -> None:
        held = [(s.of(device) if (s := getattr(fleet, role)) else np.zeros(0, np.int64)) for role in _ROLES]
        rows = np.concatenate(held)
        arrays = packed(fleet.train.x, rows) | {"y": fleet.train.y[rows]}
        store(self.path, arrays, {"sizes": [len(part) for part in held], "identity": identity})

    def load(self, job: Job, schema: Schema) -> Loaded:
        arrays, header = restore(self.path)
        parts = np.split(np.arange(len(arrays["y"])), np.cumsum(header["sizes"])[:-1])
        x = unpacked(arrays)
        train, validation, holdout = (
            Shards(x, arrays["y"], rows, np.array([0, len(rows)])) for rows in parts
        )
        return Loaded(schema, Fleet([""], train, validation, holdout, None), [], list)

    def identity(self) -> str:
        return str(restore(self.path)[1]["identity"])

    def steady(self) -> "DealtShard":
        return self
