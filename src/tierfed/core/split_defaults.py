"""The choices in which split methods differ from `defaults`, which then makes the rest."""

from tierfed.core.defaults import Census
from tierfed.core.job import Job
from tierfed.core.split_options import SPLIT_METHODS

_PRIVATE_ROUNDS, _PRIVATE_EPOCHS = 20, 40


def for_splitting(job: Job, census: Census) -> Job:
    if job.method not in SPLIT_METHODS:
        return job
    if job.method in ("split", "vertical"):
        # Each step builds on the last, as on pooled rows, so there is no averaging for the cloud to make up for.
        job = job.filled(server_momentum=0.0)
    return _for_noised_rows(job, census) if job.unit else job


def _for_noised_rows(job: Job, census: Census) -> Job:
    """Rows are noised once, so steps are free. But the noise can be learned by heart, and large batches damp it."""
    assert census.rows
    rows = census.rows / census.devices
    job = job.filled(
        rounds=_PRIVATE_ROUNDS, batch_size=int(min(max(rows // 32, 16), 256)), server_momentum=0.0
    )
    assert job.rounds
    job = job.filled(
        local_epochs=float(f"{min(_PRIVATE_EPOCHS / job.rounds / (job.edge_rounds or 1), 5):.2g}")
    )
    if job.lr or job.optimizer or job.momentum:
        return job.filled(lr=0.001 if job.optimizer == "adam" else 0.05)
    return job.filled(
        optimizer="adam",
        lr=0.01 if ":" in job.model else 0.03,
        schedule="cosine",
        weight_decay=0.0,
        momentum=0.0,
    )
