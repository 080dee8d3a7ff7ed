"""What commands share: their common flags, and where their results go."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

JSON = click.option("--json", "as_json", is_flag=True, help="Print one JSON object, and nothing else.")
MODEL = click.option(
    "--model", metavar="MODULE:FACTORY", help="For a run that was handed its module in Python."
)


@contextlib.contextmanager
def reporting(as_json: bool) -> Iterator[Callable[[Any, Callable[[Any], None]], None]]:
    """Gives `show(result, for_people)`. With JSON, whatever a user's own code prints goes to standard error."""
    stdout = sys.stdout

    def show(result: Any, for_people: Callable[[Any], None]) -> None:
        if as_json:
            print(json.dumps(result), file=stdout)
        else:
            for_people(result)

    with contextlib.redirect_stdout(sys.stderr if as_json else stdout):
        yield show


def fresh_folder(name: str) -> Path:
    return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}")
