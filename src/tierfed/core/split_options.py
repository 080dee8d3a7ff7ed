"""The options of the split methods. `Job` includes them."""

from pydantic import Field

from tierfed.core.data_options import Options

SPLIT_METHODS = ("split", "splitfed", "u-split", "vertical")


class SplitOptions(Options):
    cut: str | None = Field(None, description="The device's last layer, as in named_modules(), or auto.")
    id_column: str | None = Field(None, description="vertical: the column that aligns the parties' rows.")
    in_flight: int | None = Field(
        None, ge=1, le=64, description="Batches that a device sends ahead of their gradients: 1."
    )
