"""The `tierfed` command. Each subcommand imports what it needs when it runs, so that help is instant."""

import io
import sys
from typing import NoReturn

import click

from tierfed.cli import collect, federation, helping, jobs, place, runs, watching
from tierfed.cli.audit import audit
from tierfed.cli.inspection import inspect
from tierfed.core.errors import InputError, TierfedError
from tierfed.core.garbage import collect_less_often
from tierfed.core.lite import left_out
from tierfed.report.wording import printable

_STAYING = {"cloud", "edge", "device", "collect", "retrain", "serve", "join"}
_WRONG_PATH = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)


@click.group(
    cls=helping.Tierfed,
    commands=[
        audit,
        inspect,
        *(c for part in (runs, federation, jobs, collect, place, watching) for c in part.COMMANDS),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="To begin, run: tierfed demo",
)
@click.version_option(package_name="tierfed")
def cli() -> None:
    """Train one model across devices, edges and a cloud, on data that cannot be pooled."""


def _fail(complaint: str, status: int) -> NoReturn:
    click.echo(f"Error: {printable(complaint)}", err=True)
    sys.exit(status)


def _plain_output() -> None:
    """A pipe or a file gets UTF-8 and untouched line ends on every system. A terminal keeps its encoding."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        if sys.stdout.isatty():
            sys.stdout.reconfigure(errors="backslashreplace")
        else:
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")


def main() -> None:
    _plain_output()
    if _STAYING.isdisjoint(sys.argv[1:3]):  # In one that stays, old cycles would hold memory.
        collect_less_often()
    try:
        cli.main(prog_name="tierfed", standalone_mode=False)
    except click.ClickException as error:
        (helping.with_our_name(error) if isinstance(error, click.NoSuchOption) else error).show()
        sys.exit(2)
    except click.Abort:
        again = " An unfinished run goes on with: tierfed train --resume RUN"
        sys.exit("Stopped." + (again if sys.argv[1:2] == ["train"] else ""))
    except ModuleNotFoundError as error:
        if (advice := left_out(error)) is None:
            raise
        _fail(advice, 2)
    except (InputError, *_WRONG_PATH) as error:
        _fail(f"{error}{helping.unquoted(sys.argv, str(error))}", 2)
    except (TierfedError, OSError) as error:
        _fail(str(error), 1)
