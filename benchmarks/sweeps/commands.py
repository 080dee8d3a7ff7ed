"""Commands that need no server. The usual table has 10,000 rows to train on, and 100,000 to score."""

import runpy
import tomllib
from pathlib import Path

import numpy as np

import tierfed
from sweeps import floors
from sweeps.tools import command, program, turbines


def work_of(run: str, rows: int, devices: int = 3) -> tuple[int, int]:
    """The steps of a finished run, and the rows in each if all its devices took theirs at once."""
    job = tomllib.loads(Path(run, "job.toml").read_text())
    batch = job["batch_size"] * devices
    trained = rows * 0.8 * (1 - job["validation"])
    return round(job["rounds"] * job["local_epochs"] * trained / batch), batch


def starting(scale):
    if scale == 1:
        yield "tierfed --help", command("--help"), program(floors.imports, "click", "pydantic.main")
        cost, (count, batch) = command("demo", "--out", "demo"), work_of("demo/federated", 9375)
        yield "tierfed demo", cost, program(floors.steps, "demo/data/test.csv", 3 * count, batch)
        run = "demo/federated"
        yield "tierfed export", command("export", run, "m.onnx"), program(floors.export)
        yield "tierfed track", command("track", run, "--tensorboard", "tb"), program(floors.events, 1000)


def training(scale):
    table = turbines("log.csv", rows := 10_000 * scale)
    for number, flags in enumerate(["", " --epsilon 3"]):
        cost = command("train", table, "--label", "iced", "--out", number, *flags.split())
        yield f"tierfed train{flags}", cost, program(floors.steps, table, *work_of(str(number), rows))


def engines(scale):
    table = turbines("log.csv", rows := 10_000 * scale)
    for number, flags in enumerate(["--engine processes", "--method split"]):
        few = "--rounds", 5, "--local-epochs", 1
        cost = command("train", table, "--label", "iced", "--out", number, *few, *flags.split())
        yield (
            f"tierfed train {flags}, 5 rounds",
            cost,
            program(floors.steps, table, *work_of(str(number), rows)),
        )


def reading(scale):
    tierfed.train(turbines("few.csv", 2000), label="iced", rounds=2, out="run")
    table = turbines("log.csv", 100_000 * scale)
    parse = program(floors.read, table)
    yield "tierfed inspect", command("inspect", table, "--label", "iced"), parse
    yield "tierfed budget", command("budget", table), parse
    yield "tierfed evaluate", command("evaluate", "run", table), program(floors.forward, table)
    cost = command("predict", "run", table, "--out", "out.csv")
    yield "tierfed predict", cost, program(floors.forward, table, "bare.csv")


def auditing(scale):
    table = turbines("log.csv", 10_000 * scale)
    tierfed.train(table, label="iced", rounds=2, local_epochs=1, out="run")
    yield "tierfed audit", command("audit", "run"), program(floors.forward, table)


def placing(scale):
    write = runpy.run_path(str(Path(__file__).parents[2] / "examples/placement/histories.py"))["write"]
    centres = [write(name, seed, 150 * scale) for seed, name in enumerate(["a", "b", "c"], 100)]
    tables = [f"a/{name}.csv" for name in ("hosts", "tasks", "usage")]
    cost = command("place", "train", *centres, "--out", "run")
    yield "tierfed place train", cost, program(floors.forward, tables[1])
    parse = program(floors.read, *tables)
    yield "tierfed place replay", command("place", "replay", "a", "--model", "run", "--out", "replay"), parse
    sizes = np.random.default_rng(0).choice([16, 32, 64], 100 * scale)
    Path("hosts.csv").write_text(
        "host,cpu,memory\n" + "".join(f"h{n},{c},{4 * c}\n" for n, c in enumerate(sizes))
    )
    yield "tierfed place assign", command("place", "assign", "hosts.csv", tables[1], "--model", "run"), parse


PARTS = {part.__name__: part for part in (starting, training, engines, reading, auditing, placing)}
