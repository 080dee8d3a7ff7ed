"""Runs real Ray tasks on the nodes that tierfed chooses.

python examples/placement/on_ray.py ADDRESS [RUN]

ADDRESS is a running Ray cluster, with tierfed[psutil] on each node. RUN is from `tierfed place train`.
"""

import hashlib
import os
import sys
import time

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tierfed import placement
from tierfed.simulate.ray_start import connected


def on(node, function, **resources):
    pinned = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(function).options(scheduling_strategy=pinned, **resources)


def survey():
    """A row for each node: what Ray may use of it, and the same share of what psutil finds in use."""
    nodes = {n["NodeID"]: n["Resources"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")}
    readings = ray.get([on(node, placement.measure, num_cpus=0).remote() for node in nodes])
    rows = []
    for (node, resources), found in zip(nodes.items(), readings, strict=True):
        size = {"cpu": resources["CPU"], "memory": resources["memory"] / 2**30}
        used = {f"{name}_used": found[f"{name}_used"] / found[name] * size[name] for name in size}
        rows.append({"host": node, **size, **used})
    return rows


def work(rounds):
    hashlib.pbkdf2_hmac("sha256", b"some", b"work", rounds)
    return ray.get_runtime_context().get_node_id()


def main(model=None):
    placer, surveyed = placement.Placer(survey(), model), time.monotonic()
    waiting, running = [(f"task-{n + 1}", 1 + n % 2) for n in range(8)], {}
    while waiting or running:
        if time.monotonic() - surveyed > 15:
            placer.observe(survey())
            surveyed = time.monotonic()
        if waiting:
            name, cores = waiting[0]
            chosen = placer.place(name, cpu=cores, memory=0.05)
            if chosen.host:
                running[on(chosen.host, work, num_cpus=cores).remote(100_000)] = chosen
            elif not running:
                print(f"{name} fits nowhere: {chosen.reason}")
            if chosen.host or not running:
                waiting.pop(0)
                continue
        [done], _ = ray.wait(list(running))
        chosen = running.pop(done)
        placer.release(chosen.task)
        print(
            f"{chosen.task} was placed on {chosen.host[:8]} by {chosen.policy}, and ran on {ray.get(done)[:8]}"
        )


if __name__ == "__main__":
    with connected(sys.argv[1]):
        main(*sys.argv[2:])
