"""The cloud's stored jobs. A step's blobs are written first, under new names, and one commit makes them count."""

import contextlib
import json
import time
from typing import Any

import numpy as np
import sqlalchemy as sa
from pydantic import TypeAdapter
from safetensors import numpy as safetensors

from tierfed.core.arrays import Array
from tierfed.core.errors import InputError, TierfedError
from tierfed.core.methods import Method, method_class
from tierfed.core.sums import Partial
from tierfed.deploy.jobs.waking import Overtaken, attempt
from tierfed.deploy.members.node import Node
from tierfed.deploy.net.store import Store, insert_once
from tierfed.deploy.storage.blobs import Blobs, Item
from tierfed.privacy.fixed_point import MAX_WEIGHT
from tierfed.privacy.wire import digest, require
from tierfed.protocol.field.briefing import Briefing
from tierfed.protocol.field.course import ENDED, Arrays, Conductor, Course
from tierfed.protocol.field.messages import OFFER, Ask, Brief, Offer, Result, Seat, SignedOffer, Task
from tierfed.protocol.field.sums import paillier_terms

SECRET = "secret-"  # Blobs that never leave the cloud.
_KEY = SECRET + "paillier"
_LARGEST = 1e200  # Times any weight, and over all edges, it is still finite.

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
_ADD_RESULT, _ADD_RECORD = insert_once(RESULTS), HISTORY.insert()
_FIRST = (
    sa.select(JOBS.c.number, JOBS.c.id, JOBS.c.version).where(~JOBS.c.ended).order_by(JOBS.c.number).limit(1)
)
_LAST = sa.select(JOBS.c.number, JOBS.c.id).where(JOBS.c.ended).order_by(JOBS.c.number.desc()).limit(1)
_VERSION = sa.select(JOBS.c.version).where(JOBS.c.id == sa.bindparam("job"))
_RESULTS = RESULTS.select().where(
    RESULTS.c.job == sa.bindparam("job"), RESULTS.c.step == sa.bindparam("step")
)
_TURNOVER, _NEXT_ROUND = "turnover", "next round"


def first_job(store: Store) -> tuple[int, str | None, int]:
    """The number, id and version of the oldest unfinished job. With none, the number that the next will pass."""
    if rows := store.read(_FIRST):
        return rows[0].number, rows[0].id, rows[0].version
    return sum(row.number for row in store.read(_LAST)) + 1, None, -1


def is_job(store: Store, id: str) -> bool:
    return bool(store.read(_VERSION, {"job": id}))


def turnover(cloud: Node) -> float:
    """When the last job ended. A crash just then may have left its secrets behind, so this tidies it, once."""
    if stored := cloud.store.fact(_TURNOVER):
        when, untidy = json.loads(stored)
    else:
        when, untidy = time.time(), next((row.id for row in cloud.store.read(_LAST)), None)
    with contextlib.suppress(TierfedError):
        if untidy:
            (job := StoredJob(cloud, untidy)).tidy(job.blobs.items())
        if untidy or not stored:
            cloud.store.set_fact(_TURNOVER, json.dumps([when, None]).encode(), flush=False)
    return float(when)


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
    if is_job(store, offer.id):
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


class StoredJob:
    """One job, read from the store. Change `course`, then `save`; after a failure, read it afresh."""

    def __init__(self, cloud: Node, id: str, earlier: "StoredJob | None" = None) -> None:
        """An `earlier` version spares working out again what has not changed."""
        if not (rows := (store := cloud.store).read(JOBS.select().where(JOBS.c.id == id))):
            raise InputError(f"There is no job {id[:40]!r}. `tierfed status` lists them.")
        self._store, self.id, self.blobs = store, id, cloud.vault.blobs(id)
        self.number, self.version, self.submitted = rows[0].number, rows[0].version, rows[0].submitted
        self.course: Course = COURSE.validate_json(rows[0].course)
        known = earlier._briefed.get((id, self.course.brief_blob)) if earlier else None
        self.offer = (
            known.offer if known else Offer.parse(SignedOffer.parse(bytes(self.blobs.read(OFFER))).offer)
        )
        brief = known.brief if known else Brief.parse(bytes(self.blobs.read(self.course.brief_blob)))
        self.conductor = Conductor(self.offer, self.course, brief)
        self.conductor.briefing = known or self.conductor.briefing
        self._briefed: dict[tuple[str, str], Briefing] = {
            (id, self.course.brief_blob): self.conductor.briefing
        }
        self.next_round = 0.0
        if self.conductor.briefing.offered.interval:
            self.next_round = json.loads(store.fact(_NEXT_ROUND) or "{}").get(id, 0.0)
        self.results: dict[int, Result] = {}
        self.read_results(again=False)
        self._arrays: Arrays | None = None
        self._records: list[dict[str, Any]] = []

    def current(self) -> bool:
        return bool(self._store.read(_VERSION, {"job": self.id})[0].version == self.version)

    def read_results(self, *, again: bool = True) -> None:
        if self.course.task and not (again and self._store.alone):
            rows = self._store.read(_RESULTS, {"job": self.id, "step": self.course.step})
            self.results |= {
                row.edge: Result.parse(row.result) for row in rows if row.edge not in self.results
            }

    def pause(self, now: float) -> float:
        """The seconds until the next round is due, if the job waits for nothing else."""
        return (
            max(self.next_round - now, 0) if self.course.task is None and self.course.phase == "round" else 0
        )

    @property
    def arrays(self) -> Arrays:
        if self._arrays is None:
            job, state = self.conductor.briefing.job, self.course.state
            method: Method = method_class(job.method)(job, self.offer.trainable, 0)
            parts: dict[str, dict[str, Array]] = {"method": method.state, "isolation": {}}
            for key, array in (safetensors.load(bytes(self.blobs.read(state))) if state else {}).items():
                part, name = key.split("/", 1)
                parts[part][name] = array.copy()
            weights = np.frombuffer(self.blobs.read(self.course.model), self.offer.dtype)
            self._arrays = Arrays(weights, method, parts["isolation"])
        return self._arrays

    def awaits(self, edge: int, job: str, step: int) -> bool:
        task = self.course.task
        current = task and (job, step) == (self.id, task.ask.step) and edge not in self.results
        return bool(task and current and any(seat.edge == edge for seat in task.seats))

    def check_result(self, edge: int, result: Result) -> None:
        task = self.course.task
        assert task
        own = {seat.device for seat in task.seats if seat.edge == edge}
        named = [device for part in result.parts for device in part.devices]
        require(
            len(set(named)) == len(named) and own >= {*named, *result.broken},
            "The result names others' devices.",
        )
        for part in result.parts:
            plausible = part.weight <= len(part.devices) * task.ask.turns * MAX_WEIGHT
            require(plausible and part.blob.startswith(f"sum-{result.step}-{edge}-"), "A part is malformed.")
            data, dtype = self.blobs.read(part.blob), self._dtype(task.ask)
            if task.certificate:
                from tierfed.privacy.paillier import EdgeSum

                require(EdgeSum.from_bytes(bytes(data)).devices == part.devices, "A part is malformed.")
            else:
                require(len(data) == task.ask.length * dtype.itemsize, "A part has the wrong size.")
                mean = np.frombuffer(data, dtype)
                require(
                    -_LARGEST < float(mean.min()) <= float(mean.max()) < _LARGEST, "A part is not finite."
                )

    def add_result(self, edge: int, result: Result) -> None:
        with self._store.write(lock=None) as db:
            db.execute(
                _ADD_RESULT,
                {"job": self.id, "step": result.step, "edge": edge, "result": result.model_dump_json()},
            )
        self.results[edge] = result

    def _dtype(self, ask: Ask) -> np.dtype:
        return np.dtype("float64" if ask.statistics else self.offer.dtype)

    def open_step(self, seats: tuple[Seat, ...], root: Any) -> None:
        course, job = self.course, self.conductor.briefing.job
        method = self.arrays.method if course.phase == "round" else None
        fields = self.conductor.question(method) | {"brief": course.brief_blob}
        if method and method.broadcast:
            sent = {name: method.state[name] for name in method.broadcast}
            fields["shared"] = self.blobs.write(
                f"shared-{fields['step']}-{attempt()}", safetensors.save(sent)
            )
        certificate = b""
        if job.protection == "paillier":
            from tierfed.privacy.paillier import Certificate

            certificate = Certificate.issue(self._key(job.key_bits).public, root).to_bytes()
        course.task = Task(ask=Ask(**fields), seats=seats, patience=course.patience, certificate=certificate)
        course.step, course.opened, self.results = course.task.ask.step, time.time(), {}
        if (
            job.interval and course.phase == "round"
        ):  # A round that starts a little late does not move the next.
            on_time = course.opened - self.next_round < job.interval / 2
            self.next_round = (self.next_round if on_time else course.opened) + job.interval

    def close_step(self) -> None:
        course, start = self.course, time.thread_time()
        assert course.task
        ask, before = course.task.ask, self.conductor.briefing.brief
        own = f"{ask.step}-{attempt()}"
        results = [self.results[edge] for edge in sorted(self.results)]
        parts = self._opened(course.task, results)
        if ask.kind == "round":
            arrays, old = self.arrays, self.arrays.weights
            self.conductor.close_round(parts, results, arrays, time.time())
            if arrays.weights is not old:
                course.model = self.blobs.write(f"model-{own}", arrays.weights.data.cast("B"))
            state = {"method": arrays.method.state, "isolation": arrays.isolation}
            if flat := {
                f"{part}/{name}": np.asarray(a, order="C")
                for part, held in state.items()
                for name, a in held.items()
            }:
                course.state = self.blobs.write(f"{SECRET}state-{own}", safetensors.save(flat))
        else:
            self.conductor.close_question(parts)
        if (brief := self.conductor.briefing.brief) is not before:
            course.brief_blob = self.blobs.write(f"brief-{own}", brief.model_dump_json().encode())
        self._records += self.conductor.end_step(results)
        sent = sum(self.blobs.size(part.blob) for result in results for part in result.parts)
        course.traffic.edge_up += sent
        course.traffic.edge_down += (
            len(results) * self.offer.size * np.dtype(self.offer.dtype).itemsize * bool(ask.model)
        )
        course.traffic.cloud_seconds += time.thread_time() - start

    def _opened(self, task: Task, results: list[Result]) -> list[Partial]:
        parts = [part for result in results for part in result.parts]
        if task.certificate and parts:
            from tierfed.privacy.paillier import EdgeSum, open_total

            job = self.conductor.briefing.job
            sums = (EdgeSum.from_bytes(bytes(self.blobs.read(part.blob))) for part in parts)
            return [open_total(self._key(job.key_bits), paillier_terms(job, task), sums)]
        means = (np.frombuffer(self.blobs.read(part.blob), self._dtype(task.ask)) for part in parts)
        return [
            Partial(mean * np.float64(part.weight), part.weight, np.array(part.devices))
            for part, mean in zip(parts, means, strict=True)
        ]

    def _key(self, bits: int) -> Any:
        from tierfed.privacy.paillier import PrivateKey

        if not self.blobs.has(_KEY):
            self.blobs.write(_KEY, PrivateKey.generate(bits).to_bytes(), replace=False)
        return PrivateKey.from_bytes(bytes(self.blobs.read(_KEY)))

    def save(self) -> None:
        """Compare and swap, so that no step closes twice."""
        course, ended = self.course, self.course.phase in ENDED
        row = {"job": self.id, "old": self.version, "version": self.version + 1, "ended": ended}
        items = self.blobs.items()  # Later ones may be another instance's work on the next step.
        with self._store.write(lock=None) as db:
            if not db.execute(_SAVE, row | {"course": COURSE.dump_json(course)}).rowcount:
                raise Overtaken
            if ended:
                self._store.set_fact(_TURNOVER, json.dumps([time.time(), self.id]).encode())
            elif self.next_round:
                self._store.set_fact(_NEXT_ROUND, json.dumps({self.id: self.next_round}).encode())
            db.execute(_FORGET, {"job": self.id, "step": course.step + (course.task is None)})
            for record in self._records:
                db.execute(
                    _ADD_RECORD, {"job": self.id, "round": record["round"], "record": json.dumps(record)}
                )
        self.version, self._records = self.version + 1, []
        self._briefed = {(self.id, course.brief_blob): self.conductor.briefing}
        self.tidy(items)

    def tidy(self, items: list[Item]) -> None:
        """Drop those of these blobs that nothing names any more."""
        course = self.course
        wanted = {OFFER, course.brief_blob, course.model, course.kept}
        if course.phase not in ENDED:
            wanted |= {
                self.offer.plan,
                self.offer.start,
                course.state,
                _KEY,
                course.task.ask.shared if course.task else None,
            }
        awaited = (f"sum-{course.step}-",) if course.task else ()
        self.blobs.discard([i.key for i in items if i.name not in wanted and not i.name.startswith(awaited)])
