"""Times every command, Python call and HTTP route beside its floor, on a small input and on a tenfold one.

    python benchmarks/sweep.py                          every part, in about five minutes
    python benchmarks/sweep.py reading --keep s.json    some parts, ranked with those that the file already holds

A floor is the least that the work needs, such as importing PyTorch, `polars.read_csv` and a bare forward pass.
Floors are plain programs, so a command that spares Python's cycle collector can come in a little below one.
All data is generated here, and no other benchmark uses it. Commands are timed from start to exit, in a process
each. Calls are timed after their imports. A route's time is the server's own, from its log of a real job.
"""

import argparse
import contextlib
import inspect
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import click
from sweeps import calls, commands, served

import tierfed
from tierfed.cli.main import cli

PARTS = commands.PARTS | calls.PARTS | served.PARTS
SCALES = (1, 10)


def command_names(group: click.Group, prefix: str) -> list[str]:
    return [
        name
        for word, command in group.commands.items()
        for name in (
            command_names(command, f"{prefix} {word}")
            if isinstance(command, click.Group)
            else [f"{prefix} {word}"]
        )
    ]


def call_names() -> list[str]:
    """The public functions, and the public classes' methods."""
    names = []
    for name in tierfed.__all__:
        if inspect.isfunction(value := getattr(tierfed, name)):
            names.append(f"tierfed.{name}")
        elif value in (tierfed.Federation, tierfed.Model, tierfed.Result):
            names += [f"{name}.{key}" for key, own in vars(value).items() if callable(own) and key[0] != "_"]
        elif value in (tierfed.Job, tierfed.OnDemand):  # The other classes do no work of their own.
            names.append(f"tierfed.{name}")
    return names


def measure(part: str) -> dict[str, dict]:
    rows: dict[str, dict] = {}
    for scale in SCALES:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            os.environ["TIERFED_HOME"] = str(Path(folder, "home"))
            for name, cost, floor in PARTS[part](scale):
                print(f"{name} x{scale}: {cost.seconds:.4f} s", file=sys.stderr)
                row = rows.setdefault(name, {"part": part, "costs": [], "floors": []})
                row["costs"].append(cost._asdict())
                row["floors"].append(floor._asdict())
    return rows


def distance(row: dict) -> float:
    return max(c["seconds"] / f["seconds"] for c, f in zip(row["costs"], row["floors"], strict=True))


def outgrows(row: dict) -> str:
    """Allows for noise: a third more than the input grew, from at least 10 ms or 50 MB."""
    small, large = row["costs"][0], row["costs"][-1]
    limit, least = 4 / 3 * SCALES[1] / SCALES[0], {"seconds": 0.01, "megabytes": 50}
    grown = [key for key in least if large[key] > limit * max(small[key], least[key])]
    return f"  OUTGROWS ITS INPUT in {' and '.join(grown)}" if grown else ""


def show(rows: dict[str, dict]) -> None:
    print(f"{'':58}{'small: s':>9}{'floor':>9}{'tenfold: s':>11}{'floor':>9}{'MB':>6}{'times':>7}  floor")
    for name, row in sorted(rows.items(), key=lambda item: -distance(item[1])):
        cells = [
            f"{cost['seconds']:{width}.4f}{floor['seconds']:9.4f}"
            for cost, floor, width in zip(row["costs"], row["floors"], (9, 11), strict=False)
        ]
        last, floor = row["costs"][-1], row["floors"][-1]["what"]
        print(
            f"{name:58.58}{''.join(cells):38}{last['megabytes']:6.0f}{distance(row):7.1f}  {floor}{outgrows(row)}"
        )
    wanted = [*command_names(cli, "tierfed"), *call_names(), *served.route_names()]
    missing = [
        one for one in wanted if not any(re.match(rf"{re.escape(one)}($|[ :])", name) for name in rows)
    ]
    print(f"\nNot covered ({len(missing)} of {len(wanted)}): {'; '.join(missing) or 'nothing'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--keep", type=Path, help="a file that gathers the figures of several calls")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    rows = json.loads(args.keep.read_text()) if args.keep and args.keep.exists() else {}
    for part in args.parts or ([] if rows else PARTS):
        rows = {name: row for name, row in rows.items() if row["part"] != part} | measure(part)
        if args.keep:
            args.keep.write_text(json.dumps(rows))
    show(rows)


if __name__ == "__main__":
    main()
