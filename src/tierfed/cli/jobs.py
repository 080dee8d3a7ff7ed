"""Commands for jobs in the field: the operator's, and the device's."""

from typing import Any

import click

from tierfed.cli.federation import FEDERATION
from tierfed.cli.flags import flags_of
from tierfed.cli.helping import DEVICE_SECTIONS, JOB_SECTIONS, in_sections
from tierfed.cli.output import JSON, MODEL, fresh_folder, reporting
from tierfed.core.data_options import ReadOptions
from tierfed.core.job import SIMULATED, Job
from tierfed.core.policy import Policy
from tierfed.core.watch_options import WATCHING
from tierfed.report.wording import printable

_OUT = click.option("--out", metavar="DIR", help="The run's folder: a new one in runs/.")
_LOCAL_ONLY = (
    "data",
    "test",
    "out",
    "partition",
    "engine",
    "executor",
    "accelerator",
    "budget",
    "buffer_size",
    *WATCHING,
)
FIELD_FLAGS = flags_of(
    Job,
    without=(*_LOCAL_ONLY, *SIMULATED, "slow_factor"),
    devices="Devices to wait for: those that are there.",
)
SCHEMA = click.option(
    "--schema", metavar="FILE", help="The columns, from `tierfed inspect --schema`, in place of a sample."
)


def _wait_and_fetch(
    federation: str, job: str | None, out: str | None, model: str | None, as_json: bool
) -> None:
    from tierfed.api.federation import Federation
    from tierfed.report import terminal
    from tierfed.report.progress import progress_bar

    with reporting(as_json) as show:
        with progress_bar() as listen:
            Federation(federation).wait(job, on_event=listen)
        show(
            Federation(federation).fetch(job, out=out or fresh_folder("run"), model=model).summary,
            terminal.summary,
        )


@FIELD_FLAGS
@click.command(cls=in_sections(JOB_SECTIONS))
@click.argument("sample", nargs=-1, metavar="[SAMPLE | JOB.toml]")
@SCHEMA
@click.option("--wait", is_flag=True, help="Follow the job, and fetch its run. --out implies this.")
@_OUT
@FEDERATION
@JSON
def submit(
    sample: tuple[str, ...], wait: bool, out: str | None, federation: str, as_json: bool, **options: Any
) -> None:
    """Queue a job for the federation's devices.

    SAMPLE is data like the devices'. Only its columns, categories and classes are sent.
    """
    from tierfed.api.federation import Federation
    from tierfed.report.progress import progress_bar

    with reporting(as_json) as show:
        with progress_bar() as listen:
            job = Federation(federation).submit(sample or None, on_event=listen, **options)
        if not (wait or out):
            show(
                {"job": job},
                lambda _: click.echo(f"Submitted job {job}. Get its run with: tierfed fetch {job}"),
            )
            return
    click.echo(f"Submitted job {job}. It goes on even if this command stops.", err=True)
    _wait_and_fetch(federation, job, out, None, as_json)


@click.command()
@click.argument("job", required=False)
@_OUT
@MODEL
@FEDERATION
@JSON
def fetch(job: str | None, out: str | None, model: str | None, federation: str, as_json: bool) -> None:
    """Wait for a job, by default the newest, and write its run."""
    _wait_and_fetch(federation, job, out, model, as_json)


@click.command()
@click.option("--audit", is_flag=True, help="Also show the log of who joined, was refused or was isolated.")
@FEDERATION
@JSON
def status(audit: bool, federation: str, as_json: bool) -> None:
    """Show a federation's members and jobs, and what each job waits for."""
    from tierfed.api.federation import Federation
    from tierfed.report import terminal

    with reporting(as_json) as show:
        show(Federation(federation).status(), lambda found: terminal.federation(found, audit=audit))


@click.command()
@click.argument("job")
@FEDERATION
def cancel(job: str, federation: str) -> None:
    """End a job. Its last model can still be fetched."""
    from tierfed.api.federation import Federation

    Federation(federation).cancel(job)
    click.echo(f"Job {job} has ended.")


@click.command()
@click.argument("name")
@FEDERATION
def trust(name: str, federation: str) -> None:
    """Let an isolated device back into the current job."""
    from tierfed.api.federation import Federation

    Federation(federation).trust(name)
    click.echo(f"{printable(name)} takes part again from the next round.")


@flags_of(ReadOptions)
@flags_of(Policy)
@click.command(cls=in_sections(DEVICE_SECTIONS))
@click.argument("code")
@click.argument("data")
@click.option("--policy", metavar="FILE.toml", help="The policy's options, in a file. A flag overrides it.")
@click.option("--position", metavar="LAT,LON|FILE", help="Where the device is. A file is watched for moves.")
@click.option("--edge", metavar="NAME", help="The edge to try first, in place of the nearest.")
@click.option(
    "--represent", metavar="HOST:PORT", help="Offer to relay newcomers' admission, listening there."
)
@click.option(
    "--home", metavar="DIR", help="Where it keeps its key and state. By default, named after the code."
)
@click.option("--jobs", type=click.IntRange(1), metavar="N", help="Stop after this many jobs.")
def device(code: str, data: str, **options: Any) -> None:
    """Take part in a federation's jobs with this site's data.

    CODE is from `tierfed invite`. The same command starts the device again. By default it sends only masked
    sums, and imports no code.
    """
    from tierfed.api.federation import device as take_part

    take_part(code, data, say=lambda text: click.echo(printable(text)), **options)


COMMANDS = [submit, status, fetch, cancel, trust, device]
