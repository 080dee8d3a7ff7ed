"""Python calls that need no server, after a first call has paid for the imports."""

import tomllib
from pathlib import Path

import polars as pl

import tierfed
from sweeps import floors
from sweeps.commands import work_of
from sweeps.tools import arrays, call, turbines

QUIET = {"on_event": lambda event: None}


def tables(scale):
    few = turbines("few.csv", 2000)
    result = tierfed.train(few, label="iced", rounds=2, personalize_epochs=1, out="first", **QUIET)
    table = turbines("log.csv", rows := 10_000 * scale)
    cost = call(tierfed.train, table, label="iced", rounds=10, local_epochs=1, out="run", **QUIET)
    yield "tierfed.train: a table, 10 rounds", cost, call(floors.steps, table, *work_of("run", rows))
    sites = [turbines(f"{site}.csv", 200, site) for site in range(20 * scale)]
    yield "tierfed.inspect: a file a device", call(tierfed.inspect, sites), call(floors.read, *sites)

    table, model = turbines("log.csv", 100_000 * scale), tierfed.load("run")
    parse, forward = call(floors.read, table), call(floors.forward, table)
    yield "tierfed.inspect", call(tierfed.inspect, table, label="iced"), parse
    yield "tierfed.budget", call(tierfed.budget, table), parse
    yield "tierfed.evaluate", call(tierfed.evaluate, "run", table), forward
    yield "tierfed.predict", call(tierfed.predict, "run", table), forward
    cost = call(model.write_predictions, table, "out.csv")
    yield "Model.write_predictions", cost, call(floors.forward, table, "bare.csv")

    table = turbines("log.csv", 10 * scale)
    frame, forward = pl.read_csv(table), call(floors.forward, table)
    for name, trained in (("Model", model), ("Result", result)):
        yield f"{name}.predict: a few rows", call(trained.predict, frame), forward
        yield f"{name}.evaluate: a few rows", call(trained.evaluate, frame), forward
    if scale == 1:
        weights = call(floors.load, "run/model.safetensors")
        yield "tierfed.load", call(tierfed.load, "run"), weights
        yield "Result.personal", call(result.personal, "device1"), weights
        text = Path("run/job.toml").read_text().partition("\n")[2]
        parsed = call(tomllib.loads, text)._replace(what="parsing its file")
        yield "tierfed.Job", call(tierfed.Job, **tomllib.loads(text)), parsed
        floors.export()
        floors.events(1)
        graph = call(floors.export)
        yield "tierfed.export", call(tierfed.export, "run", "m.onnx"), graph
        yield "Model.export", call(model.export, "m.onnx"), graph
        yield "tierfed.track", call(tierfed.track, "run", tensorboard="tb"), call(floors.events, 100)
        yield "tierfed.audit", call(tierfed.audit, "first"), call(floors.forward, few)


def fleets(scale):
    """Ten rounds of 100 devices with four rows each, so nearly all is the cost of having a great fleet."""
    devices, options = 100_000 * scale, {"devices_per_round": 100, "rounds": 10, "local_epochs": 1, **QUIET}
    x, y = arrays(4 * devices)
    tierfed.train((x[:400], y[:400]), devices=100, **options)
    rounds = call(floors.steps, x, 10, 400)
    pairs = [(x[at : at + 4], y[at : at + 4]) for at in range(0, len(y), 4)]
    joining = call(floors.join, pairs)
    floor = joining._replace(seconds=joining.seconds + rounds.seconds)
    # The hungriest goes first, since memory that an earlier call has freed does not show.
    yield "tierfed.train: many pairs, with out", call(tierfed.train, pairs, out="run", **options), floor
    yield (
        "tierfed.train: one pair, many devices",
        call(tierfed.train, (x, y), devices=devices, **options),
        floor,
    )
    yield "tierfed.train: many pairs", call(tierfed.train, pairs, **options), floor
    yield (
        "tierfed.OnDemand",
        call(tierfed.train, tierfed.OnDemand(pairs.__getitem__, devices), **options),
        floor,
    )


PARTS = {part.__name__: part for part in (tables, fleets)}
