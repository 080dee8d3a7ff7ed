"""A job's data and starting model, read and checked before any device is asked anything."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tierfed.core import combinations
from tierfed.core.defaults import before_reading
from tierfed.core.errors import InputError
from tierfed.core.job import Job
from tierfed.core.runs import RunFolder
from tierfed.data.identity import identities
from tierfed.data.load import Loaded, load
from tierfed.data.schema import Schema
from tierfed.data.sources import path_of
from tierfed.learn.saved import SavedModel
from tierfed.learn.starting import starting_point
from tierfed.learn.step import Loss
from tierfed.privacy.guard import Places, check_lifetime_budgets, check_records, lifetime_budgets
from tierfed.privacy.ledger import default_path
from tierfed.protocol.agreement import Terms

if TYPE_CHECKING:
    from tierfed.data.vertical import Joined

_FEWEST_PRIVATE, _FEWEST_HIDDEN = 10, 100


@dataclass(frozen=True)
class Given:
    """What a job cannot hold in a file."""

    sources: list[Any]
    test: Any = None
    model: Any = None
    loss: Loss | None = None
    method: type | None = None


def read_data(
    job: Job, sources: list[Any], test: Any, known: Schema | None
) -> tuple[Loaded, "Joined | None"]:
    if job.method != "vertical":
        return load(sources, job, test=test, private=job.unit is not None, schema=known), None
    from tierfed.data.vertical import join

    joined = join(sources, job, job.id_column, test, known)
    return joined.loaded, joined


class Inputs:
    def __init__(self, job: Job, given: Given, known: Schema | None = None) -> None:
        self._delta_given, self._given = job.delta is not None, given
        combinations.check(job := before_reading(job))
        start = SavedModel(Path(job.init_from)) if job.init_from else None
        known = known or (start.schema if start else None)
        self.loaded, self.joined = read_data(job, given.sources, given.test, known)
        self.job, self.architecture, self.network = starting_point(
            job, self.loaded.schema, given.model, start
        )
        self._budgets = lifetime_budgets(default_path(), self.places)
        check_lifetime_budgets(job, self._budgets)
        if self._budgets:
            check_records(job, self.loaded.schema)
        if job.unit:
            self._check_private()
        if job.unit == "device" and (devices := len(self.loaded.fleet.names)) < _FEWEST_HIDDEN:
            self.loaded.notices.append(
                f"Warning: hiding all of a device's data takes hundreds of devices. With {devices}, expect a model "
                "that is mostly noise. For a few sites, use privacy_unit record."
            )

    def adopt(self, settled: Job) -> bool:
        """If the settled job wants other validation rows, take it, deal the rows again, and say so."""
        if (share := settled.validation or 0) == (self.job.validation or 0):
            return False
        assert self.loaded.validating
        self.job, self.loaded = settled, self.loaded.validating(share)
        self.joined = self.joined and replace(self.joined, loaded=self.loaded)
        return True

    def places(self) -> Places:
        sources = self._given.sources
        if self.joined:
            names = [name for source in sources for name in identities([source], self.job)]
        else:
            names = self.loaded.fingerprints if self.job.unit else identities(sources, self.job)
        return dict.fromkeys(names) | dict(zip(names, map(path_of, sources), strict=False))

    @property
    def ledger(self) -> Path | None:
        """A job that was told to write nothing keeps its ledger in memory, unless a budget binds its data."""
        return default_path() if self.job.out or self.job.budget or self._budgets else None

    def terms(self, whole_noise: float | None) -> Terms:
        own_loss, asks_scores = self._given.loss is not None, self.loaded.fleet.test is None
        return Terms(own_loss, self.loaded.questions, asks_scores, self._delta_given, whole_noise)

    def _check_private(self) -> None:
        """Refuse what would make the stated epsilon untrue."""
        job, schema, train = self.job, self.loaded.schema, self.loaded.fleet.train
        held = [digest for digest, rows in zip(self.loaded.fingerprints, train.sizes, strict=False) if rows]
        if len(set(held)) < len(held):
            raise InputError(
                "Two devices hold the same data, so each record would be released twice and epsilon would not "
                "hold. Give each data set once."
            )
        test = self._given.test
        if job.test in job.data or any(test is source for source in self._given.sources):
            raise InputError(
                "Scores on test data get no noise, so it cannot be the training data. Leave out test."
            )
        seen = set(RunFolder(job.init_from).summary().get("data_digest", []) if job.init_from else [])
        if seen and seen & set(load(self._given.sources, job, schema=schema).fingerprints):
            raise InputError(
                f"The run in {job.init_from} learned from this data without noise, so epsilon would not hold. "
                "Start from a run on public data, or from a private one."
            )
        if (
            schema.task == "classify"
            and schema.kind != "tensor"
            and not (schema.fitted or schema.standard_classes)
        ):
            counts = np.bincount(train.y[train.y >= 0], minlength=schema.outputs)
            counts[counts == 0] = _FEWEST_PRIVATE  # Such a class is known from the test data.
            if counts.min() < _FEWEST_PRIVATE:
                raise InputError(
                    f"The class {schema.classes[counts.argmin()]!r} has {counts.min()} rows. Class names are stored "
                    f"without noise, so each needs {_FEWEST_PRIVATE}, or its name could give a record away. Merge "
                    "rare classes, as negative does, or remove their rows."
                )
