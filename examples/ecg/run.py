"""Patients' monitors learn to tell heartbeats apart, while one patient moves from one hospital to another.

    python examples/ecg/run.py [RECORDS] [--out ecg-demo]

RECORDS is a folder of annotated WFDB records, one for each person. Without it, synthetic ones are made.
The cloud, two edges and each patient's device are processes of their own, which speak TLS on loopback.
Needs: pip install 'tierfed[wfdb]'
"""

import argparse
import contextlib
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from synthetic import write_record

import tierfed
from tierfed.report import terminal

HOSPITALS = {"north": "59.91,10.75", "south": "58.15,8.00"}
TIERFED = [sys.executable, "-m", "tierfed"]


class Town(contextlib.ExitStack):
    """Runs tierfed's commands in one folder, and stops them all at the end."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self.running = folder, {}
        self.federation = tierfed.Federation(folder / "federation")

    def run(self, *words: str) -> str:
        return subprocess.check_output(
            [*TIERFED, *words], cwd=self.folder, text=True, stderr=subprocess.DEVNULL
        )

    def start(self, name: str, *words: str) -> None:
        log = self.enter_context((self.folder / f"{name}.log").open("w"))
        process = self.enter_context(
            subprocess.Popen([*TIERFED, *words], cwd=self.folder, stdout=log, stderr=log)
        )
        self.callback(process.kill)
        self.running[name] = process

    def serve(self, name: str, *words: str) -> None:
        self.start(name, *words, "--port", "0")
        self.until(lambda: "listening" in (self.folder / f"{name}.log").read_text())

    def until(self, done: Callable[[], object]) -> None:
        while not done():
            for name, process in self.running.items():
                if process.poll() is not None:
                    sys.exit(f"{name} has stopped: {(self.folder / f'{name}.log').read_text()}")
            time.sleep(0.2)

    def whereabouts(self) -> dict[str, str | None]:
        status = self.federation.status()
        edges = {edge["id"]: edge["name"] for edge in status["edges"]}
        return {m["name"]: edges.get(m["edge"]) for m in status["members"] if m["role"] == "device"}


def federate(town: Town, patients: list[Path], sample: Path, rounds: int) -> None:
    town.run("init")
    town.serve("cloud", "cloud")
    for name, position in HOSPITALS.items():
        code = town.run("invite", "--edge", "--name", name).strip()
        town.serve(name, "edge", code, "--home", name, "--position", position)
    codes = town.run("invite", "--name", "patient", "--count", str(len(patients))).split()
    for number, (code, record) in enumerate(zip(codes, patients, strict=True), 1):
        name = f"patient-{number}"
        (town.folder / f"{name}.position").write_text(HOSPITALS["north" if number % 2 else "south"])
        town.start(name, "device", code, str(record), "--home", name, "--position", f"{name}.position")

    job = town.federation.submit(sample, devices=len(patients), rounds=rounds)
    town.until(lambda: (status := town.federation.status()["jobs"][0])["round"] or status["declined"])
    if declined := town.federation.status()["jobs"][0]["declined"]:
        sys.exit(f"Some devices declined the job, and their logs in {town.folder} say why: {declined}")
    before = town.whereabouts()["patient-1"]
    (town.folder / "patient-1.position").write_text(HOSPITALS["south"])
    town.until(lambda: town.whereabouts()["patient-1"] == "south")
    print(
        f"patient-1 moved from {before} to south, in round {town.federation.status()['jobs'][0]['round'] + 1}."
    )
    town.federation.wait(job)
    result = town.federation.fetch(job, out=town.folder / "run")
    print(f"Devices counted in each round: {[record['devices'] for record in result.history]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("records", nargs="?", type=Path)
    parser.add_argument("--out", type=Path, default=Path("ecg-demo"), help="a new folder")
    parser.add_argument(
        "--patients", type=int, default=6, help="people to train on; the rest are for the test"
    )
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    out = args.out.resolve()
    if out.exists():
        parser.error(f"{out} exists. Choose another --out.")
    folder = args.records or out / "records"
    if args.records is None:
        for number in range(1, args.patients + 3):
            write_record(folder, f"person{number:02}", number, rate=360 if number % 2 else 250)
    headers = sorted(folder.resolve().rglob("*.hea"))
    if not 3 <= args.patients < len(headers):
        parser.error(f"{folder} has {len(headers)} records. Train on at least 3, and leave one for the test.")

    (others := out / "others").mkdir(parents=True)
    for header in headers[args.patients :]:
        for file in header.parent.glob(f"{header.stem}.*"):
            shutil.copy(file, others)
    with Town(out) as town:
        # The sample shows the leads and their rate. None of its readings is sent.
        federate(town, headers[: args.patients], headers[0], args.rounds)
    print(f"On {len(headers) - args.patients} people who took no part:")
    terminal.evaluation(tierfed.evaluate(out / "run", others))
    tierfed.load(out / "run").write_predictions(others, out / "beats.csv")
    print(f"Each of their beats is in {out / 'beats.csv'}, and the report in {out / 'run/report.html'}.")


if __name__ == "__main__":
    main()
