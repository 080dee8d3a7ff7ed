"""The cloud's queue of jobs, and the tables that hold it."""

import json
import time
from typing import Any

import numpy as np
import sqlalchemy as sa
from pydantic import TypeAdapter

from tierfed.core.errors import InputError
from tierfed.core.methods import method_class
from tierfed.deploy.jobs.waking import Overtaken
from tierfed.deploy.net.errors import NoSuchJob
from tierfed.deploy.net.store import Store, insert_once
from tierfed.deploy.storage.blobs import Blobs
from tierfed.privacy.wire import digest, require
from tierfed.protocol.field.course import ENDED, Conductor, Course
from tierfed.protocol.field.messages import OFFER, Brief, Offer, SignedOffer

SECRET = "secret-"  # Blobs that never leave the cloud.

_META = sa.MetaData()
JOBS = sa.Table(
    "jobs",
    _META,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("id", sa.Text, nullable=False, unique=True),
    sa.Column("submitted", sa.Float, nullable=False),
    sa.Column("ended", sa.Boolean, nullable=False),
    sa.Column("version", sa.Integer, nullable=False),
    sa.Column("course", sa.LargeBinary, nullable=False),
)
RESULTS = sa.Table(
    "results",
    _META,
    sa.Column("job", sa.Text, primary_key=True),
    sa.Column("step", sa.Integer, primary_key=True),
    sa.Column("edge", sa.Integer, primary_key=True),
    sa.Column("result", sa.Text, nullable=False),
)
HISTORY = sa.Table(
    "history",
    _META,
    sa.Column("job", sa.Text, primary_key=True),
    sa.Column("round", sa.Integer, primary_key=True),
    sa.Column("record", sa.Text, nullable=False),
)
COURSE = TypeAdapter(Course)
_SAVE = JOBS.update().where(JOBS.c.id == sa.bindparam("job"), JOBS.c.version == sa.bindparam("old"))
_FORGET = RESULTS.delete().where(RESULTS.c.job == sa.bindparam("job"), RESULTS.c.step < sa.bindparam("step"))
# One statement, so that edges are never told that there is no job because one came between two.
_FIRST_OR_LAST = (
    sa.select(*JOBS.c["number", "id", "version", "ended"])
    .order_by(JOBS.c.ended, sa.case((JOBS.c.ended, -JOBS.c.number), else_=JOBS.c.number))
    .limit(1)
)
_VERSION = sa.select(JOBS.c.version).where(JOBS.c.id == sa.bindparam("job"))
TURNOVER = "turnover"  # The fact that says when the last job ended, and which until it has been tidied.


def first_job(store: Store) -> tuple[int, str | None, int]:
    """The number, id and version of the oldest unfinished job. With none, the number that the next will pass."""
    for row in store.read(_FIRST_OR_LAST):
        return (row.number + 1, None, -1) if row.ended else (row.number, row.id, row.version)
    return 1, None, -1


def leftovers(store: Store) -> dict[str, tuple[str, ...]]:
    """For each job, how the names start of what a late or killed instance may have left behind."""
    return {
        id: (SECRET, "sum-") if ended else () for id, ended in store.read(sa.select(*JOBS.c["id", "ended"]))
    }


def version_of(store: Store, id: str) -> int | None:
    return next((int(row.version) for row in store.read(_VERSION, {"job": id})), None)


def check_offer(blobs: Blobs, offer: Offer) -> None:
    """A stored job that could not be read would block all later ones."""
    try:
        method_class(Conductor(offer, Course(), Brief()).briefing.offered.method)
    except ValueError as error:
        raise InputError(f"The offer cannot be read: {error!s:.300}") from None
    for name in filter(None, (offer.plan, offer.start)):
        require(
            blobs.has(name) and digest(blobs.read(name)).hex() == name,
            f"The blob {name} is missing or altered.",
        )
    require(
        len(blobs.read(offer.start)) == offer.size * np.dtype(offer.dtype).itemsize,
        "The weights have the wrong size.",
    )


def add_job(store: Store, blobs: Blobs, signed: SignedOffer, offer: Offer) -> None:
    if version_of(store, offer.id) is not None:
        return
    blobs.write(OFFER, signed.model_dump_json().encode())
    course = Course(model=offer.start, brief_blob=blobs.write("brief-0", Brief().model_dump_json().encode()))
    row = {
        "id": offer.id,
        "submitted": time.time(),
        "ended": False,
        "version": 0,
        "course": COURSE.dump_json(course),
    }
    with store.write() as db:
        db.execute(insert_once(JOBS), row)


def row_of(store: Store, id: str) -> Any:
    if not (rows := store.read(JOBS.select().where(JOBS.c.id == id))):
        raise NoSuchJob(f"There is no job {id[:40]!r}. `tierfed status` lists them.")
    return rows[0]


def commit(store: Store, id: str, version: int, course: Course) -> None:
    """Compare and swap, so that no step closes twice."""
    row = {"job": id, "old": version, "version": version + 1, "ended": course.phase in ENDED}
    with store.write(lock=None) as db:
        if not db.execute(_SAVE, row | {"course": COURSE.dump_json(course)}).rowcount:
            raise Overtaken
        if course.phase in ENDED:
            store.set_fact(TURNOVER, json.dumps([time.time(), id]).encode())
        db.execute(_FORGET, {"job": id, "step": course.step + (course.task is None)})
