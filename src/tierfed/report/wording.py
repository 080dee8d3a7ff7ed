"""Figures in words, the same in the terminal and in the report."""

import math
from typing import Any

METRICS = {
    "roc_auc": "ROC-AUC",
    "accuracy": "Accuracy",
    "f1": "F1",
    "macro_f1": "Macro F1",
    "pr_auc": "PR-AUC",
    "recall": "Recall",
    "false_alarms": "False alarms",
    "alarm_rate": "Alarms",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "loss": "Loss",
}


def score(name: str, value: float | None) -> str:
    if value is None:
        return ""
    if name in ("accuracy", "false_alarms", "alarm_rate"):
        return f"{value:.2%}"
    return f"{value:.4g}" if name in ("rmse", "mae", "loss") else f"{round(value, 3) + 0.0:.3f}"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:,.1f} min"


def scored_on(summary: dict[str, Any]) -> str:
    if not summary["metrics"] and summary["scored_on"] and summary["privacy"]:
        return "There are no scores: so few held-out rows are lost in the privacy noise. Give test data."
    if not summary["metrics"]:
        return "No rows were scored. Give test data or a holdout to get scores."
    details = summary["details"]
    rows = f"{details['rows']:,} " if "rows" in details else ""
    text = f"Scored on {rows}{'test rows' if summary['scored_on'] == 'test' else 'rows that the devices held out'}."
    if summary["method"] == "alone":
        text += " Each device used its own model."
    if "score_threshold" in details:
        text += " F1, PR-AUC and recall are for anomalies." * ("f1" in summary["metrics"])
    elif "rare_class" in details:
        text += f" F1 and PR-AUC are for the rarer class, {details['rare_class']!r}."
    if summary["privacy"] and summary["scored_on"] == "holdout":
        text += " The scores carry privacy noise too."
    return text


def alarms(details: dict[str, Any]) -> str:
    if details["score_threshold"] is None:
        return (
            "Warning: too few rows answered, or they are lost in the privacy noise, so no threshold was agreed. "
            "predict gives scores, with the prediction 'unknown'. Add data, or raise epsilon."
        )
    return (
        f"A score above {details['score_threshold']:.4g} is an anomaly, which should be so for "
        f"{100 * details['false_alarms']:g}% of normal rows."
    )


def privacy(summary: dict[str, Any]) -> str:
    if not (spent := summary["privacy"]):
        hidden = {
            "plain": "Updates were added in the clear.",
            "masked": "Updates were masked, so servers saw only groups' sums.",
            "paillier": "Updates were encrypted, so the cloud opened only their sum.",
        }
        adds = summary["method"] not in ("pooled", "alone", "split", "vertical")
        sums = hidden[summary["aggregation"]] + " " if adds else ""
        return f"{sums}Without differential privacy, the model may remember rows that it trained on."
    unit = "any one record" if spent["unit"] == "record" else "all the data of any one device"
    factor = f"{math.exp(spent['epsilon']):.3g}" if spent["epsilon"] <= 20 else f"e^{spent['epsilon']:.4g}"
    return (
        f"Differential privacy for a {spent['unit']}: epsilon {spent['epsilon']:.3g}, delta {spent['delta']:g}. "
        f"Leaving out {unit} changes the chance of any result by a factor of at most "
        f"{factor}, give or take {spent['delta']:g}. "
        f"This holds against {spent['against']}. It does not cover {'; '.join(spent['not_covered'])}."
    )


def printable(text: str) -> str:
    """Users' text without control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
