"""Names what to install when an optional package is missing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tierfed.core.errors import InputError

if TYPE_CHECKING:
    from importlib.metadata import Distribution


def installed() -> "Distribution":
    """tierfed, or else tierfed-lite, which holds the same files."""
    from importlib import metadata

    try:
        return metadata.distribution("tierfed")
    except metadata.PackageNotFoundError:
        return metadata.distribution("tierfed-lite")


def install(extra: str) -> str:
    try:
        own = installed()
    except ModuleNotFoundError:  # The source is run where it lies.
        return f"Install tierfed with its [{extra}] extra."
    name = own.name if extra in own.metadata.get_all("Provides-Extra", ()) else "tierfed"
    return f"Install {name} with its [{extra}] extra."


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
        raise InputError(f"This needs {package}. {install(extra)}") from error
