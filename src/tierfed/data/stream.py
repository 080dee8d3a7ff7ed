"""Reads new data through a trained model's schema, a batch at a time."""

from collections.abc import Iterator

from tierfed.core.data_options import ReadOptions
from tierfed.core.errors import InputError
from tierfed.data import arrays, grids
from tierfed.data.corpus import Batch
from tierfed.data.schema import Schema
from tierfed.data.sources import KIND_NAMES, Source, kind_of

__all__ = ["Batch", "batches"]


def batches(source: Source, schema: Schema, options: ReadOptions, *, labelled: bool) -> Iterator[Batch]:
    """Model-ready batches with one row for each row of `source`, in order. See `Batch` for odd labels."""
    kind = kind_of(source)
    if isinstance(source, arrays.Pair):
        found = arrays.batches(source, schema, labelled=labelled)
    elif schema.signal:
        from tierfed.data.signals import reader

        found = reader.batches(source, schema, options, labelled=labelled)
    elif kind == schema.kind == "table":
        from tierfed.data.tables import streaming

        found = streaming.batches(source, schema, options, labelled=labelled)
    elif (
        kind == schema.kind
        or (kind == "array" and schema.kind != "table")
        or (kind == "image" and schema.pixels)
    ):
        found = grids.batches(source, schema, labelled=labelled)
    else:
        raise InputError(
            f"The model was trained on {KIND_NAMES[schema.kind]}, and this is {KIND_NAMES[kind]}. "
            f"Give it the same kind of data{', or an .npz file with x' if schema.kind == 'tensor' else ''}."
        )
    rows = 0
    for batch in found:
        rows += len(batch.x)
        yield batch
    if not rows:
        raise InputError("The data has no rows. Check that it was exported in full.")
