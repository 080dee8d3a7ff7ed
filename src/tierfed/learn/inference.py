"""Runs a module forward."""

from typing import Self

import torch
from torch import Tensor

from tierfed.core.anomalies import Anomalies
from tierfed.core.arrays import Array, Floats
from tierfed.core.marking import Rule
from tierfed.core.metrics import Classes, Numbers, as_logits
from tierfed.data.schema import Schema
from tierfed.learn.network import Network
from tierfed.learn.scoring import with_loss
from tierfed.learn.step import Objective, scores_of


class TorchPredictor:
    def __init__(self, network: Network, objective: Objective) -> None:
        self._network, self._objective = network, objective
        self._module = network.replica(training=False)

    def load(self, weights: Floats) -> Self:
        self._network.write(self._module, weights)
        return self

    @torch.no_grad()
    def outputs(self, x: Array) -> Floats:
        return _as_array(scores_of(self._module(self._network.tensor(x))))

    @torch.no_grad()
    def outputs_and_loss(self, x: Array, y: Array) -> tuple[Floats | None, float, int]:
        """Outputs, where they are one tensor; the summed loss; and the rows in that sum."""
        outputs = self._module(self._network.tensor(x))
        try:
            scores = scores_of(outputs)
        except AttributeError:
            scores = None
        labels = self._network.labels(y)
        if scores is not None:
            known = with_loss(y, scores.shape[1:].numel(), custom=self._objective.custom is not None)
            if not known.all():
                rows = torch.from_numpy(known)
                outputs, labels = scores[rows], labels[rows]
        loss = float(self._objective.of_batch(outputs, labels)) * len(labels)
        return None if scores is None else _as_array(scores), loss, len(labels)

    def rule(self, schema: Schema, x: Array, y: Array) -> Rule:
        """How to score this model, from what it gives for a few rows."""
        if schema.task == "anomaly":
            return Anomalies()
        outputs = self.outputs_and_loss(x, y)[0]
        if outputs is None or len(outputs) != len(y):
            return None
        if y.dtype.kind != "f":
            return Classes(as_logits(outputs).shape[1]) if y.ndim == 1 and outputs.ndim <= 2 else None
        estimates = outputs.size == y.size and self._least_at_labels(outputs.shape, self._network.labels(y))
        return Numbers.of(schema.unscale_target) if estimates else None

    @torch.enable_grad()
    def _least_at_labels(self, shape: tuple[int, ...], labels: Tensor) -> bool:
        """Whether outputs stand for the labels themselves. Under a loss on logits, an RMSE would mean nothing."""
        exact = labels.nan_to_num().reshape(shape).requires_grad_()
        try:
            loss = self._objective.of_batch(exact, labels.nan_to_num())
            return bool(loss.abs() < 1e-6 or torch.autograd.grad(loss, exact)[0].abs().max() < 1e-6)
        except (
            TypeError,
            ValueError,
            IndexError,
            AttributeError,
            RuntimeError,
        ):  # It takes more than a tensor.
            return False


def _as_array(scores: Tensor) -> Floats:
    return scores.cpu().numpy()
