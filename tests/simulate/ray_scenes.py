"""What the Ray tests run inside their namespace. Each scene prints its findings as JSON."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn

import tierfed
from tierfed.core.events import RoundEnded


def rows(device):
    rng = np.random.default_rng(device)
    x = rng.standard_normal((5 + device * 7 % 40, 6), np.float32)
    return x, (x[:, 0] > x[:, 1]).astype(np.int64)


def gap(data, *, on_ray=None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))
    options |= {"model": model, "rounds": 6, "lr": 0.1, "batch_size": 8, "edges": 2}
    models = [model, tierfed.train(data, **options).model]
    models.append(tierfed.train(data, **options | {"engine": "ray"} | (on_ray or {})).model)
    start, here, there = (nn.utils.parameters_to_vector(m.parameters()).detach() for m in models)
    return float((here - there).abs().max() / (here - start).abs().max())


def own_ray(folder):
    import ray  # noqa: F401 (A program may well import it first.)

    seen = {}

    def look(event):
        if isinstance(event, RoundEnded) and not seen:
            children = psutil.Process().children(recursive=True)
            sockets = [c for p in children for c in p.net_connections() if c.status == "LISTEN"]
            servers = [p.environ() for p in children if p.name() in ("gcs_server", "raylet")]
            seen["listening"] = sorted({c.laddr.ip.removeprefix("::ffff:") for c in sockets})
            seen["private"] = [
                Path(e["HOME"], "ray_bootstrap_config.yaml").exists() and e["RAY_AUTH_MODE"] == "token"
                for e in servers
            ]

    before = dict(os.environ)
    found = gap(tierfed.OnDemand(rows, 40), devices_per_round=12, on_ray={"on_event": look})
    kept = all(os.environ.get(name) == before.get(name) for name in ("HOME", "RAY_AUTH_TOKEN"))
    return seen | {"gap": found, "environment_kept": kept}


def two_nodes(folder):
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster(True, head_node_args={"num_cpus": 1, "include_dashboard": False})
    cluster.add_node(num_cpus=1)
    cluster.wait_for_nodes()
    driver, armed, notes = os.getpid(), Path(folder, "armed"), Path(folder, "workers")

    class Mortal(nn.Sequential):
        """In a worker, it notes where it runs, and kills its own process in the middle of a round."""

        def forward(self, x):
            if os.getpid() != driver:
                with notes.open("a") as file:
                    file.write(f"{os.getpid()} {ray.get_runtime_context().get_node_id()}\n")
                try:
                    armed.unlink()
                    os.kill(os.getpid(), signal.SIGKILL)
                except FileNotFoundError:
                    pass
            return super().forward(x)

    def arm(event):
        if isinstance(event, RoundEnded) and event.record["round"] == 2:
            armed.touch()

    data = [rows(device) for device in range(12)]
    options = {"model": Mortal(nn.Linear(6, 2)), "rounds": 5, "lr": 0.1, "executor": "eager"}
    options |= {"method": "scaffold", "aggregation": "masked", "devices_per_round": 9}
    here = tierfed.train(data, **options)
    there = tierfed.train(data, **options, engine="ray", ray_address=cluster.address, on_event=arm)
    workers = {tuple(line.split()) for line in notes.read_text().splitlines()}
    return {
        "gap": float((here.model[0].weight - there.model[0].weight).detach().abs().max()),
        "processes": len(workers),
        "nodes": len({node for _, node in workers}),
        "counted": [record["devices"] for record in there.history],
    }


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
