"""What every table format offers: names, a sample, and its rows in chunks."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import polars as pl

from tierfed.core.arrays import Floats, Ids
from tierfed.data.tables.notation import Notation
from tierfed.data.words import name_key

SAMPLE_ROWS = 5000


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows. Each column holds text or numbers."""

    frame: pl.DataFrame
    rows: range | Ids  # Each row's number in its file, as a spreadsheet would show it.


@dataclass
class Table:
    source: str
    names: list[str]
    sample: pl.DataFrame
    # Takes the columns that are expected to hold plain numbers, which a format may then parse as it reads.
    chunks: Callable[[Collection[str]], Iterator[Chunk]]
    notation: Notation
    read_as: list[str]
    named: bool = True
    notices: list[str] = field(default_factory=list)
    expected_rows: int = 0  # A guess, to reserve memory by.
    categorical: Collection[str] = ()  # Columns that the format itself types as categories.
    nested: Collection[str] = ()  # Columns of lists or raw bytes, which read as empty.
    keys: Collection[str] = ()  # Columns that say when and where a row was made: no inputs unless asked.
    identity: str | None = None  # Of a table that grows, which must stay one data set.
    # For a table that grows: given a purpose, a lot in [0, 1) for each row read, which the row keeps for good.
    lots: Callable[[int], Floats] | None = None
    _plain: dict[str, bool] = field(default_factory=dict)

    @cached_property
    def by_key(self) -> dict[str, str]:
        return {name_key(name): name for name in self.names}

    def find(self, name: str) -> str | None:
        """This table's own spelling of a column name."""
        return self.by_key.get(name_key(name))

    def is_plain(self, name: str) -> bool:
        if name not in self._plain:
            self._plain[name] = self.notation.is_plain(self.sample[name])
        return self._plain[name]
