"""Small tables and stand-in surveys for the data tests."""

import csv
import io

import numpy as np

from tierfed.core.data_options import DataOptions, ReadOptions
from tierfed.data.load import load
from tierfed.data.stream import batches


class Survey:
    """Adds devices' answers, with noise of `multiplier` times the sensitivity if that is not zero."""

    def __init__(self, groups, multiplier=0.0, seed=0):
        self.groups, self.multiplier, self.private = groups, multiplier, multiplier > 0
        self.rng = np.random.default_rng(seed)
        self.asked = []

    @classmethod
    def of(cls, loaded, multiplier=0.0):
        train = loaded.fleet.train
        return cls([train.of(device) for device in range(len(train))], multiplier)

    def ask(self, tally, *, sensitivity):
        self.asked.append((tally, sensitivity))
        total, noise = sum(tally(rows) for rows in self.groups), self.multiplier * sensitivity
        return total + self.rng.normal(0, noise, total.shape), noise


def machines(count=60, seed=0):
    """A header and rows of text."""
    rng = np.random.default_rng(seed)
    rows = [
        [
            f"{rng.normal(300, 2):.2f}",
            str(rng.integers(900, 3000)),
            ["pump", "big fan", "Presse à chaud"][row % 3],
            f"2024-{row % 12 + 1:02}-{row * 5 % 28 + 1:02}",
            str(rng.choice(["good", "bad"])),
        ]
        for row in range(count)
    ]
    return [["Air temp", "speed", "kind", "day", "state"], *rows]


def as_text(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return out.getvalue()


def changed(rows, column, change):
    return [rows[0], *([*row[:column], change(row[column]), *row[column + 1 :]] for row in rows[1:])]


def save(path, content):
    content = as_text(content) if isinstance(content, list) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(*sources, test=None, private=False, schema=None, **options):
    return load(sources, DataOptions(**options), test=test, private=private, schema=schema)


def ready(*sources, **options):
    loaded = read(*sources, **options)
    return loaded.scaled(Survey.of(loaded))


def everything(shards):
    return shards.x[np.arange(len(shards.y))]


def column(loaded, name):
    return loaded.fleet.train.x[:, loaded.schema.features.index(name)]


def streamed(source, schema, labelled=False, **options):
    """The inputs, labels and keys of all batches."""
    found = list(batches(source, schema, ReadOptions(**options), labelled=labelled))
    keys = {name: [key for batch in found for key in batch.keys[name]] for name in found[0].keys}
    y = np.concatenate([batch.y for batch in found]) if labelled else None
    return np.concatenate([batch.x for batch in found]), y, keys
