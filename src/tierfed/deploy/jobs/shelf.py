"""One stored job. A step's blobs are written first, under new names, and one commit makes them count."""

import contextlib
import json
import time
from typing import Any

import numpy as np
import sqlalchemy as sa
from safetensors import numpy as safetensors

from tierfed.core.arrays import Array
from tierfed.core.errors import TierfedError
from tierfed.core.methods import Method, method_class
from tierfed.core.sums import Partial
from tierfed.deploy.jobs.catalogue import (
    COURSE,
    HISTORY,
    JOBS,
    RESULTS,
    SECRET,
    TURNOVER,
    commit,
    row_of,
    version_of,
)
from tierfed.deploy.jobs.waking import attempt
from tierfed.deploy.members.node import Node
from tierfed.deploy.net.errors import LostBlobs, NotFound, Unavailable
from tierfed.deploy.net.store import insert_once
from tierfed.deploy.storage.blobs import Item
from tierfed.deploy.trust.locking import locked, unlocked
from tierfed.privacy.fixed_point import MAX_WEIGHT
from tierfed.privacy.wire import require
from tierfed.protocol.credentials import CLOUD
from tierfed.protocol.field.briefing import Briefing
from tierfed.protocol.field.course import ENDED, Arrays, Conductor, Course
from tierfed.protocol.field.messages import OFFER, Ask, Brief, Offer, Result, Seat, SignedOffer, Task
from tierfed.protocol.field.sums import paillier_terms

_KEY = SECRET + "paillier"
_OWN_EDGE = (
    "Warning: the cloud adds some ciphertexts itself and holds the key, so it could open those updates. "
    "Use masks, or keep these devices at a separate edge."
)
_LARGEST = 1e200  # Times any weight, and over all edges, it is still finite.

_ADD_RESULT, _ADD_RECORD = insert_once(RESULTS), HISTORY.insert()
_LAST = sa.select(JOBS.c.id).where(JOBS.c.ended).order_by(JOBS.c.number.desc()).limit(1)
_RESULTS = RESULTS.select().where(
    RESULTS.c.job == sa.bindparam("job"), RESULTS.c.step == sa.bindparam("step")
)
_NEXT_ROUND = "next round"


def turnover(cloud: Node) -> float:
    """When the last job ended. A crash just then may have left its secrets behind, so this tidies it, once."""
    if stored := cloud.store.fact(TURNOVER):
        when, untidy = json.loads(stored)
    else:
        when, untidy = time.time(), next((row.id for row in cloud.store.read(_LAST)), None)
    with contextlib.suppress(TierfedError):
        if untidy:
            (job := StoredJob(cloud, untidy)).tidy(job.blobs.items())
        if untidy or not stored:
            cloud.store.set_fact(TURNOVER, json.dumps([when, None]).encode(), flush=False)
    return float(when)


def cancel(cloud: Node, id: str, by: str) -> None:
    """It needs only the job's record, so one whose blobs are lost can be got out of the way."""
    course = COURSE.validate_json((row := row_of(cloud.store, id)).course)
    if course.phase not in ENDED:
        course.phase, course.task, course.journal.stopped = "cancelled", None, "cancelled"
        with cloud.store.write(lock=None):
            commit(cloud.store, id, row.version, course)
            cloud.audit("job cancelled", id, f"by {by}")
        with contextlib.suppress(Unavailable):
            (job := StoredJob(cloud, id)).tidy(job.blobs.items())


class StoredJob:
    """One job, read from the store. Change `course`, then `save`; after a failure, read it afresh."""

    def __init__(self, cloud: Node, id: str, earlier: "StoredJob | None" = None) -> None:
        """An `earlier` version spares working out again what has not changed."""
        self._store, self._identity, self.id = (store := cloud.store), cloud.identity, id
        while True:
            row, self.blobs = row_of(store, id), cloud.vault.blobs(id)
            self.number, self.version, self.submitted = row.number, row.version, row.submitted
            self.course: Course = COURSE.validate_json(row.course)
            known = earlier._briefed.get((id, self.course.brief_blob)) if earlier else None
            with contextlib.suppress(NotFound):
                self.offer, brief = (known.offer, known.brief) if known else self._terms()
                break
            if self.current():  # Else another instance has replaced the brief meanwhile.
                raise LostBlobs(f"Job {id} has lost its blobs. Restore them, or run `tierfed cancel {id}`.")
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

    def _terms(self) -> tuple[Offer, Brief]:
        signed, brief = (bytes(self.blobs.read(name)) for name in (OFFER, self.course.brief_blob))
        return Offer.parse(SignedOffer.parse(signed).offer), Brief.parse(brief)

    def current(self) -> bool:
        return bool(version_of(self._store, self.id) == self.version)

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
            if any(seat.edge == CLOUD for seat in seats) and _OWN_EDGE not in course.journal.notices:
                course.journal.note(_OWN_EDGE)
        course.task = Task(ask=Ask(**fields), seats=seats, patience=course.patience, certificate=certificate)
        course.step, course.opened, self.results = course.task.ask.step, time.time(), {}
        if job.interval and course.phase == "round":
            # A round that starts a little late does not move the next.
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
            key = locked(self._identity, self.id, PrivateKey.generate(bits).to_bytes())
            self.blobs.write(_KEY, key, replace=False)
        return PrivateKey.from_bytes(unlocked(self._identity, self.id, bytes(self.blobs.read(_KEY))))

    def save(self) -> None:
        course, items = self.course, self.blobs.items()  # Later ones may be another instance's next work.
        with self._store.write(lock=None) as db:
            commit(self._store, self.id, self.version, course)
            if self.next_round and course.phase not in ENDED:
                self._store.set_fact(_NEXT_ROUND, json.dumps({self.id: self.next_round}).encode())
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
