"""What a device's owner lets a job do. A job cannot override it."""

import math
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from tierfed.core.data_options import Names, Options, listed
from tierfed.core.job import Job
from tierfed.core.split_options import SPLIT_METHODS

Release = Literal["plain", "paillier", "activations", "labels"]
_LEAST_BYTES = 12  # For each weight: its start, its present value and its gradient.


class Policy(Options):
    allow: Annotated[tuple[Release, ...], BeforeValidator(listed)] = Field(
        (), description="What may leave besides masked sums: plain, paillier, activations, labels."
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
    max_parameters: int = Field(2**29, ge=1, description="The largest model, or slice of a split one.")
    max_memory: float | None = Field(
        None, gt=0, lt=2**40, description="Megabytes for weights, optimiser and activations: half of all."
    )
    step_seconds: float = Field(60, gt=0, description="The longest that one step of a plan may take.")

    def objection(self, job: Job, parameters: int, *, has_plan: bool) -> str | None:
        """Why this device will not take a job, in words that its operator may see."""
        needs = [job.protection] * (job.protection != "masked") + _from_rows(job)
        if refused := [need for need in needs if need not in self.allow]:
            named = (need if need in _from_rows(job) else f"{need} aggregation" for need in refused)
            return f"its policy does not allow {' or '.join(named)} (--allow {','.join(needs)})"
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
        if self.max_memory and _LEAST_BYTES * parameters > self.max_memory * 1e6:
            return f"its policy allows at most {self.max_memory:g} MB of memory"
        return None


def _from_rows(job: Job) -> list[str]:
    """What a job sends for each row, and not as a sum. A vertical party's labels are its own to check."""
    return ["activations", "labels"][
        : (job.method in SPLIT_METHODS) * (1 + (job.method in ("split", "splitfed")))
    ]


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
    sums = f"It will send model updates, counts of rows, column statistics and scores, {how}. {noise}"
    return f"{sums} {_of_splitting(job) if job.method in SPLIT_METHODS else 'No row leaves.'}"


def _of_splitting(job: Job) -> str:
    if job.unit:
        return (
            "It will also send the edge a label and activations for each training row, once, with noise that "
            "the same epsilon covers."
        )
    if job.method == "vertical":
        return (
            "It will also send the edge keyed hashes of its ids, and learn which of those the other parties have. "
            "Each row's activations, and its label if that is here, go IN THE CLEAR to the edge, which may rebuild "
            "the row from them. The other parties get gradients, which can give a label away. The cloud gets its "
            "layers too."
        )
    what = "activations and their gradients" if job.method == "u-split" else "activations and label"
    risk = "rebuild rows, and guess labels," if job.method == "u-split" else "rebuild rows"
    when = "Whenever the cloud gives it a cut, whatever it asked for, it" if job.cut == "auto" else "It"
    relay = " The next device gets its layers as it leaves them." if job.method == "split" else ""
    return (
        f"{when} will also send each row's {what} IN THE CLEAR to the edge, which may {risk} from them. So "
        f"the edge learns how many rows there are, and this device's update to the edge's layers.{relay}"
    )
