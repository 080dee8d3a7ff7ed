"""Runs a job's rounds in this process, keeps a checkpoint, and sums up the result."""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from tierfed.core import runs
from tierfed.core.arrays import Array, Floats
from tierfed.core.events import Listener, Notice, RoundEnded, Simulating, Started
from tierfed.core.job import Job
from tierfed.core.metrics import Scores
from tierfed.core.runs import RunFolder
from tierfed.core.stored import restore, store
from tierfed.core.sums import Traffic
from tierfed.learn.finished import Finished
from tierfed.learn.saved import Card
from tierfed.privacy.ledger import BudgetSpent
from tierfed.protocol.journal import Facts, Journal
from tierfed.protocol.summary import describe, scored, summarise
from tierfed.protocol.tiers import personal_turn
from tierfed.simulate.examiner import CURVE_POINTS
from tierfed.simulate.federation import State
from tierfed.simulate.inputs import Given
from tierfed.simulate.scene import look_at
from tierfed.simulate.setup import Parts, Settled, set_up
from tierfed.simulate.solo import Solo

_CHECKPOINT_GAP = 1.0  # Seconds. Rounds repeat exactly, so a resume can redo those since the last one.


@dataclass(frozen=True)
class _Header:
    settled: Settled
    journal: Journal
    traffic: Traffic


_HEADER = TypeAdapter(_Header)


def train(job: Job, given: Given, folder: RunFolder | None, listen: Listener) -> Finished:
    saved = folder.path / runs.CHECKPOINT if folder else None
    arrays, stored = restore(saved) if saved and saved.exists() else ({}, {})
    header = _HEADER.validate_python(stored) if stored else None
    with ExitStack() as stack:
        run = _Run(set_up(job, given, header.settled if header else None, stack), folder, listen)
        if header:
            run.resume(arrays, header)
        return run.to_the_end()


class _Run:
    def __init__(self, parts: Parts, folder: RunFolder | None, listen: Listener) -> None:
        self._parts, self._job, self._folder, self._listen = parts, parts.job, folder, listen
        self._trainer, self._private = parts.trainer, parts.job.unit is not None
        # Notices describe the data without noise, so a private run shows them but does not store them.
        self._journal = Journal(notices=[] if self._private else list(parts.notices))
        self._told = len(self._journal.notices)
        self._best: dict[str, Array] = {}
        self._history: list[dict[str, Any]] = []
        self._next_checkpoint = 0.0
        for notice in parts.notices:
            listen(Notice(notice))

    def resume(self, arrays: dict[str, Array], header: _Header) -> None:
        assert self._folder
        state = self._state()
        for key, array in arrays.items():
            part, name = key.split("/", 1)
            state[part][name] = array.copy()
        if defence := self._parts.defence:
            defence.restore(state["isolation"])
        self._journal, self._told = header.journal, len(header.journal.notices)
        vars(self._parts.channel.traffic).update(vars(header.traffic))
        self._history = self._folder.rewind(self._journal.rounds)
        guard = self._parts.channel.guard
        if guard and guard.budget.upload and not self._journal.over(self._job):
            # Its noise is gone but may have been paid for. Doing it again would leave too little for the rest.
            self._record(
                Facts(why_unchanged="it was cut off, and its privacy budget cannot be spent twice"), 0.0
            )

    def to_the_end(self) -> Finished:
        job, journal, parts = self._job, self._journal, self._parts
        assert job.rounds
        self._checkpoint()
        if self._folder:
            self._folder.write(runs.JOB, parts.settled.job)
            self._folder.rewind(journal.rounds)
        description = describe(job, parts.network.trainable, parts.devices)
        self._listen(Simulating(partial(look_at, parts)))
        self._listen(Started(description, job.rounds, journal.rounds))
        while not journal.over(job):
            start = time.perf_counter()
            try:
                facts = self._trainer.round(journal.rounds)
            except BudgetSpent as spent:
                journal.stopped = "privacy budget"
                journal.note(f"Warning: stopped after round {journal.rounds}. {spent}")
                break
            self._record(facts, time.perf_counter() - start)
        return self._finish()

    def _record(self, facts: Facts, seconds: float) -> None:
        job, journal, parts = self._job, self._journal, self._parts
        record = journal.record(facts, seconds, parts.fleet.names.__getitem__)
        record["simulated_seconds"] = self._trainer.clock
        if journal.on_curve(job, CURVE_POINTS) and (metrics := parts.examiner.progress(self._models())):
            record["metrics"] = metrics
        validates = parts.fleet.validation is not None and not self._private and job.method != "alone"
        if validates and journal.keeps(job, record, parts.examiner.validation_loss(self._trainer.weights)):
            self._best["weights"] = self._trainer.weights
        self._history.append(record)
        due = self._private or time.monotonic() >= self._next_checkpoint
        if self._folder:
            self._folder.append(record, durably=due)
        if due:
            self._checkpoint()
        self._tell()
        self._listen(RoundEnded(record))

    def _models(self) -> Floats:
        return self._trainer.models if isinstance(self._trainer, Solo) else self._trainer.weights

    def _finish(self) -> Finished:
        job, parts, examiner = self._job, self._parts, self._parts.examiner
        weights = self._best.get("weights", self._trainer.weights)
        personal = self._models() if job.method == "alone" else None
        try:
            if parts.tunes_threshold:
                examiner.tune_threshold(weights if personal is None else personal)
            scores = examiner.final(weights if personal is None else personal)
        except BudgetSpent:
            scores = Scores({}, {}, {})
            self._journal.note("Warning: there are no scores, since the privacy budget cannot pay for them.")
        self._journal.close()
        self._tell()

        extra = {}
        if job.personalize_epochs:
            solo = Solo(job, weights, parts.executor, parts.fleet.train.sizes, parts.channel.traffic)
            solo.train(*personal_turn(job))
            personal, extra = solo.models, {"personalized": examiner.final(solo.models).metrics}
        train = parts.fleet.train
        card = Card(parts.architecture, whole_inputs=train.x[train.rows[:1]].dtype.kind in "iu").deciding(
            examiner.rule
        )
        summary = self._summary(scores) | extra
        return Finished(
            job,
            parts.schema,
            card,
            parts.network,
            weights,
            summary,
            self._history,
            parts.fleet.names,
            personal,
        )

    def _summary(self, scores: Scores) -> dict[str, Any]:
        parts, fleet, guard = self._parts, self._parts.fleet, self._parts.channel.guard
        summary = summarise(
            self._job,
            self._journal,
            parts.channel.traffic,
            parameters=parts.network.trainable,
            devices=parts.devices,
        )
        summary["cost"]["simulated_seconds"] = self._trainer.clock
        if guard:
            summary["privacy"] = guard.budget.statement(guard.spent, guard.lifetime)
        elif parts.settled.digests:
            summary["data_digest"] = parts.settled.digests
        return (
            summary
            | parts.facts
            | {"executor": parts.executor.name, "accelerator": parts.network.device.type}
            | {"isolated": parts.defence.isolated_names if parts.defence else []}
            | scored(
                parts.schema,
                parts.examiner.rule,
                scores,
                "test" if fleet.test else "holdout" if fleet.holdout else None,
            )
        )

    def _tell(self) -> None:
        for notice in self._journal.notices[self._told :]:
            self._listen(Notice(notice))
        self._told = len(self._journal.notices)

    def _state(self) -> State:
        defence = self._parts.defence
        return self._trainer.state | {
            "best": self._best,
            "isolation": defence.state() if defence else {},
        }

    def _checkpoint(self) -> None:
        if self._folder is None:
            return
        start, parts = time.monotonic(), self._parts
        arrays = {
            f"{part}/{name}": np.asarray(a) for part, own in self._state().items() for name, a in own.items()
        }
        header = _HEADER.dump_python(
            _Header(parts.settled, self._journal, parts.channel.traffic), mode="json"
        )
        store(self._folder.path / runs.CHECKPOINT, arrays, header)
        now = time.monotonic()
        self._next_checkpoint = now + max(_CHECKPOINT_GAP, 20 * (now - start))
