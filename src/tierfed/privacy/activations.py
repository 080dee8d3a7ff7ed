"""Differential privacy across a cut: a device releases one noised table, and all epochs train on that.

The layers before the cut must be fixed. Then a row of the table depends on one record alone. The number of
rows is noised too, and the table is filled up or cut down to it, in a secret order. So adding a record changes
at most one row, from one point of the clipping ball to another.
"""

import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.errors import InputError
from tierfed.data.fleet import Shards
from tierfed.data.schema import Schema
from tierfed.privacy.accounting import Charge
from tierfed.privacy.noise import clip_rows, noised

Forward = Callable[[Array], Floats]  # The layers before the cut. It must not mix rows.

LABEL_BOUND = 3.0  # For a regression's label, which is in standard deviations.
_LABEL_SHARE = 1 / 3
_PROBE_ROWS, _BLOCK = 64, 256


@dataclass(frozen=True)
class Release:
    """What one device's table costs."""

    count: Charge
    activations: Charge
    labels: Charge

    @classmethod
    def at(cls, noise: float, count: Charge) -> "Release":
        """Activations and labels that together cost one release with this noise."""
        return cls(
            count, Charge(noise / math.sqrt(1 - _LABEL_SHARE)), Charge(noise / math.sqrt(_LABEL_SHARE))
        )

    @classmethod
    def stated(cls, noise_multiplier: float) -> "Release":
        """From a run's summary, for playing its noise again. That does not say what the count cost."""
        return cls.at(noise_multiplier * math.sqrt(1 - _LABEL_SHARE), Charge(0.0))

    def spoiled_labels(self, classes: int) -> float:
        """About what share of the classes the noise changes."""
        y = np.zeros(4096, np.int64)
        return float(noised_labels(y, y == 0, min(classes, 1000), self.labels).astype(bool).mean())

    @property
    def charges(self) -> tuple[Charge, ...]:
        return self.count, self.activations, self.labels


def check_labels(schema: Schema, y: Array) -> None:
    if y.ndim > 1 or (schema.kind == "tensor" and y.dtype.kind == "f"):
        raise InputError(
            "Noise for labels needs one class for each row, or a number from a file, whose scale is known. Give "
            "such labels, or use fedavg with epsilon."
        )


def made_up_rows(schema: Schema, dtype: np.dtype, count: int) -> Array:
    """Rows that are like scaled input, and owe nothing to the data."""
    rows = np.random.default_rng(0).standard_normal((count, *schema.input_shape))
    if schema.kind == "table":
        rows[:, len(schema.numeric) :] = 0  # Flags and categories, nearly all of which are off.
    return (rows * (dtype.kind == "f")).astype(dtype)


def usual_activations(forward: Forward, schema: Schema, dtype: np.dtype) -> tuple[Floats, float]:
    """The centre of the activations, and their median distance from it, for made-up rows. So both are public."""
    found = forward(made_up_rows(schema, dtype, _PROBE_ROWS))
    centre = found.mean(axis=0)
    return centre, float(np.median(np.linalg.norm(found - centre, axis=1)))


def noised_activations(found: Floats, centre: Floats, clip: float, charge: Charge) -> Floats:
    return centre + noised(clip_rows(found - centre, clip), 2 * clip * charge.noise)


def noised_labels(y: Array, real: Array, classes: int, charge: Charge) -> Array:
    """Rows that are not `real` get only the noise. A class is the largest of its noised one-hot vector."""
    if y.dtype.kind == "f":
        bounded = np.nan_to_num(y).clip(-LABEL_BOUND, LABEL_BOUND) * real
        return noised(bounded, 2 * LABEL_BOUND * charge.noise).astype(y.dtype)
    votes = (y[:, None] == np.arange(classes)) & real[:, None]
    chosen: Array = noised(votes.astype(np.float32), math.sqrt(2) * charge.noise).argmax(axis=1)
    return chosen


def release(
    forward: Forward, shards: Shards, rows: Ids, schema: Schema, clip: float, cost: Release
) -> tuple[Floats, Array]:
    """Activations and labels that may leave the device. Pay `cost.charges` first, and call this only once."""
    centre, _ = usual_activations(forward, schema, shards.x[np.zeros(1, np.int64)].dtype)
    count = max(round(float(noised(np.array([float(len(rows))]), cost.count.noise)[0])), 1)
    lots = np.frombuffer(secrets.token_bytes(8 * max(count, len(rows))), np.uint64)
    places = np.argsort(lots)[:count]
    activations = np.empty((count, len(centre)), centre.dtype)
    labels = np.empty(count, shards.y.dtype if shards.y.dtype.kind == "f" else np.int64)
    for start in range(0, count, _BLOCK):
        block = slice(start, start + _BLOCK)
        real = places[block] < len(rows)
        found, y = np.tile(centre, (len(real), 1)), np.zeros(len(real), labels.dtype)
        if len(own := rows[places[block][real]]):
            found[real], y[real] = forward(shards.x[own]), shards.y[own]
        activations[block] = noised_activations(found, centre, clip, cost.activations)
        labels[block] = noised_labels(y, real, schema.outputs, cost.labels)
    return activations, labels
