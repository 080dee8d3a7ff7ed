"""`tierfed inspect`. It imports what it needs when it runs, so that help is instant."""

from typing import Any

import click

from tierfed.cli.flags import flags_of
from tierfed.cli.helping import JOB_SECTIONS, in_sections
from tierfed.cli.output import JSON, reporting
from tierfed.core.data_options import DataOptions
from tierfed.core.job import Job

_DEALING = {"holdout", "validation", "devices", "partition", "seed"}
_FOR_CUTS = {"model", "method", "cut", "back_cut", "id_column", "batch_size", "in_flight", "compress"}
_FLAGS = (DataOptions.model_fields.keys() - _DEALING) | _FOR_CUTS


@flags_of(Job, without=tuple(Job.model_fields.keys() - _FLAGS))
@click.command(cls=in_sections(JOB_SECTIONS))
@click.argument("data", nargs=-1, required=True, metavar="DATA... | JOB.toml")
@click.option("--schema", metavar="FILE", help="Also write the draft schema, to edit and give to submit.")
@JSON
def inspect(data: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Show how data is read, and what is left out and why.

    For a job file, or with --model or --method, it also lists where the model can be cut, and what each cut
    costs a device.
    """
    from tierfed.api.inspection import inspect as describe
    from tierfed.report.cuts import inspection

    with reporting(as_json) as show:
        show(describe(data, **options), inspection)
