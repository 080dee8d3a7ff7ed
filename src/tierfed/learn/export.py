"""A trained model as one ONNX graph, from encoded rows to predictions."""

import logging
import os
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from tierfed.core.anomalies import UNDECIDED
from tierfed.core.errors import InputError
from tierfed.core.runs import replacing
from tierfed.data.schema import Schema
from tierfed.data.transform import model_inputs
from tierfed.learn.network import clone
from tierfed.learn.saved import Card
from tierfed.learn.step import scores_of

_BESIDE = {"classify": ["probabilities"], "anomaly": ["score"], "regress": []}


class _Whole(nn.Module):
    def __init__(self, module: nn.Module, schema: Schema, card: Card) -> None:
        super().__init__()
        self.module, self._schema, self._card = clone(module).float(), schema, card
        self._constants = {name: torch.from_numpy(value) for name, value in schema.preprocessing().items()}

    def forward(self, rows: Tensor) -> tuple[Tensor, ...]:
        schema, card = self._schema, self._card
        scores = scores_of(
            self.module(model_inputs(torch, rows, self._constants) if self._constants else rows)
        )
        if schema.task == "anomaly":
            alarms = (~(scores <= card.threshold)).long()
            return alarms if card.threshold else torch.full_like(alarms, UNDECIDED), scores
        if schema.task == "regress":
            return (scores.double() * schema.target.unit + schema.target.pivot,)
        if scores.dim() == 1 or scores.shape[1] == 1:
            scores = torch.cat([torch.zeros_like(logit := scores.reshape(-1, 1)), logit], dim=1)
        if scores.shape[1] != 2:
            return scores.argmax(dim=1), scores.softmax(dim=1)
        is_rare = scores[:, card.rare] - scores[:, 1 - card.rare] > card.threshold
        return torch.where(is_rare, card.rare, 1 - card.rare), scores.softmax(dim=1)


def export_onnx(module: nn.Module, schema: Schema, card: Card, path: Path) -> Path:
    """The graph takes `rows`, and gives `prediction` and `probabilities` for classes or `score` for anomalies."""
    if path.suffix.lower() != ".onnx":
        raise InputError(f"The file to export to must end in .onnx, and {path} does not.")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # The exporter may load onnxruntime, which reads this once.
    shape = (len(schema.columns),) if schema.kind == "table" else schema.shape
    dtype = torch.float64 if schema.columns else torch.int64 if card.whole_inputs else torch.float32
    chatter = logging.getLogger("torch.onnx")
    level = chatter.level
    chatter.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Whole(module, schema, card).eval(),
                (torch.zeros(2, *shape, dtype=dtype),),
                input_names=["rows"],
                output_names=["prediction", *_BESIDE[schema.task]],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise InputError(
            f"PyTorch cannot express this model in ONNX ({cause}). Use predict instead."
        ) from error
    finally:
        chatter.setLevel(level)
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # Stack traces, which name folders on this machine.
    beside = path.with_suffix(".schema.json")
    with replacing(path) as graph, replacing(beside) as description:
        graph.write_bytes(proto.SerializeToString())
        description.write_text(schema.model_dump_json(indent=1), encoding="utf-8")
    return beside
