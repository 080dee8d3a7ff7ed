"""A plan as it travels: a versioned manifest, then its graphs and frozen tensors as safetensors."""

import struct
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from tierfed.learn.plans.errors import PlanError

VERSION = 1
_MAGIC = b"tierfed plan"
_PREFIX = struct.Struct("<12sII")
_MAX_MANIFEST = 2**20

Count = Annotated[int, Field(ge=0, lt=2**40)]
Extent = Annotated[int, Field(gt=-(2**31), lt=2**31)]
Shape = Annotated[tuple[Count, ...], Field(max_length=8)]
Kind = Literal["float32", "float64", "int64", "int32", "int16", "int8", "uint8", "bool"]
# `batch` trains on two rows or more. `row` trains on one, where batch norm uses its running statistics.
# `rows` gives a gradient for each row, and a device uses it only if it trusts this very plan.
# The first layers of a split model also have `forward` and `forward row`, for their outputs in training.
GraphName = Literal["batch", "row", "predict", "rows", "forward", "forward row"]


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)


class Rows(_Part):
    """The type and shape of one row of an array."""

    kind: Kind
    shape: Shape


class Mask(_Part):
    """A dropout mask. Each side is `a * rows + b` long, for its pair (a, b)."""

    number: Count
    rate: Annotated[float, Field(ge=0, lt=1)]
    sides: Annotated[tuple[tuple[Extent, Extent], ...], Field(max_length=8)]


class Manifest(_Part):
    size: Count
    trainable: Count
    kind: Literal["float32", "float64"]
    x: Rows
    y: Rows
    outputs: Shape | None  # None if the model's answer is not one tensor with a row for each input.
    shifted: bool  # Whether it was made for a job that shifts logits.
    shift: Count  # How many logits a shift has; 0 if the loss takes none.
    custom_loss: bool
    has_batch_norm: bool
    changes_buffers: bool
    graphs: dict[GraphName, tuple[Mask, ...]]
    inward: bool = False  # Whether training also gives the gradient of `x`, for the layers before these.
    first_mask: Count = 0  # Uses of dropout in those layers.

    @model_validator(mode="after")
    def _whole(self) -> Self:
        trains = self.trainable or self.inward or "forward" in self.graphs  # A part may have no weights.
        if not trains or self.trainable > self.size or not {"batch", "predict"} <= self.graphs.keys():
            raise ValueError("its parts do not fit together")
        return self


def pack(manifest: Manifest, tensors: bytes) -> bytes:
    text = manifest.model_dump_json(exclude_defaults=True).encode()
    return _PREFIX.pack(_MAGIC, VERSION, len(text)) + text + tensors


def unpack(bundle: bytes) -> tuple[Manifest, memoryview]:
    if len(bundle) < _PREFIX.size or not bundle.startswith(_MAGIC):
        raise PlanError("This is not a plan. Submit the job again.")
    _, version, length = _PREFIX.unpack_from(bundle)
    if version != VERSION:
        raise PlanError(
            f"The plan has format {version}, and this tierfed reads format {VERSION}. "
            "Install the same release here as where the job was submitted."
        )
    if length > _MAX_MANIFEST:
        raise PlanError(f"The plan was refused: its manifest is over {_MAX_MANIFEST:,} bytes.")
    end = _PREFIX.size + length
    try:
        return Manifest.model_validate_json(bundle[_PREFIX.size : end]), memoryview(bundle)[end:]
    except ValidationError as error:
        raise PlanError("The plan's manifest is damaged. Submit the job again.") from error
