"""A trained module's answers on a stream of batches: predictions, or scores against their labels."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from tierfed.core.anomalies import Anomalies
from tierfed.core.errors import InputError
from tierfed.core.marking import Marking, in_detail
from tierfed.core.metrics import Classes, Scores
from tierfed.data.labels import labelled
from tierfed.data.schema import Schema
from tierfed.data.stream import Batch
from tierfed.learn.decisions import predictions
from tierfed.learn.inference import TorchPredictor
from tierfed.learn.network import Network
from tierfed.learn.saved import Card
from tierfed.learn.scoring import pieces, tally_batch
from tierfed.learn.setting import keep_freed_memory, torch_device
from tierfed.learn.step import Loss, Objective


class Answers:
    def __init__(self, module: nn.Module, schema: Schema, card: Card, loss: Loss | None) -> None:
        keep_freed_memory()
        self._schema, self._card = schema, card
        self._predictor = TorchPredictor(Network(module, torch_device("auto"), sharing=True), Objective(loss))

    def score(self, batches: Iterable[Batch]) -> Scores:
        marking, tally = None, np.zeros(1)
        anomaly, tensors = self._schema.task == "anomaly", self._schema.kind == "tensor"
        for batch in batches:
            # An anomaly detector is also scored on rows that have no label at all, by how often it is alarmed.
            labels = np.zeros(len(batch.x)) if batch.y is None else batch.y
            labels = self._schema.scale_target(labels) if anomaly else labels
            scored = np.arange(len(labels)) if tensors else np.flatnonzero(labelled(labels))
            for rows in pieces(batch.x, scored):
                x, y = batch.x[rows], labels[rows]
                if marking is None:
                    rule = self._predictor.rule(self._schema, x, y)
                    if isinstance(rule, Classes):
                        rule = replace(rule, rare=self._card.rare, threshold=self._card.threshold)
                    elif isinstance(rule, Anomalies):
                        rule = replace(rule, threshold=self._card.threshold)
                    marking = Marking(in_detail(rule))
                tally = tally + tally_batch(self._predictor, marking, x, y)
        if marking is None:
            raise InputError("There are no labelled rows to score. Give data that has the label.")
        return marking.read(tally)

    def columns(self, batches: Iterable[Batch]) -> Iterator[dict[str, Any]]:
        card = self._card
        for batch in batches:
            parts = pieces(batch.x, np.arange(batch.x.shape[0]))
            if outputs := [self._predictor.outputs(batch.x[rows]) for rows in parts]:
                own = predictions(
                    np.concatenate(outputs), self._schema, rare=card.rare, threshold=card.threshold
                )
                yield own | {f"input {k}" if k in own else k: values for k, values in batch.keys.items()}
