"""`tierfed.budget`: what a data set has spent of its privacy, and its owner's cap on that."""

from typing import Any, get_args

from tierfed.api.inspection import entries_of
from tierfed.core.data_options import ReadOptions
from tierfed.core.errors import InputError
from tierfed.core.job import validated
from tierfed.data.identity import identities
from tierfed.privacy.ledger import Ledger, Unit, default_path


def budget(
    data: Any, *, epsilon: float | None = None, delta: float = 1e-5, unit: Unit = "record", **options: Any
) -> dict[str, dict[str, float | None]]:
    """For each unit, the epsilon that all jobs on one data set have `spent`, and its `budget` if it has one.

    With `epsilon`, first set the budget for `unit`. From then on a job that would pass it is refused, and so
    is one without differential privacy.
    """
    if len(entries := entries_of(data)) != 1:
        raise InputError("A budget belongs to one data set. Give them one at a time.")
    (fingerprint,) = identities(entries, validated(ReadOptions, options))
    found = {}
    with Ledger(default_path()) as ledger:
        if epsilon is not None:
            ledger.set_budget(fingerprint, unit, epsilon, delta)
        for each in get_args(Unit):
            cap, at = ledger.budget(fingerprint, each) or (None, delta)
            found[each] = {"spent": ledger.lifetime(fingerprint, each, at), "budget": cap, "delta": at}
    return found
