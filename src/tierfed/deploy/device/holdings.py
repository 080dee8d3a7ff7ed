"""A device's own data, read through a job's schema."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from tierfed.core.data_options import ReadOptions
from tierfed.core.job import Job
from tierfed.core.stored import restore, store
from tierfed.data.fleet import Fleet
from tierfed.data.load import Loaded
from tierfed.data.packing import packed_rows, unpacked_rows
from tierfed.data.schema import Schema
from tierfed.data.sources import path_of
from tierfed.learn.plans.reading import identity_apart, load_apart


class Holdings(Protocol):
    @property
    def place(self) -> Path | None:
        """The owner's file or folder, if there is one."""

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

    @property
    def place(self) -> Path | None:
        return path_of(self.source)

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

    def write(self, fleet: Fleet, device: int, identity: str, place: Path | None = None) -> None:
        arrays, sizes = packed_rows(fleet, device)
        header = {"sizes": sizes, "identity": identity, "place": place and str(place.absolute())}
        store(self.path, arrays, header)

    @property
    def place(self) -> Path | None:
        return path_of(restore(self.path)[1].get("place"))

    def load(self, job: Job, schema: Schema) -> Loaded:
        arrays, header = restore(self.path)
        return Loaded(schema, unpacked_rows(arrays, header["sizes"]), [], list)

    def identity(self) -> str:
        return str(restore(self.path)[1]["identity"])

    def steady(self) -> "DealtShard":
        return self
