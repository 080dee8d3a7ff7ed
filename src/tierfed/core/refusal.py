"""A combination of options that is unsound or unsupported."""

from collections.abc import Callable
from dataclasses import dataclass

from tierfed.core.job import Job


@dataclass(frozen=True)
class Refusal:
    what: str
    applies: Callable[[Job], object]
    why: str
    way_out: str
