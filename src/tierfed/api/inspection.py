"""`tierfed.inspect`."""

from pathlib import Path
from typing import Any

from tierfed.api.asking import Location, entries_of, is_job, job_of
from tierfed.core.data_options import DataOptions
from tierfed.core.errors import InputError
from tierfed.core.job import validated
from tierfed.core.runs import replacing
from tierfed.data.corpus import Request
from tierfed.data.describe import describe
from tierfed.data.load import read
from tierfed.data.schema import Schema


def inspect(data: Any, *, schema: Location | None = None, **options: Any) -> dict[str, Any]:
    """How `data` would be read: its rows, its columns and their types, and what is left out and why.

    For a `Job` or a job file, or with one of a job's other options such as `model`, it also gives `cuts`: each
    place where the model can be cut, with what that costs a device. With `schema`, it writes the draft schema
    to that file.
    """
    options = {name: value for name, value in options.items() if value is not None}
    if is_job(data) or options.keys() - DataOptions.model_fields.keys():
        return _inspect_job(data, options, schema)
    entries, reading = entries_of(data), validated(DataOptions, options)
    if schema is not None:
        _write(read(entries, None, Request(reading)).schema, schema)
    return describe(entries, reading)


def _write(draft: Schema, path: Location) -> None:
    with replacing(Path(path)) as scratch:
        scratch.write_text(draft.model_dump_json(indent=1), encoding="utf-8")


def _inspect_job(data: Any, options: dict[str, Any], schema: Location | None) -> dict[str, Any]:
    job, data, given = job_of(data, options)
    if data is None and not job.data:
        raise InputError(
            "The job names no data. Add data to it, or inspect a file with --model and --method."
        )
    from tierfed.simulate.inputs import Given, Inputs
    from tierfed.simulate.split.costs import cut_costs

    entries = entries_of(job.data if data is None else data)
    inputs = Inputs(job, Given(entries, model=given.get("model")))
    if schema is not None:
        _write(inputs.loaded.schema, schema)
    return (inputs.joined.description() if inputs.joined else describe(entries, job)) | cut_costs(inputs)
