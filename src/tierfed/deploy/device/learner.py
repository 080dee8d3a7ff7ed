"""A job's model on a device: as a checked plan, or in PyTorch where the device's policy names its factory."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np

from tierfed.core.arrays import Floats
from tierfed.core.errors import InputError
from tierfed.core.job import Job
from tierfed.core.policy import Policy
from tierfed.core.work import Executor, Recipe
from tierfed.data.fleet import Shards
from tierfed.data.schema import Schema
from tierfed.learn.plans.executor import PlanExecutor
from tierfed.learn.plans.plan import Limits, Plan
from tierfed.learn.plans.predictor import PlanPredictor
from tierfed.learn.scoring import Predictor
from tierfed.privacy.wire import Buffer, digest, require
from tierfed.protocol.field.messages import Offer

_RUNTIME = 2**28  # Bytes that a plan's process maps before it holds any model.


def limits_of(policy: Policy) -> Limits:
    limits = Limits(seconds=policy.step_seconds)
    return replace(limits, memory=int(policy.max_memory * 1e6) + _RUNTIME) if policy.max_memory else limits


class Learner(Protocol):
    @property
    def predictor(self) -> Predictor: ...

    def executor(self, shards: Shards, recipe: Recipe, shifts: Floats | None) -> Executor: ...

    def close(self) -> None: ...


class PlanLearner:
    def __init__(self, offer: Offer, job: Job, policy: Policy, bundle: Buffer) -> None:
        require(digest(bundle).hex() == offer.plan, "The plan is not the one that the operator signed.")
        self._plan = plan = Plan(bytes(bundle), limits=limits_of(policy))
        self.predictor, self._pinned = PlanPredictor(plan), plan.digest in policy.pinned_plans
        fits = (plan.size, plan.trainable, plan.dtype.name) == (offer.size, offer.trainable, offer.dtype)
        if not fits or (job.unit and plan.changes_buffers):
            plan.close()
            raise InputError("The plan does not fit its offer, or keeps statistics that would get no noise.")
        if job.unit == "device":  # A failure on real rows must be kept quiet, so find the plain ones now.
            with plan.holding(np.zeros(plan.size, plan.dtype)) as sandbox:
                sandbox.ask("rehearse")

    def executor(self, shards: Shards, recipe: Recipe, shifts: Floats | None) -> Executor:
        return PlanExecutor(self._plan, shards, recipe, shifts, pinned=self._pinned)

    def close(self) -> None:
        self._plan.close()


class TorchLearner:
    def __init__(self, offer: Offer, job: Job, schema: Schema) -> None:
        try:
            from tierfed.learn.inference import TorchPredictor
            from tierfed.learn.starting import starting_point
            from tierfed.learn.step import Objective
        except ModuleNotFoundError as error:
            raise InputError(
                "This job's model needs PyTorch. Install tierfed in place of tierfed-lite."
            ) from error
        self._network, self._objective, self._private = (
            starting_point(job, schema, None, None)[2],
            Objective(),
            job.unit,
        )
        require(
            self._network.size == offer.size, "This device's copy of the model differs from the operator's."
        )
        self.predictor = TorchPredictor(self._network, self._objective)

    def executor(self, shards: Shards, recipe: Recipe, shifts: Floats | None) -> Executor:
        from tierfed.learn.executors import choose_executor
        from tierfed.learn.setting import Setting

        setting = Setting(self._network, self._objective, shards, recipe, shifts)
        return choose_executor(setting, "eager", private=bool(self._private))

    def close(self) -> None:
        pass


def learner_for(
    offer: Offer, job: Job, schema: Schema, policy: Policy, fetch: Callable[[str], Buffer]
) -> Learner:
    return (
        PlanLearner(offer, job, policy, fetch(offer.plan)) if offer.plan else TorchLearner(offer, job, schema)
    )
