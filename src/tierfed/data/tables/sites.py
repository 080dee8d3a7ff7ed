"""Lines up the columns of several tables by name, and says how sites differ."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tierfed.core.errors import InputError, nearest
from tierfed.data.schema import Column, Schema
from tierfed.data.tables.cells import Cells
from tierfed.data.tables.table import Table
from tierfed.data.words import listing, name_key

_LABEL_NAMES = re.compile(r"label|target|class|outcome|fail|fault|attack|diagnos|result|status|churn|^y$")
_COMPARED_SITES = 50


def all_names(tables: Sequence[Table]) -> dict[str, str]:
    """Every column's key, with the first table's spelling of it."""
    names: dict[str, str] = {}
    for table in tables:
        names |= {key: name for key, name in table.by_key.items() if key not in names}
    return names


def resolve(name: str, option: str, names: dict[str, str], table: Table) -> str:
    if name_key(name) not in names:
        unnamed = "" if table.named else f" {table.source} has no header; if it has one, give --header-row."
        raise InputError(
            f"{option} names {name!r}, but {table.source} has no such column.{nearest(name, names.values())} "
            f"Its columns are {listing(names.values(), 45)}.{unnamed}"
        )
    return names[name_key(name)]


def resolve_all(wanted: Sequence[str], option: str, names: dict[str, str], table: Table) -> set[str]:
    """As `resolve`, for a list that was cut at commas, which a name such as "Weight, kg" also has."""
    found, rest = set(), list(wanted)
    while rest:
        joins = [(n, glue.join(rest[:n])) for n in range(len(rest), 0, -1) for glue in (", ", ",")]
        used, name = next((join for join in joins if name_key(join[1]) in names), joins[-1])
        found.add(resolve(name, option, names, table))
        rest = rest[used:]
    return found


def ask_for_label(table: Table) -> InputError:
    few = [name for name in reversed(table.names) if 2 <= table.sample[name].n_unique() <= 10]
    named = [name for name in table.names if _LABEL_NAMES.search(name_key(name))]
    likely = list(dict.fromkeys([*named, *few[:3]])) or table.names[-1:]
    return InputError(
        f"Say which column to predict, with --label. Likely: {listing(likely, 5)}. "
        f"The columns of {table.source} are {listing(table.names, 45)}."
    )


def check_alike(tables: Sequence[Table]) -> None:
    """Refuses tables whose columns cannot be matched."""
    first = tables[0]
    for table in tables[1:]:
        if table.named != first.named:
            named, unnamed = (table, first) if table.named else (first, table)
            raise InputError(
                f"{named.source} has a header and {unnamed.source} has none, so their columns cannot be matched. "
                "Give both the same header, or set --header-row."
            )
        if not table.named and len(table.names) != len(first.names):
            raise InputError(
                f"{table.source} has {len(table.names)} columns and {first.source} has {len(first.names)}. Without "
                "headers they cannot be matched. Add a header row to each."
            )
        shared = table.by_key.keys() & first.by_key.keys()
        if 2 * len(shared) <= min(len(table.names), len(first.names)):
            raise InputError(
                f"{table.source} and {first.source} share too few columns to train one model: only the first has "
                f"{listing(n for k, n in table.by_key.items() if k not in shared)}, and only the second has "
                f"{listing(n for k, n in first.by_key.items() if k not in shared)}. Give them the same names."
            )


def conform(table: Table, schema: Schema, *, labelled: bool) -> None:
    """Checks that `table` has what `schema` reads. A headerless one may lack the label, which shifts the rest."""
    if schema.unnamed_columns and not table.named and len(table.names) != schema.unnamed_columns:
        trained = [f"column{place}" for place in range(1, schema.unnamed_columns + 1)]
        last = max(trained.index(column.name) for column in schema.columns)
        without_label = [name for name in trained if name != schema.label]
        before_label = schema.label is None or last < trained.index(schema.label)
        if before_label and last < len(table.names) < len(trained):
            pass  # Only columns after the last input are gone.
        elif len(table.names) == len(without_label):
            table.by_key = dict(zip(without_label, table.names, strict=True))
        else:
            raise InputError(
                f"{table.source} has no header and {len(table.names)} columns, where training had {len(trained)}. "
                "Give the same columns, with or without the label."
            )
    needed = [column.name for column in schema.columns if not column.optional]
    if absent := [name for name in needed if table.find(name) is None]:
        unused = [name for key, name in table.by_key.items() if key not in map(name_key, needed)]
        hint = nearest(absent[0], unused) if table.named else " It seems to have no header; see --header-row."
        raise InputError(
            f"{table.source} lacks {listing(absent)}, which the model reads.{hint} Add or rename the columns; "
            "their cells may be empty."
        )
    if labelled and schema.task != "anomaly" and schema.label and table.find(schema.label) is None:
        raise InputError(
            f"{table.source} lacks the label column {schema.label!r}.{nearest(schema.label, table.names)} "
            "Add or rename it."
        )


def lacking(tables: Sequence[Table], names: Sequence[str]) -> list[str]:
    notices = []
    for table in tables:
        if absent := [name for name in names if table.find(name) is None]:
            hint = nearest(absent[0], [n for n in table.names if any(t.find(n) is None for t in tables[:20])])
            notices.append(f"Warning: {table.source} lacks {listing(absent)}; read as missing there.{hint}")
    return notices[:5] + [f"Warning: {len(notices) - 5:,} more sites lack columns."] * (len(notices) > 5)


def differences(column: Column, sites: Sequence[Cells]) -> list[str]:
    """What sets one site's encoded values of `column` apart from all the others'."""
    sites = [
        cells for cells in sites[:_COMPARED_SITES] if cells.table.find(column.name) and len(cells.values)
    ]
    if len(sites) < 2:
        return []
    if column.type == "category":
        held = [
            {column.values[int(c)] for c in np.unique(s.values) if c < len(column.values)} - {""}
            for s in sites
        ]
        holders = Counter(value for values in held for value in values)
        return [
            f"Only {cells.table.source} has {listing(own, 4)} in column {column.name!r}."
            for cells, values in zip(sites, held, strict=True)
            if (own := sorted(value for value in values if holders[value] == 1))
        ][:2]
    samples = [cells.values[:: max(1, len(cells.values) // 5000)] for cells in sites]
    ranges = {
        at: np.quantile(known, [0.05, 0.95])
        for at, sample in enumerate(samples)
        if len(known := sample[~np.isnan(sample)]) >= 20
    }
    for at, (low, high) in ranges.items():
        others = np.array([span for other, span in ranges.items() if other != at]).reshape(-1, 2)
        if column.type == "number" and len(others) and np.ptp(others) > 0:
            least, most = others.min(), others.max()
            if max(low - most, least - high) > min(most - least, high - low) / 2:
                return [
                    f"Warning: column {column.name!r} runs from {low:g} to {high:g} in {sites[at].table.source}, but "
                    f"from {least:g} to {most:g} elsewhere. Check its unit, and how missing values are written."
                ]
    return []
