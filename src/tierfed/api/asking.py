"""Sorts what a caller hands over into a job, its data, and the objects that no job file could hold."""

import os
from pathlib import Path
from typing import Any, TypeGuard

from tierfed.core.errors import InputError
from tierfed.core.job import GIVEN, Job, read_job, validated
from tierfed.core.runs import HISTORY, JOB

Location = str | os.PathLike[str]


def is_path(value: Any) -> TypeGuard[Location]:
    return isinstance(value, str | os.PathLike)


def as_list(data: Any) -> list[Any]:
    return list(data) if isinstance(data, list | tuple) else [data]


def is_job(data: Any) -> bool:
    """Whether this is a `Job` or a job file."""
    (first,) = entries if len(entries := as_list(data)) == 1 else [None]
    return isinstance(first, Job) or (is_path(first) and Path(first).suffix.lower() == ".toml")


def entries_of(data: Any) -> list[Any]:
    """Each device's data. Files alone are taken without loading PyTorch."""
    if all(map(is_path, entries := as_list(data))):
        return entries
    from tierfed.learn.sources import as_sources

    return as_sources(data)


def job_of(
    data: Any, options: dict[str, Any], default_out: Path | None = None
) -> tuple[Job, Any, dict[str, Any]]:
    """The job; the data, unless the job names it; and the other objects."""
    options = {name: value for name, value in options.items() if value is not None}
    given = _objects(options)
    base, entries = validated(Job, {}), as_list(data)
    if is_job(data):
        base, data = entries[0] if isinstance(entries[0], Job) else read_job(Path(entries[0])), None
    elif entries and all(map(is_path, entries)):
        if (run := Path(entries[0]).expanduser()).joinpath(JOB).is_file() and (run / HISTORY).is_file():
            raise InputError(
                f"{run} is a run, not data. Go on with it by --resume {run}, or repeat it with {run / JOB}."
            )
        options["data"], data = entries, None
    asked = validated(
        Job, {"out": default_out} | base.model_dump(exclude_unset=True, exclude_none=True) | options
    )
    return asked.anchored(Path.cwd()).model_copy(update={"out": asked.out}), data, given


def _objects(options: dict[str, Any]) -> dict[str, Any]:
    """Takes them out of `options`, and leaves what the job file will say in their place."""
    given = {}
    if not isinstance(model := options.get("model", ""), str):
        if not callable(model):
            raise InputError(
                f"model must be an nn.Module, its class or a name, not {type(model).__name__}. To start from "
                "saved weights, load them into the module first."
            )
        given["model"], options["model"] = model, GIVEN
    if isinstance(method := options.get("method"), type):
        given["method"], options["method"] = method, f"{method.__module__}:{method.__qualname__}"
    if "test" in options and not is_path(options["test"]):
        given["test"] = options.pop("test")
    if "loss" in options:
        if isinstance(loss := options.pop("loss"), type) or not callable(loss):
            raise InputError(
                f"loss must be called as loss(outputs, labels), such as nn.MSELoss(), and {loss!r:.80} cannot be."
            )
        given["loss"] = loss
    if not isinstance(options.get("optimizer", ""), str):
        raise InputError(
            "Each device makes its own optimiser. Give optimizer as 'sgd' or 'adam', with lr, momentum and "
            "weight_decay."
        )
    return given
