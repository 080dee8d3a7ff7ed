"""A finished run's model on disk: an ordinary state dict, with a card that says how to build and read it."""

from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import nn

from tierfed.core import runs
from tierfed.core.anomalies import Anomalies
from tierfed.core.arrays import Floats
from tierfed.core.errors import InputError
from tierfed.core.job import GIVEN
from tierfed.core.metrics import Classes
from tierfed.core.personal import personal_change
from tierfed.core.stored import metadata, restore, store
from tierfed.data.schema import Schema
from tierfed.learn.models import for_schema
from tierfed.learn.network import Network, clone, load_state


@dataclass(frozen=True)
class Card:
    architecture: str
    rare: int = 1
    threshold: float = 0.0  # On the rare class's log-odds, or on the anomaly score.
    whole_inputs: bool = False  # It takes integers, as an embedding does.

    def deciding(self, rule: object) -> "Card":
        if isinstance(rule, Anomalies):
            return replace(self, threshold=rule.threshold)
        return replace(self, rare=rule.rare, threshold=rule.threshold) if isinstance(rule, Classes) else self


def require_given(architecture: str, model: Any) -> None:
    if model is None and architecture == GIVEN:
        raise InputError(
            "That run trained a module that was handed over in Python, so it holds only the weights. Give the "
            "model again: model=net, or --model package.module:factory."
        )


def save_model(folder: Path, module: nn.Module, card: Card) -> None:
    # Copies, because safetensors refuses tied weights that share memory.
    tensors = {name: value.detach().contiguous().clone() for name, value in module.state_dict().items()}
    with runs.replacing(folder / runs.MODEL) as scratch:
        save_file(tensors, scratch, metadata(asdict(card)))


def save_personal(folder: Path, names: list[str], shared: Floats, models: Floats) -> None:
    """Each device's own model, as its difference from the shared one."""
    store(folder / runs.PERSONAL, {"changes": models - shared}, {"devices": names})


class SavedModel:
    def __init__(self, folder: Path) -> None:
        runs.RunFolder(folder).require_finished()
        self.folder, self.schema = folder, Schema.read(folder / runs.SCHEMA)
        self._state, header = restore(folder / runs.MODEL, "pt")
        self.card = Card(**{field.name: header[field.name] for field in fields(Card)})

    def load_into(self, module: nn.Module) -> nn.Module:
        return load_state(clone(module), self._state, str(self.folder))

    def module(self, model: Any = None, device: str | None = None) -> nn.Module:
        """The trained module, or `device`'s personal one. `model` is needed if the run was given its module."""
        require_given(self.card.architecture, model)
        model = self.card.architecture if model is None else model
        module = self.load_into(for_schema(model, self.schema, seed=0)).eval()
        if device is None:
            return module
        network = Network(module)
        return network.holding(network.read() + personal_change(self.folder, device))
