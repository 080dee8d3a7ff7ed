"""A simulated federation, as the live page shows it: no more than a real cloud would know."""

from typing import TYPE_CHECKING

import numpy as np

from tierfed.protocol import scene
from tierfed.protocol.scene import AWAY, Doing, Scene

if TYPE_CHECKING:
    from tierfed.simulate.setup import Parts


def look_at(parts: "Parts") -> Scene:
    job, channel, names = parts.job, parts.channel, parts.fleet.names
    edge_of, eligible = channel.edge_of, channel.eligible
    if job.method == "vertical":  # Its parties share one set of rows.
        names = [f"party {number + 1}" for number in range(parts.devices)]
        edge_of, eligible = np.zeros(len(names), np.int64), np.arange(len(names))
    everyone = np.arange(len(names))
    last = getattr(parts.trainer, "last", None) if job.federated and job.method != "vertical" else None
    present, cohort, edge_of = last or (everyone, everyone, edge_of)
    edge, doing = np.full(len(names), AWAY), np.full(len(names), Doing.IDLE)
    edge[present], doing[cohort] = edge_of[present], Doing.WORKING
    rowless = np.setdiff1d(everyone, eligible, assume_unique=True)  # They are there, though never invited.
    edge[rowless] = edge_of[rowless]
    counts, drawn = np.bincount(edge[edge != AWAY], minlength=job.edges), scene.sample(len(names))
    shown = [names[device] for device in everyone[drawn].tolist()]
    isolated = set(parts.defence.isolated_names if parts.defence else ())
    doing = np.where([name in isolated for name in shown], Doing.ISOLATED, doing[drawn])
    guard = channel.guard
    return {
        "edges": [
            {"id": id, "name": f"edge {id + 1}", "position": None, "devices": count}
            for id, count in enumerate(counts.tolist())
        ],
        "roster": scene.roster(shown),
        "devices": {
            "present": int(counts.sum()),
            "enrolled": len(names),
            "edge": edge[drawn].tolist(),
            "doing": doing.tolist(),
        },
        "job": {"aggregation": job.protection, "isolated": sorted(isolated)[: scene.LOGGED]},
        "privacy": guard
        and {"spent": guard.spent, "epsilon": job.epsilon, "delta": job.delta, "unit": job.unit},
        "traffic": scene.traffic(channel.traffic) if job.federated else None,
    }
