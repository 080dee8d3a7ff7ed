"""`tierfed audit`. It imports what it needs when it runs, so that help is instant."""

from pathlib import Path

import click

from tierfed.cli.output import JSON, MODEL, reporting


@click.command()
@click.argument("run")
@click.argument("data", nargs=-1)
@click.option("--test", metavar="DATA", help="The run's test data, if it has moved.")
@MODEL
@click.option(
    "--out", metavar="FILE.html", help="The page, which holds real rows: RUN-audit.html, beside the run."
)
@JSON
def audit(
    run: str, data: tuple[str, ...], test: str | None, model: str | None, out: str | None, as_json: bool
) -> None:
    """Show what a curious server could recover from a run's job.

    It rebuilds rows from updates, with and without the job's protection, and tests whether the model shows
    which rows it trained on. Give DATA only if it has moved. No privacy budget is spent.
    """
    from tierfed.api.audit import audit as examine
    from tierfed.report.audit import show

    page = out or f"{Path(run).resolve()}-audit.html"
    with reporting(as_json) as report:
        report(examine(run, data or None, test=test, model=model, out=page), show)
