"""Between a PyTorch model and a job on the network: making the offer, and making a run of what comes back."""

import secrets
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tierfed.core.arrays import Array
from tierfed.core.errors import InputError
from tierfed.core.job import GIVEN, Job
from tierfed.core.marking import Marking, in_detail
from tierfed.core.metrics import Classes
from tierfed.core.split_options import SPLIT_METHODS
from tierfed.data.load import Loaded
from tierfed.data.schema import Schema
from tierfed.deploy.jobs.operating import Fetched
from tierfed.deploy.split.offering import Splitter
from tierfed.learn.finished import Finished
from tierfed.learn.inference import TorchPredictor
from tierfed.learn.network import Network
from tierfed.learn.plans.errors import UnexportableError
from tierfed.learn.plans.export import export_plan
from tierfed.learn.saved import Card, SavedModel
from tierfed.learn.scoring import tally_rows
from tierfed.learn.starting import starting_point
from tierfed.learn.step import Loss, Objective
from tierfed.privacy import accounting
from tierfed.privacy.wire import Buffer, digest
from tierfed.protocol.field.messages import Offer
from tierfed.protocol.splitting import split_facts, split_notice
from tierfed.protocol.summary import scored, summarise

if TYPE_CHECKING:
    from tierfed.data.vertical import Joined

_EXAMPLE_ROWS = 6


def _examples(schema: Schema, loaded: Loaded | None) -> tuple[Array, Array]:
    """Rows that show types and shapes. Made up where the schema tells those, so that no real one is used."""
    if schema.kind == "tensor":
        if loaded is None:
            raise InputError("A schema alone does not tell the types of tensors. Give a sample as well.")
        train = loaded.fleet.train
        rows = np.resize(train.rows, _EXAMPLE_ROWS)
        return np.nan_to_num(train.x[rows]), np.nan_to_num(train.y[rows])
    rng = np.random.default_rng(0)
    x = rng.standard_normal((_EXAMPLE_ROWS, *schema.input_shape), np.float32)
    if schema.task == "classify":
        return x, rng.integers(schema.outputs, size=_EXAMPLE_ROWS)
    return x, rng.standard_normal((_EXAMPLE_ROWS, *[schema.targets] * (schema.targets > 1)), np.float32)


def make_offer(
    job: Job,
    schema: Schema,
    architecture: str,
    network: Network,
    loss: Loss | None,
    sample: Loaded | None,
    *,
    delta_given: bool,
    joined: "Joined | None" = None,
) -> tuple[Offer, dict[str, Buffer]]:
    """The offer, and the blobs that it names. `job` must say what share of rows devices hold out."""
    x, y = _examples(schema, sample)
    objective = Objective(loss)
    rule = TorchPredictor(network, objective).rule(schema, x, y)
    start, plan = network.read(), None
    blobs: dict[str, Buffer] = {(start_name := digest(start.data.cast("B")).hex()): start.data.cast("B")}
    shift, splitting = isinstance(rule, Classes) and schema.kind != "tensor", None
    try:
        if job.method in SPLIT_METHODS:
            splitter = Splitter(job, schema, network, objective, x, y, shift)
            splitting, job, bundle = splitter.splitting(joined), splitter.job, bytes(splitter.plans)
        else:
            bundle = export_plan(network, objective, x, y, shift=shift)
        blobs[plan := digest(bundle).hex()] = bundle
    except UnexportableError as error:
        if job.model == GIVEN or loss is not None:
            raise InputError(
                f"Devices cannot run this model as a plan. {error} Name it as package.module:factory, with no "
                "custom loss, and let devices that have PyTorch import it with --imports."
            ) from error
    public = job.model_copy(update={"data": (), "test": None, "out": None, "budget": None})
    offer = Offer(
        format=1,
        id=secrets.token_hex(8),
        job=public.to_toml(),
        schema_text=schema.model_dump_json(),
        architecture=architecture,
        plan=plan,
        start=start_name,
        size=network.size,
        trainable=network.trainable,
        dtype="float64" if start.dtype == np.float64 else "float32",
        classes=rule.count if isinstance(rule, Classes) else rule and 0,
        label_shape=y.shape[1:],
        whole_labels=y.dtype.kind != "f",
        whole_inputs=x.dtype.kind in "iu",
        own_loss=loss is not None,
        delta_given=delta_given,
    )
    return offer.model_copy(update={"split": splitting}) if splitting else offer, blobs


def unpack(
    fetched: Fetched, out: str | None, model: Any, loss: Loss | None = None, tested: Loaded | None = None
) -> Finished:
    """A finished run. `tested` may hold test data, which is scored here, since it belongs to no device."""
    briefing, course, offer = fetched.briefing, fetched.course, fetched.briefing.offer
    job = briefing.job.model_copy(update={"out": out, "edges": len(set(course.edges.values()))})
    start = SavedModel(Path(job.init_from)) if job.init_from else None
    network, rule = starting_point(job, briefing.schema, model, start)[2], briefing.rule(course.threshold)
    scores, on = course.scores, "holdout" if course.scores.metrics else None
    if tested and (test := briefing.scaled(replace(tested, schema=briefing.schema))[1].test):
        predictor, marking = (
            TorchPredictor(network, Objective(loss)).load(fetched.weights),
            Marking(in_detail(rule)),
        )
        scores, on = marking.read(tally_rows(predictor, marking, test, test.rows)), "test"
    summary = summarise(
        job, course.journal, course.traffic, parameters=offer.trainable, devices=len(course.names)
    )
    summary |= {"job": offer.id, "executor": "plan" if offer.plan else "eager", "isolated": course.isolated}
    if offer.split:
        taken = Counter(offer.split.cuts[cut].cut.name for cut in course.cuts.values())
        summary["split"] = split_facts(job, taken)
        summary["notices"].append(split_notice(job))
    if course.personalized is not None:
        summary["personalized"] = course.personalized
    if (budget := briefing.budget) and job.delta:
        # Each device's own ledger holds it to the plan, and the cloud cannot know how much less it spent.
        summary["privacy"] = budget.statement(accounting.epsilon(budget.plan, job.delta), None)
    card = Card(offer.architecture, whole_inputs=offer.whole_inputs).deciding(rule)
    summary |= scored(briefing.schema, rule, scores, on)
    return Finished(job, briefing.schema, card, network, fetched.weights, summary, fetched.history)
