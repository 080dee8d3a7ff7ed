"""Split learning with real processes and TLS on loopback, started by the commands that users type.

    python benchmarks/split_field.py cpu resnet|resnet-stem|mlp|TABLE LABEL [IGNORE]   against FedAvg
    python benchmarks/split_field.py delay TABLE LABEL [IGNORE]   lock-step and pipelined, 40 ms away
    python benchmarks/split_field.py mixed [CHOICE...]            half of the devices ten times slower
    python benchmarks/split_field.py move mlp|resnet              a hand-over between edges

Made-up rows serve wherever only time, memory and bytes are measured. Linux only.
"""

import asyncio
import contextlib
import signal
import socket
import statistics
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from field import Site
from torch import nn

import tierfed
from tierfed.deploy.split.tether import Line

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from resnet18 import ResNet18

ALLOW = "plain,activations,labels"
TURN = {
    "batch_size": 32,
    "local_epochs": 1,
    "holdout": 0,
    "task": "classify",
}  # The optimiser is the default, Adam.


def made(name: str) -> tuple[nn.Module, tuple[int, ...]]:
    torch.manual_seed(0)
    if name == "mlp":
        layers = nn.Linear(64, 1400), nn.ReLU(), nn.Linear(1400, 1400), nn.ReLU(), nn.Linear(1400, 10)
        return nn.Sequential(*layers), (64,)
    return ResNet18((3, 32, 32), 10, small_images=name == "resnet-stem"), (3, 32, 32)


class SplitSite(Site):
    def join(self, files: list[Path]) -> list[str]:
        names = [f"device{number}" for number in range(len(files))]
        for name, code, file in zip(
            names, self._output("invite", "--count", len(files)).split(), files, strict=True
        ):
            self._start(name, "device", code, file, "--home", name, "--allow", ALLOW)
        return names

    def made_up(self, devices: int, rows: int, shape: tuple[int, ...]) -> list[Path]:
        rng, files = np.random.default_rng(0), [self.folder / f"{number}.npz" for number in range(devices)]
        for file in files:
            np.savez(file, x=rng.standard_normal((rows, *shape), np.float32), y=np.arange(rows) % 10)
        return files

    def thirds(self, table: str) -> list[Path]:
        header, *rows = Path(table).read_bytes().splitlines(keepends=True)
        files = [self.folder / f"{number}.csv" for number in range(3)]
        for number, file in enumerate(files):
            file.write_bytes(b"".join([header, *rows[number::3]]))
        return files

    def job(self, files: list[Path], **options: object) -> tierfed.Result:
        self.federation.submit(files[0], devices=len(files), **options)
        while self.federation.status()["jobs"][-1]["state"] not in ("done", "failed"):
            time.sleep(0.5)
        result = self.federation.fetch(model=options.get("model"))
        assert all(record["devices"] == len(files) for record in result.history), result.history
        return result

    def slow_down(self, names: list[str], share: float) -> None:
        """Stops each device and its children whenever they have had more than `share` of a core, as a quota does."""

        def used(family: list[psutil.Process]) -> dict[int, float]:
            found = {}
            for process in family:
                with contextlib.suppress(OSError):
                    found[process.pid] = time.clock_gettime(~process.pid << 3 | 2)
            return found

        def tell(family: list[psutil.Process], what: int) -> None:
            for process in family:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(what)

        def hold(device: psutil.Process) -> None:
            family, before, credit, last, looked = [device], used([device]), 0.0, time.monotonic(), 0.0
            while not done.wait(0.005):
                if (now := time.monotonic()) - looked > 0.5:
                    family, looked = [device, *device.children(recursive=True)], now
                after = used(family)
                spent = sum(t - before.get(pid, t) for pid, t in after.items())
                credit, before, last = min(credit + share * (now - last), 0.002) - spent, after, now
                if credit < 0:
                    tell(family, signal.SIGSTOP)
                    time.sleep(-credit / share)
                    tell(family, signal.SIGCONT)

        done = threading.Event()
        for name in names:
            (thread := threading.Thread(target=hold, args=(self._processes[name],), daemon=True)).start()
            self.callback(thread.join)
        self.callback(done.set)

    def behind(self, round_trip: float) -> None:
        """Start the cloud again behind a proxy on loopback, which holds every byte back by half of `round_trip`."""
        front, back = socket.create_server(("127.0.0.1", 0)), socket.create_server(("127.0.0.1", 0))
        port = back.getsockname()[1]

        async def pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            later = asyncio.get_running_loop().call_later
            with contextlib.suppress(OSError):
                while data := await reader.read(2**16):
                    later(round_trip / 2, writer.write, data)
            later(round_trip, writer.close)

        async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answers, onward = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(pump(reader, onward), pump(answers, writer))

        async def serve() -> None:
            await (await asyncio.start_server(carry, sock=front)).serve_forever()

        back.close()
        self._processes["cloud"].kill()
        self._processes["cloud"].wait()
        address = f"https://127.0.0.1:{front.getsockname()[1]}"
        self._start("cloud", "cloud", "--port", port, "--address", address).stdout.readline()
        threading.Thread(target=asyncio.run, args=(serve(),), daemon=True).start()
        self.federation = tierfed.Federation(self.folder / "federation")


def cpu(what: str, label: str = "", ignore: str = "") -> None:
    seconds = {}
    for method in ("fedavg", "splitfed"):
        with SplitSite() as site:
            if label:
                files, options = (
                    site.thirds(what),
                    {"label": label, "ignore": ignore, "rounds": 20, "local_epochs": 2},
                )
            else:
                (model, shape), rows = made(what), {"mlp": 6400, "resnet": 320, "resnet-stem": 32}[what]
                files, options = site.made_up(3, rows, shape), {"model": model, "rounds": 2, **TURN}
            site.watch(site.join(files)[0])
            summary = site.job(files, method=method, **options).summary
            cost, cut = summary["cost"], summary.get("split", {}).get("cut")
            seconds[method] = cost["device_seconds"]
            print(
                f"{method}, cut {cut}: {seconds[method]:.2f} s of devices' CPU; {cost['bytes_up'] / 1e6:.1f} MB up, "
                f"{cost['bytes_down'] / 1e6:.1f} down; {site.memory()}",
                flush=True,
            )
    print(f"{1 - seconds['splitfed'] / seconds['fedavg']:.1%} less")


def delay(table: str, label: str, ignore: str = "") -> None:
    with SplitSite() as site:
        site.behind(0.04)
        site.join(files := site.thirds(table))
        options = {
            "label": label,
            "ignore": ignore,
            "rounds": 4,
            "local_epochs": 5,
            "batch_size": 64,
            "validation": 0,
        }
        for in_flight in (1, 16):
            result = site.job(files, method="splitfed", in_flight=in_flight, **options)
            seconds = statistics.median(record["seconds"] for record in result.history[1:])
            print(f"{in_flight} in flight: {seconds:.2f} s a round; {result.summary['metrics']}", flush=True)


def mixed(*choices: str) -> None:
    with SplitSite() as site:
        model, shape = made("mlp")
        names = site.join(files := site.made_up(6, 1600, shape))
        site.job(files, model="linear", rounds=1, batch_size=1600)  # So that every device has started.
        site.slow_down(names[:3], 0.1)
        for cut in choices or ("fedavg", "auto", "0", "1", "3"):
            how = {} if cut == "fedavg" else {"method": "splitfed", "cut": cut}
            result = site.job(files, model=model, rounds=3, **TURN, **how)
            rounds = [round(record["seconds"], 2) for record in result.history]
            print(
                f"{cut}: {statistics.mean(rounds[1:]):.2f} s a round {rounds}",
                result.summary.get("split"),
                flush=True,
            )


def move(what: str) -> None:
    """The pause is from the start of the move until the new edge has answered the next batch, less a usual batch."""
    ask, moves, waits = Line.ask, {}, []

    def timed(line: Line, path: str, body: bytes) -> object:
        start, edge = time.perf_counter(), path.startswith("batches") and moves.pop(len(waits), None)
        if edge:
            line.member.move(None, edge=edge)
        answer = ask(line, path, body)
        waits.extend([time.perf_counter() - start] * (path.startswith("batches")))
        return answer

    Line.ask = timed
    with SplitSite() as site:
        for name in ("north", "south"):
            code = site._output("invite", "--edge", "--name", name).strip()
            site._start(name, "edge", code, "--port", 0, "--home", name).stdout.readline()
        model, shape = made(what)
        files, code = site.made_up(1, 96, shape), site._output("invite").strip()
        device = {"home": site.folder / "device", "edge": "north", "allow": ALLOW}
        threading.Thread(target=tierfed.device, args=(code, files[0]), kwargs=device, daemon=True).start()
        options = {"model": model, "method": "split", "optimizer": "adam", "lr": 0.001, "batch_size": 8}
        options |= {"rounds": 1, "local_epochs": 1, "holdout": 0}
        still, usual = site.job(files, **options).model, statistics.median(waits)
        waits.clear()
        moves |= (planned := {3: "south", 6: "north", 9: "south"})
        moved = site.job(files, **options).model
        same = all(map(torch.equal, still.state_dict().values(), moved.state_dict().values()))
        first, *later = (f"{waits[at] - usual:.2f} s" for at in planned)
        print(
            f"To an edge that was idle: {first}. To one that has run the plan: {later}. The same bits: {same}"
        )


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in ("cpu", "delay", "mixed", "move"):
        sys.exit(__doc__)
    globals()[sys.argv[1]](*sys.argv[2:])
