"""What a run says about itself: a line as it starts, and `summary.json` when it ends."""

from typing import Any

import numpy as np

from tierfed.core.job import GIVEN
from tierfed.core.metrics import Classes, Scores
from tierfed.core.runs import FORMAT
from tierfed.simulate.setup import Parts


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe(parts: Parts) -> str:
    job, devices = parts.job, _counted(len(parts.fleet.names), "device")
    model = "your model" if job.model == GIVEN else job.model
    where = f"{devices} and {_counted(job.edges, 'edge')}" if job.federated else devices
    return f"{job.method} of {model} ({_counted(parts.network.trainable, 'parameter')}) on {where}"


def summarise(parts: Parts, progress: dict[str, Any], scores: Scores) -> dict[str, Any]:
    job, traffic, guard, rule = parts.job, parts.channel.traffic, parts.channel.guard, parts.examiner.rule
    sent = int(job.federated)  # The yardsticks send no updates.
    details = dict(scores.details)
    if isinstance(rule, Classes):
        names = [*parts.schema.classes, *map(str, range(len(parts.schema.classes), rule.count))]
        details["classes"] = names
        if rule.count == 2:
            details |= {"rare_class": names[rule.rare], "threshold": float(1 / (1 + np.exp(-rule.threshold)))}
    isolated: list[int] = np.flatnonzero(parts.defence.isolation.isolated).tolist() if parts.defence else []
    return {
        "format": FORMAT,
        "run": job.out,
        "rounds": progress["rounds"],
        "devices": len(parts.fleet.names),
        "edges": job.edges,
        "aggregation": job.protection,
        "metrics": scores.metrics,
        "baseline": scores.baseline,
        "privacy": guard.statement() if guard else None,
        "cost": {
            "train_seconds": progress["seconds"],
            "device_seconds": traffic.device_seconds,
            "edge_seconds": traffic.edge_seconds * sent,
            "cloud_seconds": traffic.cloud_seconds * sent,
            "simulated_seconds": parts.trainer.clock,
            "bytes_up": traffic.device_up * sent,
            "bytes_down": traffic.device_down * sent,
            "edge_bytes_up": traffic.edge_up * sent,
            "edge_bytes_down": traffic.edge_down * sent,
        },
        "description": describe(parts),
        "method": job.method,
        "model": job.model,
        "parameters": parts.network.trainable,
        "executor": parts.executor.name,
        "accelerator": parts.network.device.type,
        "scored_on": "test" if parts.fleet.test else "holdout" if parts.fleet.holdout else None,
        "kept_round": progress["kept_round"] or progress["rounds"],
        "stopped": progress["stopped"],
        "left_out": progress["left_out"],
        "isolated": [parts.fleet.names[device] for device in isolated],
        "notices": progress["notices"],
        "details": details,
    }
