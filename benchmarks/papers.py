"""Reruns the experiments of the three papers behind tierfed, with its defaults, and writes one table.

    python benchmarks/papers.py DATA_FOLDER [split tiers placement] > table.md

docs/papers.md says where each data set is published, and where it goes in the folder.
Each figure is one run, with seed 0.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from accuracy import FLEET, Options, chests, connections, digits, flows, machines

import tierfed
from tierfed import placement

Row = tuple[str, str, str, str, str]
HEADINGS = "Paper", "Experiment", "Theirs", "Ours", "Constant guess", "Our data, and how it differs"


def scored(options: Options, **more: object) -> tuple[str, str]:
    """Our scores, and those of the constant guess."""
    summary = tierfed.train(**options | more).summary
    ours, guess = (
        f"{found['accuracy']:.2%}" + (f", F1 {found.get('f1', 0):.2f}" if "f1" in summary["metrics"] else "")
        for found in (summary["metrics"], summary["baseline"])
    )
    return ours, guess


def split(folder: Path) -> Iterator[Row]:
    same = "AI4I 2020, as theirs, with a fifth held out and the failure types left out"
    yield "Split, 3 devices", "97.56%", *scored(machines(folder), method="split"), same
    yield "Federated", "95.44%", *scored(machines(folder)), "The same"
    yield "Pooled", "97.85%", *scored(machines(folder), method="pooled"), "The same"
    cut, whole = (
        tierfed.train(**machines(folder), method=method, engine="processes", rounds=20).summary["cost"]
        for method in ("split", "fedavg")
    )
    change = cut["device_seconds"] / whole["device_seconds"] - 1
    how = "The same, with our small default model: CPU time of real processes over 20 rounds, networking included"
    yield "Devices' time, split against federated", "-41%", f"{change:+.0%}", "", how


def tiers(folder: Path) -> Iterator[Row]:
    mnist = digits(folder)
    quiet = "MNIST, as theirs, for 6 rounds. They add noise but state no epsilon; this run adds none"
    yield "Digits, 15 devices at 2 edges", "About 90%", *scored(mnist), quiet
    yield "At most 3 classes a device", "Lower", *scored(mnist, partition="classes:3"), "The same"
    noised = "The same, with 160 noisy steps: epsilon 3 for each record, at delta 1e-5"
    yield "With noise", "About 90%", *scored(mnist, rounds=None, epsilon=3), noised
    for options, what in (
        (flows(folder), "IoTID20's 1% sample, less identifiers and repeats, in place of BoT-IoT"),
        (
            connections(folder) | {"negative": "normal"},
            "NSL-KDD, whose test file has new kinds of attack; not IoT",
        ),
    ):
        yield "Attacks, at round 6", "86%", *scored(options, rounds=6), what
    with chests(folder, 0, ("guangzhou", "hannover")) as data:
        other = (
            "Two hospitals in place of the COVID-19 Radiography Database, held out by patient. One gave every COVID "
            "image, which makes that class too easy"
        )
        yield "Chest X-rays, 4 classes at 32x32", "30 to 50%", *scored(data | FLEET, image_size=32), other


def tasks(folder: Path) -> Iterator[Row]:
    found = placement.replay(folder / "bitbrains", hosts=32, tasks=4500).summary
    imbalance = {name: row["imbalance"] for name, row in found["policies"].items()}
    rivals = {
        "the best of FIFO, Fair and Capacity": min(imbalance[name] for name in ("fifo", "fair", "capacity")),
        "least-used": imbalance["least-used"],
    }
    trace = "150 VMs of Bitbrains, 32 hosts and 4,500 tasks; tested on other VMs and days"
    notes = ("-5.98% at best", trace), ("Not tried", "The same")
    for (rival, theirs), (claim, what) in zip(rivals.items(), notes, strict=True):
        yield f"Imbalance against {rival}", claim, f"{imbalance['learned'] / theirs - 1:+.1%}", "", what
    ours, guess = (f"{found[name]['f1']:.2f}" for name in ("category", "constant_guess"))
    labels = "The same. Labels are from what a task really used; they do not say where theirs are from"
    yield "Category, F1", "About 0.88", ours, guess, labels


PAPERS = {
    "split": ("Azeri et al.", split),
    "tiers": ("SPEI-FL", tiers),
    "placement": ("FLOM (retracted)", tasks),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("papers", nargs="*", help=f"any of {', '.join(PAPERS)}; all by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.papers) - set(PAPERS):
        parser.error(f"no paper {', '.join(sorted(unknown))}")
    for line in (HEADINGS, ["---"] * len(HEADINGS)):
        print("|", " | ".join(line), "|")
    for paper, rerun in (PAPERS[name] for name in arguments.papers or PAPERS):
        for row in rerun(arguments.folder):
            print("|", " | ".join((paper, *row)), "|", flush=True)
