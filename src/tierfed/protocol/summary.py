"""What a run says about itself: a line as it starts, and `summary.json` when it ends."""

import math
from typing import Any

from tierfed.core.anomalies import Anomalies
from tierfed.core.job import GIVEN, Job
from tierfed.core.marking import Rule
from tierfed.core.metrics import Classes, Scores, by_class
from tierfed.core.runs import FORMAT
from tierfed.core.sums import Traffic
from tierfed.data.schema import Schema
from tierfed.data.words import counted
from tierfed.protocol.journal import Journal


def describe(job: Job, parameters: int, devices: int) -> str:
    model = "your model" if job.model == GIVEN else job.model
    where = counted(devices, "device") + (f" and {counted(job.edges, 'edge')}" if job.federated else "")
    return f"{job.method} of {model} ({counted(parameters, 'parameter')}) on {where}"


def scored(schema: Schema, rule: Rule, scores: Scores, on: str | None) -> dict[str, Any]:
    details = dict(scores.details)
    if isinstance(rule, Anomalies):
        details |= {"classes": list(schema.classes), "rare_class": schema.classes[1]}
        details |= {"score_threshold": rule.threshold or None, "false_alarms": rule.false_alarms}
    if isinstance(rule, Classes):
        details["classes"] = names = schema.class_names(rule.count)
        if rule.count == 2:
            details |= {"rare_class": names[rule.rare], "threshold": 1 / (1 + math.exp(-rule.threshold))}
    details |= each_class(schema, scores)
    return {"metrics": scores.metrics, "baseline": scores.baseline, "scored_on": on, "details": details}


def each_class(schema: Schema, scores: Scores) -> dict[str, Any]:
    """With more than two classes, the scores of each."""
    confusion = scores.details.get("confusion", [])
    count = len(confusion) - 1
    return {"by_class": by_class(schema.class_names(count), confusion)} if count > 2 else {}


def summarise(
    job: Job, journal: Journal, traffic: Traffic, *, parameters: int, devices: int
) -> dict[str, Any]:
    """The part that every driver fills in alike. The driver adds `scored`, `privacy` and its own facts."""
    sent = int(job.federated)  # The yardsticks send no updates.
    return {
        "format": FORMAT,
        "run": job.out,
        "rounds": journal.rounds,
        "devices": devices,
        "edges": job.edges,
        "aggregation": job.protection,
        "metrics": {},
        "baseline": {},
        "privacy": None,
        "cost": {
            "train_seconds": journal.seconds,
            "device_seconds": traffic.device_seconds,
            "edge_seconds": traffic.edge_seconds * sent,
            "cloud_seconds": traffic.cloud_seconds * sent,
            "bytes_up": traffic.device_up * sent,
            "bytes_down": traffic.device_down * sent,
            "edge_bytes_up": traffic.edge_up * sent,
            "edge_bytes_down": traffic.edge_down * sent,
        },
        "description": describe(job, parameters, devices),
        "method": job.method,
        "model": job.model,
        "engine": job.engine,
        "parameters": parameters,
        "kept_round": journal.keeper.kept_round or journal.rounds,
        "stopped": journal.stopped,
        "left_out": journal.left_out,
        "notices": journal.notices,
    }
