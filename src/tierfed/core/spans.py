"""Lengths of time, as users write them."""

import re

from tierfed.core.errors import InputError

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def seconds_in(span: float | str, option: str, *, needs_unit: bool = False) -> float:
    """
    >>> seconds_in("1.5h", "every"), seconds_in(20, "every")
    (5400.0, 20.0)
    """
    parts = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhd]?)", str(span))
    if not parts or (needs_unit and not parts[2]):
        raise InputError(f"{option} {span!r:.80} is not a length of time. Write it as 90s, 30m, 12h or 7d.")
    return float(parts[1]) * _UNITS[parts[2]]
