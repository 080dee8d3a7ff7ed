"""Commands for watching a federation or a run."""

import contextlib
import sys
import threading
from pathlib import Path
from typing import Any

import click

from tierfed.cli.federation import FEDERATION
from tierfed.cli.flags import flags_of
from tierfed.core.watch_options import TrackOptions
from tierfed.report.wording import printable


def _tell(ticket: dict[str, Any]) -> None:
    click.echo(printable(ticket["link"]))
    click.echo(f"The link signs one browser in, within {ticket['seconds'] // 60} minutes.", err=True)
    if ticket["fingerprint"]:
        click.echo(
            "The browser will warn that the cloud's certificate is self-signed. Go on only if its "
            f"SHA-256 is\n  {printable(ticket['fingerprint'])}\n"
            "To avoid the warning, run: tierfed live --local",
            err=True,
        )


def _serve_here(federation: str, port: int | None) -> None:
    from tierfed.deploy.members.operator import Operator
    from tierfed.report.live.loopback import LoopbackPage, asking

    with Operator(federation) as operator:
        (source := asking(operator))(None)  # Finds out now whether the cloud is there.
        with LoopbackPage(source, port) as page, contextlib.suppress(KeyboardInterrupt):
            click.echo(page.link)
            click.echo("The page is served until Ctrl-C.", err=True)
            threading.Event().wait()


@click.command()
@click.option("--local", is_flag=True, help="Serve the page on this machine's loopback, until Ctrl-C.")
@click.option("--port", type=click.IntRange(1, 65535), help="The port for --local: a free one.")
@click.option("--sign-out", is_flag=True, help="End every link and every browser's session.")
@FEDERATION
def live(local: bool, port: int | None, sign_out: bool, federation: str) -> None:
    """Print a link to the federation's live page."""
    from tierfed.api import watching

    if (port and not local) or (local and sign_out):
        raise click.UsageError("--port goes with --local, and --sign-out goes alone.")
    if local:
        _serve_here(federation, port)
    elif sign_out:
        watching.sign_all_out(federation)
        click.echo("Every browser is signed out.")
    else:
        _tell(watching.live_link(federation))


@click.command()
@click.argument("folder", metavar="[DIR]", default="prometheus")
@click.option(
    "--days", type=click.IntRange(1, 3660), default=365, show_default=True, help="The tokens' life."
)
@FEDERATION
def prometheus(folder: str, days: int, federation: str) -> None:
    """Write what Prometheus needs to scrape the cloud and the edges."""
    from tierfed.api.watching import prometheus as write

    names = write(federation, folder, days * 86400)
    click.echo(printable(f"Wrote tokens for {', '.join(names)}. Keep {folder} private, and run:"))
    click.echo(printable(f"prometheus --config.file {Path(folder, 'prometheus.yml')}"))


@flags_of(TrackOptions)
@click.command()
@click.argument("run")
def track(run: str, **options: Any) -> None:
    """Send a finished or fetched run's history to TensorBoard or MLflow."""
    from tierfed.api.watching import track as send

    send(run, **options)
    click.echo(f"Sent the history of {printable(run)}.")


def linger() -> None:
    """At a terminal, keep a finished run's page up: a short run can end before its link is opened."""
    from tierfed.report.live.watch import pages

    if pages and sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
        click.echo(f"The page stays at {pages[0].link} until you press Enter.", err=True)
        with contextlib.suppress(KeyboardInterrupt):
            sys.stdin.readline()


COMMANDS = [live, prometheus, track]
