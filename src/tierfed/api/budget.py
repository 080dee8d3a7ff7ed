"""`tierfed.budget`: what a data set has spent of its privacy, and its owner's cap on that."""

from typing import Any, get_args

from tierfed.api.asking import entries_of
from tierfed.core.data_options import ReadOptions
from tierfed.core.errors import InputError
from tierfed.core.job import validated
from tierfed.data.identity import identities
from tierfed.data.sources import path_of
from tierfed.privacy.ledger import Ledger, Unit, default_path


def budget(
    data: Any, *, epsilon: float | None = None, delta: float = 1e-5, unit: Unit = "record", **options: Any
) -> dict[str, dict[str, float | None]]:
    """For each unit, the epsilon that all jobs on one data set have `spent`, and its `budget` if it has one.

    With `epsilon`, first set the budget for `unit`. From then on a job that would pass it is refused, and so
    is one without differential privacy. A file keeps its budget when its rows change.
    """
    if len(entries := entries_of(data)) != 1:
        raise InputError("A budget belongs to one data set. Give them one at a time.")
    (fingerprint,) = identities(entries, validated(ReadOptions, options))
    found, place = {}, path_of(entries[0])
    with Ledger(default_path()) as ledger:
        accounts = ledger.accounts(fingerprint, place)
        if epsilon is not None:
            for account in accounts:
                ledger.set_budget(account, unit, epsilon, delta)
            if place:
                ledger.remember(fingerprint, place)
        for each in get_args(Unit):
            caps = filter(None, (ledger.budget(account, each) for account in accounts))
            cap, at = min(caps, default=None) or (None, delta)
            spent = max(ledger.lifetime(account, each, at) for account in accounts)
            found[each] = {"spent": spent, "budget": cap, "delta": at}
    return found
