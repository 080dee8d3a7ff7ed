"""Which options go with the split methods. `combinations` checks these with the rest."""

from tierfed.core.job import Job
from tierfed.core.refusal import Refusal
from tierfed.core.split_options import SIMULATED_MEANS, SPLIT_METHODS


def _splits(job: Job) -> bool:
    return job.method in SPLIT_METHODS


def _any_set(job: Job, *names: str) -> bool:
    return any(getattr(job, name) is not None for name in names)


SPLIT_REFUSALS = (
    Refusal(
        "cut, in_flight, decorrelation, device_memory, link_speed or link_delay without a split method",
        lambda job: not _splits(job) and _any_set(job, "cut", "in_flight", "decorrelation", *SIMULATED_MEANS),
        "a model is split only when the method says so, since its edge then sees activations",
        "Set method to split, splitfed, u-split or vertical",
    ),
    Refusal(
        "back_cut without u-split or vertical",
        lambda job: job.back_cut is not None and job.method not in ("u-split", "vertical"),
        "no other method returns layers to the device",
        "Use u-split",
    ),
    Refusal(
        "id_column without vertical",
        lambda job: job.id_column is not None and job.method != "vertical",
        "no other method joins files by their rows",
        "Set method to vertical, or name the column in ignore",
    ),
    Refusal(
        "split or vertical with masked or paillier aggregation",
        lambda job: job.method in ("split", "vertical") and job.aggregation in ("masked", "paillier"),
        "devices hand their layers on, or keep them, so there is no sum to hide",
        "Use splitfed, or leave out aggregation",
    ),
    Refusal(
        "splitfed or u-split with paillier",
        lambda job: job.method in ("splitfed", "u-split") and job.aggregation == "paillier",
        "an edge must join its own layers to an opened sum",
        "Use masked aggregation",
    ),
    Refusal(
        "a split method with a robust rule or liar_share",
        lambda job: _splits(job) and (job.robust != "none" or job.liar_share),
        "a device steers the edge's layers through its activations, which no rule compares",
        "Use fedavg",
    ),
    Refusal(
        "a split method with personalize_epochs or the cohort executor",
        lambda job: _splits(job) and (job.personalize_epochs or job.executor == "cohort"),
        "both train the whole model on the device",
        "Leave those out, or use fedavg",
    ),
    Refusal(
        "task anomaly with a split method",
        lambda job: _splits(job) and job.task == "anomaly",
        "the edge's layers would have to rebuild the rows that the cut should hide",
        "Use fedavg",
    ),
    Refusal(
        "a split method with device privacy",
        lambda job: _splits(job) and job.unit == "device",
        "an edge sees each row's activations, and only noise for each record covers those",
        "Use privacy_unit record",
    ),
    Refusal(
        "u-split or vertical with differential privacy",
        lambda job: job.method in ("u-split", "vertical") and job.unit,
        "gradients give labels away, and alignment gives ids away, without noise",
        "Use split or splitfed, which add noise to labels too",
    ),
    Refusal(
        "cut auto or decorrelation with differential privacy",
        lambda job: job.unit and (job.cut == "auto" or job.decorrelation),
        "the device's layers must not learn, or each activation would depend on every record",
        "Name one cut or leave it out, and leave out decorrelation",
    ),
    Refusal(
        "vertical with edges, devices, a partition, a cohort, cut auto or simulated faults",
        lambda job: (
            job.method == "vertical"
            and (
                job.edges > 1
                or job.partition != "iid"
                or job.cut == "auto"
                or _any_set(job, "devices", "devices_per_round", "deadline", *SIMULATED_MEANS)
                or any((job.quorum, job.drop_rate, job.slow_share, job.churn))
            )
        ),
        "each file is one party, and every step needs them all at one edge",
        "Leave those out",
    ),
    Refusal(
        "vertical with back_cut over a network",
        lambda job: job.method == "vertical" and job.back_cut is not None and job.networked,
        "the edge would have to answer the parties in different ways",
        "Leave out back_cut, or use the local engine",
    ),
    Refusal(
        "device_memory, link_speed or link_delay over a network",
        lambda job: job.networked and _any_set(job, *SIMULATED_MEANS),
        "they are for simulated devices, and a real one measures its own",
        "Use the local engine",
    ),
)
