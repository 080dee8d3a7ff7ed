"""Makes a job's offer at the submitter, who declares the schema that every device reads through."""

import os
from pathlib import Path
from typing import Any

from tierfed.core import combinations
from tierfed.core.defaults import before_reading
from tierfed.core.errors import InputError
from tierfed.core.job import Job
from tierfed.data.schema import Schema
from tierfed.deploy.jobs.packing import make_offer
from tierfed.learn.saved import SavedModel
from tierfed.learn.sources import as_sources
from tierfed.learn.starting import starting_point
from tierfed.learn.step import Loss
from tierfed.privacy.wire import Buffer
from tierfed.protocol.field.messages import Offer
from tierfed.simulate.inputs import read_data

_BUCKETS = 8


def _for_unseen_sites(schema: Schema) -> Schema:
    """Other sites have categories that the sample lacks. Those are hashed, and their names never leave."""
    if schema.fitted:
        return schema
    columns = [
        c.model_copy(update={"buckets": c.buckets or _BUCKETS}) if c.type == "category" else c
        for c in schema.columns
    ]
    return schema.model_copy(update={"columns": tuple(columns)})


def declare(
    asked: Job, sample: Any, schema_file: str | os.PathLike[str] | None, model: Any, loss: Loss | None
) -> tuple[Offer, dict[str, Buffer], list[str]]:
    """The offer, its blobs, and what reading the sample gave notice of."""
    combinations.check(job := before_reading(asked))
    start = SavedModel(Path(job.init_from)) if job.init_from else None
    schema, loaded = Schema.read(Path(schema_file)) if schema_file else start.schema if start else None, None
    joined = None
    if sample is not None or job.data:
        reading = job.model_copy(
            update={"devices": None, "partition": "iid", "holdout": 0.0, "validation": 0.0}
        )
        loaded, joined = read_data(reading, as_sources(job.data if sample is None else sample), None, schema)
        schema = loaded.schema
    if schema is None:
        raise InputError(
            "A job must declare its columns. Give a sample of data like the devices', or a schema from: "
            "tierfed inspect DATA --label COLUMN --schema schema.json"
        )
    schema = _for_unseen_sites(schema)
    job, architecture, network = starting_point(
        job.filled(holdout=0.0 if schema.kind == "tensor" else 0.2), schema, model, start
    )
    offer, blobs = make_offer(
        job, schema, architecture, network, loss, loaded, delta_given=asked.delta is not None, joined=joined
    )
    return offer, blobs, loaded.notices if loaded else []
