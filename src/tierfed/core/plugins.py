"""Finds what a job names as `package.module:name`."""

import pkgutil
import sys
from pathlib import Path
from typing import Any

from tierfed.core.errors import InputError


def dotted(name: str) -> str:
    """`nets/small.py:Net` as `nets.small:Net`, if that file is in the working folder."""
    file, _, inner = name.partition(":")
    if file.endswith(".py") and not (path := Path(file)).anchor and ".." not in path.parts and path.is_file():
        return f"{'.'.join(path.with_suffix('').parts)}:{inner}"
    return name


def resolve(name: str, option: str) -> Any:
    # An installed command does not look in the working folder, which is where a user's model.py is.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        return pkgutil.resolve_name(dotted(name))
    except Exception as error:
        raise InputError(
            f"Could not load {option} {name!r}: {type(error).__name__}: {error}. Write it as "
            "package.module:name, with the module installed or in the working folder."
        ) from error
