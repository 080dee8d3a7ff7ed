"""What every reader hands back: a job's encoded rows, before they are dealt to devices."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.data_options import DataOptions
from tierfed.data.fleet import Inputs
from tierfed.data.schema import Schema

if TYPE_CHECKING:
    from tierfed.data.signals.holdout import Timeline


@dataclass(frozen=True)
class Request:
    """How sources are to be read. Readers add what the user should know to `notices`."""

    options: DataOptions
    private: bool = False
    schema: Schema | None = None
    needs_label: bool = True
    notices: list[str] = field(default_factory=list)

    @property
    def anomaly(self) -> bool:
        return (self.schema or self.options).task == "anomaly"


@dataclass(frozen=True)
class Corpus:
    """The rows of all sources, one source after another."""

    schema: Schema
    x: Inputs
    y: Array | None  # None only where no label is needed.
    sizes: list[int]
    fingerprints: Callable[[], list[str]]
    test: tuple[Inputs, Array | None] | None = None
    groups: tuple[Ids, list[str]] | None = None  # Each row's device under by:COLUMN, and the devices' names.
    facts: Callable[[], dict[str, Any]] = dict  # What `describe` adds for this kind of data.
    timeline: "Timeline | None" = None  # Where the rows are windows of signals.
    lots: Callable[[int], Floats] | None = None  # Where they come from a table that grows: see `Table.lots`.


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of one source.

    From a file, a row without a label has `y` of `labels.NO_LABEL`, or NaN in a regression, and is not to be
    scored. A row of a class that the model lacks has `labels.UNSEEN`, and counts as an error.
    A regression's `y` is standardised, like the model's output.
    """

    x: Array
    y: Array | None
    keys: dict[str, Any]  # Lists or Polars series.
