"""Sums an edge's turn. Each attempt writes blobs of its own, and the one that is committed names them."""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from safetensors import numpy as safetensors

from tierfed.core.sums import Partial
from tierfed.deploy.jobs.waking import attempt
from tierfed.deploy.split.halves import completed
from tierfed.deploy.storage.blobs import Blobs
from tierfed.privacy.wire import Buffer
from tierfed.protocol.field.edge_step import EdgeStep, Group, Silence, StepRecord
from tierfed.protocol.field.messages import Part, Result
from tierfed.protocol.field.sums import Sealed
from tierfed.protocol.tiers import EdgeRound


def end_turn(
    edge: int, step: EdgeStep, blobs: Blobs, upload: Callable[[Group, int], Buffer], silence: Silence
) -> StepRecord:
    """The record of the next turn, which starts from the edge's own model, or else with the step's result."""
    record, ask, start = step.counted(), step.ask, time.thread_time()
    own = f"{ask.step}-{edge}-{attempt()}"
    parts = completed(step, blobs.read, step.parts(upload))
    if not (ask.statistics or step.job.robust != "none" or step.job.protection == "paillier"):
        total = None
        for part in parts:
            assert isinstance(part, Partial)
            total = part if total is None else total + part
        if step.turns > 1:
            record, total = _carried(step, record, blobs, own, total)
        parts = iter([total] if total else [])
    if record.turn + 1 < step.turns:
        record = replace(record, seconds=record.seconds + time.thread_time() - start)
        return step.next_turn(record, silence, time.time())
    written = tuple(_written(step, blobs, f"sum-{own}{number}", part) for number, part in enumerate(parts))
    counts = {
        name: getattr(record, name) for name in ("broken", "slowest", "cut_off", "bytes_up", "bytes_down")
    }
    seconds = record.seconds + time.thread_time() - start
    result = Result(job=ask.job, step=ask.step, parts=written, seconds=seconds, **counts)
    return StepRecord(record.opened, record.turn, result=result)


def _carried(
    step: EdgeStep, record: StepRecord, blobs: Blobs, own: str, total: Partial | None
) -> tuple[StepRecord, Partial | None]:
    """Add a turn's sum to the earlier turns'. Also returns what would go up if this turn were the last."""
    so_far = None
    if record.carried:
        stored = safetensors.load(bytes(blobs.read(record.carried)))
        so_far = EdgeRound(
            stored["moved"], float(stored["weight"][0]), stored["devices"], int(stored["turns"][0])
        )
    if total is not None:
        assert step.ask.model
        so_far = EdgeRound.after(so_far, total)
        arrays = {key: np.atleast_1d(value) for key, value in vars(so_far).items()}
        model = so_far.model(np.frombuffer(blobs.read(step.ask.model), step.offer.dtype))
        record = replace(
            record,
            carried=blobs.write(f"carried-{own}", safetensors.save(arrays)),
            model=blobs.write(f"turn-{own}", model.data.cast("B")),
        )
    return record, so_far.partial(step.ask.length - (step.job.unit is None)) if so_far else None


def _written(step: EdgeStep, blobs: Blobs, name: str, part: Partial | Sealed) -> Part:
    if isinstance(part, Sealed):
        return Part(blob=blobs.write(name, part.data), devices=part.devices, weight=len(part.devices))
    mean = np.empty(len(part.total), "float64" if step.ask.statistics else step.offer.dtype)
    np.divide(part.total, part.weight, out=mean, casting="same_kind")
    return Part(
        blob=blobs.write(name, mean.data.cast("B")), devices=tuple(part.devices.tolist()), weight=part.weight
    )
