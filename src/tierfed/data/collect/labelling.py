"""Labels that people give afterwards, from a table such as a maintenance log."""

from typing import Any

import numpy as np
import polars as pl

from tierfed.core.data_options import ReadOptions
from tierfed.core.errors import InputError
from tierfed.data.collect.readings import (
    MACHINE,
    TIME,
    UNTIL,
    Label,
    Malformed,
    moment_of,
    name_of,
    text_of,
    value_of,
)
from tierfed.data.schema import Column
from tierfed.data.sources import kind_of
from tierfed.data.tables.cells import Cells
from tierfed.data.tables.formats import open_table
from tierfed.data.words import listing

_MOST = 1_000_000


def label_of(label: Any, at: Any, until: Any, machine: str | None) -> Label:
    first, value = moment_of(at), value_of(label)
    last = first if until is None else moment_of(until)
    if last < first or value == "":
        raise Malformed("the label is empty, or ends before it starts")
    return (
        name_of(machine) if machine else "",
        first,
        last,
        text_of(value),
    )


def labels_in(source: Any, name: str, options: ReadOptions) -> list[Label]:
    """Rows that have no label are skipped. Any other fault refuses the whole table."""
    if kind_of(source) != "table":
        raise InputError(f"{source} is not a table. Give one, or a single label with at.")
    table = open_table(source, "the data frame", options, None)
    own = {key: table.find(key) for key in (name, TIME, UNTIL, MACHINE)}
    if not (own[name] and own[TIME]):
        raise InputError(
            f"{table.source} needs the columns {TIME!r} and {name!r}, and may have {UNTIL!r} and {MACHINE!r}. "
            f"It has {listing(table.names)}."
        )
    labels: list[Label] = []
    for chunk in table.chunks(()):
        absent = pl.repeat(None, chunk.frame.height, dtype=pl.String, eager=True)
        text, start, end, machine = (
            Cells.of(table, chunk.frame[column] if column else absent, chunk.rows) for column in own.values()
        )
        columns = _texts(text, numbers=True), _times(start), _times(end), _texts(machine, numbers=False)
        for row, label, first, last, where in zip(chunk.rows, *columns, strict=True):
            try:
                labels += [label_of(label, first, last, where)] if label != "" else []
            except Malformed as fault:
                raise InputError(f"{table.source}, row {row}: {fault}. Correct it.") from None
        if len(labels) > _MOST:
            raise InputError(f"{table.source} has over {_MOST:,} labels. Give it in parts, or use spans.")
    return labels


def _texts(cells: Cells, *, numbers: bool) -> list[Any]:
    found = cells.labels()
    texts = np.array([*found.texts, ""], object)[found.codes]
    if numbers and len(known := cells.clean.filter(~cells.gaps)) and known.str.contains(r"^[-0-9.,]+$").all():
        # They may have the file's decimal comma. Codes such as 007 become 7, as they do in a message.
        return ["" if np.isnan(number) else number for number in cells.numbers().tolist()]
    return list(texts)


def _times(cells: Cells) -> list[float | None]:
    since_1970 = cells.clean.filter(~cells.gaps).str.contains(r"^[0-9]{9,}([.,][0-9]+)?$").all()
    times = cells.numbers() if since_1970 else cells.encoded(Column(name=cells.name, type="date"))
    return [None if np.isnan(time) else time for time in times.tolist()]
