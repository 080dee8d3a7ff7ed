"""Time and peak memory of reading a large CSV, beside what Polars alone needs.

python benchmarks/read_table.py [--rows 10000000] [--file KEPT.csv]
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from tierfed.core.data_options import DataOptions, ReadOptions
from tierfed.data.load import load
from tierfed.data.stream import batches

OPTIONS = DataOptions(label="label", devices=10)


def write_table(path: Path, rows: int) -> None:
    """Twenty columns: readings, heavy-tailed counts, one with gaps, a category and the label."""
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, rows, 500_000):
            n = min(500_000, rows - start)
            columns = {f"reading{i}": rng.normal(100 * i, 1 + i, n).round(3) for i in range(14)}
            columns |= {f"count{i}": rng.lognormal(5, 3, n).astype(np.int64) for i in range(3)}
            columns["gappy"] = np.where(rng.random(n) < 0.1, np.nan, rng.random(n).round(4))
            columns["kind"] = rng.choice(["pump", "fan", "valve", "press"], n)
            columns["label"] = (columns["reading0"] + rng.normal(size=n) > 1).astype(np.int64)
            pl.DataFrame(columns, nan_to_null=True).write_csv(file, include_header=not start)


class ExactSurvey:
    private = False

    def __init__(self, shards):
        self.shards = shards

    def ask(self, tally, *, sensitivity):
        return sum(tally(self.shards.of(device)) for device in range(len(self.shards))), 0.0


def measure(reader: str, path: Path) -> dict[str, float]:
    """Seconds for each step, and the peak memory of this process."""
    figures = {}

    def timed(name, work):
        start, cpu = time.perf_counter(), time.process_time()
        result = work()
        figures[name] = time.perf_counter() - start
        if name == "read":
            figures["read CPU"] = time.process_time() - cpu
        return result

    if reader == "polars":
        timed("read", lambda: pl.read_csv(path))
    elif reader == "load":
        loaded = timed("read", lambda: load([path], OPTIONS))
        _, fleet = timed("scale", lambda: loaded.scaled(ExactSurvey(loaded.fleet.train)))
        timed("fingerprint", lambda: loaded.fingerprints)
        shuffled = np.array_split(np.random.default_rng(0).permutation(fleet.train.rows), 2000)
        timed("epoch", lambda: sum(len(fleet.train.x[rows]) for rows in shuffled))
    else:
        loaded = load([pl.scan_csv(path).head(10_000).collect()], OPTIONS)
        schema, _ = loaded.scaled(ExactSurvey(loaded.fleet.train))
        timed("read", lambda: sum(len(b.x) for b in batches(path, schema, ReadOptions(), labelled=False)))
    unit = 1 if sys.platform == "darwin" else 1024
    return figures | {"peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--file", type=Path, help="keep the table here, or reuse it")
    parser.add_argument("--only", choices=["polars", "load", "stream"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        print(json.dumps(measure(args.only, args.file)))
        return
    with tempfile.TemporaryDirectory() as folder:
        path = args.file or Path(folder) / "table.csv"
        if not path.exists():
            write_table(path, args.rows)
        runs = {"polars": [], "load": [], "stream": []}
        # A process for each, so that each has its own peak. Turns alternate, and the quickest counts.
        for reader in ["polars", "load"] * args.repeats + ["stream"]:
            command = [sys.executable, __file__, "--only", reader, "--file", str(path)]
            runs[reader].append(json.loads(subprocess.check_output(command)))
    best = {reader: min(results, key=lambda figures: figures["read"]) for reader, results in runs.items()}
    for reader, figures in best.items():
        print(f"{reader:7}", "  ".join(f"{name} {value:.2f}" for name, value in figures.items()))
    wall, cpu = (best["load"][name] / best["polars"][name] for name in ("read", "read CPU"))
    print(f"load takes {wall:.2f}x the time of polars.read_csv, and {cpu:.2f}x its CPU time")


if __name__ == "__main__":
    main()
