"""What a run of a split method says about itself."""

from collections import Counter
from typing import Any

from tierfed.core.job import Job


def split_notice(job: Job) -> str:
    if job.unit:
        return (
            f"Each device sent its activations at {job.cut!r} and its labels with noise, drawn once. The layers up "
            "to there did not learn, since no noise would cover that."
        )
    where = "where each device cut the model" if job.cut == "auto" else f"at {job.cut!r}"
    labels = "gradients that can give its label away" if job.back_cut else "its label"
    return (
        f"The edge sees each row's activations {where}, and {labels}. Rows can often be rebuilt from those: "
        "tierfed audit shows how well."
    )


def split_facts(job: Job, taken: Counter[str | None]) -> dict[str, Any]:
    """The summary's `split`. `taken` counts the devices at each cut, and under None those with no cut."""
    return {
        "cut": job.cut,
        "back_cut": job.back_cut,
        "sends_labels": job.back_cut is None,
        "devices_by_cut": {cut: count for cut, count in taken.items() if cut is not None},
        "devices_uncut": taken[None],
    }
