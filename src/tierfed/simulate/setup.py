"""Everything before the first round: ask the devices, make the choices, and build the parts."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from tierfed.core.errors import InputError
from tierfed.core.job import Job
from tierfed.core.methods import Method, method_class
from tierfed.core.metrics import Classes
from tierfed.core.split_options import SPLIT_METHODS
from tierfed.core.work import Executor
from tierfed.data.fleet import Fleet
from tierfed.data.load import Loaded
from tierfed.data.schema import Schema
from tierfed.learn.executors import choose_executor
from tierfed.learn.inference import TorchPredictor
from tierfed.learn.network import Network
from tierfed.learn.setting import Setting
from tierfed.learn.step import Objective
from tierfed.privacy.budget import Budget, Question
from tierfed.privacy.guard import Guard
from tierfed.protocol.agreement import Agreement, Terms, census_tally
from tierfed.protocol.defence import Defence
from tierfed.protocol.tiers import Layout
from tierfed.simulate.channel import Channel
from tierfed.simulate.conditions import Conditions, rows_in_a_turn
from tierfed.simulate.devices import Devices
from tierfed.simulate.examiner import Examiner
from tierfed.simulate.federation import Federation
from tierfed.simulate.inputs import Given, Inputs
from tierfed.simulate.solo import Solo
from tierfed.simulate.split.federation import SplitFederation
from tierfed.simulate.split.splitting import Splitting


@dataclass(frozen=True)
class Settled:
    """What the set-up found out and chose. A resume reuses it, so nothing is asked or chosen twice."""

    job: str
    schema_text: str
    terms: Terms
    counts: list[float]
    digests: list[str]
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
    trainer: Federation | Solo | SplitFederation
    examiner: Examiner
    tunes_threshold: bool
    devices: int  # Under `vertical` these are parties, which share one set of rows.

    @property
    def facts(self) -> dict[str, Any]:
        """What the job's method adds to the summary."""
        return {"split": self.trainer.facts} if isinstance(self.trainer, SplitFederation) else {}


def set_up(job: Job, given: Given, earlier: Settled | None, stack: ExitStack) -> Parts:
    inputs = Inputs(job, given, Schema.model_validate_json(earlier.schema_text) if earlier else None)
    return _parts(inputs, given, earlier, stack)


def _parts(inputs: Inputs, given: Given, earlier: Settled | None, stack: ExitStack) -> Parts:
    loaded, job = inputs.loaded, inputs.job
    splitting = Splitting(job, inputs.network, loaded, inputs.joined) if job.method in SPLIT_METHODS else None
    job = splitting.job if splitting else job
    guard = stack.enter_context(_guard(inputs, earlier)) if job.unit else None
    terms = earlier.terms if earlier else inputs.terms(guard.budget.whole if guard else None)
    digests = _digests(loaded, guard) if job.out else []
    if earlier:
        _check_unchanged(earlier, digests, given, guard)
    elif guard:
        guard.check_affordable()
    # Under a split method int8 is for what crosses the cut, and sums go as they are.
    channel = Channel(
        job.model_copy(update={"compress": "none"}) if splitting else job, loaded.fleet.train, guard
    )
    defence = channel.defence(loaded.fleet.names)

    schema, fleet = loaded.scaled(channel.survey(loaded.fleet.train, Question.SCALING))
    census = channel.survey(fleet.train, Question.CENSUS)
    counts = (
        np.array(earlier.counts)
        if earlier
        else census.ask(census_tally(schema, fleet.train.y), sensitivity=1)[0]
    )
    agreed = Agreement.reach(job, schema, terms, counts, len(channel.eligible))
    if inputs.adopt(agreed.job):  # The rows that are left for training must be surveyed afresh.
        assert not (guard or earlier)
        return _parts(inputs, given, None, stack)
    job, network = agreed.job, inputs.network
    if guard and agreed.budget:
        guard.adopt(agreed.budget)

    shards = fleet.train.pooled() if job.method == "pooled" else fleet.train
    method = method_class(given.method or job.method)(job, network.trainable, len(shards))
    setting = Setting(
        network, Objective(given.loss), shards, agreed.recipe(method.pull), agreed.shifts(shards)
    )
    wanted = "eager" if splitting else earlier.executor if earlier else job.executor
    executor = choose_executor(setting, wanted, private=guard is not None)
    if job.engine == "ray":
        from tierfed.simulate.cluster import spread

        executor = stack.enter_context(spread(job, setting, executor))
    trainer: Federation | Solo | SplitFederation
    if splitting:
        trainer = SplitFederation(splitting, setting, method, executor, channel)
        if guard and not earlier:
            trainer.released.update(splitting.released(shards, guard))
    else:
        trainer = _trainer(setting, method, executor, channel, defence)

    predictor, rows = TorchPredictor(network, setting.objective), np.resize(shards.rows[:2], 2)
    rule = agreed.with_rare_class(predictor.rule(schema, shards.x[rows], shards.y[rows]))
    examiner = Examiner(job, fleet, channel, predictor, rule)
    tunes = agreed.tunes_threshold and (
        schema.task == "anomaly" or (isinstance(rule, Classes) and rule.count == 2)
    )
    settled = Settled(
        job.to_toml(),
        schema.model_dump_json(),
        terms,
        counts.tolist(),
        digests,
        executor.name,
        guard.id if guard else None,
    )
    chosen = settled, inputs.architecture, network, executor, channel, defence, trainer, examiner, tunes
    notices = loaded.notices + (splitting.notices(agreed.budget) if splitting else [])
    return Parts(job, schema, fleet, notices, *chosen, len((inputs.joined or fleet).names))


def _guard(inputs: Inputs, earlier: Settled | None) -> Guard:
    fingerprints, devices = inputs.loaded.fingerprints, len(inputs.loaded.fleet.names)
    budget = Budget.of(inputs.job, earlier.terms.whole_noise if earlier else None)
    holders = fingerprints if len(fingerprints) > 1 else fingerprints * devices
    id = earlier.privacy_id if earlier else None
    return Guard(budget, dict(enumerate(holders)), inputs.ledger, id, inputs.places())


def _digests(loaded: Loaded, guard: Guard | None) -> list[str]:
    digests = [*loaded.fingerprints, loaded.arrangement]
    return guard.concealed(digests) if guard else digests


def _check_unchanged(earlier: Settled, digests: list[str], given: Given, guard: Guard | None) -> None:
    if guard and not guard.spent:
        raise InputError(
            "The privacy ledger here has no record of what this run has spent. Resume where the run began, or "
            "set TIERFED_HOME to the folder of its ledger."
        )
    if earlier.digests != digests:
        raise InputError("The data has changed since this run began. Restore it, or start a new run.")
    if earlier.terms.own_loss != (given.loss is not None):
        raise InputError(
            "A resumed run keeps its loss. If it was given one in Python, pass it again; else give none."
        )


def _trainer(
    setting: Setting, method: Method, executor: Executor, channel: Channel, defence: Defence | None
) -> Federation | Solo:
    job, network, shards = method.job, setting.network, setting.shards
    if job.method == "alone":
        return Solo(job, network.read(), executor, shards.sizes, channel.traffic)
    if job.method == "pooled":
        channel = channel.for_pooled()
    # Under privacy a device's row count is secret. DP-SGD's public divisor weighs it by its rows anyway.
    weights = np.ones(len(shards)) if job.unit else shards.sizes.astype(np.float64)
    conditions = Conditions(job, rows_in_a_turn(job, shards.sizes))
    devices = Devices(
        executor,
        method,
        Layout.of(method, network.trainable, network.size),
        weights,
        conditions,
        channel.traffic,
    )
    return Federation(job, network.read(), devices, channel, defence)
