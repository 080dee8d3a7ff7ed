"""The options of the split methods. `Job` includes them."""

from pydantic import Field

from tierfed.core.data_options import Options

SPLIT_METHODS = ("split", "splitfed", "u-split", "vertical")
SIMULATED_MEANS = ("device_memory", "link_speed", "link_delay")


class SplitOptions(Options):
    cut: str | None = Field(
        None, description="The device's last layer, as in named_modules(), or auto: a light, narrow one."
    )
    back_cut: str | None = Field(
        None,
        description="u-split or vertical: the edge's last layer. What follows it runs beside the labels.",
    )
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
    device_memory: float | None = Field(
        None, gt=0, description="Simulate, for a split method: megabytes that a device has for tensors."
    )
    link_speed: float | None = Field(
        None, gt=0, description="Simulate, for a split method: megabits a second to the edge."
    )
    link_delay: float | None = Field(
        None, ge=0, description="Simulate, for a split method: milliseconds to the edge and back."
    )
