"""The models that a device keeps in its folder: the version in use of each standing job, and its last other job's."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tierfed.core.arrays import Floats
from tierfed.core.split_options import SPLIT_METHODS
from tierfed.core.stored import restore, store
from tierfed.data.schema import Schema
from tierfed.deploy.device.comparing import first_weights
from tierfed.privacy.wire import Buffer, digest, require
from tierfed.protocol.field.briefing import Briefing
from tierfed.protocol.field.messages import Ask

_FOLDER, _SUFFIX, _BEGAN = "models", ".safetensors", ".began"
_LAST = "_last"  # No standing job's name has an underscore.


@dataclass(frozen=True)
class Kept:
    """All that prediction needs, in one file, so that it is replaced in one step."""

    name: str  # The standing job's, or else the job's id.
    version: int | None
    schema: Schema
    rare: int
    threshold: float
    weights: Floats
    plan: bytes

    @classmethod
    def read(cls, file: Path) -> "Kept":
        arrays, header = restore(file)
        schema = Schema.model_validate_json(header["schema"])
        facts = header["name"], header["version"], schema, header["rare"], header["threshold"]
        return cls(*facts, arrays["weights"], arrays["plan"].tobytes())

    def write(self, home: Path) -> None:
        file = home / _FOLDER / f"{_LAST if self.version is None else self.name}{_SUFFIX}"
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if file.exists() and self.version is not None and self._is_in(file):
            return
        header = {name: getattr(self, name) for name in ("name", "version", "rare", "threshold")}
        arrays = {"weights": self.weights, "plan": np.frombuffer(self.plan, np.uint8)}
        store(file, arrays, header | {"schema": self.schema.model_dump_json()})
        if self.version is not None and not (began := file.with_suffix(_BEGAN)).exists():
            began.touch()

    def _is_in(self, file: Path) -> bool:
        try:
            arrays, header = restore(file)
        except ValueError:  # A damaged one is written anew.
            return False
        same = header["version"] == self.version and np.array_equal(arrays["weights"], self.weights)
        return bool(same) and file.with_suffix(_BEGAN).exists()

    def __str__(self) -> str:
        return (
            f"the model of job {self.name}"
            if self.version is None
            else f"version {self.version} of {self.name}"
        )


def keep(home: Path, briefing: Briefing, ask: Ask, weights: Floats, fetch: Callable[[str], Buffer]) -> None:
    """Only a model that won its comparison is sent for its final scores, so that one is kept.

    A comparison brings the version in use, for a device that was away when it was accepted.
    """
    offer, contest = briefing.offer, briefing.offer.contest
    scorable = briefing.schema.kind in ("table", "signal") and briefing.job.method not in SPLIT_METHODS
    if not (offer.plan and scorable):
        return
    name, version = (contest.name, contest.version) if contest else (offer.id, None)
    if ask.kind == "scores":
        rare, threshold = getattr(briefing.rule(ask.threshold), "rare", 1), ask.threshold
    elif ask.kind == "comparison" and contest and contest.holder is not None:
        version, rare, threshold = contest.holder, contest.rare, contest.threshold
        weights = first_weights(offer, fetch)
    else:
        return
    plan = bytes(fetch(offer.plan))
    require(digest(plan).hex() == offer.plan, "The plan is not the one that the operator signed.")
    Kept(name, version, briefing.schema, rare, threshold, weights, plan).write(home)


def in_use(home: Path, standing: str | None) -> Path | None:
    """An ordinary job is compared with nothing, so its model never displaces a standing job's."""
    folder = home / _FOLDER
    began = sorted(folder.glob(f"*{_BEGAN}"), key=lambda mark: mark.stat().st_mtime_ns)
    file = folder / f"{standing or (began[-1].stem if began else _LAST)}{_SUFFIX}"
    return file if file.exists() else None
