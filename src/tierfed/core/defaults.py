"""Chooses the options that a user left out, from a few totals about the data."""

import math
from dataclasses import dataclass

from tierfed.core.combinations import refusals
from tierfed.core.job import Job

_VALIDATION = 0.1
_VALIDATED_ROWS = (100, 100_000)  # Fewer leave too few to judge by. More get too few epochs to overfit.
_TABLE_ROUNDS = 100
_ANOMALY_ROUNDS = _SIGNAL_ROUNDS = 50
_IMAGE_ROUNDS, _IMAGE_TURNS = 20, 30
_PRIVATE_STEPS, _PRIVATE_RATE = 160, 1 / 16
# How much privacy noise a weight may gather over a whole run. A table's model has few weights, so it bears more.
_BEARABLE = {"images": 0.07, "rows": 0.3}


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
    if job.keep == "best" or job.patience or (job.keep == "auto" and _can_validate(job)):
        job = job.filled(validation=_VALIDATION)
    return job.filled(privacy_unit="record", delta=1e-5) if job.epsilon else job


def settle(job: Job, census: Census, *, own_loss: bool = False) -> Job:
    """The job with every choice made. Settling a settled job changes nothing."""
    job = job.model_copy(update={"model": _model(job, census)})
    if job.task == "anomaly" and not job.unit and (rows := census.rows or 0) <= _VALIDATED_ROWS[1]:
        # The threshold needs rows that were not trained on, whoever is in charge of the optimiser.
        job = job.filled(keep="last") if job.lr or job.optimizer else job
        job = job.filled(validation=_VALIDATION if rows > 5000 else 2 * _VALIDATION if rows >= 10 else 0.0)
    if job.lr or job.optimizer:  # The user is in charge of the optimiser, and gets nothing unasked.
        job = job.filled(optimizer="sgd", momentum=0.0, weight_decay=0.0, schedule="constant")
        job = job.filled(edge_rounds=1, validation=0.0)
        job = job if _adaptive(job) else job.filled(server_momentum=0.0)
    if job.method == "scaffold":
        job = job.filled(optimizer="sgd", momentum=0.0)
    if job.momentum:
        job = job.filled(optimizer="sgd")
    if job.method == "fedbuff":
        training, fewest = _cohort(job, census), 1 if job.protection == "plain" else job.min_group
        job = job.filled(buffer_size=min(max(training // 2, fewest), training))

    if job.unit == "record":
        job = _for_private_records(job, census)
    elif job.unit == "device":
        job = _for_private_devices(job, census)
    elif job.task == "anomaly":
        job = _for_anomalies(job, census)
    elif census.kind == "signal":
        job = _for_signals(job, census)
    elif census.kind == "tensor" and ":" in job.model:
        job = job.filled(rounds=20, local_epochs=1.0, batch_size=32)
    else:
        job = _for_images(job, census) if _images(job, census) else _for_rows(job, census)

    job = job.filled(optimizer="adam", momentum=0.0, weight_decay=0.0, schedule="cosine", edge_rounds=1)
    job = job if _adaptive(job) else job.filled(server_momentum=0.0)
    job = job.filled(validation=0.0, keep="auto" if job.validation and _can_validate(job) else "last")
    # The correction pays where rounds are costly and few. A table gets enough of them to do better without.
    many_classes = len(census.classes) > 2 and _images(job, census) and census.kind != "tensor"
    skewed = many_classes and job.federated and not (own_loss or job.unit)
    return job.filled(lr=0.001 if job.optimizer == "adam" else 0.05, skew_correction=skewed)


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def _short(value: float) -> float:
    """Two digits, so that the job file is easy to read."""
    return float(f"{value:.2g}")


def _batch(rows: float, most: int) -> int:
    """A power of two that gives a device with `rows` about 40 steps an epoch."""
    return 1 << round(math.log2(_clamp(rows / 40, 16, most)))


def _can_validate(job: Job) -> bool:
    return not job.unit and job.method != "alone"


def _adaptive(job: Job) -> bool:
    return job.method in ("fedadam", "fedyogi")


def _cohort(job: Job, census: Census) -> int:
    return min(job.devices_per_round or census.devices, census.devices)


def _images(job: Job, census: Census) -> bool:
    return job.model == "cnn" or (":" in job.model and len(census.input_shape) == 3)


def _model(job: Job, census: Census) -> str:
    if job.model != "auto":
        return job.model
    shape = census.input_shape
    if census.kind == "signal":
        return "cnn1d"
    if len(shape) == 3 or (len(shape) == 2 and min(shape) >= 16):
        return "cnn"
    if len(shape) == 2:
        return "cnn1d"
    # Hiding a whole device takes so much noise that hidden layers learn less than they lose.
    return "linear" if job.unit == "device" else "mlp"


def _spread_out(job: Job, census: Census, rounds: int, epochs: float) -> Job:
    """Share `epochs` among the turns. A round of fedbuff holds only some devices' updates, and damps them."""
    assert census.rows
    stretch = 1.5 * _cohort(job, census) / (job.buffer_size or 1) if job.method == "fedbuff" else 1
    job = job.filled(rounds=round(rounds * min(stretch, 10)))
    assert job.rounds
    turns = job.rounds * (job.edge_rounds or 1) / min(stretch, 10)
    return job.filled(local_epochs=_short(_clamp(epochs / turns, 0.02, 5)))


def _for_rows(job: Job, census: Census) -> Job:
    assert census.rows
    rows, width = census.rows, math.prod(census.input_shape)
    batch = _batch(rows / census.devices, 512)
    # The rows that one core gets through in ten seconds or so.
    affordable = 4e7 / (width + 100) if job.model == "cnn1d" else 5e8 / (width + 100)
    useful = _clamp(rows / 12, 70, 200)  # Epochs. A small table is soon learned by heart.
    job = _spread_out(job, census, _TABLE_ROUNDS, _clamp(affordable / rows, 3, useful))
    job = job.filled(batch_size=batch)
    if _can_validate(job) and job.keep != "last" and _VALIDATED_ROWS[0] <= rows <= _VALIDATED_ROWS[1]:
        job = job.filled(validation=_VALIDATION)
    if ":" in job.model:
        return job

    if _adaptive(job) and not job.optimizer:
        job = job.filled(server_lr=0.03)
    # Adam rescales each device's gradient in its own way, so where sites differ their mean heads for the wrong
    # model. But only Adam is safe on numbers of unknown scale.
    job = job.filled(optimizer="adam" if census.kind == "tensor" else "sgd")
    if job.optimizer == "adam":
        return job.filled(lr=0.003 if job.model == "cnn1d" else 0.01)
    seen = rows / census.devices if job.method == "alone" else rows
    # The more devices share the rows, the fewer steps each takes, and the more the cloud must carry them on.
    job = _with_server_momentum(job, max(1 - 5 / _cohort(job, census), 0.5))
    job = job.filled(momentum=0.9, weight_decay=_short(min(0.5 / seen, 0.005)))
    # The largest stable step shrinks with the width of the last layer's input, which only mlp keeps fixed.
    rate = {"linear": min(0.5 / width, 0.03), "cnn1d": min(0.5 / width, 0.02)}.get(job.model, 0.1)
    return job.filled(lr=_short(rate * _step_factor(job, census)))


def _for_anomalies(job: Job, census: Census) -> Job:
    assert census.rows
    rows, width = census.rows, math.prod(census.input_shape)
    job = _spread_out(job, census, _ANOMALY_ROUNDS, _clamp(1e8 / (width + 100) / rows, 3, 100))
    job = job.filled(batch_size=_batch(rows / census.devices, 512))
    # The size of the gradient falls with the width of a row and with the error, which only Adam makes up for.
    return job.filled(lr=0.05 if job.optimizer == "sgd" else 0.001 if ":" in job.model else 0.003)


def _for_signals(job: Job, census: Census) -> Job:
    assert census.rows
    rows, width = census.rows, math.prod(census.input_shape)
    job = _spread_out(job, census, _SIGNAL_ROUNDS, _clamp(1.2e8 / (width + 100) / rows, 3, 50))
    job = job.filled(batch_size=_batch(rows / census.devices, 256))
    if ":" in job.model:
        return job
    job = job.filled(optimizer="sgd")
    if job.optimizer == "adam":
        return job.filled(lr=0.003)
    job = _with_server_momentum(job, 0.5).filled(momentum=0.9, weight_decay=0.001)
    rate = min(0.5 / width, 0.03) if job.model == "linear" else 0.02
    return job.filled(lr=_short(rate * _step_factor(job, census)))


def _with_server_momentum(job: Job, wanted: float) -> Job:
    """As much of `wanted` as has time to die down. Stale updates would make it overshoot."""
    assert job.rounds
    if _adaptive(job) or job.method in ("fedbuff", "alone") or ":" in job.method:
        return job
    return job.filled(server_momentum=_short(_clamp(min(wanted, 1 - 10 / job.rounds), 0, 0.9)))


def _step_factor(job: Job, census: Census) -> float:
    """Without momentum a step can be longer, except on squared error, whose gradient has no bound."""
    if job.momentum or job.schedule == "constant":
        return 1 if census.classes else 0.5
    return 4 if census.classes else 0.5


def _for_images(job: Job, census: Census) -> Job:
    assert census.rows
    if job.rounds and job.edges > 1 and not job.local_epochs and ":" not in job.method and job.federated:
        # Devices with different classes drift apart, so with few rounds their edges average them more often.
        often = job.filled(edge_rounds=min(math.ceil(_IMAGE_TURNS / job.rounds), 5))
        job = job if refusals(often) else often
    job = job.filled(batch_size=32)
    epochs = _clamp(540_000 / census.rows, 2, 20)
    job = _spread_out(job, census, _IMAGE_ROUNDS, min(epochs, 2 * (job.rounds or _IMAGE_ROUNDS)))
    if ":" in job.model:  # It may be deep or pretrained, so it takes the smaller step.
        return job
    return job.filled(lr=0.05 if job.optimizer == "sgd" else 0.003)


def _reach(job: Job, census: Census, signal: float) -> float:
    """How far training may move the model, as steps * rate * clip, before the weights hold too much noise.

    That noise grows in proportion to the distance, however it is cut into steps. `signal` is the clipped parts
    in a sum, over the root of the number of devices that each add noise to it.
    """
    assert job.epsilon and job.delta
    tail = math.log(1 / job.delta)
    # Roughly the noise of one release of the whole budget (Bun and Steinke 2016). The accountant sets the real one.
    noise = 1 / math.sqrt(2) / (math.sqrt(tail + job.epsilon) - math.sqrt(tail))
    return _BEARABLE["images" if _images(job, census) else "rows"] * signal / noise


def _for_private_records(job: Job, census: Census) -> Job:
    assert census.rows
    rows = census.rows / census.devices
    job = job.filled(batch_size=max(round(rows * _PRIVATE_RATE), 1), rounds=_PRIVATE_STEPS)
    # A tight clip silences a rare class, whose rows have the large gradients. A large model cannot afford a loose one.
    job = job.filled(clip=0.5) if job.task == "anomaly" else job
    job = job.filled(clip=1.0 if _images(job, census) or ":" in job.model else 4.0)
    assert job.batch_size and job.rounds
    rate, turns = min(job.batch_size / rows, 1.0), job.rounds * (job.edge_rounds or 1)
    job = job.filled(optimizer="sgd", local_epochs=rate * max(round(_PRIVATE_STEPS / turns), 1))
    if job.optimizer == "adam":
        return job
    job = _with_server_momentum(job.filled(schedule="constant"), 0.9)
    assert job.local_epochs and job.clip
    steps = turns * max(round(job.local_epochs / rate), 1)
    reach = _reach(job, census, census.rows / math.sqrt(census.devices))
    inertia = (1 - (job.server_momentum or 0)) * (1 - (job.momentum or 0))
    return job.filled(lr=_short(min(min(reach / steps, 6) * inertia, 1.5) / job.clip))


def _for_private_devices(job: Job, census: Census) -> Job:
    chosen = job.schedule is None  # It is set by now if the user is in charge of the optimiser.
    job = job.filled(batch_size=32, rounds=20, local_epochs=1.0, optimizer="sgd", schedule="constant")
    assert job.rounds
    # Under masks the devices of a group share one dose of noise, sized for about half of them.
    sharing = min(_cohort(job, census), job.group_size or 32) / 2 if job.protection == "masked" else 1
    reach = _reach(job, census, math.sqrt(census.devices * max(sharing, 1)))
    step = min(reach / 2 / job.rounds / (job.edge_rounds or 1), 0.5)
    if chosen and job.clip is None and not _adaptive(job):
        # An update shorter than the clip gets the same noise for less signal. So clip hard, and scale back up.
        job = job.filled(clip=0.01, server_lr=_short(step / 0.01))
    if job.model == "linear" and job.optimizer == "sgd":
        job = job.filled(lr=0.1 if census.classes else _short(min(0.5 / math.prod(census.input_shape), 0.1)))
    return job.filled(clip=_short(step))
