"""Commands that train on this machine, and use a finished run."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import click

from tierfed.cli import watching
from tierfed.cli.flags import flags_of
from tierfed.cli.helping import JOB_SECTIONS, in_sections
from tierfed.cli.output import JSON, MODEL, fresh_folder, reporting
from tierfed.core.data_options import ReadOptions
from tierfed.core.job import Job

_DEVICE = click.option(
    "--device", metavar="NAME", help="Use this device's personal model. In the field, give its folder."
)


@click.command()
@click.option("--out", metavar="DIR", help="Where the data and the three runs go: a new folder in runs/.")
@JSON
def demo(out: str | None, as_json: bool) -> None:
    """Three factories predict machine failures. Needs no download."""
    from tierfed.api.demo import demo as run_demo
    from tierfed.report import terminal
    from tierfed.report.progress import progress_bar

    with reporting(as_json) as show:
        with progress_bar(lines=0) as listen:
            summaries = run_demo(Path(out) if out else fresh_folder("demo"), listen)
        show(summaries, terminal.comparison)


@flags_of(Job, without=("data",))
@click.command(cls=in_sections(JOB_SECTIONS))
@click.argument("data", nargs=-1, metavar="DATA... | JOB.toml")
@click.option("--resume", metavar="RUN", help="Go on with a run that was stopped.")
@JSON
def train(data: tuple[str, ...], resume: str | None, as_json: bool, **options: Any) -> None:
    """Train a model.

    Several DATA are a device each, and one is split by --partition. A flag overrides the job file. Options
    that are left out get values that suit the data; the run's job.toml lists them.

    \b
      tierfed train machines.csv --label failure --out run
      tierfed train north.csv south.csv east.csv --label failure --epsilon 3
    """
    from tierfed.api.training import train as run_job
    from tierfed.report import terminal
    from tierfed.report.progress import progress_bar

    with reporting(as_json) as show:
        with progress_bar() as listen:
            result = run_job(
                data or None, resume=resume, on_event=listen, default_out=fresh_folder("run"), **options
            )
        show(result.summary, terminal.summary)
    watching.linger()


@flags_of(ReadOptions)
@click.command()
@click.argument("run")
@click.argument("data", nargs=-1, required=True)
@click.option("--label", metavar="COLUMN", help="For anomalies: the column that says which rows are normal.")
@click.option("--negative", metavar="A,B", help="For anomalies: the label values that mean normal.")
@MODEL
@_DEVICE
@JSON
def evaluate(run: str, data: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Score a run's model on labelled data.

    Several DATA are a vertical run's parties, joined by id.
    """
    from tierfed.api.model import evaluate as score
    from tierfed.report import terminal

    with reporting(as_json) as show:
        show(score(run, data, **options), terminal.evaluation)


@flags_of(ReadOptions)
@click.command()
@click.argument("run")
@click.argument("data", nargs=-1, required=True)
@click.option("--out", metavar="FILE", help="The CSV file to write, in place of standard output.")
@MODEL
@_DEVICE
def predict(
    run: str, data: tuple[str, ...], out: str | None, model: str | None, device: str | None, **options: Any
) -> None:
    """Write a CSV with a prediction for each row of data.

    Several DATA are a vertical run's parties, joined by id.
    """
    from tierfed.api.model import load

    stdout = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        rows = load(run, model=model, device=device).write_predictions(data, out or stdout, **options)
    if out:
        click.echo(f"Wrote {rows:,} predictions to {out}.", err=True)


@click.command()
@click.argument("run")
@click.argument("file", metavar="FILE.onnx")
@MODEL
@_DEVICE
def export(run: str, file: str, **options: Any) -> None:
    """Write a run's model as ONNX, with its schema beside it."""
    from tierfed.api.model import export as write

    click.echo(f"Wrote {file} and {write(run, file, **options)}.")


@flags_of(ReadOptions)
@click.command()
@click.argument("data")
@click.option("--epsilon", type=float, help="Set the most that all jobs together may spend.")
@click.option("--delta", type=float, default=1e-5, show_default=True, help="The delta that goes with it.")
@click.option(
    "--privacy-unit",
    "unit",
    type=click.Choice(["record", "device"]),
    default="record",
    show_default=True,
    help="What the cap is for.",
)
@JSON
def budget(data: str, as_json: bool, **options: Any) -> None:
    """Show or cap the privacy that a data set has spent."""
    from tierfed.api.budget import budget as look_up
    from tierfed.report import terminal

    with reporting(as_json) as show:
        show(look_up(data, **options), terminal.budget)


COMMANDS = [demo, train, evaluate, predict, export, budget]
