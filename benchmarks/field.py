"""Time and memory of a real federation on loopback, with TLS, started by the commands that users type.

    python benchmarks/field.py rounds              seconds a round, four devices
    python benchmarks/field.py edge                an edge's memory with 4 and with 40 devices
    python benchmarks/field.py huge                a model of 1 GB
    python benchmarks/field.py lite PYTHON TABLE LABEL [IGNORE]   peak memory of devices run by PYTHON

Each device holds four rows and takes one real step a round, so a round is almost all overhead. Memory is
that of a process and its children together, sampled fifty times a second.
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil
from torch import nn

import tierfed

FEATURES = 97


class Site(contextlib.ExitStack):
    """A federation's processes, and the memory of each."""

    def __init__(self) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.samples: dict[str, list[float]] = defaultdict(list)
        self._processes: dict[str, psutil.Process] = {}
        self._output("init")
        self._start("cloud", "cloud", "--port", 0).stdout.readline()
        self.federation = tierfed.Federation(self.folder / "federation")

    def _output(self, *words: object) -> str:
        command = [sys.executable, "-m", "tierfed", *map(str, words)]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=True).stdout

    def _start(self, name: str, *words: object, python: str = sys.executable) -> subprocess.Popen:
        output = subprocess.DEVNULL if words[0] == "device" else subprocess.PIPE
        command = [python, "-m", "tierfed", *map(str, words)]
        process = self.enter_context(subprocess.Popen(command, cwd=self.folder, stdout=output))
        self.callback(process.kill)
        self._processes[name] = psutil.Process(process.pid)
        return process

    def add_edge(self) -> None:
        code = self._output("invite", "--edge", "--name", "edge").strip()
        self._start("edge", "edge", code, "--port", 0, "--home", "edge").stdout.readline()

    def add_devices(self, files: list[Path], python: str = sys.executable) -> None:
        for number, (code, file) in enumerate(
            zip(self._output("invite", "--count", len(files)).split(), files, strict=True)
        ):
            name = f"device{number}"
            self._start(
                name,
                "device",
                code,
                file,
                "--home",
                name,
                "--allow",
                "plain",
                "--edge",
                "edge",
                python=python,
            )

    def arrays(self, count: int) -> list[Path]:
        rng, files = np.random.default_rng(0), [self.folder / f"{number}.npz" for number in range(count)]
        for file in files:
            np.savez(file, x=rng.standard_normal((4, FEATURES), np.float32), y=np.arange(4) % 2)
        return files

    def watch(self, *names: str) -> None:
        def sample() -> None:
            while not done.wait(0.02):
                for name in names:
                    with contextlib.suppress(psutil.Error):
                        family = [self._processes[name], *self._processes[name].children(recursive=True)]
                        size = sum(process.memory_info().rss for process in family) / 2**20
                        self.samples[name].append(size)

        self.callback((done := threading.Event()).set)
        threading.Thread(target=sample, daemon=True).start()

    def memory(self) -> str:
        return "; ".join(
            f"{name} {max(mb):.0f} MB at peak, {statistics.median(mb):.0f} mostly"
            for name, mb in self.samples.items()
        )

    def train(self, files: list[Path], parameters: int, **options: object) -> float:
        """The median round's seconds, the first left out."""
        hidden = parameters // (FEATURES + 3)
        model = nn.Sequential(nn.Linear(FEATURES, hidden), nn.Linear(hidden, 2))
        self.federation.submit(files[0], model=model, devices=len(files), holdout=0, lr=1e-6, **options)
        while self.federation.status()["jobs"][-1]["state"] not in ("done", "failed"):
            time.sleep(1)
        history = self.federation.fetch(model=model).history
        assert all(record["devices"] == len(files) for record in history), history
        return statistics.median(record["seconds"] for record in history[1:])


def rounds() -> None:
    with Site() as site:
        site.add_devices(files := site.arrays(4))
        for parameters, count in ((10**4, 60), (10**7, 7)):
            for aggregation in ("masked", "plain"):
                seconds = site.train(files, parameters, aggregation=aggregation, rounds=count)
                print(f"{parameters:>10,} parameters, {aggregation}: {seconds:.3f} s a round", flush=True)


def edge() -> None:
    for devices in (4, 40):
        with Site() as site:
            site.add_edge()
            site.watch("edge")
            site.add_devices(files := site.arrays(devices))
            seconds = site.train(files, 10**6, rounds=3)
            print(f"{devices} devices, masked: {site.memory()}; {seconds:.2f} s a round")


def huge() -> None:
    with Site() as site:
        site.add_edge()
        site.add_devices(files := site.arrays(2))
        site.watch("cloud", "edge", "device0")
        seconds = site.train(files, 2**28, aggregation="plain", rounds=2)
        print(
            f"1 GB, 2 devices, plain: {seconds:.0f} s a round;",
            site.memory(),
        )


def lite(python: str, table: str, label: str, ignore: str = "") -> None:
    with Site() as site:
        header, *rows = Path(table).read_bytes().splitlines(keepends=True)
        files = [site.folder / f"{number}.csv" for number in range(3)]
        for number, file in enumerate(files):
            file.write_bytes(b"".join([header, *rows[number::3]]))
        site.add_devices(files, python)
        site.watch(*(f"device{number}" for number in range(3)))
        site.federation.submit(files[0], label=label, ignore=ignore, devices=3)
        site.federation.wait()
        print(
            site.memory(),
            site.federation.fetch().summary["metrics"],
        )


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in ("rounds", "edge", "huge", "lite"):
        sys.exit(__doc__)
    globals()[sys.argv[1]](*sys.argv[2:])
