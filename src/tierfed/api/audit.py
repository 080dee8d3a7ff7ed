"""`tierfed.audit`: what a curious server could learn from a finished run's job. It only reads the run."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from tierfed.api.asking import Location
from tierfed.core import runs
from tierfed.core.arrays import Ids
from tierfed.core.errors import InputError
from tierfed.core.job import Job
from tierfed.core.marking import Marking
from tierfed.core.runs import RunFolder
from tierfed.core.split_options import SPLIT_METHODS
from tierfed.core.survey import Survey
from tierfed.data.fleet import Fleet, Shards
from tierfed.data.load import Loaded
from tierfed.data.schema import Schema
from tierfed.deploy.trust.files import write_private
from tierfed.learn.audit import membership
from tierfed.learn.audit.inversion import Inapplicable
from tierfed.learn.inference import TorchPredictor
from tierfed.learn.models import for_schema
from tierfed.learn.network import Network
from tierfed.learn.saved import SavedModel
from tierfed.learn.scoring import tally_rows
from tierfed.learn.setting import seeded
from tierfed.learn.sources import as_source, as_sources
from tierfed.learn.step import Objective
from tierfed.privacy.activations import Release
from tierfed.privacy.ledger import default_path
from tierfed.privacy.ledger_file import charged_with
from tierfed.report import audit as report
from tierfed.simulate.audit import CuriousServer
from tierfed.simulate.inputs import read_data
from tierfed.simulate.split.audit import CuriousEdge

FORMAT = 1
_CHANGED = "This is not the data that the run trained on, so an audit would mislead. Give the same data"


def audit(
    run: Location,
    data: Any = None,
    *,
    model: Any = None,
    test: Any = None,
    loss: Callable[..., Any] | None = None,
    out: Location | None = None,
) -> dict[str, Any]:
    """Try to rebuild rows from the job's updates, and to tell training rows from others by its model.

    Give `data`, `model`, `test` and `loss` again if `train` was handed them; `data` and `test` also find
    files that have moved. The result holds real rows. So does the page, written only if `out` names a file.
    """
    folder = RunFolder(run)
    job, summary, saved = folder.job(), folder.summary(), SavedModel(folder.path)
    if out is not None:
        _check_out(Path(out))
    with seeded(job.seed):
        final, objective = Network(saved.module(model)), Objective(loss)
        loaded, columns = _load(job, summary, saved.schema, data, test)
        schema, fleet = loaded.scaled(cast(Survey, None))  # The run's scales are known, so nothing is asked.
        notes = _check_data(job, summary, loaded) + _check_loss(
            job, summary, fleet, TorchPredictor(final, objective)
        )
        start = _starting_model(job, saved, model)
        if start is None:
            notes.append("The run that this one started from is gone, so updates came from the final model.")
        if ":" in job.method:
            notes.append("Updates were made as for fedavg. What your own method adds to them was not tested.")
        if job.personalize_epochs:
            notes.append("The devices' personal models were not tested. They remember more.")
        rebuilt = _reconstruction(job, summary, start or final, objective, schema, loaded, fleet, notes)
        at_cut = None
        if job.method in SPLIT_METHODS:
            show = report.Examples(schema, loaded.fleet.train.x, loaded.fleet.train.y)
            at_cut = _cut(
                job, summary, saved, (start or final, final), objective, fleet, columns, show, notes
            )
        result = {
            "format": FORMAT,
            "run": str(folder.path),
            "description": summary["description"],
            "protection": report.protection(job),
            "reconstruction": rebuilt,
            "cut": at_cut,
            "membership": _membership(job, summary, final, objective, fleet),
            "notes": notes,
            "caution": report.CAUTION,
            "page": None if out is None else str(out),
        }
    if out is not None:
        write_private(Path(out), report.render(result).encode())
    return result


def _check_out(out: Path) -> None:
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir() or not out.parent.is_dir():
        raise InputError(f"Cannot write the audit to {out}. Name an .html file in a folder that exists.")
    if out.name == runs.REPORT and (out.parent / runs.JOB).exists():
        raise InputError(f"{out} is a run's own report, which an audit never changes. Choose another out.")


def _load(
    job: Job, summary: dict[str, Any], schema: Schema, data: Any, test: Any
) -> tuple[Loaded, list[Ids]]:
    """The run's data, and for a vertical run each party's places in a row."""
    if data is None and not job.data:
        raise InputError("This run's data was given in Python. Give it again: tierfed.audit(run, data=...).")
    test = job.test if test is None else test
    sources = as_sources(job.data if data is None else data)
    loaded, joined = read_data(job, sources, None if test is None else as_source(test), schema)
    if summary["scored_on"] == "test" and loaded.fleet.test is None:
        raise InputError(
            "This run's test data was given in Python. Give it again: tierfed.audit(..., test=...)."
        )
    if summary["scored_on"] != "test" and loaded.fleet.test is not None and schema.kind != "tensor":
        raise InputError("This run had no test data, and giving some changes its split. Leave out test.")
    if len((joined or loaded.fleet).names) != summary["devices"]:
        raise InputError(f"{_CHANGED}, for all {summary['devices']} devices.")
    return loaded, joined.columns if joined else []


def _check_data(job: Job, summary: dict[str, Any], loaded: Loaded) -> list[str]:
    """Refuse data that is not the run's, or warn if nothing can tell."""
    if digest := summary.get("data_digest"):
        if digest != [*loaded.fingerprints, loaded.arrangement]:
            raise InputError(f"{_CHANGED}, in the same order.")
        return []
    # A digest would give away a private run's rows, so only the ledger knows them.
    if job.unit and (charged := charged_with(default_path(), summary["privacy"]["noise_multiplier"])):
        if not charged.issuperset(loaded.fingerprints):
            raise InputError(f"{_CHANGED}, and set TIERFED_HOME as it was for the run.")
        return []
    return ["Warning: neither the run nor the ledger here records its data, so that was taken on trust."]


def _check_loss(job: Job, summary: dict[str, Any], fleet: Fleet, predictor: TorchPredictor) -> list[str]:
    """A run does not store a loss or a model's code, but it stores what they scored."""
    scored, stored = fleet.test or fleet.holdout, summary["metrics"].get("loss")
    if scored is None or stored is None or job.method == "alone":
        return []
    marking = Marking(None)
    found = marking.read(tally_rows(predictor, marking, scored, scored.rows)).metrics.get("loss", np.nan)
    if np.isnan(found) or np.isclose(found, stored, rtol=1e-2, atol=1e-5):
        return []
    return [
        f"Warning: the model's loss is {found:.4g} here, and was {stored:.4g} in the run, so this audit may "
        "mislead. Give the same loss, model and test data as to train."
    ]


def _starting_model(job: Job, saved: SavedModel, model: Any) -> Network | None:
    schema = saved.schema
    module = for_schema(saved.card.architecture if model is None else model, schema, job.seed)
    if not job.init_from:
        return Network(module)
    earlier = RunFolder(job.init_from)
    return Network(SavedModel(earlier.path).load_into(module)) if earlier.finished else None


def _reconstruction(
    job: Job,
    summary: dict[str, Any],
    network: Network,
    objective: Objective,
    schema: Schema,
    loaded: Loaded,
    fleet: Fleet,
    notes: list[str],
) -> dict[str, Any]:
    if not job.federated:
        return {"skipped": f"the method {job.method} sends no updates to a server"}
    if job.method in SPLIT_METHODS and not summary["split"]["devices_uncut"]:
        return {"skipped": "the edge sees each row's activations, which were tested in place of updates"}
    noise = summary["privacy"]["noise_multiplier"] if job.unit else None
    raw = loaded.fleet.train
    show = report.Examples(schema, raw.x, raw.y)
    try:
        outside = fleet.holdout or fleet.test
        server = CuriousServer(
            job, network, objective, fleet.train, outside, classes=len(schema.classes), noise=noise
        )
        scenes = [server.study(scene, show) for scene in server.scenes()]
    except Inapplicable as reason:
        return {"skipped": str(reason)}
    notes += server.notes
    return {"skipped": None, "shown_as": show.kind, "scenes": scenes}


def _cut(
    job: Job,
    summary: dict[str, Any],
    saved: SavedModel,
    models: tuple[Network, Network],
    objective: Objective,
    fleet: Fleet,
    columns: list[Ids],
    show: report.Examples,
    notes: list[str],
) -> dict[str, Any]:
    """`models` are the run's first and last."""
    cost = Release.stated(summary["privacy"]["noise_multiplier"]) if job.unit else None
    try:
        edge = CuriousEdge(
            models[0],
            objective,
            saved.schema,
            fleet.train,
            fleet.holdout or fleet.test,
            job=job,
            taken=summary["split"]["devices_by_cut"],
            columns=columns,
        )
    except Inapplicable as reason:
        return {"skipped": str(reason)}
    found = edge.as_trained(models[1].read(), cost, show) | {"metrics": summary["metrics"]}
    trials = list(edge.trials(saved.card.rare))
    notes += edge.notes
    return {"skipped": None, "shown_as": show.kind, "trials": trials} | found


def _membership(
    job: Job, summary: dict[str, Any], network: Network, objective: Objective, fleet: Fleet
) -> dict[str, Any]:
    members, others = fleet.train, fleet.holdout or fleet.test
    if others is None:
        return {"skipped": "the run has no held-out rows to compare with. Train with a holdout or test data"}
    if job.method == "alone":  # The run's model is that of the device with the most rows.
        device = int(members.sizes.argmax())
        members = _only(members, device)
        others = _only(others, device) if fleet.holdout else others
    found = membership.examine(network, objective, members, others, np.random.default_rng(job.seed))
    if found is None:
        return {"skipped": f"it needs {membership.FEWEST_ROWS} held-out rows of the classes in training"}
    spent, rate = summary["privacy"], found["false_positive_rate"]
    limits = membership.limits(spent["epsilon"], spent["delta"], spent["unit"], rate) if spent else None
    return {"skipped": None, "against": "holdout" if fleet.holdout else "test", "ceiling": limits} | found


def _only(shards: Shards, device: int) -> Shards:
    return replace(shards, rows=shards.of(device)).pooled()
