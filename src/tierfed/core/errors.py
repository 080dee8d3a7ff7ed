"""Errors that tierfed raises on purpose."""

import difflib
from collections.abc import Iterable


class TierfedError(Exception):
    """A failure with a message fit to show as it is. The command line exits with status 1."""


class InputError(TierfedError, ValueError):
    """The user's input is wrong, and the message says what to do. The command line exits with status 2."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the known name nearest to `name`, or nothing if none is near."""
    spelled = {candidate.casefold(): candidate for candidate in known}
    close = difflib.get_close_matches(name.casefold(), spelled, n=1)
    return f" Did you mean {spelled[close[0]]!r}?" if close else ""
