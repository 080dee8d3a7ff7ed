"""Everything before the first round: read the data, ask the devices, make the choices, build the parts."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tierfed.core import combinations
from tierfed.core.arrays import Floats, Ids
from tierfed.core.defaults import Census, before_reading, settle
from tierfed.core.errors import InputError
from tierfed.core.job import Job
from tierfed.core.methods import method_class
from tierfed.core.metrics import Classes
from tierfed.core.skew import logit_shifts
from tierfed.core.work import Executor, PrivateSteps, Recipe
from tierfed.data.fleet import Fleet, Shards
from tierfed.data.load import load
from tierfed.data.schema import Schema
from tierfed.learn.executors import choose_executor, torch_device
from tierfed.learn.inference import TorchPredictor
from tierfed.learn.models import architecture, build
from tierfed.learn.network import Network
from tierfed.learn.saved import SavedModel
from tierfed.learn.scoring import rule_for
from tierfed.learn.setting import Setting
from tierfed.learn.step import Loss, Objective
from tierfed.simulate.channel import Channel
from tierfed.simulate.conditions import Conditions
from tierfed.simulate.defence import Defence
from tierfed.simulate.devices import Devices, Layout
from tierfed.simulate.examiner import Examiner
from tierfed.simulate.federation import Federation
from tierfed.simulate.guard import Guard, Question
from tierfed.simulate.solo import Solo

RARE = 0.25  # Below this share of the rows, a class is called at a tuned threshold instead of at even odds.


@dataclass(frozen=True)
class Given:
    """What a job cannot hold in a file."""

    sources: list[Any]
    test: Any = None
    model: Any = None
    loss: Loss | None = None
    method: type | None = None


@dataclass(frozen=True)
class Settled:
    """What the set-up found out and chose. A resume reuses it, so nothing is asked or chosen twice."""

    job: str
    schema: str
    counts: list[float]
    fingerprints: list[str]
    executor: str
    privacy_id: str | None


@dataclass(frozen=True)
class Parts:
    job: Job
    schema: Schema
    fleet: Fleet
    notices: list[str]
    settled: Settled
    architecture: str
    network: Network
    executor: Executor
    channel: Channel
    defence: Defence | None
    trainer: Federation | Solo
    examiner: Examiner
    tunes_threshold: bool


def set_up(job: Job, given: Given, earlier: Settled | None, stack: ExitStack) -> Parts:
    combinations.check(job := before_reading(job))
    method = method_class(given.method or job.method)
    start = SavedModel(Path(job.init_from)) if job.init_from and not earlier else None
    known = Schema.model_validate_json(earlier.schema) if earlier else start.schema if start else None
    if start and job.model == "auto" and given.model is None:
        job = job.model_copy(update={"model": start.card.architecture})
    loaded = load(given.sources, job, test=given.test, private=job.unit is not None, schema=known)
    fingerprints = loaded.fingerprints if job.out or job.unit else []
    if earlier and earlier.fingerprints != [*fingerprints, loaded.arrangement]:
        raise InputError("The data has changed since this run began. Restore it, or start a new run.")
    devices = len(loaded.fleet.names)

    def network_for(job: Job) -> Network:
        name = architecture(job.model, private=job.unit is not None and not job.init_from)
        shape, outputs = loaded.schema.input_shape, loaded.schema.outputs
        module = build(name if given.model is None else given.model, shape, outputs, job.seed)
        return Network(start.load_into(module) if start else module, torch_device(job.accelerator))

    network = network_for(job) if ":" in job.model else None
    guard = None
    if job.unit:
        _check_private(job, network, fingerprints, loaded.fleet.train)
        guard = stack.enter_context(
            Guard(job, fingerprints, devices, earlier.privacy_id if earlier else None)
        )
        guard.check_budget(resumed=earlier is not None)
    channel = Channel(job, loaded.fleet.train, guard)
    defence = None
    if job.robust != "none":
        cohort = channel.eligible[: job.buffer_size or job.devices_per_round]
        defence = Defence(job, loaded.fleet.names, len(channel.groups(cohort)))

    questions = [Question.SCALING] * (0 if job.init_from else loaded.questions)
    schema, fleet = loaded.scaled(channel.survey(loaded.fleet.train, Question.SCALING))
    counts = np.array(earlier.counts) if earlier else _count(schema, fleet.train, channel)
    rows = None if job.unit == "device" else float(max(counts.sum(), devices))
    trainers = 1 if job.method == "pooled" else len(channel.eligible)
    census = Census(
        schema.kind, schema.input_shape, counts.tolist() if schema.task == "classify" else [], rows, trainers
    )
    read_with, job = job.validation, settle(job, census, own_loss=given.loss is not None)
    if (job.validation or 0) != (
        read_with or 0
    ):  # The defaults want validation rows, so deal the rows again.
        return set_up(job, given, None, stack)
    combinations.check(job)
    network = network or network_for(job)

    rare = len(counts) == 2 and schema.kind != "tensor" and bool(counts.min() < RARE * counts.sum())
    questions += [Question.CENSUS, *[Question.THRESHOLD] * rare, *[Question.SCORES] * (fleet.test is None)]
    private = guard.plan(job, (rows or 1) / trainers, questions) if guard else None
    shards = fleet.train.pooled() if job.method == "pooled" else fleet.train
    shifts = _shifts(shards, counts) if job.skew_correction and len(counts) > 1 else None
    setting = Setting(network, Objective(given.loss), shards, Recipe(job.seed, 1), shifts)
    strategy = method(job, network.trainable, len(shards))
    setting = replace(setting, recipe=_recipe(job, strategy.pull, private))
    executor = choose_executor(setting, earlier.executor if earlier else job.executor)

    trainer: Federation | Solo
    if job.method == "alone":
        trainer = Solo(job, network.read(), executor, shards.sizes, channel.traffic)
    else:
        way_up = channel if job.federated else Channel(job.model_copy(update={"edges": 1}), shards, guard)
        way_up.traffic = channel.traffic
        layout = Layout(network.trainable, network.size, strategy.extra_size, loss=guard is None)
        # Under privacy a device's row count is secret. DP-SGD's public divisor weighs it by its rows anyway.
        weights = np.ones(len(shards)) if guard else shards.sizes.astype(np.float64)
        conditions = Conditions(job, _rows_a_turn(job, shards))
        senders = Devices(job, executor, strategy, layout, weights, conditions, channel.traffic)
        trainer = Federation(job, network.read(), senders, way_up, defence)

    settled = Settled(
        job.to_toml(),
        schema.model_dump_json(),
        counts.tolist(),
        [*fingerprints, loaded.arrangement] if job.out else [],
        executor.name,
        guard.id if guard else None,
    )
    name = architecture(job.model, private=job.unit is not None and not job.init_from)
    examiner = _examiner(schema, fleet, channel, setting, counts)
    tunes = rare and isinstance(examiner.rule, Classes) and examiner.rule.count == 2
    return Parts(
        job,
        schema,
        fleet,
        loaded.notices,
        settled,
        name,
        network,
        executor,
        channel,
        defence,
        trainer,
        examiner,
        tunes,
    )


def _check_private(job: Job, network: Network | None, fingerprints: list[str], train: Shards) -> None:
    if network and network.has_batch_norm:
        raise InputError(
            "Cannot use batch norm with differential privacy: it mixes rows and keeps statistics that get no "
            "noise. Replace it with nn.GroupNorm, or freeze it with requires_grad_(False)."
        )
    held = [fingerprint for fingerprint, rows in zip(fingerprints, train.sizes, strict=False) if rows]
    if len(set(held)) < len(held):
        raise InputError(
            "Two devices hold the same data, so each record would be released twice and epsilon would not "
            "hold. Give each data set once."
        )
    if job.colluders >= job.min_group:
        raise InputError(
            f"A sum may open with {job.min_group} devices, so {job.colluders} colluders could remove all of its "
            f"noise. Raise min_group above {job.colluders}."
        )


def _count(schema: Schema, train: Shards, channel: Channel) -> Floats:
    """Training rows of each class, or just rows, over all devices."""
    classes = schema.outputs if schema.task == "classify" and train.y.ndim == 1 else 0

    def tally(rows: Ids) -> Floats:
        if not classes:
            return np.array([float(len(rows))])
        return np.bincount(train.y[rows].astype(np.int64).clip(0, classes - 1), minlength=classes).astype(
            float
        )

    counts, _ = channel.survey(train, Question.CENSUS).ask(tally, sensitivity=1.0)
    return np.maximum(counts, 0)


def _shifts(shards: Shards, counts: Floats) -> Floats:
    own = np.zeros((len(shards), len(counts)))
    np.add.at(own, (np.repeat(np.arange(len(shards)), shards.sizes), shards.y[shards.rows]), 1)
    return logit_shifts(own, counts)


def _recipe(job: Job, pull: float, private: PrivateSteps | None) -> Recipe:
    assert job.batch_size and job.optimizer
    return Recipe(
        job.seed, job.batch_size, job.optimizer, job.momentum or 0, job.weight_decay or 0, pull, private
    )


def _rows_a_turn(job: Job, shards: Shards) -> Floats:
    assert job.local_epochs
    # Under privacy, when an update arrives must not tell how many rows are behind it.
    return np.full(len(shards), 1000.0) if job.unit else shards.sizes * job.local_epochs


def _examiner(schema: Schema, fleet: Fleet, channel: Channel, setting: Setting, counts: Floats) -> Examiner:
    predictor, train = TorchPredictor(setting.network, setting.objective), fleet.train
    rows = np.resize(train.rows, 2) if len(train.rows) < 2 else train.rows[:2]
    rule = rule_for(schema, predictor.outputs_and_loss(train.x[rows], train.y[rows])[0], train.y[rows])
    if isinstance(rule, Classes) and len(counts) == 2:
        rule = replace(rule, rare=int(counts[1] <= counts[0]))
    return Examiner(fleet, channel, predictor, rule)
