"""A reading, and the checks that its time, name and value pass whatever they came by."""

import re
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache
from typing import Any, TypeAlias

from tierfed.data.collect.settings import SECOND
from tierfed.data.words import name_key, number_text, quoted, tidy

TIME, MACHINE, UNTIL = "time", "machine", "until"
MAX_TEXT = 256
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_EARLIEST = 946_684_800 * SECOND  # The year 2000. Less is an uptime, or a clock that was never set.
_AHEAD = 86_400 * SECOND
_LARGEST = 1e100  # So that squares and their sums stay finite.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|[+-]?(nan|inf|infinity)", re.IGNORECASE)

Value: TypeAlias = float | str
Reading: TypeAlias = tuple[str, str, int, Value]  # The machine, the column, the time and the value.
Label: TypeAlias = tuple[str, int, int, str]  # The machine, the first and last time, and the label.

key_of = lru_cache(maxsize=2**14)(name_key)


class Malformed(ValueError):
    """Says what is wrong with one message or reading."""


@dataclass
class Haul:
    """What a source has taken in since its last commit."""

    readings: list[Reading] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    repeats: int = 0
    receipts: list[tuple[str, int, bytes]] = field(default_factory=list)  # Of messages that bore no time.


def now() -> int:
    return time.time_ns() // 1000


def as_datetime(moment: int) -> datetime:
    return _EPOCH + timedelta(microseconds=moment)


def moment_of(given: Any, zone: tzinfo = UTC) -> int:
    """From ISO 8601, a datetime, or a number since 1970 whose size tells its unit, from seconds to nanoseconds."""
    try:
        stated = given
        if isinstance(stated, str):
            stated = float(stated) if _NUMBER.fullmatch(stated) else datetime.fromisoformat(stated.strip())
        if isinstance(stated, datetime):
            aware = stated if stated.tzinfo else stated.replace(tzinfo=zone)
            moment = (aware - _EPOCH) // timedelta(microseconds=1)
        elif stated < 1e17:
            moment = round(stated * (SECOND if stated < 1e11 else 1000 if stated < 1e14 else 1))
        else:
            moment = int(stated) // 1000
    except (ValueError, TypeError, OverflowError):
        raise Malformed(
            f"the time {quoted(str(given))} is neither ISO 8601 nor a number since 1970"
        ) from None
    if not _EARLIEST <= moment <= now() + _AHEAD:
        raise Malformed(f"the time {quoted(str(given))} is before 2000, or over a day ahead of this clock")
    return moment


def value_of(given: Any) -> Value:
    if isinstance(given, str):
        text = given.strip() if given.isprintable() else tidy(given)
        if not _NUMBER.fullmatch(text):
            if len(text) > MAX_TEXT or _UNPRINTABLE.search(text):
                raise Malformed(f"{quoted(text)} is not printable text of up to {MAX_TEXT} characters")
            return text
        given = float(text)
    if not isinstance(given, int | float):
        raise Malformed(f"a {type(given).__name__} is neither a number nor text")
    if not -_LARGEST < given < _LARGEST:
        raise Malformed("a number is NaN, or beyond 1e100")
    return float(given)


def text_of(value: Value) -> str:
    return value if isinstance(value, str) else number_text(value)


@lru_cache(maxsize=4096)
def name_of(given: str) -> str:
    name = tidy(given) if len(given) <= MAX_TEXT else ""
    if not name or _UNPRINTABLE.search(name) or name_key(name) in (TIME, MACHINE):
        raise Malformed(f"{quoted(given)} cannot name a column or a machine")
    return name
