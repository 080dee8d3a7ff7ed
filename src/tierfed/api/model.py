"""Using a trained model on raw data: `evaluate`, `predict` and `export`."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from tierfed.api.asking import Location, as_list, is_path
from tierfed.core.arrays import Array
from tierfed.core.data_options import DataOptions, ReadOptions
from tierfed.core.errors import InputError
from tierfed.core.job import validated
from tierfed.core.runs import replacing
from tierfed.data.labels import NORMAL
from tierfed.data.schema import Schema
from tierfed.data.stream import Batch, batches
from tierfed.learn.answers import Answers
from tierfed.learn.saved import Card, SavedModel
from tierfed.learn.sources import as_source, as_unlabelled_source
from tierfed.learn.step import Loss
from tierfed.protocol.summary import each_class

if TYPE_CHECKING:
    import polars
    from torch import nn


def _is_table(data: Any) -> bool:
    return is_path(data) or hasattr(data, "columns")


@dataclass(frozen=True)
class Model:
    """A trained module together with the schema that turns raw data into its inputs."""

    module: "nn.Module"
    schema: Schema
    card: Card
    loss: Loss | None = None

    @property
    def _answers(self) -> Answers:
        return Answers(self.module, self.schema, self.card, self.loss)

    def _batches(self, data: Any, options: dict[str, Any], *, labelled: bool) -> Iterator[Batch]:
        if isinstance(data, list | tuple) and data and all(map(_is_table, data)):
            if len(data) > 1:  # The parties of a vertical run.
                from tierfed.data.vertical import joined_batches

                return joined_batches(data, self.schema, validated(ReadOptions, options), labelled=labelled)
            data = data[0]
        source = as_source(data) if labelled and self.schema.task != "anomaly" else as_unlabelled_source(data)
        if source is None:
            raise InputError("The Dataset is empty. Give one with rows.")
        return batches(source, self.schema, validated(ReadOptions, options), labelled=labelled)

    def _labelled_by(self, label: str | None, negative: Any) -> "Model":
        schema = self.schema
        if schema.task != "anomaly":
            raise InputError(
                "This model reads the label that it was trained on. Leave out label and negative."
            )
        normal = validated(DataOptions, {"negative": negative}).negative or schema.negative or NORMAL
        return replace(
            self, schema=schema.model_copy(update={"label": label or schema.label, "negative": normal})
        )

    def evaluate(
        self, data: Any, *, label: str | None = None, negative: Any = None, **options: Any
    ) -> dict[str, Any]:
        """`{"metrics": ..., "baseline": ..., "rows": ...}` on labelled data, and `by_class` for many classes.

        An anomaly detector may have trained without a label, so it takes `label` and `negative` here too.
        """
        if label or negative is not None:
            found = self._labelled_by(label, negative).evaluate(data, **options)
            if "roc_auc" not in found["metrics"]:
                raise InputError(
                    "The label does not show both normal rows and others. Check label and negative."
                )
            return found
        scores = self._answers.score(self._batches(data, options, labelled=True))
        found = {"metrics": scores.metrics, "baseline": scores.baseline, "rows": scores.details.get("rows")}
        return found | each_class(self.schema, scores)

    def _columns(self, data: Any, options: dict[str, Any]) -> Iterator[dict[str, Array]]:
        return self._answers.columns(self._batches(data, options, labelled=False))

    def predict(self, data: Any, **options: Any) -> "polars.DataFrame":
        """A row for each input row, in order, with the column `prediction`."""
        import polars

        return polars.concat([polars.DataFrame(columns) for columns in self._columns(data, options)])

    def write_predictions(self, data: Any, out: Location | TextIO, **options: Any) -> int:
        """The same as CSV, a batch at a time, so memory does not grow with the data. Returns the rows."""
        from tierfed.data.write import CsvWriter

        if isinstance(out, str | os.PathLike):
            path = Path(out)
            inputs = [Path(entry) for entry in as_list(data) if is_path(entry)]
            if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
                raise InputError(f"Predictions would overwrite their own input, {path}. Choose another out.")
            with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
                return self.write_predictions(data, file, **options)
        writer, rows = CsvWriter(out), 0
        for columns in self._columns(data, options):
            writer.write(columns)
            rows += len(columns["prediction"])
        return rows

    def export(self, path: Location) -> Path:
        """Write ONNX, with the numeric preprocessing inside. Returns the schema file written beside it."""
        from tierfed.learn.export import export_onnx

        return export_onnx(self.module, self.schema, self.card, Path(path))


def load(run: Location, *, model: Any = None, device: str | None = None) -> Model:
    """A finished run's model, or one device's own. Give `model` again if the run was handed its module."""
    saved = SavedModel(Path(run))
    return Model(saved.module(model, device), saved.schema, saved.card)


def evaluate(
    run: Location, data: Any, *, model: Any = None, device: str | None = None, **options: Any
) -> dict[str, Any]:
    return load(run, model=model, device=device).evaluate(data, **options)


def predict(
    run: Location, data: Any, *, model: Any = None, device: str | None = None, **options: Any
) -> "polars.DataFrame":
    return load(run, model=model, device=device).predict(data, **options)


def export(run: Location, path: Location, *, model: Any = None, device: str | None = None) -> Path:
    return load(run, model=model, device=device).export(path)
