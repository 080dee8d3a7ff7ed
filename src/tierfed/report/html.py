"""`report.html`: one file that needs no network and runs no script."""

from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from tierfed.report import charts, wording
from tierfed.report.charts import Chart, Line, chart

_MOST_POINTS = 500
_RESIDUAL_BARS = 30


def page(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("tierfed.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    return environment.get_template(template).render(wording=wording, frame=charts, **values)


def render(summary: dict[str, Any], history: list[dict[str, Any]], job: str) -> str:
    details = summary["details"]
    names = [*details.get("classes", []), "(never seen)"]
    confusion = [
        (n, row)
        for n, row in zip(names, details.get("confusion", []), strict=False)
        if n != names[-1] or any(row)
    ]
    return page(
        "run.html",
        summary=summary,
        job=job,
        curves=[found for found in _curves(summary, history) if found],
        errors=_precision_recall(summary) or _residuals(details),
        confusion=confusion,
    )


def _curves(summary: dict[str, Any], history: list[dict[str, Any]]) -> list[Chart | None]:
    def series(key: str, *, scored: bool = False) -> list[tuple[float, float]]:
        found = [
            (r["round"], values[key])
            for r in history
            if key in (values := r.get("metrics", {}) if scored else r)
        ]
        return found[:: -(len(found) // _MOST_POINTS + 1)][::-1]

    held = "test rows" if summary["scored_on"] == "test" else "held-out rows"
    found = []
    second = "f1" if "f1" in summary["baseline"] else "macro_f1"
    for name in ("roc_auc", "accuracy", second, "rmse", "r2"):
        if name in summary["baseline"]:
            guess = [(at, summary["baseline"][name]) for at in (1, summary["rounds"])]
            lines = [Line(held, series(name, scored=True)), Line("constant guess", guess, "guess")]
            found.append(chart(wording.METRICS[name], "round", lines, whole_x=True))
    losses = [
        Line(held, series("loss", scored=True)),
        Line("training", series("loss"), "second"),
        Line("validation", series("validation_loss"), "third"),
    ]
    if losses := [line for line in losses if line.points]:
        found.append(chart("Loss", "round", losses, whole_x=True))
    return found


def _precision_recall(summary: dict[str, Any]) -> Chart | None:
    if "curve" not in summary["details"]:
        return None
    guess = [(recall, summary["baseline"]["pr_auc"]) for recall in (0, 1)]
    lines = [Line("model", summary["details"]["curve"]), Line("constant guess", guess, "guess")]
    return chart(f"Precision for {summary['details']['rare_class']!r}", "recall", lines)


def _residuals(details: dict[str, Any]) -> Chart | None:
    """Even bars over the middle 99% of the residuals, from a tally in uneven bins."""
    if "residuals" not in details or not any(details["residuals"]["counts"]):
        return None
    cuts, below = np.array(details["residuals"]["cuts"]), np.cumsum(details["residuals"]["counts"])
    reach = np.abs(np.interp([0.005 * below[-1], 0.995 * below[-1]], below[:-1], cuts)).max()
    edges = np.linspace(-reach, reach, _RESIDUAL_BARS + 1)
    heights = np.diff(np.interp(edges, cuts, below[:-1]))
    outline = zip(np.repeat(edges, 2), [0, *np.repeat(heights, 2), 0], strict=True)
    return chart("Residuals", "prediction minus truth", [Line("rows", [tuple(p) for p in outline], "bars")])
