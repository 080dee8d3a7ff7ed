"""Runs a model forward on any number of rows, in pieces of bounded size."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.data.fleet import Inputs
from tierfed.data.labels import UNSEEN
from tierfed.learn.network import Network
from tierfed.learn.step import Objective, scores_of

_VALUES = 2**17  # Input values in a piece: small enough for a CNN's activations to stay near the cache.


class Predictor:
    def __init__(self, network: Network, objective: Objective, module: nn.Module | None = None) -> None:
        self._network, self._objective = network, objective
        self._module = (network.replica(training=False) if module is None else module).eval()

    def load(self, weights: Floats) -> "Predictor":
        self._network.write(self._module, weights)
        return self

    def pieces(self, x: Inputs, rows: Ids) -> Iterator[Ids]:
        size = min(max(_VALUES // int(np.prod(x.shape[1:])), 8), 4096)
        return (rows[start : start + size] for start in range(0, len(rows), size))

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
        return None if scores is None else _as_array(scores), loss, len(labels)


def _as_array(scores: Tensor) -> Floats:
    return scores.cpu().numpy()


def as_logits(outputs: Floats) -> Floats:
    """A column for each class, also from a model that gives one logit for two classes."""
    columns = outputs[:, None] if outputs.ndim == 1 else outputs
    return columns if columns.shape[1] > 1 else np.concatenate([np.zeros_like(columns), columns], axis=1)
