"""The least that each kind of work needs. `python floors.py NAME ARGUMENTS` runs one with only its own imports."""

import contextlib
import importlib
import sys
from pathlib import Path


def _mlp(width):
    from torch import nn

    layers = [nn.Linear(width, 128), nn.SiLU(), nn.Linear(128, 32), nn.LayerNorm(32), nn.SiLU()]
    return nn.Sequential(*layers, nn.Linear(32, 2))


def _numbers(path):
    import polars as pl
    import torch

    return torch.from_numpy(read(path).select(pl.col(pl.Float64).fill_null(0).cast(pl.Float32)).to_numpy())


def imports(*names):
    """its libraries' imports"""
    for name in names:
        importlib.import_module(name)


def read(*paths):
    """polars.read_csv"""
    import polars as pl

    return [pl.read_csv(path, try_parse_dates=True) for path in paths][-1]


def forward(path, out=None):
    """read_csv, a bare forward pass and any output"""
    import polars as pl
    import torch

    model = _mlp((x := _numbers(path)).shape[1])
    with torch.no_grad():
        shares = torch.cat([model(part).softmax(1) for part in x.split(4096)])
    if out:
        pl.DataFrame(shares.numpy()).write_csv(out)


def steps(x, count, batch):
    """bare PyTorch steps over as many rows"""
    import torch

    x = _numbers(x) if isinstance(x, str) else torch.from_numpy(x)
    model, y = _mlp(x.shape[1]), (x[:, 0] > 0).long()
    for _ in range(int(count)):
        rows = torch.randint(len(x), (int(batch),))
        loss = torch.nn.functional.cross_entropy(model(x[rows]), y[rows])
        gradients = torch.autograd.grad(loss, weights := list(model.parameters()))
        with torch.no_grad():
            torch._foreach_add_(weights, gradients, alpha=-1e-4)


def join(pairs):
    """numpy.concatenate of the pairs"""
    import numpy as np

    return [np.concatenate([pair[part] for pair in pairs]) for part in (0, 1)]


def export():
    """torch.onnx.export of a bare model"""
    import torch

    shapes = ({0: torch.export.Dim("batch")},)
    torch.onnx.export(
        _mlp(12).eval(), (torch.zeros(2, 12),), "bare.onnx", dynamic_shapes=shapes, verbose=False
    )


def load(path):
    """building the model and reading its weights"""
    from safetensors.torch import load_file

    return _mlp(12), load_file(path)


def events(count):
    """tensorboardX writing as many values"""
    from tensorboardX import SummaryWriter

    with SummaryWriter("bare-events") as writer:
        for step in range(int(count)):
            writer.add_scalar("value", 0.5, step)


def write(size):
    """writing and flushing the bytes"""
    import os

    with Path("bare.bin").open("wb") as file:
        file.write(bytes(int(size)))
        file.flush()
        os.fsync(file.fileno())


def receive(port, send, count):
    """paho-mqtt receiving as many messages"""
    from paho.mqtt import client as mqtt

    client, seen = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2), []
    client.on_subscribe, client.on_message = lambda *_: send(b"bare/heat"), lambda *_: seen.append(1)
    client.connect("127.0.0.1", port)
    client.subscribe("bare/#", 1)
    while len(seen) < count:
        client.loop()


def insert(count):
    """inserting as many rows in SQLite"""
    import sqlite3

    with contextlib.closing(sqlite3.connect("bare.db")) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS bare (at REAL, value TEXT)")
        db.executemany("INSERT INTO bare VALUES (?, 'yes')", ((at,) for at in range(int(count))))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
