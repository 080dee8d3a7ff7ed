"""One part of a cut model in training, on a device or at an edge: `core.pipeline.Piece`, in PyTorch."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from tierfed.core.arrays import Array, Floats
from tierfed.core.seeds import Keys, derive
from tierfed.core.work import Recipe
from tierfed.learn.dropout import GivenDropout
from tierfed.learn.eager import taken_gradient
from tierfed.learn.setting import seeded
from tierfed.learn.split.cutting import Part
from tierfed.learn.split.penalty import distance_correlation
from tierfed.learn.stateless import writes_undone
from tierfed.learn.step import Descent, Objective


class Stage:
    """Unless batches overlap, each `backward` follows its own `forward`, whose work it then reuses."""

    def __init__(
        self,
        part: Part,
        recipe: Recipe,
        objective: Objective | None = None,
        *,
        overlaps: bool = False,
        decorrelation: float = 0.0,
    ) -> None:
        self.part, self._recipe, self._objective = part, recipe, objective or Objective()
        self._overlaps, self._decorrelation = overlaps, decorrelation
        network = self._network = part.network
        module = self._module = network.replica(training=True)
        self._parameters = [module.get_parameter(slot.name) for slot in network.parameters]
        self._norms = [m for m in module.modules() if isinstance(m, _BatchNorm) and m.training]

    def begin(self, weights: Floats, lr: float, shift: Floats | None = None) -> None:
        """Start a turn from this part's own vector, with a fresh optimiser. `shift` is added to logits."""
        network, weights = self._network, np.require(weights, requirements="W")
        network.write(self._module, weights)
        # Half-precision parameters would round small steps away, so the optimiser moves a full copy.
        self._full = [
            parameter.data if parameter.dtype == network.dtype else full.clone()
            for parameter, full in zip(self._parameters, network.split(weights), strict=True)
        ]
        self._descent = Descent(self._recipe, lr, self._full, None) if self._full else None
        self._shift = None if shift is None else network.labels(shift)
        self._kept: tuple[Tensor, Tensor] | None = None

    def weights(self) -> Floats:
        vector = self._network.read(self._module)
        for slot, parameter, full in zip(self._network.parameters, self._parameters, self._full, strict=True):
            if parameter.dtype != full.dtype:
                vector[slot.span] = full.cpu().numpy().ravel()
        return vector

    def forward(self, x: Array, key: Keys) -> Floats:
        if self._overlaps:
            with writes_undone(self._module):
                return self._array(self._run(x, key, learning=False)[1])
        self._kept = self._run(x, key)
        return self._array(self._kept[1]).copy()

    def backward(self, x: Array, gradient: Floats, key: Keys) -> Floats | None:
        (given, outputs), self._kept = self._kept or self._run(x, key), None
        if outputs.requires_grad:
            ends, slopes = [outputs], [self._network.tensor(gradient)]
            if self._decorrelation:
                with torch.enable_grad():
                    ends.append(distance_correlation(given, outputs))
                slopes.append(torch.full_like(ends[-1], self._decorrelation))
            torch.autograd.backward(ends, slopes)
        return self._step(given)

    def learn(self, x: Floats, y: Array, key: Keys) -> tuple[float, Floats]:
        given, outputs = self._run(x, key)
        with torch.enable_grad():
            loss = self._objective.of_batch(outputs, self._network.labels(y), self._shift)
            loss.backward()
        gradient = self._step(given)
        assert gradient is not None
        return float(loss.detach()), gradient

    def _run(self, x: Array, key: Keys, *, learning: bool = True) -> tuple[Tensor, Any]:
        network, first = self._network, self.part.first_dropout
        given = network.tensor(x).requires_grad_(self.part.takes is not None)
        for norm in self._norms:
            norm.training = len(x) > 1  # One row has no variance, so it uses the running statistics.
        with torch.set_grad_enabled(learning), ExitStack() as stack:
            if self.part.dropouts:
                stack.enter_context(
                    GivenDropout(lambda at: replace(at, number=first + at.number).masks(key)[0])
                )
            if self.part.random:
                own = derive(
                    key, int(self.part.places[:1].sum())
                )  # Parts must not repeat each other's draws.
                stack.enter_context(seeded(int(own[0]), network.device))
            # A model may overwrite its input, which a second pass and the penalty still need.
            return given, self._module(given if given.requires_grad else given.clone())

    def _step(self, given: Tensor) -> Floats | None:
        if self._descent:
            self._descent.step([taken_gradient(p).to(self._network.dtype) for p in self._parameters])
        for parameter, full in zip(self._parameters, self._full, strict=True):
            if parameter.dtype != full.dtype:
                parameter.data.copy_(full)
        return self._array(taken_gradient(given)) if given.requires_grad else None

    def _array(self, tensor: Tensor) -> Floats:
        return tensor.detach().to("cpu", self._network.dtype).numpy()
