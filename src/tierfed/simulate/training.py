"""Runs a job's rounds in this process, keeps a checkpoint, and sums up the result."""

import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from tierfed.core import runs
from tierfed.core.arrays import Array, Floats
from tierfed.core.events import Listener, Notice, RoundEnded, Started
from tierfed.core.job import Job
from tierfed.core.keeping import Keeper
from tierfed.core.metrics import Scores
from tierfed.core.runs import RunFolder
from tierfed.core.stored import restore, store
from tierfed.privacy.ledger import BudgetSpent
from tierfed.simulate.federation import Facts, State
from tierfed.simulate.finished import Finished
from tierfed.simulate.setup import Given, Parts, Settled, set_up
from tierfed.simulate.solo import Solo
from tierfed.simulate.summary import describe, summarise

_CURVE_POINTS = 100
_CHECKPOINT_GAP = 1.0  # Seconds. Rounds repeat exactly, so a resume can redo those since the last one.
_MOST_NAMED = 10


@dataclass
class Progress:
    rounds: int = 0
    seconds: float = 0.0
    stopped: str | None = None
    left_out: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def train(job: Job, given: Given, folder: RunFolder | None, listen: Listener) -> Finished:
    saved = folder.path / runs.CHECKPOINT if folder else None
    arrays, header = restore(saved) if saved and saved.exists() else ({}, {})
    with ExitStack() as stack:
        earlier = Settled(**header["settled"]) if header else None
        run = _Run(set_up(job, given, earlier, stack), folder, listen)
        if header:
            run.resume(arrays, header)
        return run.to_the_end()


class _Run:
    def __init__(self, parts: Parts, folder: RunFolder | None, listen: Listener) -> None:
        self._parts, self._job, self._folder, self._listen = parts, parts.job, folder, listen
        self._trainer, self._private = parts.trainer, parts.job.unit is not None
        self._progress, self._keeper = Progress(), Keeper()
        self._best: dict[str, Array] = {}
        self._history: list[dict[str, Any]] = []
        self._next_checkpoint = 0.0
        for notice in parts.notices:
            # These describe the data without noise, so a private run shows them but does not store them.
            self._say(notice, keep=not self._private)

    def resume(self, arrays: dict[str, Array], header: dict[str, Any]) -> None:
        assert self._folder and self._job.rounds
        state = self._state()
        for key, array in arrays.items():
            part, name = key.split("/", 1)
            state[part][name] = array.copy()
        if defence := self._parts.defence:
            defence.isolation.restore(state["isolation"])
            defence.trust()
        self._progress, self._keeper = Progress(**header["progress"]), Keeper(**header["keeper"])
        vars(self._parts.channel.traffic).update(header["traffic"])
        self._history = self._folder.rewind(self._progress.rounds)
        if self._private and self._progress.rounds < self._job.rounds:
            # Its noise is gone but may have been paid for. Doing it again would leave too little for the rest.
            self._record(
                Facts(why_unchanged="it was cut off, and its privacy budget cannot be spent twice"), 0.0
            )

    def to_the_end(self) -> Finished:
        job, progress, parts = self._job, self._progress, self._parts
        assert job.rounds
        self._checkpoint()
        if self._folder:
            self._folder.write(runs.JOB, parts.settled.job)
            self._folder.write(runs.SCHEMA, parts.schema.model_dump_json(indent=1))
            self._folder.rewind(progress.rounds)
        self._listen(Started(describe(parts), job.rounds, progress.rounds))
        while progress.rounds < job.rounds and not progress.stopped:
            start = time.perf_counter()
            try:
                facts = self._trainer.round(progress.rounds)
            except BudgetSpent as spent:
                progress.stopped = "privacy budget"
                self._say(f"Warning: stopped after round {progress.rounds}. {spent}")
                break
            self._record(facts, time.perf_counter() - start)
        return self._finish()

    def _record(self, facts: Facts, seconds: float) -> None:
        job, progress, names = self._job, self._progress, self._parts.fleet.names
        assert job.rounds
        progress.rounds += 1
        progress.seconds += seconds
        record: dict[str, Any] = {"round": progress.rounds, "seconds": seconds, "devices": facts.counted}
        record |= {"simulated_seconds": self._trainer.clock} | (
            {} if facts.loss is None else {"loss": facts.loss}
        )
        if facts.left_out:
            record["left_out"] = [names[device] for device in sorted(facts.left_out)]
            if new := sorted(set(record["left_out"]) - set(progress.left_out)):
                progress.left_out += new
                self._say(
                    f"Warning: round {progress.rounds} left out {_listed(new)}, whose update was not finite or far "
                    "too large. Look for NaN or infinity in that data, or lower lr."
                )
        if facts.isolated:
            record["isolated"] = [names[device] for device in facts.isolated]
            self._say(
                f"Warning: round {progress.rounds} isolated {_listed(record['isolated'])} for repeated outliers. "
                "To let a device back in, name it in trust."
            )
        if facts.why_unchanged:
            record["unchanged"] = facts.why_unchanged
            if not self._history or self._history[-1].get("unchanged") != facts.why_unchanged:
                self._say(f"Warning: round {progress.rounds} kept the old model: {facts.why_unchanged}.")

        on_curve = progress.rounds % -(-job.rounds // _CURVE_POINTS) == 0 or progress.rounds == job.rounds
        if on_curve and (metrics := self._parts.examiner.progress(self._models())):
            record["metrics"] = metrics
        if self._parts.fleet.validation is not None and not self._private and job.method != "alone":
            self._validate(record)
        self._history.append(record)
        due = self._private or time.monotonic() >= self._next_checkpoint
        if self._folder:
            self._folder.append(record, durably=due)
        if due:
            self._checkpoint()
        self._listen(RoundEnded(record))

    def _validate(self, record: dict[str, Any]) -> None:
        if (loss := self._parts.examiner.validation_loss(self._trainer.weights)) is None:
            return
        record["validation_loss"] = loss
        if self._keeper.keeps(self._job, record["round"], loss):
            self._best["weights"] = self._trainer.weights
        if self._keeper.gives_up(self._job, record["round"]):
            self._progress.stopped = "patience"

    def _models(self) -> Floats:
        return self._trainer.models if isinstance(self._trainer, Solo) else self._trainer.weights

    def _finish(self) -> Finished:
        job, parts = self._job, self._parts
        assert job.lr and job.rounds and job.edge_rounds
        weights = self._best.get("weights", self._trainer.weights)
        models = self._models() if job.method == "alone" else weights
        try:
            if parts.tunes_threshold:
                parts.examiner.tune_threshold(models)
            scores = parts.examiner.final(models)
        except BudgetSpent:
            scores = Scores({}, {}, {})
            self._say("Warning: there are no scores, since the privacy budget cannot pay for them.")
        if not any(record["devices"] for record in self._history):
            self._say("Warning: no round had a usable update, so the model is untrained.")

        personal, extra = (models, {}) if job.method == "alone" else (None, {})
        if job.personalize_epochs:
            solo = Solo(job, weights, parts.executor, parts.fleet.train.sizes, parts.channel.traffic)
            lr = job.lr / (10 if job.schedule == "cosine" else 1)
            solo.train(job.rounds * job.edge_rounds, job.personalize_epochs, lr)
            personal, extra = solo.models, {"personalized": parts.examiner.final(solo.models).metrics}
        summary = summarise(parts, asdict(self._progress) | asdict(self._keeper), scores) | extra
        return Finished.of(parts, weights, personal, summary, self._history)

    def _say(self, text: str, *, keep: bool = True) -> None:
        if keep and len(self._progress.notices) < 100:
            self._progress.notices.append(text)
        self._listen(Notice(text))

    def _state(self) -> State:
        defence = self._parts.defence
        return self._trainer.state | {
            "best": self._best,
            "isolation": defence.isolation.state() if defence else {},
        }

    def _checkpoint(self) -> None:
        if self._folder is None:
            return
        start, parts = time.monotonic(), self._parts
        arrays = {
            f"{part}/{name}": np.asarray(a) for part, own in self._state().items() for name, a in own.items()
        }
        header: dict[str, Any] = {"settled": parts.settled, "traffic": parts.channel.traffic}
        header |= {"progress": self._progress, "keeper": self._keeper}
        store(
            self._folder.path / runs.CHECKPOINT, arrays, {key: asdict(value) for key, value in header.items()}
        )
        now = time.monotonic()
        self._next_checkpoint = now + max(_CHECKPOINT_GAP, 20 * (now - start))


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
