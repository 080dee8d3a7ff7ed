"""Writes simulated histories in the plain format, to try placement without any download.

python examples/placement/histories.py histories
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

# What each kind of task asks for, in cores and GiB, and the shares of those that it tends to use.
KINDS = {
    "web": (4, 8, 0.08, 0.15),
    "build": (4, 4, 0.9, 0.3),
    "cache": (2, 16, 0.05, 0.9),
    "notebook": (8, 16, 0.04, 0.1),
    "encode": (6, 6, 0.95, 0.25),
}
HOSTS = [(16, 64), (16, 64), (32, 128), (64, 256)] * 3


def write(folder, seed, count=1500):
    rng, folder = np.random.default_rng(seed), Path(folder)
    folder.mkdir(parents=True)
    cpu, memory = zip(*HOSTS, strict=True)
    names = [f"{folder.name}-{number + 1}" for number in range(len(HOSTS))]
    pl.DataFrame({"host": names, "cpu": cpu, "memory": memory}).write_csv(folder / "hosts.csv")

    kinds = rng.choice(list(KINDS), count, p=rng.dirichlet([8] * len(KINDS)))
    cpu, memory, cpu_share, memory_share = np.array([KINDS[kind] for kind in kinds]).T
    tasks = pl.DataFrame(
        {
            "task": [f"{kind}-{number + 1}" for number, kind in enumerate(kinds)],
            "queue": kinds,
            "arrival": rng.exponential(40, count).cumsum().round(),
            "duration": rng.lognormal(7.4, 0.5, count).round(),
            "cpu": cpu,
            "memory": memory,
        }
    )
    tasks.write_csv(folder / "tasks.csv")
    readings = [
        tasks.select(
            "task",
            time=(pl.col("arrival") + pl.col("duration") * quarter / 4).round(),
            cpu=(pl.col("cpu") * np.minimum(cpu_share * rng.lognormal(0, 0.2, count), 1)).round(2),
            memory=(pl.col("memory") * np.minimum(memory_share * rng.lognormal(0, 0.1, count), 1)).round(2),
        )
        for quarter in range(4)
    ]
    pl.concat(readings).sort("time").write_csv(folder / "usage.csv")
    return folder


if __name__ == "__main__":
    for seed, name in enumerate(["public", "north", "south", "east", "newer"]):
        print(write(Path(sys.argv[1], name), seed))
