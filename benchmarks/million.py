"""Seconds a round, and peak memory, for a great fleet of the `fleet` workload's devices, made on demand.

python benchmarks/million.py [DEVICES]
"""

import resource
import statistics
import sys
import time
from itertools import pairwise

import numpy as np
from workloads import WORKLOADS

import tierfed
from tierfed.core.events import RoundEnded

RULE = np.random.default_rng(0).standard_normal(8, np.float32)


def device(number: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(number).standard_normal((64, 8), np.float32)
    return x, x @ RULE > 0


if __name__ == "__main__":
    devices, work, ends = int(sys.argv[1]) if sys.argv[1:] else 1_000_000, WORKLOADS["fleet"], []
    start = time.perf_counter()
    result = tierfed.train(
        tierfed.OnDemand(device, devices),
        model=work.model(),
        devices_per_round=10_000,
        edges=100,
        rounds=12,
        batch_size=work.batch_size,
        lr=work.lr,
        on_event=lambda event: ends.append(time.perf_counter()) if isinstance(event, RoundEnded) else None,
    )
    print(
        f"{devices:,} devices: {statistics.median(b - a for a, b in pairwise(ends)):.2f} s a round,",
        f"{ends[0] - start:.0f} s to the end of the first,",
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MB at peak,",
        f"loss {result.history[0]['loss']:.3f} to {result.history[-1]['loss']:.3f}",
    )
