"""Training and testing a placement model. Each centre is a device of the ordinary engine."""

import json
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from tierfed.api import training
from tierfed.api.federation import Federation, device
from tierfed.core import combinations, runs
from tierfed.core.errors import InputError
from tierfed.core.events import Listener, Notice
from tierfed.core.job import Job, validated
from tierfed.placement.centres import Curriculum
from tierfed.placement.comparison import Replay, compare
from tierfed.placement.features import FEATURES
from tierfed.placement.lessons import CANDIDATES
from tierfed.placement.model import Model, write_notes
from tierfed.placement.options import HistoryOptions, ReplayOptions, TrainOptions
from tierfed.placement.records import CATEGORIES, Location
from tierfed.placement.scorer import FACTORY
from tierfed.placement.traces import Trace, open_trace
from tierfed.report.progress import log_notices

History = Location | Trace
_PUBLIC = "public"  # The pre-training run, inside the run that starts from it.
_PUBLIC_EPOCHS, _PERSONAL_EPOCHS = 6, 2
_RECIPE = {"model": FACTORY, "optimizer": "adam", "schedule": "cosine", "batch_size": 128, "holdout": 0}


def _job(chosen: TrainOptions, centres: int, *, field: bool) -> dict[str, Any]:
    """The engine's options, checked before any history is replayed."""
    job = _RECIPE | chosen.model_dump(exclude={*HistoryOptions.model_fields, "centres"}, exclude_none=True)
    if chosen.method == "fedavg":
        job = {"aggregation": "paillier", "personalize_epochs": _PERSONAL_EPOCHS} | job
    combinations.check(checked := validated(Job, job | ({"engine": "field"} if field else {})))
    if checked.protection != "plain" and 0 < centres < checked.min_group:
        raise InputError(
            f"{checked.protection.capitalize()} sums need at least {checked.min_group} centres to hide each one's "
            f"update, and there {'is 1' if centres == 1 else f'are {centres}'}. Add centres; or use method alone, in "
            "which nothing is shared; or set aggregation to plain, which shows updates to the edge."
        )
    return job | {"seed": chosen.seed}


def train(
    histories: History | list[History] | tuple[History, ...] = (),
    *,
    public: History | None = None,
    init_from: Location | None = None,
    federation: Location | None = None,
    out: Location | None = None,
    resume: bool = False,
    on_event: Listener = log_notices,
    **options: Any,
) -> Model:
    """Pre-train on `public` data, train over the centres under Paillier, and give each a personal model.

    There is a history for each centre, or one to split. With `federation`, the folder that `tierfed init` made,
    there is none: the centres `join` with theirs. `init_from` is an earlier run to go on from, in place of `public`.
    """
    chosen = validated(TrainOptions, options)
    histories = list(histories) if isinstance(histories, list | tuple) else [histories]
    if federation is not None and (histories or resume or chosen.engine != "local"):
        raise InputError(
            "A federation's job takes no history, engine or resume. Centres run: tierfed place join"
        )
    if federation is None and not histories and public is None:
        raise InputError("There is no history. Name a folder or archive for each centre, or one to split.")
    if public is not None and init_from is not None:
        raise InputError("A run starts from public data or from an earlier run. Give only one of them.")
    if len(histories) > 1 and chosen.centres not in (None, len(histories)):
        raise InputError(f"There are {len(histories)} histories, and each is a centre. Leave out centres.")
    count = len(histories) if len(histories) > 1 else (chosen.centres or 3) * bool(histories or federation)
    job = _job(chosen, count, field=federation is not None)
    learned_from = Model.load(init_from).learned_from if init_from else {}

    with ExitStack() as stack:
        folder = Path(out or stack.enter_context(tempfile.TemporaryDirectory())).expanduser()
        started = any((each / runs.JOB).exists() for each in (folder, folder / _PUBLIC))
        if started and not resume:
            raise InputError(
                f"{folder} holds a run, which is never overwritten. Choose another out, or use resume."
            )
        if resume and not started:
            raise InputError(f"There is no run to resume in {out}. Give its folder as out.")
        if federation is not None:
            Federation(federation).status()  # Finds out now whether the cloud is there.
        plan = Curriculum(chosen, lambda text: on_event(Notice(text)), learned_from)
        plan.add(histories, public, count, set_aside=public is None and init_from is None)
        # PyTorch is loaded only once the histories are known to be sound.
        from tierfed.learn.host_scorer import loss

        def run(data: list[Any], where: Path, job: dict[str, Any]) -> None:
            again = where if (where / runs.JOB).exists() else None
            training.train(
                data, loss=loss, out=where, resume=again, devices=len(data), on_event=on_event, **job
            )

        if plan.public:
            init_from = folder / _PUBLIC if count else folder
            alone = {"method": "pooled", "rounds": _PUBLIC_EPOCHS, "local_epochs": 1, "lr": 0.005}
            run([plan.public], Path(init_from), _RECIPE | alone | {"seed": chosen.seed})
            write_notes(Path(init_from), {}, plan.learned_from)
        if federation is not None:
            shapes = (len(FEATURES), CANDIDATES), (CANDIDATES + len(CATEGORIES),)
            sample = tuple(np.random.default_rng(0).random((8, *shape), np.float32) for shape in shapes)
            operator = Federation(federation)
            id = operator.submit(
                [sample], loss=loss, init_from=init_from, devices=count, on_event=on_event, **job
            )
            on_event(
                Notice(f"Submitted job {id}. If this command stops, get its run with: tierfed fetch {id}")
            )
            operator.wait(id, on_event=on_event)
            operator.fetch(id, out=folder)
        elif plan.centres:
            run(list(plan.centres.values()), folder, job | {"init_from": init_from})
        names = {f"device{number}": name for number, name in enumerate(plan.centres, 1)}
        write_notes(folder, names, plan.learned_from)
        model = Model.load(folder)
    model.summary.update(personal=model.centres, run=out and os.fspath(out))
    return model


def join(code: str | None, history: History, *, say: Callable[[str], None] = print, **options: Any) -> None:
    """Take part in a federation's placement jobs with this centre's history. `options` are also those of `device`.

    Unless a policy says otherwise, it allows Paillier sums as well as masked ones.
    """
    own = {name: value for name, value in options.items() if name in HistoryOptions.model_fields}
    plan = Curriculum(validated(HistoryOptions, own), say, {})
    plan.add([history], None, 1, set_aside=False)
    rest = {name: value for name, value in options.items() if name not in own and value is not None}
    rest = rest if "policy" in rest else {"allow": "paillier"} | rest
    device(code, list(plan.centres.values()), say=say, **rest)


def replay(
    trace: History | list[Location],
    model: Location | Model | None = None,
    *,
    out: Location | None = None,
    on_event: Listener = log_notices,
    **options: Any,
) -> Replay:
    """Replay a trace under every policy. Without a `model`, one is first trained on an earlier part of the trace.

    `out` is a folder for `report.html`, `summary.json` and any such model.
    """
    chosen, notices = validated(ReplayOptions, options), []
    folder = None if out is None else Path(out).expanduser()
    if folder and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder, and nothing is overwritten. Choose another out.")
    if model is None and (chosen.centre or chosen.part in ("train", "all")):
        raise InputError(
            "Without a model, part of the trace must be kept to train one. Leave out part and centre."
        )
    model = None if model is None else Model.load(model)
    scorer = model.scorer(chosen.centre) if model else None
    opened = open_trace(trace, chosen, chosen.overcommit)
    seen = model.learned_from.get(opened.digest, []) if model else ["train"]
    part = chosen.part or ("test" if seen or opened.published else "all")
    if part in seen or (seen and "all" in (part, *seen)):
        notices.append(
            "Warning: the model learned from tasks that are replayed here, so it will look too good."
        )
    for notice in [*opened.notices * (model is not None), *notices]:
        on_event(Notice(notice))
    if scorer is None:
        where = folder and folder / "model"
        scorer = train(opened, part="train", seed=chosen.seed, out=where, on_event=on_event).scorer()
    result = compare(opened, part, scorer, chosen)
    report = folder and str(folder / runs.REPORT)
    result.summary.update(trace=opened.name, part=part, notices=opened.notices + notices, report=report)
    if folder:
        from tierfed.placement.showing import render

        folder.mkdir(parents=True, exist_ok=True)
        runs.RunFolder(folder).write(runs.REPORT, render(result))
        runs.RunFolder(folder).write(runs.SUMMARY, json.dumps(result.summary, indent=1) + "\n")
    return result
