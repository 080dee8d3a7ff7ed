"""Whether a device's data can afford a job, and the guard that then pays for it."""

from collections.abc import Iterator
from contextlib import contextmanager

from tierfed.core.errors import InputError
from tierfed.core.policy import Policy
from tierfed.deploy.device.holdings import DealtShard, Holdings
from tierfed.privacy.guard import Guard, SoleGuard, check_lifetime_budgets, check_records, lifetime_budgets
from tierfed.privacy.ledger import BudgetSpent, default_path
from tierfed.protocol.field.briefing import Briefing


@contextmanager
def guarded(briefing: Briefing, device: int, holdings: Holdings, policy: Policy) -> Iterator[Guard | None]:
    """Gives None for a job without differential privacy."""
    job, path, id = briefing.offered, default_path(), briefing.offer.id
    budgets = lifetime_budgets(path, lambda: {holdings.identity(): holdings.place})
    check_lifetime_budgets(job, budgets)
    if budgets or policy.max_epsilon:
        check_records(job, briefing.empty.schema)
    if (budget := briefing.budget) is None:
        yield None
        return
    fingerprint, place = holdings.identity(), holdings.place
    with (
        Guard(budget, {device: fingerprint}, path, id, {fingerprint: place})
        if isinstance(holdings, DealtShard)
        else SoleGuard(budget, device, fingerprint, place, path, id)
    ) as guard:
        if not guard.spent:
            try:
                guard.check_affordable()
            except InputError as error:
                raise BudgetSpent(str(error)) from error
        yield guard
