"""A trained module's answers on a stream of batches: predictions, or scores against their labels."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from tierfed.core.arrays import Array, Floats
from tierfed.core.errors import InputError
from tierfed.core.marking import Marking, in_detail
from tierfed.core.metrics import Classes, Scores, as_logits, probabilities
from tierfed.data.labels import labelled
from tierfed.data.schema import Schema
from tierfed.data.stream import Batch
from tierfed.learn.executors import torch_device
from tierfed.learn.inference import TorchPredictor
from tierfed.learn.network import Network
from tierfed.learn.saved import Card
from tierfed.learn.scoring import pieces, tally_batch
from tierfed.learn.setting import keep_freed_memory
from tierfed.learn.step import Loss, Objective

_MOST_PROBABILITIES = 20  # With more classes than this, only the chosen one's is given.


class Answers:
    def __init__(self, module: nn.Module, schema: Schema, card: Card, loss: Loss | None) -> None:
        keep_freed_memory()
        self._schema, self._card = schema, card
        self._predictor = TorchPredictor(Network(module, torch_device("auto")), Objective(loss))

    def score(self, batches: Iterable[Batch]) -> Scores:
        marking, tally = None, np.zeros(1)
        for batch in batches:
            assert batch.y is not None
            scored = (
                np.arange(len(batch.y))
                if self._schema.kind == "tensor"
                else np.flatnonzero(labelled(batch.y))
            )
            for rows in pieces(batch.x, scored):
                x, y = batch.x[rows], batch.y[rows]
                if marking is None:
                    rule = self._predictor.rule(self._schema, x, y)
                    if isinstance(rule, Classes):
                        rule = replace(rule, rare=self._card.rare, threshold=self._card.threshold)
                    marking = Marking(in_detail(rule))
                tally = tally + tally_batch(self._predictor, marking, x, y)
        if marking is None:
            raise InputError("There are no labelled rows to score. Give data that has the label.")
        return marking.read(tally)

    def columns(self, batches: Iterable[Batch]) -> Iterator[dict[str, Any]]:
        for batch in batches:
            parts = pieces(batch.x, np.arange(batch.x.shape[0]))
            if outputs := [self._predictor.outputs(batch.x[rows]) for rows in parts]:
                own = self._predictions(np.concatenate(outputs))
                yield own | {f"input {k}" if k in own else k: values for k, values in batch.keys.items()}

    def _predictions(self, outputs: Floats) -> dict[str, Array]:
        schema = self._schema
        if schema.task == "regress":
            values = schema.unscale_target(outputs.reshape(len(outputs), -1).astype(np.float64))
            return {f"prediction_{i + 1}" if i else "prediction": column for i, column in enumerate(values.T)}
        if outputs.ndim > 2:
            raise InputError(
                "This model gives many labels a row, which fit no table. Call its module directly."
            )
        logits = as_logits(outputs)
        count = logits.shape[1]
        chosen, shares = (
            Classes(count, self._card.rare, self._card.threshold).decide(logits),
            probabilities(logits),
        )
        names = np.array(schema.class_names(count))
        columns = {"prediction": chosen if schema.kind == "tensor" else names[chosen]}
        if count > _MOST_PROBABILITIES:
            return columns | {"probability": shares[np.arange(len(chosen)), chosen]}
        return columns | {
            f"probability_{name}": column for name, column in zip(names, shares.T, strict=False)
        }
