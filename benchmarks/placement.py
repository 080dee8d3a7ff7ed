"""Task placement against the usual rules, and its speed.

python benchmarks/placement.py bitbrains TRACE     every scenario, and federated against alone and pooled
python benchmarks/placement.py alibaba TRACE
python benchmarks/placement.py speed RUN           decisions a second, with a run of `tierfed place train`

Seeds run in parallel with --jobs. To try an idea, use --part validation --seeds 0 1 --quick.
"""

import argparse
import multiprocessing
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import numpy as np

from tierfed import placement

SCENARIOS = {
    **{f"{tasks:,} tasks": {"tasks": tasks} for tasks in (600, 1200, 2400, 4500)},
    "doubled CPU": {"cpu_scale": 2},
    "doubled bandwidth": {"bandwidth_scale": 2},
    "1,000 hosts, 20,000 tasks": {"hosts": 1000, "tasks": 20_000},
}
ALIBABA = {"Alibaba": {}, "Alibaba, no headroom": {"headroom": 0}}
FIGURES = ("imbalance", "overload", "throughput", "mean_wait")


def quiet(event):
    pass


def show(title, rows, columns):
    """`rows` holds a dict of figures for each seed."""
    print(f"\n{title:<28}" + "".join(f"{column:>22}" for column in columns))
    for name, seeds in rows.items():
        values = np.array([[seed[column] for column in columns] for seed in seeds])
        cells = (
            f"{mean:.4f} ± {spread:.4f}" for mean, spread in zip(values.mean(0), values.std(0), strict=True)
        )
        print(f"{name:<28}" + "".join(f"{cell:>22}" for cell in cells), flush=True)


read_trace = cache(placement.read_trace)


def trial(given, seed):
    """One seed's rows, each with the title of its table and its name there."""
    trace, whole, rows = read_trace(given.path), given.what == "bitbrains", []

    def replay(model, **options):
        return placement.replay(trace, model, seed=seed, part=given.part, on_event=quiet, **options).summary

    def yardsticks():
        pooled, alone = (train(method=method) for method in ("pooled", "alone"))
        entrants = [("federated", model, [None]), ("pooled", pooled, [None])]
        entrants += [("personalised", model, model.centres), ("alone", alone, alone.centres)]
        for name, entrant, centres in entrants:
            for centre in centres:
                summary = replay(entrant, centre=centre, tasks=2400)
                figures = summary["policies"]["learned"] | {"f1": summary["category"]["f1"]}
                yield "Training, 2,400 tasks", name, figures

    train = partial(placement.train, trace, seed=seed, on_event=quiet)
    model = train(aggregation="plain" if given.quick else "paillier")
    for name, options in (SCENARIOS if whole else ALIBABA).items():
        if given.quick and "hosts" in options:
            continue
        summary = replay(model, **options)
        rows += ((name, *row) for row in (summary["policies"] | {"bound": summary["bound"]}).items())
        if options in ({}, {"tasks": 4500}):
            rows += (("Category", guess, summary[guess]) for guess in ("category", "constant_guess"))
        if (
            options == {"tasks": 2400} and not given.quick
        ):  # Now, while the trace remembers the rules' replays.
            rows += yardsticks()
    return rows


def report(found):
    tables = defaultdict(lambda: defaultdict(list))
    for title, name, row in found:
        tables[title][name].append(row)
    for title, rows in tables.items():
        first = next(iter(rows.values()))[0]
        show(title, rows, [name for name in (*FIGURES, "precision", "recall", "f1") if name in first])
        if "least-used" in rows:
            pairs = zip(rows["learned"], rows["least-used"], strict=True)
            print(
                f"learned beats least-used on {sum(a['imbalance'] < b['imbalance'] for a, b in pairs)} seeds"
            )


def speed(run):
    rng = np.random.default_rng(0)
    for count, tasks in ((32, 20_000), (5000, 3000)):
        cores = rng.choice([16.0, 32, 64], count)
        hosts = {"host": [f"h{n}" for n in range(count)], "cpu": cores, "memory": 4 * cores}
        placer = placement.Placer(hosts | {"cpu_used": cores * rng.random(count) / 2}, run)
        sizes, began = rng.choice([0.5, 1, 2, 4], tasks).tolist(), time.perf_counter()
        for number, size in enumerate(sizes):
            assert placer.place(str(number), cpu=size, memory=2 * size).category
            if number >= 200:
                placer.release(str(number - 200))
        print(
            f"{count:,} hosts: {tasks / (time.perf_counter() - began):,.0f} decisions a second, one at a time"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["bitbrains", "alibaba", "speed"])
    parser.add_argument("path")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--quick", action="store_true", help="plain sums; no 1,000 hosts, pooled or alone")
    parser.add_argument("--part", default="test", choices=["test", "validation"])
    given = parser.parse_args()
    if given.what == "speed":
        speed(given.path)
    else:
        with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("spawn")) as pool:
            report(row for rows in pool.map(partial(trial, given), given.seeds) for row in rows)
