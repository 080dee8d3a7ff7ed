"""Which options go together. The checks, the table in the manual and its tests all come from here."""

from tierfed.core.errors import InputError
from tierfed.core.job import SIMULATED, Job
from tierfed.core.refusal import Refusal
from tierfed.core.split_options import SPLIT_METHODS
from tierfed.core.split_refusals import SPLIT_REFUSALS


def _secure(job: Job) -> bool:
    return job.protection != "plain"


def _edge_rounds(job: Job) -> bool:
    return (job.edge_rounds or 1) > 1


def _robust(job: Job) -> bool:
    return job.robust != "none"


REFUSALS = (
    Refusal(
        "pooled or alone with masked or paillier aggregation",
        lambda job: not job.federated and _secure(job),
        "they add no updates, so there is no sum to hide",
        "Leave out aggregation, or use a federated method",
    ),
    Refusal(
        "pooled or alone with device privacy",
        lambda job: not job.federated and job.unit == "device",
        "a device's update is never mixed with another's",
        "Use privacy_unit record",
    ),
    Refusal(
        "alone with differential privacy",
        lambda job: job.method == "alone" and job.unit,
        "it is a yardstick in which a device shares no model",
        "Train on that one device's file with epsilon",
    ),
    Refusal(
        "fedbuff with differential privacy",
        lambda job: job.method == "fedbuff" and job.unit,
        "fast devices upload without limit, so noise cannot be calibrated beforehand",
        "Use fedavg with a deadline",
    ),
    Refusal(
        "paillier with edge_rounds above 1",
        lambda job: job.protection == "paillier" and _edge_rounds(job),
        "an edge cannot open the ciphertexts to make its own model",
        "Use masked aggregation, or edge_rounds 1",
    ),
    Refusal(
        "scaffold or fedbuff with edge_rounds above 1",
        lambda job: job.method in ("scaffold", "fedbuff") and _edge_rounds(job),
        "each upload must reach the cloud's state",
        "Use edge_rounds 1",
    ),
    Refusal(
        "scaffold with adam or momentum",
        lambda job: job.method == "scaffold" and (job.optimizer == "adam" or job.momentum),
        "its control variates assume plain gradient steps",
        "Use optimizer sgd without momentum",
    ),
    Refusal(
        "scaffold with device privacy",
        lambda job: job.method == "scaffold" and job.unit == "device",
        "its second vector does not shrink to zero for an absent device, so the clip would not bound it",
        "Use privacy_unit record, under which that vector is made from the noised update",
    ),
    Refusal(
        "min_group, group_size or key_bits where they protect nothing",
        lambda job: (
            (job.min_group != 3 and not _secure(job))
            or (job.group_size and job.protection != "masked")
            or (job.key_bits != 3072 and job.protection != "paillier")
        ),
        "the job would run with less protection than they suggest",
        "Set aggregation to masked (min_group, group_size) or paillier (min_group, key_bits)",
    ),
    Refusal(
        "as many colluders as min_group",
        lambda job: job.colluders >= job.min_group,
        "they could take all the noise out of a sum",
        "Raise min_group above colluders",
    ),
    Refusal(
        "pooled, alone or fedbuff over a network",
        lambda job: job.networked and (not job.federated or job.method == "fedbuff"),
        "they run only in one process",
        "Use the local engine",
    ),
    Refusal(
        "drop_rate, slow_share, liar_share, churn or the cohort executor over a network",
        lambda job: (
            job.networked and (job.executor == "cohort" or any(getattr(job, name) for name in SIMULATED))
        ),
        "they are for simulated devices",
        "Use the local engine",
    ),
    Refusal(
        "interval in one process",
        lambda job: job.interval and not job.networked,
        "simulated rounds wait for nothing",
        "Leave out interval, or submit the job to a federation",
    ),
    Refusal(
        "ray_address without the ray engine",
        lambda job: job.ray_address and job.engine != "ray",
        "no other engine joins a cluster",
        "Set engine to ray",
    ),
    Refusal(
        "alone or a split method on ray",
        lambda job: job.engine == "ray" and job.method in ("alone", *SPLIT_METHODS),
        "its workers train whole copies of one shared model",
        "Use the local engine",
    ),
    Refusal(
        "budget over a network",
        lambda job: job.networked and job.budget,
        "a job cannot set a device's budget",
        "Have the data's owner run: tierfed budget DATA --epsilon X",
    ),
    Refusal(
        "momentum with adam",
        lambda job: job.momentum and job.optimizer == "adam",
        "adam has its own",
        "Leave out momentum, or use optimizer sgd",
    ),
    Refusal(
        "fedbuff with a deadline or a quorum",
        lambda job: job.method == "fedbuff" and (job.deadline or job.quorum),
        "its rounds close when the buffer is full",
        "Set buffer_size instead",
    ),
    Refusal(
        "int8 with masked or paillier aggregation, unless for a split method's activations",
        lambda job: job.compress == "int8" and _secure(job) and job.method not in SPLIT_METHODS,
        "hidden sums need wide integers on one scale, so no bytes would be saved",
        "Leave out compress, or set aggregation to plain",
    ),
    Refusal(
        "a robust rule over masked devices",
        lambda job: _robust(job) and job.protection == "masked" and job.robust_over == "devices",
        "masks hide the single updates that the rule must compare",
        "Set robust_over to groups, to compare groups' sums; or use plain aggregation",
    ),
    Refusal(
        "robust_over groups without masks",
        lambda job: job.robust_over == "groups" and job.protection != "masked",
        "only masked devices are put in groups",
        "Use masked aggregation, or leave out robust_over",
    ),
    Refusal(
        "a robust rule with paillier, pooled or alone",
        lambda job: _robust(job) and (job.protection == "paillier" or not job.federated),
        "there is only one sum, and nothing to compare it with",
        "Use a federated method, plain or with masks and robust_over groups",
    ),
    Refusal(
        "a robust rule with edge_rounds above 1",
        lambda job: _robust(job) and _edge_rounds(job),
        "liars could outnumber the honest devices at one edge",
        "Use edge_rounds 1, so that the cloud compares them all",
    ),
    Refusal(
        "delta, privacy_unit, clip, colluders or budget without epsilon",
        lambda job: (
            not job.unit and (job.delta or job.privacy_unit or job.clip or job.colluders or job.budget)
        ),
        "on their own they give no privacy",
        "Give epsilon too",
    ),
    Refusal(
        "patience or keep best with differential privacy or alone",
        lambda job: (job.unit or job.method == "alone") and (job.patience or job.keep == "best"),
        "they need an exact score for one shared model in every round",
        "Set rounds instead",
    ),
    Refusal(
        "patience or keep best with validation 0",
        lambda job: job.validation == 0 and (job.patience or job.keep == "best"),
        "rounds are never chosen by test data",
        "Leave out validation, or set it above 0",
    ),
    Refusal(
        "personalize_epochs with differential privacy",
        lambda job: job.unit and job.personalize_epochs,
        "the run would hold models trained without noise",
        "Let each device train its own copy, with init_from",
    ),
    Refusal(
        "personalize_epochs with pooled or alone",
        lambda job: not job.federated and job.personalize_epochs,
        "there is no federated model to adapt",
        "Use a federated method",
    ),
    Refusal(
        "skew_correction with differential privacy",
        lambda job: job.unit and job.skew_correction,
        "one record would change the loss of every other",
        "Leave out skew_correction",
    ),
    Refusal(
        "the cohort executor with record privacy",
        lambda job: job.unit == "record" and job.executor == "cohort",
        "secret batches have no fixed size",
        "Leave out executor",
    ),
    Refusal(
        "task anomaly with personalize_epochs",
        lambda job: job.task == "anomaly" and job.personalize_epochs,
        "the agreed threshold fits only the shared model",
        "Let each site train its own run, with init_from",
    ),
    *SPLIT_REFUSALS,
)


def refusals(job: Job) -> list[Refusal]:
    return [refusal for refusal in REFUSALS if refusal.applies(job)]


def check(job: Job) -> None:
    """Refuse an unsound or unsupported job before any work. Nothing falls back to weaker protection."""
    if found := refusals(job):
        raise InputError("\n".join(f"Cannot use {r.what}: {r.why}. {r.way_out}." for r in found))
