"""Runs jobs in the field under faults, with real processes and the real commands. Linux only.

    python benchmarks/faults.py                 # everything but churn
    python benchmarks/faults.py kills device    # some of: kills device edge disk network engine
    python benchmarks/faults.py churn --table TABLE.csv --label COLUMN

The scenarios and their checks are those of the tests, at full length. A broken promise stops the run.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import tierfed

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from deploy import namespaces, scenarios
from deploy.rig import Rig

PRIVATE = {"epsilon": 3}
KILLED_RUNS = [({}, 20), ({"aggregation": "plain"}, 15), (PRIVATE, 10)] * 2 + [
    (PRIVATE | {"aggregation": "plain"}, 10)
]


def federation(folder):
    return Rig(folder, commands=True)


def kills(folder, args):
    with federation(folder) as rig:
        rig.populate(north=4, south=3)
        for number, (options, count) in enumerate(KILLED_RUNS):
            with scenarios.job(rig, rounds := 4 * count + 10, **options) as figures:
                moments = scenarios.kills(rig, args.seed + number, count)
            yield options or "masked", {"kills": sum(moment < rounds for moment in moments), **figures}


def device(folder, args):
    with federation(folder) as rig:
        rig.populate(north=4)
        for aggregation in ("masked", "plain"):
            with scenarios.job(rig, aggregation=aggregation) as figures:
                figures["seconds"] = [round(scenarios.dead_device(rig, args.seed + n), 1) for n in range(4)]
            yield aggregation, figures


def edge(folder, args):
    with federation(folder) as rig, scenarios.job(rig.populate(north=3, south=3), 30) as figures:
        figures["seconds"] = scenarios.dead_edge(rig)
    yield "for good", figures


def disk(folder, args):
    with federation(folder) as rig, scenarios.job(rig.populate(north=3), 60) as figures:
        figures |= {name: scenarios.full_disk(rig, name) for name in ("north", "cloud", "site1")}
    yield "each in turn", figures


def network(folder, args):
    if reason := namespaces.missing():
        yield "skipped", reason
    else:
        yield (
            "20% lost",
            scenarios.bad_network(folder, lossy_rounds=8, cut_seconds=30, edges=2, commands=True),
        )


def engine(folder, args):
    for devices, options in ((3, {"rounds": 20}), (6, {"edges": 2, "rounds": 20}), (3, PRIVATE)):
        yield options, scenarios.same_as_local(folder, devices, **options)
    for name, options in {"parent": {}, "all": {}, "all, private": PRIVATE}.items():
        (own := folder / name).mkdir()
        yield f"killed {name}", scenarios.killed_engine(own, everyone=name != "parent", **options)


def churn(folder, args):
    """SPEI-FL's setting: edges of 5 and 10 devices, of which two join late, one leaves and two move."""
    rows = pl.read_csv(args.table, infer_schema_length=None).sample(fraction=1, shuffle=True, seed=args.seed)
    rows, paths = rows.head(args.rows), [folder / f"{number}.csv" for number in range(15)]
    rows[: len(rows) // 5].write_csv(test := folder / "test.csv")
    for path, part in zip(paths, np.array_split(np.arange(len(rows) // 5, len(rows)), 15), strict=True):
        rows[part].write_csv(path)
    places = ["north"] * 4 + ["south"] * 9 + ["north", "south"]

    def scores(rig):
        counts = [record["devices"] for record in rig.finish(900).history]
        metrics = tierfed.evaluate(folder / rig.job, test)["metrics"]
        return {"fewest": min(counts), "most": max(counts), "last": counts[-1], **metrics}

    with federation(folder) as rig:
        rig.populate(north=0, south=0)
        names = [rig.device(place, path) for place, path in zip(places, paths, strict=True)]
        rig.submit(label=args.label)
        yield "still", scores(rig)
        for name in names[-2:]:
            rig.members[name].process.terminate()
            rig.members[name].process.wait()
        rig.submit(label=args.label, devices=13)
        rig.until(lambda: rig.reached() >= 5)
        for name in names[-2:]:
            rig.members[name].start()
        rig.move("site1", "south")
        rig.until(lambda: rig.reached() >= 40)
        rig.members["site5"].process.terminate()
        rig.move("site6", "north")
        yield "churning", scores(rig)
        assert rig.members["site1"].said("edge south") and rig.members["site6"].said("edge north")


def main():
    known = {scenario.__name__: scenario for scenario in (kills, device, edge, disk, network, engine, churn)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(known)[:-1])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--table", help="For churn: a CSV file.")
    parser.add_argument("--label", help="Its column to predict.")
    parser.add_argument("--rows", type=int, default=30_000, help="How many of its rows to use.")
    args = parser.parse_args()
    if set(args.names) - known.keys() or ("churn" in args.names and not (args.table and args.label)):
        parser.error(f"Choose from {', '.join(known)}. Churn needs --table and --label.")
    for name in args.names:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TIERFED_HOME"] = str(Path(folder, "home"))
            for case, figures in known[name](Path(folder), args):
                print(f"{name}, {case}: {figures}", flush=True)


if __name__ == "__main__":
    main()
