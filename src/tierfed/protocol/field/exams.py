"""Scoring over the network: the tallies of a step's exams, end to end in one vector."""

from collections.abc import Iterator

import numpy as np

from tierfed.core.arrays import Floats
from tierfed.core.marking import Marking, in_detail
from tierfed.privacy.wire import require
from tierfed.protocol.field.briefing import Briefing
from tierfed.protocol.field.messages import Exam


def marking(briefing: Briefing, exam: Exam, threshold: float) -> Marking:
    private, rule = briefing.job.unit is not None, briefing.rule(threshold)
    require(not private or exam.scores == "detailed", "A private job has only one kind of score.")
    rules = {"loss": None, "plain": rule, "detailed": in_detail(rule, private=private)}
    return Marking(rules["detailed" if exam.scores == "personal" else exam.scores], with_loss=not private)


def for_threshold(briefing: Briefing) -> Exam:
    """An autoencoder rebuilds the rows that it trained on better than new ones."""
    job = briefing.job
    fresh = job.task == "anomaly" and job.validation and not job.unit
    return Exam(rows="validation" if fresh else "train", scores="detailed")


def answer_length(briefing: Briefing, exams: tuple[Exam, ...]) -> int:
    """The last value is the CPU time that a device has spent, which would give its rows away unmasked."""
    return sum(len(marking(briefing, exam, 0).nothing) for exam in exams) + 1


def tallies(
    briefing: Briefing, exams: tuple[Exam, ...], threshold: float, total: Floats
) -> Iterator[tuple[Exam, Marking, Floats]]:
    for exam in exams:
        marks = marking(briefing, exam, threshold)
        tally, total = np.split(total, [len(marks.nothing)])
        yield exam, marks, tally
