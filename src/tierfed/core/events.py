"""What a driver tells whoever is watching."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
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


@dataclass(frozen=True)
class Simulating:
    """For the live page. `look` describes the federation, and may be called only from within a listener."""

    look: Callable[[], dict[str, Any]]


@dataclass(frozen=True)
class Serving:
    """For the live page: the run's own cloud is up, and this folder holds its operator's keys."""

    federation: Path


Event: TypeAlias = Notice | Started | RoundEnded | Simulating | Serving
Listener: TypeAlias = Callable[[Event], None]
