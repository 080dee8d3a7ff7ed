"""What follows from the census. The cloud and every device work it out alike, from the same totals."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tierfed.core import combinations
from tierfed.core.arrays import Floats, Ids
from tierfed.core.defaults import Census, settle
from tierfed.core.job import Job
from tierfed.core.marking import Rule
from tierfed.core.metrics import Classes
from tierfed.core.skew import logit_shifts
from tierfed.core.split_defaults import for_splitting
from tierfed.core.split_options import SPLIT_METHODS
from tierfed.core.work import Recipe
from tierfed.data.fleet import Shards
from tierfed.data.schema import Schema
from tierfed.privacy.budget import Budget, Question
from tierfed.protocol.rounds import most_invitations

RARE = 0.25  # Below this share of the rows, a class is called at a tuned threshold instead of at even odds.


def census_tally(schema: Schema, y: np.ndarray) -> Callable[[Ids], Floats]:
    """Counts some rows: by class, or else all together. One row changes one count by one."""
    classes = schema.outputs if schema.task == "classify" and y.ndim == 1 else 0

    def tally(rows: Ids) -> Floats:
        if not classes:
            return np.array([float(len(rows))])
        return np.bincount(y[rows].astype(np.int64).clip(0, classes - 1), minlength=classes).astype(float)

    return tally


@dataclass(frozen=True)
class Terms:
    """What is known before any device is asked anything."""

    own_loss: bool
    scaling_questions: int
    asks_scores: bool
    delta_given: bool
    whole_noise: float | None  # `Budget.whole`.
    compares: bool = False  # The new model is scored against the one in use.


@dataclass(frozen=True)
class Agreement:
    job: Job
    counts: Floats
    tunes_threshold: bool
    budget: Budget | None

    @classmethod
    def reach(cls, job: Job, schema: Schema, terms: Terms, counts: Floats, devices: int) -> "Agreement":
        counts, devices = np.maximum(counts, 0), 1 if job.method == "pooled" else devices
        rows = None if job.unit == "device" else float(max(counts.sum(), devices))
        classes = counts.tolist() if schema.task == "classify" else []
        census = Census(schema.kind, schema.input_shape, classes, rows, devices)
        job = settle(for_splitting(job, census), census, own_loss=terms.own_loss)
        if job.delta and not terms.delta_given:  # A delta above 1 / units would allow a whole unit to leak.
            job = job.model_copy(
                update={"delta": min(job.delta, 10.0 ** -math.ceil(math.log10(rows or devices)))}
            )
        combinations.check(job)
        tunes = len(counts) == 2 and schema.kind != "tensor" and bool(counts.min() < RARE * counts.sum())
        tunes |= schema.task == "anomaly"
        if not job.unit:
            return cls(job, counts, tunes, None)
        assert job.rounds and job.edge_rounds
        questions = [Question.SCALING] * terms.scaling_questions + [Question.CENSUS]
        questions += [Question.THRESHOLD] * tunes + [Question.SCORES] * terms.asks_scores
        questions += [Question.COMPARISON] * terms.compares
        if job.method in SPLIT_METHODS:
            return cls(job, counts, tunes, Budget.of(job, terms.whole_noise).with_release(job, questions))
        # A server chooses the cohort, so being left out of one is no secret, and earns no amplification.
        uploads = most_invitations(job.rounds, devices, job.devices_per_round) * job.edge_rounds
        budget = Budget.of(job, terms.whole_noise).with_training(
            job, (rows or 1) / devices, uploads, questions
        )
        return cls(job, counts, tunes, budget)

    def recipe(self, pull: float) -> Recipe:
        job, private = self.job, self.budget.steps if self.budget else None
        assert job.batch_size and job.optimizer
        return Recipe(
            job.seed, job.batch_size, job.optimizer, job.momentum or 0, job.weight_decay or 0, pull, private
        )

    def shifts(self, shards: Shards) -> Floats | None:
        if not self.job.skew_correction or len(self.counts) < 2:
            return None
        own = np.zeros((len(shards), len(self.counts)))
        np.add.at(own, (np.repeat(np.arange(len(shards)), shards.sizes), shards.y[shards.rows]), 1)
        return logit_shifts(own, self.counts)

    def with_rare_class(self, rule: Rule) -> Rule:
        if isinstance(rule, Classes) and len(self.counts) == 2:
            return replace(rule, rare=int(self.counts[1] <= self.counts[0]))
        return rule
