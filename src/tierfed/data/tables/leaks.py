"""Finds columns that give the label away, so that good scores would mean nothing."""

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.data.labels import labelled
from tierfed.data.schema import Schema
from tierfed.data.words import listing

_ROWS = 30_000
_BINS = 32
_LEAST_ROWS = 10


def giveaways(x: Floats, y: Array, schema: Schema) -> list[str]:
    rows = np.random.default_rng(0).choice(len(y), min(len(y), _ROWS), replace=False)
    rows = rows[labelled(y[rows])]
    if len(rows) < 3 * _LEAST_ROWS or _constant(y[rows]):
        return []
    x, y = x[rows], y[rows]
    if schema.task == "regress":
        return [c.name for c, values in zip(schema.columns, x.T, strict=True) if _tracks(values, y)]
    y = np.unique(y, return_inverse=True)[1]
    return [
        column.name
        for column, values in zip(schema.columns, x.T, strict=True)
        if _reveals(values, y, ordered=column.type != "category")
    ]


def _constant(values: Array) -> bool:
    return bool(values.min() == values.max())


def _tracks(values: Floats, y: Floats) -> bool:
    """Whether the column is the label in another unit, or any rising or falling function of it."""
    known = ~np.isnan(values)
    if 2 * known.sum() < len(y) or _constant(values[known]) or _constant(y[known]):
        return False
    ranks = [np.searchsorted(np.sort(each[known]), each[known]) for each in (values, y)]
    return bool(abs(np.corrcoef(ranks[0], ranks[1])[0, 1]) > 0.9995)


def _reveals(values: Floats, y: Ids, *, ordered: bool) -> bool:
    classes = np.bincount(y)
    distinct = np.unique(values)
    few = not ordered or len(distinct) <= _BINS
    if not few:
        # Cuts at the classes' own extremes catch a threshold that even bins would straddle.
        cuts = [np.sort(values)[:: max(1, len(values) // min(_BINS, len(values) // _LEAST_ROWS))]]
        cuts += [np.sort(values[y == label])[:1] for label in range(min(len(classes), _BINS))]
        distinct = np.unique(np.concatenate(cuts))
    groups = np.searchsorted(distinct, values, side="right") - 1
    table = np.bincount(groups * len(classes) + y, minlength=len(distinct) * len(classes))
    table = table.reshape(len(distinct), len(classes))
    sizes = table.sum(axis=1)

    # The column alone gets nearly every row of every class right. Groups of one row prove nothing.
    right = np.where((table == table.max(axis=1, keepdims=True)) & (table > 1), table, 0).sum(axis=0)
    if (right / classes).mean() >= 0.98:
        return True
    # Or it marks a kind of the rare class, as a failure's type does: any unusual value means that class.
    rare = int(classes.argmin())
    if not few or len(classes) > 2 or classes[rare] > len(y) / 4:
        return False
    certain = table[table[:, rare] >= 0.99 * sizes, rare].sum()
    return bool(certain >= max(_LEAST_ROWS, 0.1 * classes[rare], 0.8 * (len(y) - sizes.max())))


def leak_warning(names: list[str]) -> str:
    return (
        f"Warning: {listing(names, 20)} {'gives' if len(names) == 1 else 'give'} the label away, so scores "
        f'will look too good. Unless known before the label is, leave out with --ignore "{",".join(names)}".'
    )
