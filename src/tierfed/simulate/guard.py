"""Differential privacy for one job: how much noise each release gets, and payment before each is made."""

import math
import secrets
from enum import Enum

import numpy as np

from tierfed.core.arrays import Floats, Ids
from tierfed.core.errors import InputError
from tierfed.core.job import Job
from tierfed.core.work import PrivateSteps
from tierfed.privacy.accounting import Charge, calibrate, shared_noise
from tierfed.privacy.ledger import Ledger, default_path
from tierfed.protocol.groups import Group
from tierfed.protocol.rounds import most_invitations


class Question(Enum):
    """What devices are asked besides updates, and the share of the budget that one asking takes.

    Shares are of 1 / noise^2, which is what adds up when Gaussian releases compose.
    """

    CENSUS = 0.01
    SCALING = 0.05
    THRESHOLD = 0.03
    SCORES = 0.08


def _ledger_for(job: Job, fingerprints: list[str]) -> Ledger:
    """A job that was told to write nothing keeps its ledger in memory, unless a budget binds its data."""
    assert job.unit
    if job.out or job.budget:
        return Ledger(default_path())
    if default_path().exists():
        ledger = Ledger(default_path())
        if any(ledger.budget(fingerprint, job.unit) for fingerprint in fingerprints):
            return ledger
        ledger.close()
    return Ledger(None)


class Guard:
    def __init__(self, job: Job, fingerprints: list[str], devices: int, resumed_id: str | None) -> None:
        assert job.epsilon and job.delta and job.unit
        self._job, self.unit, self._epsilon, self._delta = job, job.unit, job.epsilon, job.delta
        self._fingerprints = fingerprints
        self._holders = [(fingerprints[d if len(fingerprints) > 1 else 0], d) for d in range(devices)]
        self.id = resumed_id or secrets.token_hex(16)
        self._whole = calibrate(lambda noise: [Charge(noise)], job.epsilon, job.delta)
        self._ledger = _ledger_for(job, fingerprints)
        self._upload = Charge(self._whole)

    def __enter__(self) -> "Guard":
        return self

    def __exit__(self, *_: object) -> None:
        self._ledger.close()

    def check_budget(self, *, resumed: bool) -> None:
        """Refuse now, before anything is released, a job that the data cannot afford."""
        if resumed:
            if not self._ledger.spent(self.id, self._delta):
                raise InputError(
                    f"The ledger {self._ledger.path} has no record of what this run has spent. Resume where the "
                    "run began, or set TIERFED_HOME to the folder of its ledger."
                )
            return
        for fingerprint in self._fingerprints if self._job.budget else []:
            assert self._job.budget
            self._ledger.set_budget(fingerprint, self.unit, self._job.budget, self._delta)
        self._approve([Charge(self._whole)])
        self._ledger.release(self.id)

    def plan(self, job: Job, rows_a_device: float, questions: list[Question]) -> PrivateSteps | None:
        """Give training all that `questions` leave. Returns the DP-SGD steps, if the unit is a record."""
        assert job.rounds and job.edge_rounds and job.batch_size and job.local_epochs and job.clip
        devices = len(self._holders) if job.federated else 1
        # A server chooses the cohort, so being left out of one is no secret, and earns no amplification.
        uploads = most_invitations(job.rounds, devices, job.devices_per_round) * job.edge_rounds
        rate, steps = 1.0, 1
        if self.unit == "record":
            rate = min(job.batch_size / rows_a_device, 1.0)
            steps = max(round(job.local_epochs / rate), 1)
        asked = [self._charge(question) for question in questions]
        noise = calibrate(lambda z: [*asked, Charge(z, rate, steps * uploads)], self._epsilon, self._delta)
        self._approve([*asked, Charge(noise, rate, steps * uploads)])
        self._upload = Charge(noise, rate, steps)
        return (
            PrivateSteps(rate, steps, job.clip, noise, rate * rows_a_device)
            if self.unit == "record"
            else None
        )

    def pay_for_question(self, question: Question, groups: list[Group]) -> Floats:
        """Charge every device, and return each one's noise multiplier."""
        charge = self._charge(question)
        self._spend(self._holders, charge)
        return self._multipliers(charge.noise, groups)

    def pay_for_uploads(self, devices: Ids, groups: list[Group]) -> Floats | None:
        """Charge `devices`. Returns each device's multiplier, unless its steps add the noise themselves."""
        self._spend(
            [self._holders[d] for d in devices] if self._job.federated else self._holders, self._upload
        )
        return self._multipliers(self._upload.noise, groups) if self.unit == "device" else None

    def statement(self) -> dict[str, object]:
        lifetime = max(self._ledger.lifetime(f, self.unit, self._delta) for f in set(self._fingerprints))
        if not self._job.federated:
            against = "anyone who sees the model or the run, but not whoever pooled the rows"
        elif self._shares_noise:
            against = (
                "the edges, the cloud and anyone who sees the model, as long as no more than "
                f"{self._job.colluders} other devices in a masking group work with them"
            )
        else:
            against = "the edges, the cloud, other devices and anyone who sees the model, even all together"
        return {
            "epsilon": self._ledger.spent(self.id, self._delta),
            "delta": self._delta,
            "unit": self.unit,
            "against": against,
            "noise_multiplier": self._upload.noise,
            "lifetime_epsilon": lifetime,
        }

    @property
    def _shares_noise(self) -> bool:
        return self.unit == "device" and self._job.protection == "masked"

    def _multipliers(self, noise: float, groups: list[Group]) -> Floats:
        multipliers = np.full(len(self._holders), noise)
        if self._shares_noise:
            from tierfed.privacy.masks import threshold

            for group in groups:
                fewest = threshold(len(group.devices), self._job.min_group)
                multipliers[group.devices] = shared_noise(
                    noise, survivors=fewest, colluders=self._job.colluders
                )
        return multipliers

    def _charge(self, question: Question) -> Charge:
        return Charge(self._whole / math.sqrt(question.value))

    def _approve(self, charges: list[Charge]) -> None:
        self._ledger.approve(self.id, self.unit, self._fingerprints, charges, self._epsilon, self._delta)

    def _spend(self, holders: list[tuple[str, int]], charge: Charge) -> None:
        self._ledger.spend(self.id, self.unit, holders, [charge], limit=self._epsilon, delta=self._delta)
