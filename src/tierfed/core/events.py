"""What a driver tells whoever is watching."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Started:
    description: str
    rounds: int
    done: int  # Above 0 after a resume.


@dataclass(frozen=True)
class RoundEnded:
    record: dict[str, Any]  # The round's line in the history.


Event: TypeAlias = Notice | Started | RoundEnded
Listener: TypeAlias = Callable[[Event], None]
