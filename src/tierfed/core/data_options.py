"""The options that say how data is read and dealt to devices. `Job` includes them."""

import io
import math
import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator


def listed(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if isinstance(value, int | float) else value


Names = Annotated[tuple[str, ...], BeforeValidator(listed)]


class Partition(NamedTuple):
    """A `partition` option, taken apart."""

    kind: str
    amount: float = 0.0
    column: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Partition":
        kind, _, argument = (part.strip() for part in text.partition(":"))
        kind = kind.lower()
        try:
            amount = float(argument)
        except ValueError:
            amount = math.nan
        if kind == "iid" and not argument:
            return cls(kind)
        if kind == "by" and argument:
            return cls(kind, column=argument)
        if kind == "dirichlet" and 0 < amount < math.inf:
            return cls(kind, amount)
        if kind == "classes" and amount >= 1 and amount.is_integer():
            return cls(kind, amount)
        raise ValueError(
            f"{text!r} is no partition; use iid, dirichlet:ALPHA with ALPHA above 0, "
            "classes:K with a whole K from 1, or by:COLUMN"
        )


SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86_400.0}


class Span(NamedTuple):
    """A `window` or `stride`: a count of readings, or a time."""

    amount: float
    unit: str

    @classmethod
    def parse(cls, text: str) -> "Span":
        found = re.fullmatch(r"([0-9]{0,12}\.?[0-9]{1,12}) ?([a-z]*)", text.strip().lower())
        if found and (amount := float(found[1])) and (found[2] in SECONDS if found[2] else amount % 1 == 0):
            return cls(amount, found[2])
        raise ValueError("give a whole number of readings, or a time such as 500ms, 2s, 10min, 1h or 7d")

    def readings(self, rate: float) -> int:
        return max(round(self.amount * (SECONDS[self.unit] * rate if self.unit else 1)), 1)


def option(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class ReadOptions(Options):
    """How bytes become rows. `evaluate` and `predict` take these too."""

    encoding: str = Field("utf-8", description="Encoding of text tables, such as cp1252 or utf-16.")
    separator: str | None = Field(
        None, description="The character between fields, or tab or space: found from the file."
    )
    decimal: Literal["point", "comma"] | None = Field(
        None, description="The decimal mark: found from the file, where its numbers show it."
    )
    date_order: Literal["dmy", "mdy"] | None = Field(
        None, description="Whether 01/02/2024 has the day or the month first: found from the file."
    )
    header_row: int | None = Field(
        None, ge=0, description="The row of column names, from 1, or 0 for none: found from the file."
    )
    sheet: str | None = Field(None, description="The sheet of a workbook: the largest.")
    missing: Names = Field((), description="More cell values that mean missing, such as -999.")

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding=name)
        except LookupError:
            raise ValueError(f"{name!r} is no text encoding; try utf-8, cp1252 or utf-16") from None
        return name

    @field_validator("separator")
    @classmethod
    def _one_character(cls, text: str | None) -> str | None:
        text = {"tab": "\t", "\\t": "\t", "space": " "}.get(text or "", text)
        if text is not None and (len(text) != 1 or not text.isascii() or text in '"\r\n'):
            raise ValueError("give one ASCII character other than a quote, or the word tab or space")
        return text


class SignalOptions(Options):
    """How readings over time become windows."""

    time_column: str | None = Field(
        None, description="Read a table as signals, with this column as the time."
    )
    subject_column: str | None = Field(
        None, description="Signals: the column that names a person or machine."
    )
    window: str | None = Field(
        None, description="Signals: readings in a window, or a time such as 2s: 64, or 1s around a beat."
    )
    stride: str | None = Field(None, description="Signals: the step between windows: a quarter of one.")
    sample_rate: float | None = Field(
        None, ge=1e-9, le=1e9, description="Signals: readings a second to resample to: found from the data."
    )
    channels: Names | None = Field(None, description="Signals: the columns or leads to use: all.")
    holdout_by: Literal["time", "subject"] | None = Field(
        None, description="Signals: hold out each subject's latest windows (time), or whole subjects."
    )
    test_subjects: Names | None = Field(
        None, description="Signals: the subjects or records that are test data."
    )
    annotator: str | None = Field(
        None, pattern=r"^\w{1,32}$", description="WFDB: the suffix of the annotation files: atr."
    )
    beat_classes: Literal["aami", "symbols"] | None = Field(
        None, description="WFDB: the five AAMI classes (aami), or a class for each beat symbol."
    )

    @field_validator("window", "stride")
    @classmethod
    def _known_span(cls, text: str | None) -> str | None:
        if text is not None:
            Span.parse(text)
        return text

    @property
    def windowed(self) -> bool:
        return any(getattr(self, name) is not None for name in SignalOptions.model_fields)


class DataOptions(SignalOptions, ReadOptions):
    label: str | None = Field(None, description="The column to predict.")
    ignore: Names = Field((), description="Columns, or image class folders, to leave out; comma-separated.")
    categories: Names = Field((), description="Columns to read as categories although they hold numbers.")
    image_size: int | None = Field(
        None, ge=4, le=1024, description="Side to resize images to: their own size up to 96, else 64."
    )
    task: Literal["auto", "classify", "regress", "anomaly"] = Field(
        "auto", description="What kind of label it is. anomaly needs none."
    )
    false_alarms: float | None = Field(
        None, ge=1e-6, le=0.25, description="anomaly: the share of normal rows that may raise an alarm: 0.01."
    )
    negative: Names = Field((), description='Label values that mean "no"; all others become "yes".')
    holdout: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="Share of each device's rows kept for testing: 0.2; 0 for tensors or with test data.",
    )
    validation: float | None = Field(
        None, ge=0, lt=1, description="Share of training rows kept to pick the best round: 0.1 where needed."
    )
    devices: int | None = Field(None, ge=1, le=10_000_000, description="Devices to split one DATA among: 3.")
    partition: str = Field(
        "iid", description="How one DATA is split: iid, dirichlet:ALPHA, classes:K or by:COLUMN."
    )
    seed: int = Field(
        0, ge=0, lt=2**63, description="Fixes every random choice except privacy noise and keys."
    )

    @field_validator("partition")
    @classmethod
    def _known_partition(cls, text: str) -> str:
        Partition.parse(text)
        return text
