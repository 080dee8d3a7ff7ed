"""How a job learns facts about rows that it may not pool, such as means, class counts and scores."""

from collections.abc import Callable
from typing import Protocol

from tierfed.core.arrays import Floats, Ids


class Survey(Protocol):
    """Asks every device the same question, and returns only the sum of the answers."""

    @property
    def private(self) -> bool:
        """Whether answers carry differential-privacy noise, and each question spends budget."""

    def ask(self, tally: Callable[[Ids], Floats], *, sensitivity: float) -> tuple[Floats, float]:
        """The sum over devices of `tally(rows)`, and the standard deviation of the noise in each entry.

        `tally` takes one device's row numbers, perhaps none, and returns a sum of one float64 vector a
        row. `sensitivity` bounds the L2 norm of a row's vector; it must hold whenever `private` is true.
        Under device privacy each device counts as one row, so use ratios of entries and not their size.
        """
