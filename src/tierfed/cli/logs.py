"""The flags that shape a server's log."""

import functools
from collections.abc import Callable
from typing import Any

import click

from tierfed.deploy.watching import logs


def _with_logs(command: Callable[..., None]) -> Callable[..., None]:
    @click.option("--log-format", type=click.Choice(logs.FORMATS), help="text, or json for an object a line.")
    @click.option(
        "--log-level",
        type=click.Choice(logs.LEVELS),
        help="info adds who joins or is refused, and debug each request. By default warning; info for json.",
    )
    @functools.wraps(command)
    def logged(*arguments: Any, log_format: str | None, log_level: str | None, **options: Any) -> None:
        logs.configure(log_format, log_level)
        command(*arguments, **options)

    return logged


LOGS = _with_logs
