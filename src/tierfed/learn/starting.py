"""The model that a job starts from."""

from typing import Any

from tierfed.core.defaults import Census, settle
from tierfed.core.errors import InputError
from tierfed.core.job import GIVEN, Job
from tierfed.data.schema import Schema
from tierfed.learn.models import architecture, for_schema, model_of
from tierfed.learn.network import Network
from tierfed.learn.saved import SavedModel, require_given
from tierfed.learn.setting import torch_device


def starting_point(
    job: Job, schema: Schema, model: Any, start: SavedModel | None
) -> tuple[Job, str, Network]:
    """The job with its model named, that model's architecture, and its first weights."""
    built = start.card.architecture if start else None
    if schema.task == "anomaly":
        job = job.model_copy(update={"task": "anomaly"})
    elif job.task == "anomaly" or job.false_alarms:
        raise InputError(
            "false_alarms is for anomalies. Give task anomaly, or leave it out."
            if job.task != "anomaly"
            else "The schema or earlier run is not for anomalies. Make one with task anomaly, or leave it out."
        )
    if built and job.model == "auto":
        job = job.model_copy(update={"model": model_of(built)})
    # The choice of model needs nothing that the devices have yet to tell.
    named = settle(job, Census(schema.kind, schema.input_shape, [], 1, 1)).model
    name = architecture(named, private=job.unit is not None, signal=schema.kind == "signal")
    name = built if built and model_of(built) == named else name
    require_given(name, model)
    module = for_schema(model if name == GIVEN else name, schema, job.seed)
    network = Network(start.load_into(module) if start else module, torch_device(job.accelerator))
    if job.unit and network.has_batch_norm:
        raise InputError(
            "Cannot use batch norm with differential privacy: it mixes rows and keeps statistics that get no "
            "noise. Replace it with nn.GroupNorm, or freeze it with requires_grad_(False)."
        )
    return job.model_copy(update={"model": named}), name, network
