"""Holds a job to its budget and to its data's: each release is paid for in the ledger before it is made."""

import hmac
import secrets
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import get_args

from tierfed.core.errors import InputError
from tierfed.core.job import Job
from tierfed.data.schema import Schema
from tierfed.privacy.accounting import Charge
from tierfed.privacy.budget import Budget
from tierfed.privacy.ledger import Ledger, Unit

Places = Mapping[str, Path | None]  # Data sets' fingerprints, each with its file or folder if it has one.


def lifetime_budgets(path: Path, held: Callable[[], Places]) -> dict[Unit, float]:
    """The smallest budget that any of some data sets has, for each unit. They are hashed only if need be."""
    found: dict[Unit, float] = {}
    if not path.exists():
        return found
    with Ledger(path) as ledger:
        places = held() if ledger.has_budgets() else {}
        for fingerprint in {account for own in places.items() for account in ledger.accounts(*own)}:
            for unit in get_args(Unit):
                if budget := ledger.budget(fingerprint, unit):
                    found[unit] = min(budget[0], found.get(unit, budget[0]))
    return found


def check_lifetime_budgets(job: Job, budgets: dict[Unit, float]) -> None:
    """Refuse a job that would get round a budget on its data."""
    if budgets and job.unit not in budgets:
        unit = next(iter(budgets))
        raise InputError(
            f"This data has a lifetime budget of epsilon {budgets[unit]:g} for each {unit}, which this job would "
            f"not be charged to. Give epsilon, with privacy_unit {unit}."
        )
    if job.unit and job.budget and job.budget > budgets.get(job.unit, job.budget):
        raise InputError(
            f"This data has a lifetime budget of epsilon {budgets[job.unit]:g}, and a job cannot raise it. Its "
            "owner can, with: tierfed budget DATA --epsilon X"
        )


def check_records(job: Job, schema: Schema) -> None:
    """For data whose owner has capped epsilon. A job that chose the overlap could multiply that cap at will."""
    if job.unit == "record" and (signal := schema.signal) and 0 < signal.stride < signal.length:
        raise InputError(
            "This data's owner has capped epsilon for each record, and these windows overlap, which would put a "
            f"reading in {-(-signal.length // signal.stride)} records. Make stride as long as the window, or use "
            "privacy_unit device."
        )


class Guard:
    def __init__(
        self,
        budget: Budget,
        holders: dict[int, str],
        path: Path | None,
        job_id: str | None,
        places: Places | None = None,
    ) -> None:
        """`holders` has the fingerprint of each device's data set. With no `path` the ledger is in memory."""
        self.budget, self._holders, self.id = budget, holders, job_id or secrets.token_hex(16)
        self._ledger = Ledger(path)
        self._places = [(own, place) for own, place in (places or {}).items() if place]
        self._earlier = {
            own: first for own, at in self._places for first in self._ledger.accounts(own, at)[1:]
        }

    def __enter__(self) -> "Guard":
        return self

    def __exit__(self, *_: object) -> None:
        self._ledger.close()

    @property
    def _datasets(self) -> set[str]:
        return {*self._holders.values(), *self._earlier.values()}

    @property
    def _terms(self) -> tuple[Unit, float, float]:
        job = self.budget.job
        assert job.unit and job.epsilon and job.delta
        return job.unit, job.epsilon, job.delta

    @property
    def spent(self) -> float:
        return self._ledger.spent(self.id, self._terms[2])

    @property
    def lifetime(self) -> float | None:
        unit, _, delta = self._terms
        return (
            max(self._ledger.lifetime(f, unit, delta) for f in self._datasets) if self._ledger.path else None
        )

    def check_affordable(self) -> None:
        """Refuse now, before anything is released, a new job that the data cannot afford."""
        unit, _, delta = self._terms
        if cap := self.budget.job.budget:
            for fingerprint in self._datasets:
                self._ledger.set_budget(fingerprint, unit, cap, delta)
            self._remember()
        self.adopt(self.budget)
        self._ledger.release(self.id)

    def _remember(self) -> None:
        for fingerprint, place in self._places:
            self._ledger.remember(fingerprint, place)

    def adopt(self, budget: Budget) -> None:
        """Reserve a whole plan."""
        self.budget = budget
        unit, epsilon, delta = self._terms
        self._ledger.approve(self.id, unit, self._datasets, budget.plan, epsilon, delta)

    def pay(self, *charges: Charge, devices: Iterable[int] | None = None) -> None:
        """Charge these devices, or all. Raises `BudgetSpent` if any cannot afford it."""
        unit, epsilon, delta = self._terms
        holders = [(self._holders[d], d) for d in (self._holders if devices is None else devices)]
        holders += [(self._earlier[own], device) for own, device in holders if own in self._earlier]
        self._ledger.spend(self.id, unit, holders, charges, limit=epsilon, delta=delta)

    def concealed(self, digests: list[str]) -> list[str]:
        """Hashes of the data that only this ledger's owner can check. A plain one would confirm a guessed row."""
        assert self._ledger.path
        key_file = self._ledger.path.with_name("digest.key")
        key_file.touch(mode=0o600)
        with key_file.open("ab+") as file:
            if not file.tell():
                file.write(secrets.token_bytes(32))
            file.seek(0)
            key = file.read(32)
        return [hmac.digest(key, (self.id + digest).encode(), "sha256").hex() for digest in digests]


class SoleGuard(Guard):
    """For a device that has the whole of a data set, which may be a file at `place` that changes."""

    def __init__(
        self, budget: Budget, device: int, fingerprint: str, place: Path | None, path: Path, job_id: str
    ) -> None:
        super().__init__(budget, {device: fingerprint}, path, job_id, {fingerprint: place})
        self._remember()

    def pay(self, *charges: Charge, devices: Iterable[int] | None = None) -> None:
        # The ledger takes a job's devices to hold different records, and so charges only the most that one paid.
        if any(self._ledger.payers(self.id, dataset) - self._holders.keys() for dataset in self._datasets):
            raise InputError(
                "Another device has used this data in this job, so each record would be released twice and "
                "epsilon would not hold. Give each data set to one device."
            )
        super().pay(*charges, devices=devices)
