"""How a job's epsilon is divided among its releases, and the noise that each then needs."""

import math
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from tierfed.core.job import Job
from tierfed.core.work import PrivateSteps
from tierfed.privacy.accounting import Charge, calibrate, epsilon, shared_noise
from tierfed.privacy.activations import Release


class Question(Enum):
    """What devices are asked besides updates, and the share of the budget that one asking takes.

    Shares are of 1 / noise^2, which is what adds up when Gaussian releases compose.
    """

    CENSUS = 0.01
    SCALING = 0.05
    THRESHOLD = 0.03
    SCORES = 0.08
    COMPARISON = 0.1


@dataclass(frozen=True)
class Budget:
    """Questions can be priced at once. Training is priced by `with_training`, when its length is known."""

    job: Job
    whole: float  # The noise at which one release would spend everything.
    plan: tuple[Charge, ...]  # The most that any one device pays.
    upload: Charge | None = None
    steps: PrivateSteps | None = None
    release: Release | None = None  # In place of those two, for a split method.

    @classmethod
    def of(cls, job: Job, whole: float | None = None) -> "Budget":
        assert job.epsilon and job.delta
        whole = whole or calibrate(lambda noise: [Charge(noise)], job.epsilon, job.delta)
        return cls(job, whole, (Charge(whole),))

    def question(self, question: Question) -> Charge:
        return Charge(self.whole / math.sqrt(question.value))

    def with_training(
        self, job: Job, rows_a_device: float, uploads: int, questions: list[Question]
    ) -> "Budget":
        """Give `uploads` turns of training all that `questions` leave."""
        assert job.epsilon and job.delta and job.batch_size and job.local_epochs and job.clip
        rate, steps = 1.0, 1
        if job.unit == "record":
            rate = min(job.batch_size / rows_a_device, 1.0)
            steps = max(round(job.local_epochs / rate), 1)

        def plan(noise: float) -> tuple[Charge, ...]:
            return *map(self.question, questions), Charge(noise, rate, steps * uploads)

        noise = calibrate(plan, job.epsilon, job.delta)
        private = (
            PrivateSteps(rate, steps, job.clip, noise, rate * rows_a_device) if job.unit == "record" else None
        )
        return replace(self, job=job, plan=plan(noise), upload=Charge(noise, rate, steps), steps=private)

    def with_release(self, job: Job, questions: list[Question]) -> "Budget":
        """Give each device's one table of activations and labels all that `questions` leave."""
        assert job.epsilon and job.delta
        count = self.question(Question.CENSUS)

        def plan(noise: float) -> tuple[Charge, ...]:
            return *map(self.question, questions), *Release.at(noise, count).charges

        noise = calibrate(plan, job.epsilon, job.delta)
        return replace(self, job=job, plan=plan(noise), release=Release.at(noise, count))

    @property
    def shares_noise(self) -> bool:
        return self.job.unit == "device" and self.job.protection == "masked"

    def multiplier(self, charge: Charge, group_size: int) -> float:
        """The noise that one device adds to a release, over its sensitivity."""
        if not self.shares_noise:
            return charge.noise
        from tierfed.privacy.masks import threshold

        fewest = threshold(group_size, self.job.min_group)
        return shared_noise(charge.noise, survivors=fewest, colluders=self.job.colluders)

    def _by_part(self) -> dict[str, Any]:
        """What a split method's activations, and its labels, would cost if they alone were released."""
        if not (cost := self.release):
            return {}
        assert self.job.delta
        return {
            "activations_epsilon": epsilon([cost.count, cost.activations], self.job.delta),
            "labels_epsilon": epsilon([cost.count, cost.labels], self.job.delta),
        }

    def statement(self, spent: float, lifetime: float | None) -> dict[str, Any]:
        job = self.job
        if not job.federated:
            against = "anyone who sees the model or the run, but not whoever pooled the rows"
        elif self.shares_noise:
            against = (
                "the edges, the cloud and anyone who sees the model, as long as no more than "
                f"{job.colluders} other devices in a masking group work with them"
            )
        else:
            against = "the edges, the cloud, other devices and anyone who sees the model, even all together"
        public = ["the names and types of columns", "the label's possible values", "which devices there are"]
        public += ["how long they compute", *["the starting model and its schema"] * bool(job.init_from)]
        noised = self.release.activations if self.release else self.upload
        return {
            "epsilon": spent,
            "delta": job.delta,
            "unit": job.unit,
            "against": against,
            "not_covered": [*public, "any separate test data"],
            "noise_multiplier": noised.noise if noised else None,
            "lifetime_epsilon": lifetime,
        } | self._by_part()
