"""How devices are grouped for a sum, and how one answers a question under differential privacy."""

from collections.abc import Callable

from tierfed.core.arrays import Floats, Ids
from tierfed.core.job import MOST_MASKED, Job
from tierfed.privacy.noise import noised
from tierfed.protocol.groups import Group, form_groups


def groups_for(job: Job, devices: Ids, edges: Ids, *, statistics: bool) -> list[Group]:
    if job.protection == "masked":
        usual = job.min_group if job.robust_over == "groups" else MOST_MASKED
        most = MOST_MASKED if statistics else job.group_size or usual
        return form_groups(devices, edges, min_group=job.min_group, max_group=most)
    return form_groups(
        devices, edges, min_group=1 if job.protection == "plain" else job.min_group, max_group=None
    )


def private_answer(job: Job, tally: Callable[[Ids], Floats], rows: Ids, deviation: float) -> Floats:
    """Under device privacy the tally is a mean, so that a whole device weighs what one row would."""
    return noised(tally(rows) / (max(len(rows), 1) if job.unit == "device" else 1), deviation)
