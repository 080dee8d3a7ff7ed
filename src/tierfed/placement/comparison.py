"""Replays one workload under every policy, and sums up."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tierfed.core.arrays import Floats, Ids
from tierfed.core.errors import InputError
from tierfed.core.runs import FORMAT
from tierfed.data.words import quoted
from tierfed.placement.options import ReplayOptions
from tierfed.placement.policies import RULES, Bound, Learned
from tierfed.placement.pool import Pool
from tierfed.placement.records import CATEGORIES
from tierfed.placement.scorer import Scorer
from tierfed.placement.simulation import Outcome, Simulation
from tierfed.placement.traces import Trace

_MOST_LISTED = 20


@dataclass(frozen=True, repr=False)
class Replay:
    summary: dict[str, Any]
    curves: dict[str, dict[str, Floats]]  # For each policy and the bound, its figures at every reading.

    def __repr__(self) -> str:
        return f"<Replay: {self.summary['policies']}>"


def category_scores(truth: Ids, guess: Ids) -> dict[str, Any]:
    """Means are over the categories that occur."""
    count = len(CATEGORIES)
    right, real, said = (np.bincount(each, minlength=count) for each in (truth[truth == guess], truth, guess))
    scores = {
        "precision": right / np.maximum(said, 1),
        "recall": right / np.maximum(real, 1),
        "f1": 2 * right / np.maximum(real + said, 1),
    }
    classes = {
        name: {"tasks": int(real[at])} | {key: float(values[at]) for key, values in scores.items()}
        for at, name in enumerate(CATEGORIES)
    }
    means = {key: float(values[real > 0].mean()) for key, values in scores.items()}
    return means | {"accuracy": float(right.sum() / len(truth)), "classes": classes}


def compare(trace: Trace, part: str, scorer: Scorer, options: ReplayOptions) -> Replay:
    hosts, tasks = trace.workload(part, options)
    learned = Learned(Pool(hosts), tasks, options.seed, scorer, options.headroom)
    outcomes = {"learned": Simulation(learned).run()}
    placed, empty = outcomes["learned"].hosts >= 0, Pool(hosts)
    unplaced = [
        {"task": tasks.names[task], "reason": empty.why_not(tasks.request[task])}
        for task in np.flatnonzero(~placed)[:_MOST_LISTED]
    ]
    if not placed.any():
        raise InputError(
            f"No task fits on any host. For {quoted(unplaced[0]['task'])}, {unplaced[0]['reason']}. Check the units."
        )

    def rivals() -> dict[str, Outcome]:
        rules = RULES | {"bound": Bound}
        return {
            name: Simulation(rule(Pool(hosts), tasks, options.seed)).run() for name, rule in rules.items()
        }

    workload = options.model_dump(exclude={"centre", "headroom"})
    outcomes |= trace.remembered("rivals", (part, workload), rivals)
    figures = {name: dict(outcome.figures) for name, outcome in outcomes.items()}
    truth = tasks.categories(hosts)[placed]
    summary = {
        "format": FORMAT,
        "policies": {name: row for name, row in figures.items() if name != "bound"},
        "bound": figures["bound"],
        "category": category_scores(truth, learned.categories[placed]),
        "constant_guess": category_scores(truth, np.full_like(truth, np.bincount(truth).argmax())),
        "hosts": len(hosts),
        "tasks": len(tasks),
        "unplaced": int((~placed).sum()),
        "first_unplaced": unplaced,
    }
    return Replay(summary, {name: outcome.curves for name, outcome in outcomes.items()})
