"""Parties that hold different columns of the same rows. Each table is read alone, and rows meet by id."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.data_options import DataOptions, ReadOptions
from tierfed.core.errors import InputError
from tierfed.data import arrays, fingerprint
from tierfed.data.corpus import Batch, Corpus, Request
from tierfed.data.describe import described
from tierfed.data.load import Loaded, dealt, read
from tierfed.data.schema import Schema
from tierfed.data.sources import device_names, kind_of
from tierfed.data.tables import sites
from tierfed.data.tables.alignment import Alignment, align
from tierfed.data.tables.formats import open_table
from tierfed.data.tables.leaks import giveaways, leak_warning
from tierfed.data.tables.notation import shared_notation
from tierfed.data.tables.table import Table
from tierfed.data.transform import Scaled
from tierfed.data.words import listing, name_key, natural

MOST_PARTIES = 100


@dataclass(frozen=True)
class Joined:
    """The rows that all parties have, as one device's."""

    loaded: Loaded
    names: list[str]
    features: list[Ids]  # Each party's places among the encoded columns.
    holder: int  # The party with the labels.
    counts: dict[str, Any]
    corpus: Corpus

    @property
    def columns(self) -> list[Ids]:
        """Each party's places in a row as the model gets it."""
        return [input_places(self.loaded.schema, own) for own in self.features]

    def description(self) -> dict[str, Any]:
        return described(self.corpus, self.loaded.notices) | {"alignment": self.counts}


def join(
    sources: Sequence[Any], options: DataOptions, id_column: str | None, test: Any, schema: Schema | None
) -> Joined:
    kinds = {"signal" if options.windowed else kind_of(source) for source in sources}
    if not 2 <= len(sources) <= MOST_PARTIES or kinds not in ({"table"}, {"tensor"}):
        raise InputError(
            f"vertical needs a table, or else an (x, y) pair, for each of 2 to {MOST_PARTIES} parties, with "
            "different columns of the same rows. For devices with different rows, use split or splitfed."
        )
    if schema and {schema.kind} != kinds:
        raise InputError("The earlier run was trained on another kind of data. Train a new model.")
    request = Request(options.model_copy(update={"devices": 1}), schema=schema)
    if kinds == {"tensor"}:
        corpus = read([_side_by_side(sources, id_column)], test, request)
        ends = np.cumsum([pair.x.shape[1] for pair in sources])
        features, holder, counts = np.split(np.arange(ends[-1]), ends[:-1]), 0, {"matched": corpus.sizes[0]}
    else:
        parties = _Parties(sources, options, id_column, schema, labelled=True)
        request.notices.extend(parties.notices)
        corpus, features, holder = parties.corpus, parties.features(), parties.holder
        counts = parties.alignment.counts()
        if test is not None:
            held = read([test], None, Request(options, schema=corpus.schema))
            corpus = replace(corpus, test=(held.x, held.y))
    return Joined(
        dealt(corpus, sources[:1], request), device_names(sources), features, holder, counts, corpus
    )


def _side_by_side(pairs: Sequence[arrays.Pair], id_column: str | None) -> arrays.Pair:
    """Tensors have no ids, so their labels are the one check that rows are in the same order."""
    if id_column is not None:
        raise InputError("Tensors have no columns by name. Leave out id_column, or give data frames.")
    if any(len(pair.x.shape) != 2 for pair in pairs):
        raise InputError(
            "For vertical, each party's x must be a matrix of rows and columns. Flatten its rows."
        )
    y = pairs[0].y
    if any(pair.x.shape[0] != len(y) or not np.array_equal(pair.y, y, equal_nan=True) for pair in pairs):
        raise InputError(
            "The parties' rows or labels differ. Tensors are aligned by position, so give each party the same "
            "rows in the same order with the same y, or give data frames and id_column."
        )
    return arrays.Pair(np.hstack([pair.x[np.arange(len(y))] for pair in pairs]), y)


class _Parties:
    def __init__(
        self,
        sources: Sequence[Any],
        options: DataOptions,
        id_column: str | None,
        schema: Schema | None,
        *,
        labelled: bool,
    ) -> None:
        self._options, self._given = options, schema
        tables = self._tables = [
            open_table(source, f"data frame {number}", options, schema)
            for number, source in enumerate(sources, 1)
        ]
        self._names = sites.all_names(tables)
        self._id = self._id_column(id_column)
        self.alignment: Alignment = align(tables, self._id)
        self.notices = self.alignment.notices()
        self._label = self._label_column() if labelled else None
        self.holder = next((at for at, table in enumerate(tables) if table.find(self._label or "")), 0)
        self._ignored, self._forced = (
            sites.resolve_all(wanted, option, self._names, tables[0])
            for wanted, option in ((options.ignore, "--ignore"), (options.categories, "--categories"))
        )
        self._check_columns()
        self._own = [
            read([source], None, self._request(table, holds_label=table is tables[self.holder]))
            for source, table in zip(sources, tables, strict=True)
        ]
        self.corpus = self._joined()

    def _id_column(self, name: str | None) -> str:
        if name is None:
            shared = [own for own in self._names.values() if all(table.find(own) for table in self._tables)]
            found = (
                f"All parties have {listing(shared)}." if shared else "The parties have no column in common."
            )
            raise InputError(f"Say which column names the rows, with --id-column. {found}")
        spellings = [sites.resolve(name, "--id-column", table.by_key, table) for table in self._tables]
        return spellings[0]

    def _label_column(self) -> str:
        name, last = self._given.label if self._given else self._options.label, self._tables[-1]
        if name is None:
            raise sites.ask_for_label(last)
        if name_key(name) == name_key(self._id):
            raise InputError(f"{name!r} is both the label and the id column. Choose another label.")
        if name_key(name) not in self._names:
            everyone = replace(last, source=" with ".join(table.source for table in self._tables))
            sites.resolve(name, "--label", self._names, everyone)
        return self._names[name_key(name)]

    def _check_columns(self) -> None:
        inputs = self._given.features if self._given else list(self._names.values())
        unread = {name_key(name) for name in (self._id, self._label or "", *self._ignored)}
        holders = {
            name: sum(table.find(name) is not None for table in self._tables)
            for name in inputs
            if self._given or name_key(name) not in unread
        }
        if absent := [name for name, count in holders.items() if not count]:
            raise InputError(
                f"No party has {listing(absent)}, which the model reads. Give every party's table."
            )
        if twice := [name for name, count in holders.items() if count > 1]:
            raise InputError(
                f"Several parties have {listing(twice)}, and each column must come from one. Rename them, or "
                "leave them out with --ignore. For tables with different rows, use split or splitfed."
            )

    def _request(self, table: Table, *, holds_label: bool) -> Request:
        """How one party reads its own table."""
        label = self._label if holds_label else None
        schema = _own_schema(self._given, table, label) if self._given else None
        unread = {self._id, self._label, *self._ignored} - {label}
        own = {
            "label": label,
            "ignore": tuple(name for name in unread if name and table.find(name)),
            "categories": tuple(name for name in self._forced if table.find(name)),
        }
        options = self._options.model_copy(update=own if holds_label else own | {"negative": ()})
        return Request(options, schema=schema, needs_label=False, notices=self.notices)

    def _joined(self) -> Corpus:
        own, rows = self._own, self.alignment.rows
        if [corpus.sizes[0] for corpus in own] != self.alignment.sizes:
            raise InputError("A party's table changed while it was read. Try again once it is written.")
        columns = [column for corpus in own for column in corpus.schema.columns]
        if not columns:
            raise InputError("No column is left to learn from. Add some, or ignore fewer.")
        places = {column.name: place for place, column in enumerate(columns)}
        wanted = self._given.features if self._given else sorted(places, key=lambda n: natural(name_key(n)))
        order = [places[name] for name in wanted]
        x = np.hstack([corpus.x[at] for corpus, at in zip(own, rows, strict=True)])[:, order]
        holder = self.holder
        labels = own[holder].y
        y = None if labels is None else labels[rows[holder]]
        schema = self._given or own[holder].schema.model_copy(
            update={
                "columns": tuple(columns[at] for at in order),
                "shape": (len(order),),
                "keys": (self._id,),
            }
            | shared_notation([corpus.schema for corpus in own])
        )
        if y is not None and not self._given:
            others = [name for name in giveaways(x, y, schema) if name not in own[holder].schema.features]
            self.notices += [leak_warning(others)] if others else []
        return Corpus(schema, x, y, [len(x)], lambda: [fingerprint.ordered([x])], facts=self._facts)

    def _facts(self) -> dict[str, Any]:
        each = [corpus.facts() for corpus in self._own]
        found = {key: [fact for facts in each for fact in facts[key]] for key in each[0]}
        left_out = [fact for fact in found["left_out"] if name_key(fact["name"]) != name_key(self._id)]
        return found | {"left_out": left_out, "read_as": list(dict.fromkeys(found["read_as"]))}

    def features(self) -> list[Ids]:
        return [_places(self.corpus.schema, own.schema) for own in self._own]


def _places(whole: Schema, own: Schema) -> Ids:
    return np.array([whole.features.index(name) for name in own.features], np.int64)


def _own_schema(schema: Schema, table: Table, label: str | None) -> Schema:
    columns = tuple(column for column in schema.columns if table.find(column.name))
    return schema.model_copy(update={"columns": columns, "label": label, "shape": (len(columns),)})


def input_places(schema: Schema, features: Ids) -> Ids:
    """The places in a row, as the model gets it, that come from these encoded columns."""
    if schema.kind != "table":
        return features
    made = schema.model_copy(update={"scales": ()}).preprocessing()
    columns = np.concatenate([made[name] for name in ("numeric", "flagged", "wave_columns", "slot_columns")])
    return np.flatnonzero(np.isin(columns, features))


@dataclass(frozen=True)
class Party:
    """One table's rows in the order of their ids. `x` has NaN in all but its `features`."""

    x: Floats
    y: Array | None
    ids: list[str]
    features: Ids


def read_party(source: Any, options: DataOptions, schema: Schema, id_column: str) -> Party:
    """One party's table by itself, through the schema of all."""
    table = open_table(source, "the data frame", options, schema)
    found = align([table], sites.resolve(id_column, "--id-column", table.by_key, table))
    own = _own_schema(schema, table, schema.label if table.find(schema.label or "") else None)
    corpus, (rows,) = read([source], None, Request(options, schema=own, needs_label=False)), found.rows
    x, features = np.full((len(rows), len(schema.columns)), np.nan), _places(schema, own)
    x[:, features] = corpus.x[rows]
    return Party(x, None if corpus.y is None else corpus.y[rows], found.ids.to_list(), features)


def joined_batches(
    sources: Sequence[Any], schema: Schema, options: ReadOptions, *, labelled: bool
) -> Iterator[Batch]:
    """Model-ready batches of the rows that all of `sources` have, in the order of the first."""
    if schema.kind != "table" or not schema.keys or {kind_of(source) for source in sources} != {"table"}:
        raise InputError("Only a vertical run's tables can be joined. Give one file, with all the columns.")
    parties = _Parties(
        sources, DataOptions(**options.model_dump()), schema.keys[0], schema, labelled=labelled
    )
    corpus, found = parties.corpus, parties.alignment
    for notice in found.warnings():
        logging.getLogger("tierfed").warning(notice)
    x, order = Scaled(corpus.x, schema), np.argsort(found.rows[0])
    step = arrays.batch_rows(schema.input_shape)
    for start in range(0, len(order), step):
        rows = order[start : start + step]
        y = None if corpus.y is None else schema.scale_target(corpus.y[rows])
        yield Batch(x[rows], y, {schema.keys[0]: found.ids.gather(pl.Series(rows))})
