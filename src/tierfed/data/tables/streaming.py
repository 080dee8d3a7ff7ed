"""Reads a table through a trained schema, a chunk at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from tierfed.core.data_options import ReadOptions
from tierfed.data.arrays import batch_rows
from tierfed.data.corpus import Batch
from tierfed.data.labels import class_numbers
from tierfed.data.schema import Schema
from tierfed.data.tables import sites
from tierfed.data.tables.cells import encode
from tierfed.data.tables.formats import open_table
from tierfed.data.tables.gather import Gathered, input_slots, label_slot, plain_columns
from tierfed.data.transform import Scaled


def batches(source: Any, schema: Schema, options: ReadOptions, *, labelled: bool) -> Iterator[Batch]:
    table = open_table(source, "the data frame", options, schema)
    sites.conform(table, schema, labelled=labelled)
    labelled = labelled and bool(schema.label and table.find(schema.label))
    slots = input_slots(schema) + [label_slot(schema)] * labelled
    keys = {name: own for name in schema.keys if (own := table.find(name))}
    step = batch_rows(schema.input_shape)
    for chunk in table.chunks(plain_columns(table, slots)):
        gathered = Gathered(slots)
        gathered.add(table, [chunk])
        for slot, column in enumerate(schema.columns):
            encode(gathered.cells(slot), column)
        y = None
        if labelled:
            [cells] = gathered.cells(len(slots) - 1)
            regress = schema.task == "regress"
            y = cells.numbers(schema.label_unit) if regress else class_numbers(cells.labels(), schema)
        x = Scaled(gathered.keep(range(len(schema.columns))), schema)
        for start in range(0, x.shape[0], step):
            rows = np.arange(start, min(start + step, x.shape[0]))
            yield Batch(
                x[rows],
                None if y is None else schema.scale_target(y[rows]),
                {name: _trimmed(chunk.frame[own].slice(start, step)) for name, own in keys.items()},
            )


def _trimmed(column: pl.Series) -> pl.Series:
    return column.str.strip_chars() if column.dtype == pl.String else column
