"""A placement run's models, read without PyTorch."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from tierfed.core import runs
from tierfed.core.arrays import Floats
from tierfed.core.errors import InputError, nearest
from tierfed.core.personal import personal_change, personal_file
from tierfed.core.stored import restore
from tierfed.data.words import listing
from tierfed.placement.records import Location
from tierfed.placement.scorer import FACTORY, LAYERS, Scorer

_NOTES = "placement.json"
_ORDER = [f"{layer}.{kind}" for layer in LAYERS for kind in ("weight", "bias")]  # That of a flat vector.


def write_notes(folder: Path, centres: dict[str, str], learned_from: dict[str, list[str]]) -> None:
    """`centres` names the run's devices. `learned_from` lists the parts of each trace, by its digest."""
    notes = {"format": runs.FORMAT, "centres": centres, "learned_from": learned_from}
    runs.RunFolder(folder).write(_NOTES, json.dumps(notes, indent=1) + "\n")


def _read_notes(path: Path) -> tuple[dict[str, str], dict[str, list[str]]]:
    if not path.exists():
        return {}, {}
    try:
        notes = json.loads(path.read_bytes())
        version, found = notes["format"], (dict(notes["centres"]), dict(notes["learned_from"]))
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it from a copy.") from error
    runs.check_format(version, path)
    return found


@dataclass(frozen=True, repr=False)
class Model:
    """The shared scorer, and each centre's own."""

    summary: dict[str, Any]
    _folder: Path
    _shared: dict[str, Floats]
    _changes: dict[str, Floats] = field(default_factory=dict)
    learned_from: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def load(cls, run: "Location | Self") -> Self:
        if not isinstance(run, str | os.PathLike):
            return run
        folder = Path(run).expanduser()
        summary = runs.RunFolder(folder).summary()
        state, card = restore(folder / runs.MODEL)
        if card.get("architecture") != FACTORY or state.keys() != set(_ORDER):
            raise InputError(f"The run in {run} does not place tasks. Make one with: tierfed place train")
        summary["description"] = summary["description"].replace(FACTORY, "the host scorer")
        centres, learned_from = _read_notes(folder / _NOTES)
        changes = {}
        if (folder / runs.PERSONAL).exists():
            arrays, header = restore(folder / runs.PERSONAL)
            names = [centres.get(name, name) for name in header["devices"]]
            changes = dict(zip(names, arrays["changes"], strict=True))
        return cls(summary, folder.resolve(), state, changes, learned_from)

    @property
    def centres(self) -> list[str]:
        """Those that have a personal model here."""
        return list(self._changes)

    def scorer(self, centre: Location | None = None) -> Scorer:
        """The shared one, or a centre's: by its name, or in the field by its device's folder."""
        if centre is None:
            return Scorer(self._shared)
        centre = os.fspath(centre)
        if (change := self._changes.get(centre)) is None:
            if self.centres:
                have = f"{listing(self.centres)}.{nearest(centre, self.centres)}"
                raise InputError(f"This run has no personal model for {centre!r}, only for {have}")
            if not personal_file(Path(centre), self.summary.get("job", "")).is_file():
                raise InputError(
                    f"There is no personal model of this run in {centre!r}. Leave out centre or, after training in "
                    "the field, give the folder that was the home of `place join`."
                )
            change = personal_change(self._folder, centre)
        shared = [self._shared[name] for name in _ORDER]
        pieces = np.split(change, np.cumsum([each.size for each in shared])[:-1])
        return Scorer({n: s + p.reshape(s.shape) for n, s, p in zip(_ORDER, shared, pieces, strict=True)})

    def __repr__(self) -> str:
        return f"<placement.Model: {self.summary['description']}>"


def scorer_of(model: Location | Model | None, centre: str | None) -> Scorer | None:
    if model is None and centre is not None:
        raise InputError("A centre's model is part of a run. Give that run as the model.")
    return None if model is None else Model.load(model).scorer(centre)
