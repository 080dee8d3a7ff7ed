"""Results as a person reads them in a terminal."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from tierfed.report import wording

_MOST_CLASSES = 20


def _console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def say(text: str) -> None:
    _console().print(wording.printable(text), soft_wrap=True)


def table(headings: Iterable[str], rows: Iterable[Iterable[Any]], *, numeric: bool = False) -> None:
    shown = Table(box=box.SIMPLE_HEAD)
    for place, heading in enumerate(headings):
        shown.add_column(heading, justify="right" if numeric and place else "left", overflow="fold")
    for row in rows:
        shown.add_row(*(wording.printable(str(cell)) for cell in row))
    _console().print(shown)


def scores(columns: Mapping[str, Mapping[str, float]]) -> None:
    names = [name for name in wording.METRICS if any(name in column for column in columns.values())]
    rows = (
        [wording.METRICS[n], *(wording.score(n, column.get(n)) for column in columns.values())] for n in names
    )
    if names:
        table(["", *columns], rows, numeric=True)


def classes(found: Mapping[str, Any]) -> None:
    if 0 < len(each := found.get("by_class", {})) <= _MOST_CLASSES:
        rows = (
            [name, f"{own['rows']:,}", *(wording.score(n, own[n]) for n in ("precision", "recall", "f1"))]
            for name, own in each.items()
        )
        table(["Class", "Rows", "Precision", "Recall", "F1"], rows, numeric=True)


def summary(result: dict[str, Any]) -> None:
    personal = {"Personalised": result["personalized"]} if "personalized" in result else {}
    scores({"Model": result["metrics"], **personal, "Constant guess": result["baseline"]})
    classes(details := result.get("details", {}))
    say(wording.scored_on(result))
    if "score_threshold" in details:
        say(wording.alarms(details))
    cost, kept = result["cost"], result["kept_round"]
    line = f"{result['rounds']} round{'s' * (result['rounds'] != 1)} in {wording.duration(cost['train_seconds'])}"
    line += f", keeping round {kept}" if kept != result["rounds"] else ""
    if cost["bytes_up"]:
        line += (
            f"; devices sent {wording.size(cost['bytes_up'])} and received {wording.size(cost['bytes_down'])}"
        )
    say(line + ".")
    if result["privacy"]:
        say(wording.privacy(result))
    say(f"The run is in {result['run']}; open report.html there.")


def evaluation(result: dict[str, Any]) -> None:
    scores({"Model": result["metrics"], "Constant guess": result["baseline"]})
    classes(result)
    if result["rows"]:
        say(f"Scored on {result['rows']:,} rows.")


def comparison(summaries: dict[str, dict[str, Any]]) -> None:
    federated = summaries["federated"]
    say("\nThree factories predict machine failures. The data is synthetic, made by the rules of AI4I 2020.")
    columns = {name.capitalize(): result["metrics"] for name, result in summaries.items()}
    scores(columns | {"Constant guess": federated["baseline"]})
    say(
        "Pooled has every row in one place. Federated shares only model updates. Alone shares nothing.\n"
        f"All are scored on the same {federated['details']['rows']:,} new rows, from all three factories.\n"
        f"The federated run is in {federated['run']}; open report.html there."
    )


def federation(found: dict[str, Any], *, audit: bool) -> None:
    edges = {edge["id"]: edge["name"] for edge in found["edges"]}
    members = [member for member in found["members"] if member["role"] in ("device", "edge")]
    table(
        ["Member", "Role", "State", "At edge"],
        ([m["name"], m["role"], m["state"], edges.get(m["edge"], "")] for m in members),
    )
    for job in found["jobs"]:
        rounds = f"round {job['round']}" + (f" of {job['rounds']}" if job["rounds"] else "")
        why = job["why"] and (
            f" {job['why']}" if job["state"] == "failed" else f" It waits for {job['why']}."
        )
        say(
            f"Job {job['id']}: {job['state']}, {rounds}; {job['aggregation']} {job['description']}.{why or ''}"
        )
        for name, reason in job["declined"].items():
            say(f"  {name} declined: {reason}.")
        for name in job["isolated"]:
            say(f"  {name} is isolated for repeated outliers. To undo that: tierfed trust NAME")
    if not found["jobs"]:
        say("There is no job yet. Start one with `tierfed submit`.")
    if audit:
        rows = (
            [time.strftime("%F %T", time.localtime(e["time"])), e["event"], e["who"], e["detail"]]
            for e in found["audit"]
        )
        table(["Time", "Event", "Who", "Detail"], rows)


def budget(accounts: dict[str, dict[str, Any]]) -> None:
    rows = (
        [unit, f"{a['spent']:.3g}", a["budget"] or "none", f"{a['delta']:g}"] for unit, a in accounts.items()
    )
    table(["Unit", "Epsilon spent", "Budget", "At delta"], rows, numeric=True)


def inspection(found: dict[str, Any]) -> None:
    say(f"{found['rows']:,} rows ({found['kind']}). " + "; ".join(found["read_as"]))
    if label := found["label"]:
        counts = ", ".join(f"{name} ({count:,})" for name, count in label.get("classes", {}).items())
        span = " to ".join(f"{value:g}" for value in label.get("range") or ())
        aim = "score anomalies" if label["task"] == "anomaly" else label["task"]
        say(f"Label {label['name']!r}, to {aim}: {counts or span or 'no values'}")
    if found["columns"]:
        keys = ("name", "type", "missing", "detail")
        table(
            ["Column", "Type", "Missing", "Values"],
            ([column[k] for k in keys] for column in found["columns"]),
        )
    if found["left_out"]:
        table(["Left out", "Why"], ([column["name"], column["why"]] for column in found["left_out"]))
    for notice in found["notices"]:
        say(notice)
