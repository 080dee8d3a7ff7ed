"""What each cut of a job's model would cost an average device. Nothing is trained, released or charged."""

from typing import Any

import numpy as np

from tierfed.core.cuts import Cut, load_of
from tierfed.core.defaults import Census, settle
from tierfed.core.errors import InputError
from tierfed.core.job import GIVEN
from tierfed.core.split_defaults import for_splitting
from tierfed.learn.split.choosing import cutter_for, example_rows, settle_cuts
from tierfed.simulate.inputs import Inputs


def cut_costs(inputs: Inputs) -> dict[str, Any]:
    job, schema, train = inputs.job, inputs.loaded.schema, inputs.loaded.fleet.train
    try:
        cutter = cutter_for(job, inputs.network, example_rows(schema, train))
        usual = settle_cuts(job.model_copy(update={"cut": None}), cutter)
    except InputError as reason:
        return {"cuts": [], "why_no_cut": str(reason)}
    job = settle_cuts(job, cutter) if job.cut else usual
    classes = np.ones(schema.outputs * (schema.task == "classify")).tolist()
    census = Census(schema.kind, schema.input_shape, classes, len(train.rows), len(train))
    job = settle(for_splitting(job, census), census)
    assert job.local_epochs
    load = load_of(job, round(job.local_epochs * len(train.rows) / len(train)))

    def described(cut: Cut) -> dict[str, Any]:
        return {
            "name": cut.name,
            "weights": cut.weights,
            "flops_per_row": cut.flops,
            "memory_bytes": load.memory(cut),
            "bytes_per_row": load.bytes_a_row(cut),
            "bytes_per_turn": round(load.rows * load.bytes_a_row(cut)) + 4 * cut.weights,
        }

    cuts = cutter.costs(job.back_cut)[: 1 if job.method == "vertical" else None]
    return {
        "cuts": list(map(described, cuts)),
        "uncut": described(cutter.uncut),
        "cuts_for": job.model_dump(include={"cut", "back_cut", "batch_size"})
        | {"model": "your model" if job.model == GIVEN else job.model, "rows_per_turn": load.rows},
    }
