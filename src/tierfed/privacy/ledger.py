"""What each data set has spent of its privacy, across jobs and restarts.

An account is a data set's fingerprint and a unit of privacy. Within a job a unit lives on one device, so
the job costs the account, for each kind of charge, the most that any one device paid. Jobs compose.

`approve` checks a job's whole plan and holds that much of the budget, so that spending within the plan
needs no accountant and no other job can take it. A hold lapses with the process that made it; what was
spent stays for good.
"""

import json
import math
import os
import secrets
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal, Self, TypeAlias, get_args

import platformdirs
from filelock import FileLock, Timeout

from tierfed.core.errors import InputError, TierfedError
from tierfed.privacy import accounting
from tierfed.privacy.accounting import Charge, check_budget, merged
from tierfed.privacy.ledger_file import LedgerFile

Unit: TypeAlias = Literal["record", "device"]
_Counts: TypeAlias = Counter[tuple[float, float]]  # Releases by (noise, rate).


class BudgetSpent(TierfedError):
    """A release would pass a job's epsilon or a data set's lifetime budget. Nothing was recorded."""


def default_path() -> Path:
    home = os.environ.get("TIERFED_HOME") or platformdirs.user_data_dir("tierfed", appauthor=False)
    return Path(home).expanduser() / "ledger.sqlite"


class Ledger(LedgerFile):
    """A ledger in the file at `path`, or in memory. Threads may share one; each process opens its own.

    >>> with Ledger(None) as ledger:
    ...     ledger.approve("job", "record", ["data"], [Charge(20.0, count=10)], limit=1.0, delta=1e-5)
    ...     ledger.spend("job", "record", [("data", 0)], [Charge(20.0)], limit=1.0, delta=1e-5)
    ...     round(ledger.spent("job", 1e-5), 2)
    0.16
    """

    def __init__(self, path: Path | None) -> None:
        super().__init__(path)
        self._owner = secrets.token_hex(8)
        self._alive: FileLock | None = None

    def approve(
        self,
        job: str,
        unit: Unit,
        fingerprints: Iterable[str],
        planned_charges: Iterable[Charge],
        limit: float,
        delta: float,
    ) -> None:
        """Check and hold all that any one device will spend in `job`, or raise InputError.

        To resume a job, approve its whole plan again: what it has spent counts as part of the plan.
        """
        _check(unit, limit, delta)
        datasets = set(fingerprints)
        plan = json.dumps([[charge.noise, charge.rate, charge.count] for charge in merged(planned_charges)])
        with self._transaction():
            self._drop_lapsed_holds()
            if self.path and not self._alive:
                self._alive = self._sign_of_life(self._owner)
                self._alive.acquire()
            self._db.executemany(
                "REPLACE INTO holds VALUES (?, ?, ?, ?, ?, ?, ?)",
                [(job, unit, dataset, self._owner, plan, limit, delta) for dataset in datasets],
            )
            for dataset in datasets:
                if reason := self._refusal(job, unit, dataset, limit, delta):
                    raise InputError(reason)

    def spend(
        self,
        job: str,
        unit: Unit,
        holders: Sequence[tuple[str, int]],
        charges: Iterable[Charge],
        *,
        limit: float,
        delta: float,
    ) -> None:
        """Record `charges` for every (fingerprint, device), or for none and raise BudgetSpent.

        The entries are on disk when this returns. Release nothing before then.
        """
        _check(unit, limit, delta)
        charges = merged(charges)
        with self._transaction():
            held = self._db.execute(
                "SELECT dataset, plan FROM holds "
                "WHERE job = ? AND unit = ? AND owner = ? AND epsilon <= ? AND delta <= ?",
                (job, unit, self._owner, limit, delta),
            )
            plans = {dataset: _parsed(plan) for dataset, plan in held}
            self._db.execute("SAVEPOINT planned")
            if all(self._record(job, unit, holders, charge, plans) for charge in charges):
                return
            self._db.execute("ROLLBACK TO planned")
            for charge in charges:
                self._record(job, unit, holders, charge, None)
            self._drop_lapsed_holds()
            for dataset in {dataset for dataset, _ in holders}:
                # If the rest of the plan no longer fits, the job goes on unapproved, one check at a time.
                if self._refusal(job, unit, dataset, limit, delta):
                    self._db.execute(
                        "DELETE FROM holds WHERE job = ? AND unit = ? AND dataset = ?", (job, unit, dataset)
                    )
                    if reason := self._refusal(job, unit, dataset, limit, delta):
                        raise BudgetSpent(reason)

    def release(self, job: str) -> None:
        """Give back what `job` was approved for but has not spent. Closing the ledger does this too."""
        with self._transaction():
            self._db.execute("DELETE FROM holds WHERE job = ? AND owner = ?", (job, self._owner))

    def spent(self, job: str, delta: float) -> float:
        """The epsilon of the device that has paid most in `job`."""
        with self._transaction():
            devices = self._devices("job = ?", job)
        return _worst(devices, delta)

    def payers(self, job: str, fingerprint: str) -> set[int]:
        """The devices that have charged `job` to a data set."""
        query = "SELECT device FROM spent WHERE job = ? AND dataset = ?"
        with self._transaction():
            return {device for (device,) in self._db.execute(query, (job, fingerprint))}

    def remember(self, fingerprint: str, place: Path) -> None:
        """Unless the file at `place` has an account already, make this one pay for all that it will hold."""
        with self._transaction():
            self._db.execute("INSERT OR IGNORE INTO places VALUES (?, ?)", (_key(place), fingerprint))

    def accounts(self, fingerprint: str, place: Path | None) -> list[str]:
        """A data set, and any other that was remembered at its `place`: a file that grows keeps its old rows."""
        query = "SELECT dataset FROM places WHERE path = ? AND dataset != ?"
        with self._transaction():
            return [fingerprint, *(first for (first,) in self._db.execute(query, (_key(place), fingerprint)))]

    def lifetime(self, fingerprint: str, unit: Unit, delta: float) -> float:
        """The epsilon that all jobs together have cost a data set."""
        _check(unit, 1.0, delta)
        with self._transaction():
            jobs = self._jobs(fingerprint, unit, with_holds=False)
        return _epsilon(jobs.values(), delta)

    def budget(self, fingerprint: str, unit: Unit) -> tuple[float, float] | None:
        """A data set's lifetime (epsilon, delta), if it has one."""
        with self._transaction():
            return self._budget(fingerprint, unit)

    def has_budgets(self) -> bool:
        with self._transaction():
            return any(self._db.execute("SELECT 1 FROM budgets"))

    def set_budget(self, fingerprint: str, unit: Unit, epsilon: float, delta: float) -> None:
        """Cap what all jobs, past, running and future, may cost a data set."""
        _check(unit, epsilon, delta)
        with self._transaction():
            self._db.execute("REPLACE INTO budgets VALUES (?, ?, ?, ?)", (fingerprint, unit, epsilon, delta))
            self._drop_lapsed_holds()
            if self._overdraft(fingerprint, unit):
                self._db.execute("DELETE FROM holds WHERE dataset = ? AND unit = ?", (fingerprint, unit))

    def close(self) -> None:
        with self._mutex:
            self._db.close()
            if self._alive:
                self._alive.release()
                Path(self._alive.lock_file).unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _record(
        self,
        job: str,
        unit: Unit,
        holders: Sequence[tuple[str, int]],
        charge: Charge,
        plans: dict[str, _Counts] | None,
    ) -> bool:
        """Add `charge` for each holder. False, with some perhaps added, if one would leave its plan."""
        kind, rows = (charge.noise, charge.rate), []
        for dataset, device in holders:
            allowed = math.inf if plans is None else plans[dataset][kind] if dataset in plans else 0
            if charge.count > allowed:
                return False
            rows.append((dataset, unit, job, *kind, int(device), charge.count, allowed))
        added = self._db.executemany(
            "INSERT INTO spent VALUES (?, ?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (dataset, unit, job, noise, rate, device) "
            "DO UPDATE SET count = count + excluded.count WHERE count + excluded.count <= ?",
            rows,
        )
        return not rows or added.rowcount == len(rows)

    def _refusal(self, job: str, unit: Unit, dataset: str, limit: float, delta: float) -> str | None:
        """Why what `job` has spent and holds is too much, if it is."""
        account = "dataset = ? AND unit = ? AND job = ?"
        planned: _Counts = Counter()
        for (plan,) in self._db.execute(f"SELECT plan FROM holds WHERE {account}", (dataset, unit, job)):
            planned |= _parsed(plan)
        devices = self._devices(account, dataset, unit, job)
        cost = _worst([planned, *(device | planned for device in devices)], delta)
        if cost > limit:
            return (
                f"This job would reach epsilon {cost:.4g} at delta {delta:g}, past its limit of {limit:g}. "
                "To train further, start a new job, or one with more noise or fewer rounds."
            )
        return self._overdraft(dataset, unit)

    def _overdraft(self, dataset: str, unit: Unit) -> str | None:
        """Why what all jobs have spent and hold passes the lifetime budget, if it does."""
        if not (budget := self._budget(dataset, unit)):
            return None
        limit, delta = budget
        cost = _epsilon(self._jobs(dataset, unit, with_holds=True).values(), delta)
        if cost <= limit:
            return None
        return (
            f"Data set {dataset[:12]} has a lifetime budget of epsilon {limit:g} for each {unit} at delta "
            f"{delta:g}. With earlier and running jobs, this one would take it to {cost:.4g}. "
            "Ask for a smaller epsilon, or have the data's owner raise the budget."
        )

    def _budget(self, dataset: str, unit: Unit) -> tuple[float, float] | None:
        query = "SELECT epsilon, delta FROM budgets WHERE dataset = ? AND unit = ?"
        return next(self._db.execute(query, (dataset, unit)), None)

    def _devices(self, condition: str, *values: str) -> list[_Counts]:
        devices: defaultdict[tuple[object, ...], _Counts] = defaultdict(Counter)
        query = f"SELECT dataset, unit, device, noise, rate, count FROM spent WHERE {condition}"
        for *device, noise, rate, count in self._db.execute(query, values):
            devices[tuple(device)][noise, rate] = count
        return list(devices.values())

    def _jobs(self, dataset: str, unit: Unit, *, with_holds: bool) -> dict[str, _Counts]:
        jobs: defaultdict[str, _Counts] = defaultdict(Counter)
        account = "WHERE dataset = ? AND unit = ?"
        query = f"SELECT job, noise, rate, MAX(count) FROM spent {account} GROUP BY job, noise, rate"
        for job, noise, rate, count in self._db.execute(query, (dataset, unit)):
            jobs[job][noise, rate] = count
        if with_holds:
            for job, plan in self._db.execute(f"SELECT job, plan FROM holds {account}", (dataset, unit)):
                jobs[job] |= _parsed(plan)
        return jobs

    def _sign_of_life(self, owner: str) -> FileLock:
        """A lock that the operating system releases when its holder dies."""
        return FileLock(f"{self.path}-{owner}.lock", blocking=False, thread_local=False, mode=0o600)

    def _drop_lapsed_holds(self) -> None:
        others = self._db.execute("SELECT DISTINCT owner FROM holds WHERE owner != ?", (self._owner,))
        for (owner,) in others.fetchall():
            lock = self._sign_of_life(owner)
            with suppress(Timeout):
                with lock:
                    self._db.execute("DELETE FROM holds WHERE owner = ?", (owner,))
                Path(lock.lock_file).unlink(missing_ok=True)


def _key(place: Path | None) -> bytes | None:
    """A link keeps its account when it is pointed at a newer file."""
    return None if place is None else os.fsencode(place.parent.resolve() / place.name)


def _check(unit: str, epsilon: float, delta: float) -> None:
    if unit not in get_args(Unit):
        raise InputError(f"The unit of privacy must be 'record' or 'device', not {unit!r}.")
    check_budget(epsilon, delta)


@lru_cache(maxsize=256)
def _parsed(plan: str) -> _Counts:
    return Counter({(noise, rate): count for noise, rate, count in json.loads(plan)})


def _epsilon(parts: Iterable[_Counts], delta: float) -> float:
    return accounting.epsilon((Charge(*kind, n) for part in parts for kind, n in part.items()), delta)


def _worst(devices: list[_Counts], delta: float) -> float:
    """The largest epsilon. A device that paid no more of any kind than another needs no accountant."""
    front: list[_Counts] = []
    for device in sorted(devices, key=Counter.total, reverse=True):
        if not any(device <= other for other in front):
            front.append(device)
    return max((_epsilon([device], delta) for device in front), default=0.0)
