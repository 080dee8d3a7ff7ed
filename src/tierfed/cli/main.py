"""The `tierfed` command. Each subcommand imports what it needs when it runs, so that help is instant."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import click

from tierfed.cli import collect, federation, jobs, place, watching
from tierfed.cli.audit import audit
from tierfed.cli.flags import flags_of
from tierfed.cli.inspection import inspect
from tierfed.cli.output import JSON, MODEL, fresh_folder, reporting
from tierfed.core.data_options import ReadOptions
from tierfed.core.errors import InputError, TierfedError
from tierfed.core.job import Job
from tierfed.report.wording import printable

_NOT_IN_LITE = {
    **dict.fromkeys(("torch", "jinja2"), "tierfed in its place"),
    **dict.fromkeys(("aiohttp", "sqlalchemy", "starlette", "uvicorn"), "tierfed-lite[edge]"),
    **dict.fromkeys(("dp_accounting", "scipy"), "tierfed-lite[private]"),
}
_DEVICE = click.option("--device", metavar="NAME", help="Use this device's personal model. In the field, give its folder.")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="tierfed")
def cli() -> None:
    """Train one model across devices, edges and a cloud, on data that cannot be pooled."""


@cli.command()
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
@cli.command()
@click.argument("data", nargs=-1, metavar="DATA... | JOB.toml")
@click.option("--resume", metavar="RUN", help="Go on with a run that was stopped.")
@JSON
def train(data: tuple[str, ...], resume: str | None, as_json: bool, **options: Any) -> None:
    """Train a model.

    Several DATA are a device each, and one is split by --partition. A flag overrides the job file. Options
    that are left out get values that suit the data; the run's job.toml lists them.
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
@cli.command()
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
@cli.command()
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


@cli.command()
@click.argument("run")
@click.argument("file", metavar="FILE.onnx")
@MODEL
@_DEVICE
def export(run: str, file: str, **options: Any) -> None:
    """Write a run's model as ONNX, with its schema beside it."""
    from tierfed.api.model import export as write

    click.echo(f"Wrote {file} and {write(run, file, **options)}.")


@flags_of(ReadOptions)
@cli.command()
@click.argument("data")
@click.option("--epsilon", type=float, help="Set the most that all jobs together may spend.")
@click.option("--delta", type=float, default=1e-5, show_default=True)
@click.option(
    "--privacy-unit", "unit", type=click.Choice(["record", "device"]), default="record", show_default=True
)
@JSON
def budget(data: str, as_json: bool, **options: Any) -> None:
    """Show or cap the privacy that a data set has spent."""
    from tierfed.api.budget import budget as look_up
    from tierfed.report import terminal

    with reporting(as_json) as show:
        show(look_up(data, **options), terminal.budget)


for command in (
    audit,
    inspect,
    *(c for part in (federation, jobs, collect, place, watching) for c in part.COMMANDS),
):
    cli.add_command(command)


def main() -> None:
    try:
        cli.main(prog_name="tierfed", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(2)
    except click.Abort:
        sys.exit(
            "Stopped."
            + " An unfinished run goes on with: tierfed train --resume RUN" * ("train" in sys.argv[1:2])
        )
    except ModuleNotFoundError as error:
        if (package := (error.name or "").partition(".")[0]) not in _NOT_IN_LITE:
            raise
        sys.exit(
            f"Error: This needs {package}, which tierfed-lite leaves out. Install {_NOT_IN_LITE[package]}."
        )
    except (TierfedError, OSError) as error:
        click.echo(f"Error: {printable(str(error))}", err=True)
        wrong_path = FileNotFoundError | IsADirectoryError | NotADirectoryError | PermissionError
        sys.exit(2 if isinstance(error, InputError | wrong_path) else 1)
