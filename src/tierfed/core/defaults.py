"""Chooses the options that a user left out, from a few totals about the data."""

import math
from dataclasses import dataclass

from tierfed.core.job import Job

FEW_ROWS = 1_500


@dataclass(frozen=True)
class Census:
    """What the cloud knows of the data. Under differential privacy `rows` is noisy, or for devices unknown."""

    kind: str
    input_shape: tuple[int, ...]
    classes: list[float]  # Training rows of each class; empty for a regression.
    rows: float | None
    devices: int


def before_reading(job: Job) -> Job:
    job = job.filled(keep="best") if job.patience else job
    job = job.filled(validation=0.1) if job.keep == "best" or job.patience else job
    return job.filled(privacy_unit="record", delta=1e-5) if job.epsilon else job


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def _power_of_two(value: float, low: int, high: int) -> int:
    return int(2 ** round(math.log2(_clamp(value, low, high))))


def _model(job: Job, census: Census) -> str:
    if job.model != "auto":
        return job.model
    shape = census.input_shape
    if len(shape) == 3 or (len(shape) == 2 and min(shape) >= 16):
        return "cnn"
    return "cnn1d" if len(shape) == 2 else "mlp"


def settle(job: Job, census: Census, *, own_loss: bool = False) -> Job:
    """The job with every choice made. Settling a settled job changes nothing."""
    job = job.model_copy(update={"model": _model(job, census)})
    if job.lr or job.optimizer:  # The user is in charge of the optimiser, and gets nothing unasked.
        job = job.filled(optimizer="sgd", momentum=0.0, weight_decay=0.0, schedule="constant")
        job = job if job.method in ("fedadam", "fedyogi") else job.filled(server_momentum=0.0)
    if job.momentum or job.method == "scaffold":
        job = job.filled(optimizer="sgd")
    if job.method == "fedbuff":
        training = min(job.devices_per_round or census.devices, census.devices)
        job = job.filled(
            buffer_size=min(max(training // 2, job.min_group if job.protection != "plain" else 1), training)
        )

    if job.unit == "record":
        job = _for_private_records(job, census)
    elif job.unit == "device":
        job = _for_private_devices(job, census)
    elif census.kind == "tensor" and ":" in job.model:
        job = job.filled(rounds=20, local_epochs=1.0, batch_size=32)
    else:
        job = _for_images(job, census) if len(census.input_shape) == 3 else _for_tables(job, census)

    job = job.filled(optimizer="adam", momentum=0.0, weight_decay=0.0, schedule="cosine", edge_rounds=1)
    job = job.filled(keep="last", validation=0.0)
    skewed = (
        len(census.classes) > 2 and census.kind != "tensor" and job.federated and not (own_loss or job.unit)
    )
    return job.filled(lr=0.001 if job.optimizer == "adam" else 0.05, skew_correction=skewed)


def _adam_rate(job: Job, rate: float) -> Job:
    """Built-in models take a larger step than an unknown one, which may be deep or pretrained."""
    if job.optimizer == "sgd":
        return job.filled(lr=0.1 if job.schedule != "constant" else 0.05)
    return job if ":" in job.model else job.filled(lr=rate)


def _for_tables(job: Job, census: Census) -> Job:
    assert census.rows
    rows = census.rows
    job = job.filled(batch_size=_power_of_two(rows / census.devices / 40, 16, 1024), rounds=50)
    assert job.rounds
    epochs = _clamp(5e6 / rows, 2, 150)
    job = job.filled(local_epochs=round(_clamp(epochs / job.rounds / (job.edge_rounds or 1), 0.02, 5), 2))
    return _adam_rate(job, 0.01)


def _for_images(job: Job, census: Census) -> Job:
    job = job.filled(batch_size=32, rounds=20, local_epochs=1.0)
    return _adam_rate(job, 0.003)


def _for_private_records(job: Job, census: Census) -> Job:
    assert census.rows
    rows = census.rows / census.devices
    job = job.filled(batch_size=max(round(rows / 16), 1), rounds=160, clip=1.0, optimizer="sgd")
    assert job.batch_size
    return job.filled(
        local_epochs=min(job.batch_size / rows, 1.0), lr=0.4, server_momentum=0.9, schedule="constant"
    )


def _for_private_devices(job: Job, census: Census) -> Job:
    return job.filled(batch_size=32, rounds=20, local_epochs=1.0, clip=0.5, optimizer="sgd", lr=0.1)
