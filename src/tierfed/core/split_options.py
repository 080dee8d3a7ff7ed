"""The options of the split methods. `Job` includes them."""

from pydantic import Field

from tierfed.core.data_options import Options

SPLIT_METHODS = ("split", "splitfed", "u-split", "vertical")


class SplitOptions(Options):
    cut: str | None = Field(None, description="The device's last layer, as in named_modules(), or auto.")
    back_cut: str | None = Field(None, description="u-split: the edge's last layer: the last that works.")
    id_column: str | None = Field(None, description="vertical: the column that aligns the parties' rows.")
    in_flight: int | None = Field(
        None, ge=1, le=64, description="Batches that a device sends ahead of their gradients: 1."
    )
    decorrelation: float | None = Field(
        None,
        ge=0,
        le=1000,
        description="The weight of a penalty on what activations share with their inputs.",
    )
