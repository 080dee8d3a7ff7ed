"""A replay and a training run, for people: in a terminal, and as a page."""

from typing import Any

import numpy as np

from tierfed.placement.comparison import Replay
from tierfed.report import terminal, wording
from tierfed.report.charts import Chart, Line, chart

_HEADINGS = ("Policy", "Imbalance", "Overload", "Tasks an hour", "Mean wait")
_MARKS = ("precision", "recall", "f1")
_POINTS = 120
_STYLES = {
    "learned": "main",
    "least-used": "second",
    "least-allocated": "third",
    "fair": "fourth",
    "bound": "guess",
}
_CHARTS = {
    "imbalance": "Imbalance",
    "highest_load": "Load of the busiest host",
    "mean_load": "Mean load",
    "overload": "Share of hosts overloaded",
    "waiting": "Tasks waiting",
}


def _rows(summary: dict[str, Any]) -> list[list[str]]:
    return [
        [
            name,
            f"{r['imbalance']:.4f}",
            f"{r['overload']:.2%}",
            f"{r['throughput']:,.1f}",
            f"{r['mean_wait']:,.1f} s",
        ]
        for name, r in (summary["policies"] | {"bound": summary["bound"]}).items()
    ]


def _title(summary: dict[str, Any]) -> str:
    return f"{summary['tasks']:,} tasks of {summary['trace']} on {summary['hosts']:,} hosts"


def _verdict(summary: dict[str, Any]) -> str:
    rules = {name: row["imbalance"] for name, row in summary["policies"].items()}
    ours, rival = rules.pop("learned"), min(rules, key=rules.__getitem__)
    if ours < rules[rival]:
        return f"The model's imbalance is {1 - ours / rules[rival]:.1%} below that of the best rule, {rival}."
    return (
        f"A simple rule does at least as well here: {rival} has {rules[rival]:.4f}, and the model {ours:.4f}."
    )


def show_replay(summary: dict[str, Any]) -> None:
    terminal.say(_title(summary))
    terminal.table(_HEADINGS, _rows(summary), numeric=True)
    terminal.say(f"{_verdict(summary)} The bound knows the future.")
    found = ", ".join(f"{mark.replace('f1', 'F1')} {summary['category'][mark]:.3f}" for mark in _MARKS)
    terminal.say(f"Category: {found}. The constant guess has F1 {summary['constant_guess']['f1']:.3f}.")
    if summary["unplaced"]:
        first = summary["first_unplaced"][0]
        terminal.say(
            f"{summary['unplaced']:,} tasks fit nowhere, such as {first['task']}: {first['reason']}."
        )
    if summary["report"]:
        terminal.say(f"The report is {summary['report']}.")


def show_training(summary: dict[str, Any]) -> None:
    terminal.say(f"Trained {summary['description']}. {wording.privacy(summary)}")
    if summary["personal"]:
        terminal.say(f"Personal models, for --centre: {', '.join(summary['personal'])}.")
    terminal.say(
        f"The run is in {summary['run']}. Test it with: tierfed place replay TRACE --model {summary['run']}"
    )


def _chart(replay: Replay, figure: str) -> Chart | None:
    lines = []
    for name, style in _STYLES.items():
        points = np.column_stack([replay.curves[name]["time"] / 3600, replay.curves[name][figure]])
        means = [part.mean(axis=0).tolist() for part in np.array_split(points, min(len(points), _POINTS))]
        lines.append(Line(name, means, style))
    return (
        chart(_CHARTS[figure], "hours", lines) if any(y for line in lines for _, y in line.points) else None
    )


def render(replay: Replay) -> str:
    from tierfed.report.html import page

    summary = replay.summary
    return page(
        "placement.html",
        summary=summary,
        title=_title(summary),
        verdict=_verdict(summary),
        headings=_HEADINGS,
        rows=_rows(summary),
        marks=_MARKS,
        charts=[found for figure in _CHARTS if (found := _chart(replay, figure))],
    )
