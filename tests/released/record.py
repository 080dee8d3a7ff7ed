"""Stores small runs and a ledger as the installed release writes them: python record.py VERSION.

Run it once for each release. The tests then hold every later release to opening them.
"""

import contextlib
import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import tierfed
from tierfed.core.events import RoundEnded


def stop_after_a_round(event):
    if isinstance(event, RoundEnded):
        raise KeyboardInterrupt


def record():
    rng = np.random.default_rng(0)
    heat, kind = rng.normal(300, 2, 240).round(1), rng.choice(["lathe", "mill"], 240)
    wear = (heat - 300 + (kind == "mill") + rng.normal(0, 0.3, 240)).round(2)
    table = pl.DataFrame(
        {"heat": heat, "kind": kind, "wear": wear, "state": np.where(wear > 2, "bad", "good")}
    )
    table.write_csv("table.csv")
    table[:200].write_csv("capped.csv")  # Other data, since a budget binds every job on it.
    for name, shape in {"images": (1, 8, 8), "waves": (2, 24)}.items():
        np.savez(name, x=rng.integers(0, 256, (12, *shape), np.uint8), y=np.arange(12) % 3)

    def pair(name):
        with np.load(name) as file:
            return file["x"].astype(np.float32) / 255, file["y"]

    states = {"label": "state", "ignore": "wear", "model": "linear"}
    runs = {
        "classes": (table, states | {"model": "mlp", "personalize_epochs": 1}),
        "numbers": (table, {"label": "wear", "ignore": "state", "model": "linear"}),
        "private": (table[:200], states | {"epsilon": 2, "budget": 3}),
        "images": (pair("images.npz"), {"model": "cnn", "devices": 2}),
        "waves": (pair("waves.npz"), {"model": "cnn1d", "devices": 2}),
    }
    expected = {}
    for name, (data, options) in runs.items():
        result = tierfed.train(data, rounds=3, out=name, **options)
        expected[name] = result.predict(data).to_dict(as_series=False)
    expected["personal"] = tierfed.predict("classes", table, device="device2").to_dict(as_series=False)
    unfinished = states | {"rounds": 5, "method": "fedadam", "lr": 0.1}
    expected["unfinished"] = tierfed.train(table, **unfinished).predict(table).to_dict(as_series=False)
    with contextlib.suppress(KeyboardInterrupt):
        tierfed.train(table, out="unfinished", on_event=stop_after_a_round, **unfinished)
    expected["budget"] = tierfed.budget("capped.csv")
    Path("expected.json").write_text(json.dumps(expected))


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    archive = Path(__file__).with_name(f"runs-{sys.argv[1]}.tar.xz").resolve()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["TIERFED_HOME"] = "home"
        record()
        with tarfile.open(archive, "w:xz") as file:
            file.add(".", filter=anonymous)
