"""Runs a module forward."""

from typing import Self

import torch
from torch import Tensor, nn

from tierfed.core.arrays import Array, Floats
from tierfed.data.labels import UNSEEN
from tierfed.learn.network import Network
from tierfed.learn.step import Objective, scores_of


class TorchPredictor:
    def __init__(self, network: Network, objective: Objective, module: nn.Module | None = None) -> None:
        self._network, self._objective = network, objective
        self._distance: bool | None = None
        self._module = (network.replica(training=False) if module is None else module).eval()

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
        if scores is not None and y.ndim == 1 and y.dtype.kind != "f":
            # A class that training never saw has no output, and so no loss.
            known = labels != UNSEEN
            if self._objective.custom is None:
                known = (labels >= 0) & (labels < max(scores[0].numel(), 2))
            if not known.all():
                outputs, labels = scores[known], labels[known]
        loss = float(self._objective.of_batch(outputs, labels)) * len(labels)
        return (
            None if scores is None or not self._estimates(scores, labels) else _as_array(scores),
            loss,
            len(labels),
        )

    def _estimates(self, scores: Tensor, labels: Tensor) -> bool:
        """Whether outputs stand for float labels. Under a loss on logits, say, an RMSE would mean nothing."""
        if (
            self._objective.custom is None
            or not labels.is_floating_point()
            or scores.numel() != labels.numel()
        ):
            return True
        if self._distance is None:
            exact = labels.nan_to_num()
            try:
                self._distance = (
                    abs(float(self._objective.of_batch(exact.reshape(scores.shape), exact))) < 1e-6
                )
            except (
                TypeError,
                ValueError,
                IndexError,
                AttributeError,
                RuntimeError,
            ):  # It wants more than a tensor.
                self._distance = False
        return self._distance


def _as_array(scores: Tensor) -> Floats:
    return scores.cpu().numpy()
