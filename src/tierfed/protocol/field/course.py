"""The cloud's side of a job: which sum to ask for next, and what to make of each.

    enrol -> scaling... -> census -> (round -> check?)... -> comparison? -> threshold? -> scores -> done

`Course` is everything to remember but the arrays, and is stored after every change.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from tierfed.core.anomalies import Anomalies
from tierfed.core.arrays import Array, Floats
from tierfed.core.methods import Method
from tierfed.core.metrics import Classes, Scores
from tierfed.core.sums import Partial, Traffic, merge
from tierfed.protocol.agreement import census_tally
from tierfed.protocol.defence import Defence
from tierfed.protocol.field import contest, cuts, exams
from tierfed.protocol.field.briefing import Briefing, Unanswered
from tierfed.protocol.field.messages import Brief, Exam, Offer, Result, Seat, Task
from tierfed.protocol.field.patience import FIRST_PATIENCE, next_patience
from tierfed.protocol.journal import Facts, Journal
from tierfed.protocol.rounds import invite, needed
from tierfed.protocol.summary import describe
from tierfed.protocol.tiers import Layout, cloud_step

Phase = Literal[
    "scaling", "census", "round", "check", "comparison", "threshold", "scores", "done", "failed", "cancelled"
]
ENDED = ("done", "failed", "cancelled")
_CURVE_POINTS = 10
_ATTEMPTS = 5


@dataclass
class Course:
    phase: Phase = "scaling"
    step: int = 0
    task: Task | None = None  # None between steps.
    opened: float = 0.0
    patience: float = FIRST_PATIENCE
    attempts: int = 0
    brief_blob: str = ""
    model: str = ""
    kept: str | None = None  # The model of the best round so far.
    state: str | None = None  # The blob with the method's and the isolation's arrays.
    names: dict[int, str] = field(
        default_factory=dict
    )  # Of every device so far, in the order of their slots.
    edges: dict[int, int] = field(default_factory=dict)  # Where each was last seated.
    counted: dict[int, int] = field(default_factory=dict)
    trusted: list[str] = field(default_factory=list)
    isolated: list[str] = field(default_factory=list)
    journal: Journal = field(default_factory=Journal)
    traffic: Traffic = field(default_factory=Traffic)
    record: dict[str, Any] | None = None  # The last round's line, until its check is in.
    threshold: float = 0.0
    scores: Scores = field(default_factory=lambda: Scores({}, {}, {}))
    personalized: dict[str, Any] | None = None
    failure: str | None = None
    verdict: contest.Verdict | None = None
    cuts: dict[int, int] = field(default_factory=dict)  # Each device's, when it last trained.


@dataclass
class Arrays:
    weights: Floats
    method: Method
    isolation: dict[str, Array]


class Conductor:
    def __init__(self, offer: Offer, course: Course, brief: Brief) -> None:
        self.offer, self.course, self.briefing = offer, course, Briefing(offer, brief)
        if course.phase == "scaling":
            self._learn()

    @property
    def description(self) -> str:
        job = self.briefing.offered.model_copy(update={"edges": len(set(self.course.edges.values()))})
        return describe(job, self.offer.trainable, len(self.course.names))

    @property
    def _parties(self) -> int:
        """How many a vertical job has. No sum of its means anything without them all."""
        return sum(bool(cut.party) for cut in self.offer.split.cuts) if self.offer.split else 0

    @property
    def fewest(self) -> int:
        """The devices that the next step needs."""
        job, known = self.briefing.job, self.briefing.brief.devices
        fewest = self._parties or (1 if job.protection == "plain" else job.min_group)
        if self.course.phase in ("scaling", "census"):
            return max(fewest, job.devices or 1)
        if self.course.phase == "round":
            return max(fewest, needed(min(job.devices_per_round or known, known), job.quorum))
        return fewest

    def seats(
        self,
        ready: Mapping[int, int],
        names: Mapping[int, str],
        wishes: Mapping[int, int | None] | None = None,
    ) -> tuple[Seat, ...] | str:
        """Who takes part in the next step, given each ready device's edge and wish for a cut; or what it waits for."""
        course, job = self.course, self.briefing.job
        ready = {d: edge for d, edge in sorted(ready.items()) if names[d] not in course.isolated}
        if len(ready) < self.fewest:
            return f"{self.fewest - len(ready)} more of the {self.fewest} devices that it needs"

        devices, training = np.array(list(ready)), course.phase == "round"
        if training:
            devices = invite(job.seed, course.journal.rounds, devices, job.devices_per_round)
        invited = {device: ready[device] for device in devices.tolist()}
        seated = cuts.seating(job, self.offer, invited, wishes or {}, statistics=not training)
        if isinstance(seated, str):
            return seated
        course.names |= {device: names[device] for device in ready}
        slots = {device: slot for slot, device in enumerate(course.names)}
        course.edges |= ready
        return tuple(
            Seat(slot=slots[seat["device"]], counted=course.counted.get(seat["device"]), **seat)
            for seat in seated
        )

    def question(self, method: Method | None) -> dict[str, Any]:
        """The next step's `Ask`, less the names of its blobs."""
        course, briefing, job = self.course, self.briefing, self.briefing.job
        nobody = np.zeros(0, np.int64)
        fields: dict[str, Any] = {"job": self.offer.id, "step": course.step + 1, "kind": course.phase}
        if question := self._scaling_question():
            return fields | {"length": len(question.tally(nobody))}
        if course.phase == "census":
            return fields | {
                "length": len(census_tally(briefing.schema, briefing.empty.fleet.train.y)(nobody))
            }
        if course.phase == "round":
            assert method
            length = Layout.of(method, self.offer.trainable, self.offer.size).length
            return fields | {
                "length": length,
                "round": course.journal.rounds,
                "turns": job.edge_rounds,
                "model": course.model,
            }
        if course.phase == "comparison":
            return fields | {"length": contest.LENGTH, "model": course.kept or course.model}
        asked = self._exams(course.phase)
        model = course.model if course.phase == "check" else course.kept or course.model
        length = exams.answer_length(briefing, asked)
        return fields | {"length": length, "exams": asked, "threshold": course.threshold, "model": model}

    def close_round(self, sums: list[Partial], results: list[Result], arrays: Arrays, now: float) -> None:
        """Move `arrays` on by a round."""
        course, job, task = self.course, self.briefing.job, self.course.task
        assert task
        slots, names = {seat.device: seat.slot for seat in task.seats}, list(course.names.values())
        parts = [replace(part, devices=np.array([slots[d] for d in part.devices.tolist()])) for part in sums]
        facts, layout = (
            Facts(left_out={slots[d] for result in results for d in result.broken}),
            Layout.of(arrays.method, self.offer.trainable, self.offer.size),
        )
        counted, total = sum(len(part.devices) for part in parts), None
        if counted >= max(needed(len(slots), job.quorum), self._parties):
            total = self._defended(parts, layout, arrays, facts) if job.robust != "none" else merge(parts)
        course.cuts |= {seat.device: seat.cut for seat in task.seats if seat.cut is not None}
        if total is None:
            facts.too_few(counted, len(slots))
        else:
            counts = self.briefing.agreement.counts
            share = (
                len(total.devices) / self.briefing.brief.devices if job.unit else total.weight / counts.sum()
            )
            arrays.weights = cloud_step(arrays.method, layout, arrays.weights, total, min(share, 1), facts)
            ids = list(course.names)
            course.counted |= {ids[slot]: task.ask.round for slot in total.devices.tolist() if facts.counted}
        course.record = course.journal.record(facts, max(now - course.opened, 0), names.__getitem__)
        course.phase = "check" if self._exams("check") else self._after_check()

    def close_question(self, sums: list[Partial]) -> None:
        course, task = self.course, self.course.task
        assert task
        total = merge(sums) if sums and sum(len(part.devices) for part in sums) >= self._parties else None
        if total is None and course.phase in ("scaling", "census"):
            course.attempts += 1
            if course.attempts >= _ATTEMPTS:
                self.fail(f"Too few devices answered the {course.phase} question, {_ATTEMPTS} times over.")
            return
        noise = self._noise(sums)
        if total and course.phase == "scaling":
            question = self._scaling_question()
            assert question
            answer = tuple(total.total.tolist()), noise * question.sensitivity
            self._learn(scaling=(*self.briefing.brief.scaling, answer))
        elif total and course.phase == "census":
            self._learn(counts=tuple(total.total.tolist()), devices=len(total.devices))
            course.phase = "cancelled" if contest.nothing_new(self.briefing) else "round"
        elif course.phase == "comparison":
            course.verdict = contest.Verdict.read(self.briefing, total.total if total else None, noise)
            course.phase = self._after_check() if course.verdict.accepted else "done"
            if self.offer.contest and not course.verdict.accepted:
                course.kept, course.threshold = self.offer.start, self.offer.contest.threshold
                course.journal.note(f"Kept the model in use: {course.verdict}.")
        else:
            if total:
                self._read_exams(task, total.total, noise)
            elif course.phase == "scores":
                course.journal.note(
                    "Warning: there are no scores, since too few devices were left to give them."
                )
            after: dict[Phase, Phase] = {"threshold": "scores", "scores": "done"}
            course.phase = after.get(course.phase) or self._after_check()
            if course.phase == "done":
                course.journal.close()

    def end_step(self, results: list[Result]) -> list[dict[str, Any]]:
        """Count what the step cost. Returns the line for the history, once a round and its check are both in."""
        course, traffic = self.course, self.course.traffic
        traffic.device_up += sum(result.bytes_up for result in results)
        traffic.device_down += sum(result.bytes_down for result in results)
        traffic.edge_seconds += sum(result.seconds for result in results)
        if course.task and course.task.ask.kind == "round" and results:
            slowest, cut_off = max(r.slowest for r in results), any(r.cut_off for r in results)
            course.patience = next_patience(course.patience, slowest, cut_off=cut_off)
        course.task, record = None, None
        if course.phase != "check":
            record, course.record = course.record, None
        return [record] if record else []

    def _learn(self, **facts: Any) -> None:
        self.briefing = Briefing(self.offer, self.briefing.brief.model_copy(update=facts))
        if self._scaling_question() is None:
            self.course.phase = "census"

    def fail(self, reason: str) -> None:
        self.course.phase, self.course.failure, self.course.task = "failed", reason, None

    def _scaling_question(self) -> Unanswered | None:
        try:
            _ = self.briefing.schema
        except Unanswered as question:
            return question
        return None

    def _exams(self, phase: Phase) -> tuple[Exam, ...]:
        job = self.briefing.job
        if phase == "threshold":
            return (exams.for_threshold(self.briefing),)
        if phase == "scores":
            own = (Exam(rows="holdout", scores="personal"),) * bool(job.personalize_epochs)
            return (Exam(rows="holdout", scores="detailed"), *own)
        if job.unit:
            return ()
        curve = bool(job.holdout) and self.course.journal.on_curve(job, _CURVE_POINTS)
        return (Exam(rows="validation", scores="loss"),) * bool(job.validation) + (
            Exam(rows="holdout", scores="plain"),
        ) * curve

    def _after_check(self) -> Phase:
        if not self.course.journal.over(self.briefing.job):
            return "round"
        if contest.contested(self.offer) and self.course.verdict is None:
            return "comparison"
        return (
            "threshold"
            if self.briefing.agreement.tunes_threshold and self.offer.classes in (0, 2)
            else "scores"
        )

    def _read_exams(self, task: Task, total: Floats, noise: float) -> None:
        course, job = self.course, self.briefing.job
        for exam, marking, tally in exams.tallies(self.briefing, task.ask.exams, course.threshold, total):
            deviation = noise * marking.sensitivity(self.offer.label_shape)
            if course.phase == "threshold":
                assert isinstance(marking.rule, Classes | Anomalies)
                course.threshold = marking.rule.best_threshold(tally[:-2], deviation)
                continue
            scores = marking.read(tally, deviation)
            if exam.scores == "personal":
                course.personalized = scores.metrics if job.holdout else {}
            elif course.phase == "scores":
                course.scores = scores if job.holdout else course.scores
                course.traffic.device_seconds = 0.0 if job.unit else float(total[-1])
            elif course.record is not None and exam.rows == "holdout":
                course.record["metrics"] = scores.metrics
            elif course.record is not None and course.journal.keeps(
                job, course.record, scores.metrics.get("loss")
            ):
                course.kept = course.model

    def _noise(self, sums: list[Partial]) -> float:
        """The standard deviation in a sum of answers, over their sensitivity."""
        assert self.course.task
        budget, charge = self.briefing.budget, self.briefing.charge(self.course.task.ask)
        if not (budget and charge):
            return 0.0
        sizes = [len(part.devices) for part in sums]
        return math.sqrt(sum(size * budget.multiplier(charge, size) ** 2 for size in sizes))

    def _defended(self, parts: list[Partial], layout: Layout, arrays: Arrays, facts: Facts) -> Partial | None:
        course, names = self.course, list(self.course.names.values())
        trusted = tuple(name for name in (*self.briefing.job.trust, *course.trusted) if name in names)
        defence = Defence(self.briefing.job.model_copy(update={"trust": trusted}), names)
        if arrays.isolation:  # Devices that joined since then start with a clean record.
            defence.restore(
                {key: np.pad(old, (0, len(names) - len(old))) for key, old in arrays.isolation.items()}
            )
        combined, facts.isolated = defence.combine(parts, layout.model)
        arrays.isolation, course.isolated = defence.state(), defence.isolated_names
        return combined
