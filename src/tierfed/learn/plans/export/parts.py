"""Plans for the parts of a cut model."""

import copy
from dataclasses import replace

import numpy as np
from torch import Tensor, nn

from tierfed.core.arrays import Array
from tierfed.learn.network import Network
from tierfed.learn.plans.errors import UnexportableError
from tierfed.learn.plans.export.assembly import export_plan
from tierfed.learn.plans.export.steps import ONWARD
from tierfed.learn.split.cutting import Part
from tierfed.learn.split.penalty import distance_correlation
from tierfed.learn.step import Objective


class _Penalised(nn.Module):
    def __init__(self, front: nn.Module, weight: float) -> None:
        super().__init__()
        self.front, self._weight = front, weight

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        activations = self.front(x.clone())
        return activations, self._weight * distance_correlation(x, activations)


def _penalised(front: Network, weight: float) -> Network:
    network = copy.copy(front)
    network.module = _Penalised(front.module, weight)
    network.parameters, network.buffers = (
        [replace(slot, name=f"front.{slot.name}") for slot in slots]
        for slots in (front.parameters, front.buffers)
    )
    network._origins = {f"front.{name}": origin for name, origin in front._origins.items()}
    return network


def export_part(
    part: Part,
    at_rest: Part,
    objective: Objective,
    x: Array,
    y: Array,
    *,
    shift: bool,
    decorrelation: float = 0.0,
) -> bytes:
    """`at_rest` is the same part, traced out of training. `x` and `y` are example rows of the whole model."""
    if part.gives != at_rest.gives or not np.array_equal(part.places, at_rest.places):
        raise UnexportableError("its parts use other layers to predict than to train")
    random, penalised = (
        np.random.default_rng(0),
        decorrelation and part.takes is None and part.network.trainable,
    )
    return export_plan(
        _penalised(part.network, decorrelation) if penalised else part.network,
        objective if part.gives is None else ONWARD,
        x if part.takes is None else random.standard_normal((len(x), part.takes), np.float32),
        y if part.gives is None else random.standard_normal((len(x), part.gives), np.float32),
        shift=shift and part.gives is None,
        inward=part.takes is not None,
        first_mask=part.first_dropout,
        predicting=at_rest.network,
    )
