"""The options that say how data is read and dealt to devices. `Job` includes them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _listed(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if isinstance(value, int | float) else value


Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class ReadOptions(Options):
    """How bytes become rows. `evaluate` and `predict` take these too."""


class DataOptions(ReadOptions):
    label: str | None = Field(None, description="The column to predict.")
    ignore: Names = Field((), description="Columns, or image class folders, to leave out; comma-separated.")
    task: Literal["auto", "classify", "regress"] = Field("auto", description="What kind of label it is.")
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
