"""All that follows from a signed offer and the sums opened so far. The cloud and devices derive it alike.

So a server can choose totals, but never the noise, the clip or anything else that a job's privacy rests on.
"""

import tomllib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from tierfed.core import combinations
from tierfed.core.anomalies import FALSE_ALARMS, Anomalies
from tierfed.core.arrays import Floats, Ids
from tierfed.core.job import Job, job_from
from tierfed.core.marking import Rule
from tierfed.core.metrics import Numbers
from tierfed.data.fleet import Fleet, Shards
from tierfed.data.load import Loaded
from tierfed.data.schema import Schema
from tierfed.privacy.accounting import Charge
from tierfed.privacy.budget import Budget, Question
from tierfed.privacy.wire import require
from tierfed.protocol.agreement import Agreement, Terms
from tierfed.protocol.field.contest import contested
from tierfed.protocol.field.messages import Ask, Brief, Offer
from tierfed.protocol.field.splitting import fits

Tally = Callable[[Ids], Floats]


@lru_cache(maxsize=8)
def offered_job(offer: Offer) -> Job:
    job = job_from(tomllib.loads(offer.job), "the offer")
    require(job.networked, "The offer is not for a networked engine.")
    require(
        not (job.data or job.test or job.out or job.budget),
        "An offer may not name files, or set the budget of a device's data.",
    )
    combinations.check(job)
    require(fits(job, offer.split), "The offer cuts its model otherwise than its method says.")
    return job


@dataclass
class Unanswered(Exception):
    """The next question of a procedure whose earlier ones have been answered."""

    tally: Tally
    sensitivity: float


@dataclass
class _Replay:
    """A survey that gives recorded answers. Scaling then runs as in one process, a question at a time."""

    private: bool
    answers: list[tuple[tuple[float, ...], float]]

    def ask(self, tally: Tally, *, sensitivity: float) -> tuple[Floats, float]:
        if not self.answers:
            raise Unanswered(tally, sensitivity)
        values, noise = self.answers.pop(0)
        return np.array(values), noise


@dataclass(frozen=True)
class Briefing:
    offer: Offer
    brief: Brief

    @cached_property
    def offered(self) -> Job:
        return offered_job(self.offer)

    @cached_property
    def empty(self) -> Loaded:
        """A device with no rows, from which the cloud learns how long an answer will be."""
        schema, offer = Schema.model_validate_json(self.offer.schema_text), self.offer
        x = np.zeros((0, *((len(schema.columns),) if schema.kind == "table" else schema.shape)))
        y = np.zeros((0, *offer.label_shape), np.int64 if offer.whole_labels else np.float64)
        nothing = Shards(x, y, np.zeros(0, np.int64), np.zeros(2, np.int64))
        return Loaded(schema, Fleet([""], nothing, None, None, None), [], list)

    def scaled(self, loaded: Loaded) -> tuple[Schema, Fleet]:
        """Raises `Unanswered` until the brief has every answer that scaling needs."""
        return loaded.scaled(_Replay(self.offered.unit is not None, list(self.brief.scaling)))

    @cached_property
    def schema(self) -> Schema:
        return self.scaled(self.empty)[0]

    @cached_property
    def agreement(self) -> Agreement:
        require(self.brief.counts and self.brief.devices, "The census has not been taken.")
        whole = self._first_budget.whole if self._first_budget else None
        terms = Terms(
            self.offer.own_loss,
            self.empty.questions,
            True,
            self.offer.delta_given,
            whole,
            contested(self.offer),
        )
        devices = 1 if self.offered.method == "vertical" else self.brief.devices  # Parties share their rows.
        return Agreement.reach(self.offered, self.schema, terms, np.array(self.brief.counts), devices)

    @property
    def job(self) -> Job:
        return self.agreement.job if self.brief.counts else self.offered

    @cached_property
    def _first_budget(self) -> Budget | None:
        return _budget(self.offer) if self.offered.unit else None

    @property
    def budget(self) -> Budget | None:
        return self.agreement.budget if self.brief.counts else self._first_budget

    def charge(self, ask: Ask) -> Charge | None:
        """What a device pays for one answer in this step."""
        if (budget := self.budget) is None:
            return None
        require(ask.kind != "check", "A private job scores its model only once.")
        if ask.kind != "round":
            return budget.question(Question[ask.kind.upper()])
        require(budget.upload or budget.release, "The census has not been taken.")
        return budget.upload

    def rule(self, threshold: float) -> Rule:
        if self.schema.task == "anomaly":
            return Anomalies(threshold, self.job.false_alarms or FALSE_ALARMS)
        rule = self.agreement.with_rare_class(self.offer.kind_of_rule)
        if isinstance(rule, Numbers):
            return Numbers.of(self.schema.unscale_target)
        return rule and replace(rule, threshold=threshold)


@lru_cache(maxsize=8)
def _budget(offer: Offer) -> Budget:
    return Budget.of(offered_job(offer))
