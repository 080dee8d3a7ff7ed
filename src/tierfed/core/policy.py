"""What a device's owner lets a job do. A job cannot override it."""

import math
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from tierfed.core.data_options import Names, Options, listed
from tierfed.core.job import Job


class Policy(Options):
    allow: Annotated[tuple[Literal["plain", "paillier"], ...], BeforeValidator(listed)] = Field(
        (), description="Aggregations to allow besides masked: plain, paillier."
    )
    min_group: int = Field(3, ge=3, description="The fewest devices in any hidden sum.")
    max_epsilon: float | None = Field(
        None, gt=0, description="Take only private jobs, of at most this epsilon."
    )
    max_delta: float = Field(1e-5, gt=0, description="With max_epsilon, the largest delta.")
    privacy_unit: Literal["record", "device"] | None = Field(
        None, description="Take only jobs that protect this unit."
    )
    imports: Names = Field(
        (), description="Model factories and methods that a job may import here, as module:name."
    )
    pinned_plans: Names = Field(
        (), description="SHA-256 of plans trusted to keep rows apart, for faster privacy."
    )
    max_parameters: int = Field(2**29, ge=1, description="The largest model.")
    step_seconds: float = Field(60, gt=0, description="The longest that one step of a plan may take.")

    def objection(self, job: Job, parameters: int, *, has_plan: bool) -> str | None:
        """Why this device will not take a job, in words that its operator may see."""
        if job.protection != "masked" and job.protection not in self.allow:
            return f"its policy does not allow {job.protection} aggregation (--allow {job.protection})"
        if job.protection != "plain" and job.min_group < self.min_group:
            return f"its policy needs min_group {self.min_group}"
        most = self.max_epsilon or math.inf
        within = (job.epsilon or math.inf) <= most and (job.delta or 1) <= self.max_delta
        if (self.max_epsilon or self.privacy_unit) and not (within and self.privacy_unit in (None, job.unit)):
            unit = f" for each {self.privacy_unit}" if self.privacy_unit else ""
            return f"its policy needs epsilon at most {most:g} at delta {self.max_delta:g}{unit}"
        for name in [job.method] * (":" in job.method) + [job.model] * (not has_plan):
            if name not in self.imports:
                return f"its policy does not let it import {name} (--imports {name})"
        if parameters > self.max_parameters:
            return f"its policy allows at most {self.max_parameters:,} parameters"
        return None


def releases(job: Job) -> str:
    """What a job takes from a device, for its owner to read."""
    how = {
        "masked": f"masked, so that servers see only sums over at least {job.min_group} devices",
        "paillier": f"encrypted; unless an edge helps it, the cloud opens only sums over {job.min_group} or more",
        "plain": "IN THE CLEAR to the edge",
    }[job.protection]
    noise = "They get no privacy noise, so the model may remember rows."
    if job.unit:
        noise = f"All get noise, for epsilon {job.epsilon:g} at delta {job.delta:g} for each {job.unit}."
    return f"It will send model updates, counts of rows, column statistics and scores, {how}. {noise} No row leaves."
