"""Deals rows to devices, and sets some of each device's rows aside.

Ordinarily shares are exact and stratified by class. Under privacy each row draws its own lot from its content, so that
nothing about it depends on any other row.
"""

from collections.abc import Callable

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.data_options import Partition
from tierfed.core.errors import InputError

TRAIN, VALIDATION, HOLDOUT = range(3)
Lots = Callable[[int], Floats] | None  # Under privacy, `fingerprint.lots`.
_NEIGHBOURS = 1 << 15


def narrow(numbers: Array) -> Array:
    """Whole numbers from 0 in the smallest type that holds them."""
    return numbers.astype(np.min_scalar_type(int(numbers.max(initial=0))), copy=False)


def sorted_by(keys: Array, rows: Ids) -> Ids:
    """`rows` in the order of `keys[rows]`, keeping ties in place. Narrow keys get NumPy's radix sort."""
    return rows[np.argsort(narrow(keys)[rows], kind="stable")]


def shuffled(rows: Ids, partition: Partition, rng: np.random.Generator) -> Ids:
    """Dealing in turn needs only neighbours mixed, which keeps every later pass in the processor's cache."""
    order = rows.copy()
    step = _NEIGHBOURS if partition.kind in ("iid", "by") else len(rows)
    for start in range(0, len(rows), step):
        rng.shuffle(order[start : start + step])
    return order


def deal(
    partition: Partition, devices: int, classes: Ids, order: Ids, rng: np.random.Generator, lots: Lots
) -> Ids:
    """Each row's device. `order` has the rows to deal, sorted by class and shuffled within each."""
    turns = narrow(np.arange(devices))
    owners: Array = np.zeros(len(classes), turns.dtype)
    if partition.kind == "iid":
        if lots and devices > 1:
            return (lots(TRAIN) * devices).astype(np.int64)
        owners[order] = np.tile(turns, -(-len(order) // devices))[: len(order)]
        return owners

    count = int(classes.max()) + 1
    drawn = lots(TRAIN) if lots else None
    holders = _holders(int(partition.amount), devices, count, rng) if partition.kind == "classes" else None
    bounds = np.searchsorted(classes[order], np.arange(count + 1))
    for label in range(count):
        rows = order[bounds[label] : bounds[label + 1]]
        if holders is None:
            shares = rng.dirichlet(np.full(devices, partition.amount))
        else:
            shares = (holders == label).any(axis=1).astype(np.float64)
        places = (np.arange(len(rows)) + 0.5) / max(len(rows), 1) if drawn is None else drawn[rows]
        edges = np.cumsum(shares)
        owners[rows] = np.searchsorted(edges / edges[-1], places, side="right")
    return owners


def _holders(each: int, devices: int, classes: int, rng: np.random.Generator) -> Ids:
    """The `each` classes of every device, such that all classes are held about equally often."""
    if each > classes:
        raise InputError(f"classes:{each} asks for more than the data's {classes} classes. Lower it.")
    if each * devices < classes:
        raise InputError(
            f"{devices} devices with classes:{each} cannot hold all {classes} classes, so rows would be lost. "
            f"Use classes:{-(-classes // devices)}, or at least {-(-classes // each)} devices."
        )
    return rng.permutation(classes)[np.arange(devices * each).reshape(devices, each) % classes]


def set_aside(
    owners: Ids, order: Ids, holdout: float, validation: float, rng: np.random.Generator, lots: Lots
) -> Array:
    """TRAIN, VALIDATION or HOLDOUT for each row. `validation` is a share of what `holdout` leaves."""
    roles = np.full(len(owners), TRAIN, np.uint8)
    rows = sorted_by(owners, order) if (holdout or validation) and not lots else order
    # Each role has its own stream, so that asking for validation rows never moves the held-out ones.
    for role, share, stream in zip((HOLDOUT, VALIDATION), (holdout, validation), rng.spawn(2), strict=True):
        if share:
            taken = lots(role)[rows] < share if lots else _evenly(np.bincount(owners[rows]), share, stream)
            roles[rows[taken]] = role
            rows = rows[~taken]
    return roles


def _evenly(sizes: Ids, share: float, rng: np.random.Generator) -> Array:
    """Marks evenly spaced rows in each run of `sizes`, from a random start, but never a whole run."""
    phases: Floats = rng.random(len(sizes))
    counts = np.clip(np.floor(sizes * share + phases).astype(np.int64), 0, np.maximum(sizes - 1, 0))
    run = np.repeat(np.arange(len(sizes)), counts)
    nth = np.arange(len(run)) - (np.cumsum(counts) - counts)[run]
    places = ((nth + rng.random(len(sizes))[run]) * sizes[run] / counts[run]).astype(np.int64)
    taken = np.zeros(sizes.sum(), bool)
    taken[(np.cumsum(sizes) - sizes)[run] + places] = True
    return taken
