"""Version 1 of an edge's tables held a snapshot of each group. A step that was left there goes on as logs."""

import json
import time
from collections.abc import Iterator
from dataclasses import fields, replace

import numpy as np
import sqlalchemy as sa

from tierfed.deploy.jobs.workbench import LOG, POST, Post, first_row
from tierfed.privacy import masks
from tierfed.privacy.wire import Refused
from tierfed.protocol.field.edge_step import Event, StepRecord
from tierfed.protocol.field.messages import Result, Task, upload_name


def _stages(snapshot: bytes) -> tuple[list[dict[int, bytes]], int, int, bytes]:
    """A group's messages in each stage, how many stages have ended, its upload stage and its key."""
    try:
        server = masks.Server.restore(snapshot, {})
    except Refused:  # A sum of one stage: whether it has ended, and who has uploaded.
        return [dict.fromkeys(np.frombuffer(snapshot, "<i8", offset=1).tolist(), b"")], snapshot[0], 0, b""
    stages = [{device: message.to_bytes() for device, message in stage.items()} for stage in server.accepted]
    return stages, server.stage, masks.Stage.UPLOAD, server.secret


def _lines(
    snapshot: bytes, step: int, turn: int, withdrawn: list[int], *, failed: bool
) -> Iterator[tuple[Event, bytes, str | None]]:
    (stages, ended, upload_stage, _), now = _stages(snapshot), time.time()
    for stage, messages in enumerate(stages):
        for device, message in messages.items():
            yield (
                Event("answer", now, device),
                message,
                upload_name(step, turn, device) if stage == upload_stage else None,
            )
        if stage < ended:
            yield Event("go on", now), b"", None
    for event in [Event("unable", now, device) for device in withdrawn] + [Event("give up", now)] * failed:
        yield event, b"", None


def snapshots_to_logs(db: sa.Connection) -> None:
    saved = {part: bytes(state) for part, state in db.execute(sa.text("SELECT part, state FROM step"))}
    db.execute(sa.text("DROP TABLE step"))
    for table in (POST, LOG):
        table.create(db, checkfirst=True)
    if not saved:
        return
    old = json.loads(saved.pop(-1))
    task, result = (
        Task.parse(json.dumps(old["task"])),
        old["result"] and Result.parse(json.dumps(old["result"])),
    )
    record = StepRecord(time.time(), **{f.name: old[f.name] for f in fields(StepRecord) if f.name in old})
    record = replace(record, result=result, secrets=[_stages(saved[n])[3].hex() for n in sorted(saved)])
    for number, snapshot in saved.items():
        withdrawn = [device for device in old["withdrawn"] if device in record.groups[number]]
        lines = _lines(snapshot, task.ask.step, record.turn, withdrawn, failed=number in old["failed"])
        for line, (event, message, blob) in enumerate(lines):
            place = {"log": 1, "number": number, "line": line}
            db.execute(LOG.insert(), place | event._asdict() | {"message": message, "blob": blob})
    db.execute(POST.insert(), first_row(Post(job=task.ask.job, task=task, record=record, log=1)))
