"""The one description through which every device reads its data. It is stored with the model."""

import json
import math
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_serializer

from tierfed.core.arrays import Array
from tierfed.core.errors import InputError

FORMAT = 1
CYCLE_SECONDS = {"day": 86_400.0, "week": 604_800.0, "year": 31_556_952.0}

ANOMALY_CLASSES = ("normal", "anomaly")
MAX_WINDOW = 65_536

Kind = Literal["table", "image", "array", "tensor", "signal"]
Task = Literal["classify", "regress", "anomaly"]
ColumnType = Literal["number", "flag", "date", "category"]


class Frozen(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Scale(Frozen):
    """Maps x to (squash((x - pivot) / unit) - mean) / spread.

    `squash` is the identity up to +-knee and logarithmic beyond. So a knee of 4 standardises and tames
    outliers, and a knee of 0 is a signed logarithm.
    """

    pivot: float = 0.0
    unit: float = 1.0
    knee: float = 4.0
    mean: float = 0.0
    spread: float = 1.0


class Column(Frozen):
    """One column of a table. Encoded, it is one float64 a row, with NaN for a missing number.

    A number is itself, a flag is 0 or 1, and a date is seconds since 1970 in UTC. A category is its place in
    `values`; any other is len(values) + CRC-32 of its folded text modulo `buckets`, or -1 without buckets.
    """

    name: str
    type: ColumnType
    flagged: bool = False  # The model is told when the value is missing.
    optional: bool = False  # A file may lack the column, as a site's did in training.
    unit: str = ""  # Written beside the numbers, such as "kg".
    cycles: tuple[Literal["day", "week", "year"], ...] = ()
    values: tuple[str, ...] = ()  # Folded; "" stands for a missing value.
    buckets: int = 0


class Signal(Frozen):
    """How readings become windows. The schema's `columns` are the channels."""

    rate: Annotated[float, Field(gt=0)]  # Readings a second, after resampling.
    length: Annotated[int, Field(ge=1, le=MAX_WINDOW)]
    stride: Annotated[int, Field(ge=0)]  # 0 for a window around each beat.
    time: str | None = None
    subject: str | None = None
    averaged: bool = False  # Most readings may share their time with another.
    relative: bool = False  # A beat is taken relative to its subject's typical one.
    annotator: Annotated[str, Field(pattern=r"^\w{1,32}$")] = "atr"
    beat_classes: Literal["aami", "symbols"] | None = None

    @property
    def seconds(self) -> float:
        return self.length / self.rate


class Schema(Frozen):
    format: Literal[1] = 1
    kind: Kind
    task: Task = "classify"
    label: str | None = None
    label_unit: str = ""
    classes: tuple[str, ...] = ()
    negative: tuple[str, ...] = ()
    ignored_classes: tuple[str, ...] = ()  # Their rows are not scored.
    shape: tuple[int, ...] = ()  # Of one encoded row.
    targets: int = 1  # Numbers that a regression predicts.
    pixels: bool = False  # Rows are bytes of brightness, [channels, height, width].

    columns: tuple[Column, ...] = ()
    keys: tuple[str, ...] = ()  # Identifier columns, copied beside predictions.
    unnamed_columns: int = 0  # The width of training files that had no header.
    missing: tuple[str, ...] = ()
    decimal: Literal["point", "comma"] | None = None
    date_order: Literal["dmy", "mdy"] | None = None

    scales: tuple[Scale, ...] | None = None  # For each of `numeric`, or for each channel. None until fitted.
    target: Scale = Scale()
    signal: Signal | None = None

    @model_serializer(mode="wrap")
    def _stored(self, plain: Any) -> dict[str, Any]:
        """Only a schema of signals mentions them, so devices that know none still read the others."""
        return {key: value for key, value in plain(self).items() if key != "signal" or value}

    @classmethod
    def read(cls, path: str | Path) -> "Schema":
        try:
            stored = json.loads(Path(path).read_bytes())
            if isinstance(stored, dict) and stored.get("format", FORMAT) > FORMAT:
                raise InputError(
                    f"{path} has format {stored['format']}, and this version of tierfed reads format "
                    f"{FORMAT}. Upgrade tierfed."
                )
            return cls.model_validate(stored)
        except (OSError, TypeError, UnicodeError, json.JSONDecodeError, ValidationError) as error:
            raise InputError(
                f"{path} is not a readable schema ({error}). Restore it, or train again."
            ) from error

    @property
    def fitted(self) -> bool:
        return self.scales is not None

    @property
    def outputs(self) -> int:
        if self.task == "anomaly":
            return math.prod(self.input_shape)
        return len(self.classes) if self.task == "classify" else self.targets

    @property
    def standard_classes(self) -> bool:
        """Whether the classes come from a standard, and so tell nothing of the data."""
        return self.signal is not None and self.signal.beat_classes == "aami"

    def class_names(self, count: int) -> list[str]:
        """A name for each of a model's `count` outputs. Those that no label had go by their number."""
        return [*self.classes, *map(str, range(len(self.classes), count))]

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one row as the model gets it. Fitting the scales does not change it."""
        return (len(self.inputs),) if self.kind == "table" else self.shape

    @property
    def features(self) -> list[str]:
        """A name for each entry of an encoded table row, which is what `preprocessing` applies to."""
        return [column.name for column in self.columns]

    @property
    def inputs(self) -> list[str]:
        """A name for each entry of a table row as the model gets it."""
        names = [self.columns[place].name for place in self.numeric]
        names += [f"{column.name} is missing" for column in self.columns if column.flagged]
        for column in self.columns:
            names += [f"{column.name}: {f} of {cycle}" for cycle in column.cycles for f in ("sin", "cos")]
        for column in self.columns:
            names += [f"{column.name} = {value or '(missing)'}" for value in column.values]
            names += [f"{column.name} in bucket {bucket}" for bucket in range(column.buckets)]
        return names

    @property
    def numeric(self) -> list[int]:
        """The places of the columns that are scaled."""
        return [place for place, column in enumerate(self.columns) if column.type != "category"]

    def preprocessing(self) -> dict[str, Array]:
        """The constants with which `transform.model_inputs` turns encoded rows into the model's input."""
        if self.kind == "tensor":
            return {}
        if self.scales is None:
            raise InputError("This schema has no scaling yet. Use the schema.json of a run that has started.")
        shape = (-1,) if self.kind == "table" else (-1,) + (1,) * (len(self.shape) - 1)
        wide = np.float32 if self.pixels else np.float64
        types = {"pivot": wide, "unit": wide}
        if not self.pixels:
            types |= dict.fromkeys(("knee", "mean", "spread"), np.float32)
        constants: dict[str, Array] = {
            name: np.array([getattr(scale, name) for scale in self.scales], dtype).reshape(shape)
            for name, dtype in types.items()
        }
        return constants | self._expansion() if self.kind == "table" else constants

    def _expansion(self) -> dict[str, Array]:
        columns = list(enumerate(self.columns))
        waves = [(at, CYCLE_SECONDS[cycle]) for at, c in columns for cycle in c.cycles for _ in range(2)]
        slots = [(at, code) for at, c in columns for code in range(len(c.values) + c.buckets)]
        return {
            "numeric": np.array(self.numeric, np.int64),
            "flagged": np.array([at for at, column in columns if column.flagged], np.int64),
            "wave_columns": np.array([at for at, _ in waves], np.int64),
            "wave_periods": np.array([period for _, period in waves], np.float64),
            "wave_phases": np.array([0, math.pi / 2] * (len(waves) // 2), np.float32),
            "slot_columns": np.array([at for at, _ in slots], np.int64),
            "slot_codes": np.array([code for _, code in slots], np.float64),
        }

    def scale_target(self, values: Array) -> Array:
        if self.task == "anomaly":
            return np.where(values >= 0, values > 0, np.nan).astype(np.float32)
        if self.kind == "tensor" or self.task == "classify":
            return values
        scaled: Array = (values - self.target.pivot) / self.target.unit
        return scaled.clip(-1e15, 1e15).astype(np.float32)  # So that squares are finite too.

    def unscale_target(self, values: Array) -> Array:
        """A regression's outputs in the label's own unit: values * target.unit + target.pivot."""
        if self.kind == "tensor" or self.task != "regress":
            return values
        return np.asarray(values, np.float64) * self.target.unit + self.target.pivot
