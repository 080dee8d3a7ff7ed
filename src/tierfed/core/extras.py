"""Names the extra to install when an optional package is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from tierfed.core.errors import InputError


@contextmanager
def needed(extra: str) -> Iterator[None]:
    """Wraps the late imports of an extra.

    >>> with needed("mqtt"):
    ...     import absent
    Traceback (most recent call last):
    tierfed.core.errors.InputError: This needs absent. Install tierfed with its [mqtt] extra.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or extra).partition(".")[0]
        raise InputError(f"This needs {package}. Install tierfed with its [{extra}] extra.") from error
