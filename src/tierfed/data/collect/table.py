"""A store's readings as one table, with its labels, and with what keeps it the same data set as it grows."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.errors import InputError
from tierfed.data.collect.intake import in_words
from tierfed.data.collect.readings import MACHINE, TIME, now
from tierfed.data.collect.settings import SECOND
from tierfed.data.collect.store import Rows, Store
from tierfed.data.partition import HOLDOUT

MAX_CELLS = 2**28
_CELLS_AT_ONCE = 2**22


@dataclass(frozen=True)
class Collected:
    frame: pl.DataFrame
    identity: str
    blocks: Ids  # The stretch of time that each row is in.
    account: str

    def lots(self, purpose: int) -> Floats:
        """Multiples of an irrational number spread evenly, and keep in step with no shift or machine cycle."""
        turn = np.uint64(0x9E3779B97F4A7C15 if purpose == HOLDOUT else 0x6A09E667F3BCC909)
        lots: Floats = (self.blocks.astype(np.uint64) * turn >> np.uint64(11)) / 2**53
        return lots


def collected(path: Path) -> Collected:
    """One snapshot, sorted by machine and time. A window that has not ended yet is left out."""
    with Store(path) as store, store.transaction():
        layout, counts, size = store.layout, store.counts(), 0
        pieces: dict[str, list[pl.DataFrame]] = {}
        for rows in _stretches(store):
            for machine, columns in rows.items():
                pieces.setdefault(machine, []).append(piece := pl.DataFrame(map(_column, columns.items())))
                if (size := size + piece.height * piece.width) > MAX_CELLS:
                    raise InputError(
                        f"{path} holds over {MAX_CELLS:,} cells. Lower its max_size, or collect into a new store "
                        "with every, which puts many readings in a row."
                    )
        frames = []
        for machine in sorted(pieces):
            frame = pl.concat(pieces.pop(machine), how="diagonal_relaxed")
            frame = frame.filter(pl.col(TIME) + layout.step <= now()) if layout.every else frame
            frame = frame.with_columns(pl.lit(machine or None, pl.String).alias(MACHINE))
            if layout.label:
                labels = _labels(store, machine, frame[TIME].to_numpy())
                frame = frame.with_columns(pl.Series(layout.label, labels.tolist(), pl.String))
            frames.append(frame)
    frame = pl.concat(frames, how="diagonal_relaxed") if frames else pl.DataFrame()
    if frame.is_empty():
        raise InputError(
            f"{path} has no rows yet ({in_words(counts)}). Let `tierfed collect` run for longer."
        )
    keys = [TIME] + [MACHINE] * (frame[MACHINE].null_count() < frame.height)
    shown = frame.select(*keys, pl.exclude(TIME, MACHINE)).with_columns(
        pl.col(TIME).cast(pl.Datetime("us")).dt.to_string("%Y-%m-%dT%H:%M:%S%.6fZ")
    )
    return Collected(shown, store.identity, frame[TIME].to_numpy() // layout.block_length, in_words(counts))


def _stretches(store: Store) -> Iterator[Rows]:
    for (packed,) in store.db.execute("SELECT rows FROM folded ORDER BY stop"):
        yield {
            machine: {
                name: np.array(column, object if _is_text(column) else None) for name, column in own.items()
            }
            for machine, own in json.loads(zlib.decompress(packed)).items()
        }
    (width,) = store.db.execute("SELECT COUNT(DISTINCT name) + 1 FROM channels").fetchone()
    start, carried = store.fact("floor") or 0, store.carried()
    while stop := store.stretch(start, min(200_000, _CELLS_AT_ONCE // width)):
        yield store.rows(start, stop, carried)
        start = stop


def _is_text(column: list[object]) -> bool:
    return not isinstance(column[0], int | float)


def _column(named: tuple[str, Array]) -> pl.Series:
    name, values = named
    if values.dtype == object:
        return pl.Series(name, values.tolist(), pl.String)
    return pl.Series(name, values, nan_to_null=True)


def _labels(store: Store, machine: str, starts: Ids) -> Array:
    """A span labels the rows that it touches, and a moment the row that stood then. The last to arrive wins."""
    layout, labels = store.layout, np.full(len(starts), None, object)
    if layout.unlabelled:
        labels[starts + layout.step <= now() - round(layout.label_wait * SECOND)] = layout.unlabelled
    query = "SELECT first, last, label FROM labels WHERE machine IN (?, '') ORDER BY rowid"
    if found := store.db.execute(query, (machine,)).fetchall():
        first, last = (np.array([span[end] for span in found], np.int64) for end in (0, 1))
        stop = np.searchsorted(starts, last, side="right")
        start = np.searchsorted(starts, first - layout.step, side="right")
        if not layout.every and len(starts):
            stood = (first == last) & (stop > 0) & (first - starts[stop - 1] <= layout.hold * SECOND)
            start[stood] = stop[stood] - 1
        for low, high, (*_, label) in zip(start.tolist(), stop.tolist(), found, strict=True):
            labels[low:high] = label
    return labels
