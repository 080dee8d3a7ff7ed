"""Reads tables through one schema: whole for training, or a chunk at a time for prediction."""

import zlib
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import polars as pl

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.data_options import Partition, ReadOptions
from tierfed.core.errors import InputError
from tierfed.data import fingerprint
from tierfed.data.arrays import batch_rows
from tierfed.data.corpus import Batch, Corpus, Request
from tierfed.data.labels import choose_task, class_numbers, classify
from tierfed.data.schema import Column, Schema
from tierfed.data.tables import draft, sites
from tierfed.data.tables.cells import Cells
from tierfed.data.tables.draft import LeftOut
from tierfed.data.tables.formats import open_table
from tierfed.data.tables.gather import Gathered, Slot, plain_columns
from tierfed.data.tables.leaks import giveaways
from tierfed.data.tables.table import Table
from tierfed.data.transform import Scaled
from tierfed.data.words import fold, listing, name_key, natural, tidy

_FEATURE_ADVICE = ". If the column holds categories, name it in --categories"
_LABEL_ADVICE = ". If the labels are names of classes, use --task classify"


def read(sources: Sequence[Any], test: Any, request: Request) -> Corpus:
    return _Reading(sources, test, request).corpus()


class _Reading:
    """The steps from sources to a corpus. Test data is gathered with the rest, but has no say in the draft."""

    def __init__(self, sources: Sequence[Any], test: Any, request: Request) -> None:
        self.request, self.options, self.given = request, request.options, request.schema
        self.tables = [
            open_table(source, f"data frame {number}", self.options, self.given)
            for number, source in enumerate(sources, 1)
        ]
        self.tests = [] if test is None else [open_table(test, "the test frame", self.options, self.given)]
        self.names = sites.all_names(self.tables)
        self.left_out: dict[str, LeftOut] = {}
        request.notices.extend([n for table in self.tables + self.tests for n in table.notices][:10])
        if not any(table.sample.height for table in self.tables):
            raise InputError(
                f"{self.tables[0].source} has no rows of data. Check that it was exported in full."
            )

    def corpus(self) -> Corpus:
        options, first, count = self.options, self.tables[0], len(self.tables)
        by = Partition.parse(options.partition).column
        by = by and sites.resolve(by, "--partition", self.names, first)
        if self.given:
            label, slots = self.given.label, _slots(self.given)
            for table in self.tables:
                sites.conform(table, self.given, labelled=True)
        else:
            sites.check_alike(self.tables)
            if options.label is None and self.request.needs_label:
                raise sites.ask_for_label(first)
            label = (
                None if options.label is None else sites.resolve(options.label, "--label", self.names, first)
            )
            slots = self._candidates(label, by)
        inputs = len(slots)
        if label:
            slots.append(self._label_slot(label))
        if by:
            slots.append(Slot(by, text=True))

        gathered = Gathered(slots)
        for table in self.tables + self.tests:
            gathered.add(table)
        schema, kept = (
            (self.given, list(range(inputs))) if self.given else self._draft(gathered, inputs, label)
        )
        for table in self.tests:
            sites.conform(table, schema, labelled=True)
        for slot, column in zip(kept, schema.columns, strict=True):
            # Drafting has already encoded the sites' own cells.
            _encode(gathered.cells(slot)[0 if self.given else count :], column)
        if not self.given:
            notations = [table.notation for table in self.tables]
            schema = schema.model_copy(
                update={
                    "decimal": _agreed([notation.decimal for notation in notations]),
                    "date_order": _agreed([notation.date_order for notation in notations]),
                }
            )
        schema, y = self._labels(gathered.cells(inputs), schema) if label else (schema, None)
        groups = _groups(gathered.cells(len(slots) - 1)[0]) if by and count == 1 else None
        bounds = gathered.bounds[: count + 1]
        matrix = gathered.keep(kept)
        x = matrix[: bounds[-1]]
        if y is not None and not self.given and not self.request.private:
            self._warn_of_leaks(x, y[: len(x)], schema)

        def fingerprints() -> list[str]:
            # A privacy ledger must know the data again whichever columns a job uses, so those are all read.
            if self.request.private or y is None:
                return [fingerprint.unordered(_every_cell(table)) for table in self.tables]
            return [
                fingerprint.unordered(
                    map(np.column_stack, zip(_pieces(x[a:b]), _pieces(y[a:b]), strict=True))
                )
                for a, b in zip(bounds, bounds[1:], strict=False)
            ]

        return Corpus(
            schema,
            x,
            None if y is None else y[: len(x)],
            np.diff(bounds).tolist(),
            fingerprints,
            test=(matrix[len(x) :], y[len(x) :]) if self.tests and y is not None else None,
            groups=groups,
            facts=lambda: self._facts(schema, x),
        )

    def _candidates(self, label: str | None, by: str | None) -> list[Slot]:
        """The columns that may become inputs, sorted by name so that a file's own order does not matter."""
        first = self.tables[0]
        ignored = sites.resolve_all(self.options.ignore, "--ignore", self.names, first)
        self.forced = sites.resolve_all(self.options.categories, "--categories", self.names, first)
        self.forced |= {self.names[name_key(name)] for table in self.tables for name in table.categorical}
        nested = {self.names[name_key(name)] for table in self.tables for name in table.nested}
        if label in ignored:
            raise InputError(f"{label!r} is both the label and ignored. Take it out of --ignore.")
        slots = []
        for key in sorted(self.names, key=natural):
            name = self.names[key]
            named = draft.named_like_identifier(name)
            if name == label:
                continue
            if name in ignored or name == by:
                self.left_out[name] = LeftOut("ignored" if name in ignored else "names the devices", named)
            elif name in nested:
                self.left_out[name] = LeftOut("lists or raw bytes, which need a column for each value")
            elif verdict := self._plainly_identifier(name):
                self.left_out[name] = verdict
            else:
                slots.append(Slot(name, named or name in self.forced, _FEATURE_ADVICE))
        return slots

    def _plainly_identifier(self, name: str) -> LeftOut | None:
        """Spares collecting millions of distinct texts where the first thousands leave no doubt."""
        table = self.tables[0]
        own = table.find(name)
        if own is None or name in self.forced or table.sample.height < 2000:
            return None
        if table.is_plain(own) and not draft.named_like_identifier(name):
            return None
        if table.sample[own].n_unique() < 0.99 * table.sample.height:
            return None
        cells = [Cells.of(table, table.sample[own], range(table.sample.height))]
        return draft.identifier(name, cells, draft.infer_type(cells)[0], private=self.request.private)

    def _label_slot(self, label: str) -> Slot:
        for table in self.tables + self.tests:
            if table.find(label) is None:
                sites.resolve(label, "--label", table.by_key, table)
        if self.given:
            return _label_slot(self.given)
        # Codes such as 007 keep their spelling only as text.
        sample = self.tables[0].sample[self.tables[0].find(label) or label]
        padded = sample.dtype == pl.String and sample.str.contains(r"^0[0-9]").any()
        return Slot(label, self.options.task == "classify" or padded, _LABEL_ADVICE)

    def _draft(self, gathered: Gathered, inputs: int, label: str | None) -> tuple[Schema, list[int]]:
        private, notices, count = self.request.private, self.request.notices, len(self.tables)
        gaps = sum(
            np.isnan(piece).sum(axis=0) for piece in _pieces(gathered.matrix[: gathered.bounds[count]])
        )
        columns: dict[int, Column] = {}
        for slot in range(inputs):
            name, cells = gathered.slots[slot].name, gathered.cells(slot)[:count]
            column = self._column(name, cells, int(np.asarray(gaps)[slot]))
            if isinstance(column, LeftOut):
                self.left_out[name] = column
                continue
            optional = any(table.find(name) is None for table in self.tables)
            columns[slot] = column.model_copy(update={"optional": optional})
            if not private and len(notices) < 30:
                notices += sites.differences(column, cells)
        self.left_out = {name: self.left_out[name] for name in self.names.values() if name in self.left_out}
        reasons: dict[str, list[str]] = {}
        for name, verdict in self.left_out.items():
            reasons.setdefault(verdict.why, []).append(name)
        told = [f"Left out {listing(names)}: {why}." for why, names in reasons.items() if why != "ignored"]
        if not columns and self.request.needs_label:
            raise InputError(
                " ".join(["No column is left to learn from.", *told, "Add some, or ignore fewer."])
            )
        notices += told + sites.lacking(self.tables, [column.name for column in columns.values()])
        first = self.tables[0]
        schema = Schema(
            kind="table",
            label=label,
            shape=(len(columns),),
            columns=tuple(columns.values()),
            keys=tuple(name for name, verdict in self.left_out.items() if verdict.identifies),
            unnamed_columns=0 if first.named else len(first.names),
            missing=first.notation.missing,
        )
        return schema, list(columns)

    def _column(self, name: str, cells: Sequence[Cells], missing: int) -> Column | LeftOut:
        """Drafts one column, and encodes its cells."""
        private = self.request.private
        kind, unit = ("category", "") if name in self.forced else draft.infer_type(cells)
        if name not in self.forced:
            if verdict := draft.identifier(name, cells, kind, private=private):
                return verdict
            if kind == "number" and draft.named_like_identifier(name) and not draft.has_fractions(cells):
                kind = "category"
        if kind == "category":
            column = draft.category_column(name, cells, private=private)
            if isinstance(column, Column):
                _encode(cells, column)
            return column
        column = Column(name=name, type=kind, unit=unit)
        _encode(cells, column, _FEATURE_ADVICE)
        if any(each.texts is not None for each in cells):
            missing = sum(int(np.isnan(each.values).sum()) for each in cells)
        return draft.numeric_column(column, cells, missing, private=private)

    def _labels(self, cells: Sequence[Cells], schema: Schema) -> tuple[Schema, Array]:
        options, count = self.options, len(self.tables)
        if not self.given and options.task != "classify":
            kind, unit = draft.infer_type(cells[:count])
            if options.task == "regress" or (kind == "number" and not _are_classes_with_unit(cells, unit)):
                numbers = [
                    each.numbers(unit, _LABEL_ADVICE * (options.task == "auto")) for each in cells[:count]
                ]
                task = choose_task(numbers, options, self.request.notices)
                schema = schema.model_copy(update={"task": task, "label_unit": unit})
        if schema.task == "regress":
            return schema, np.concatenate([each.numbers(schema.label_unit) for each in cells])
        labels = [each.labels() for each in cells]
        schema, numbered = classify(schema, labels[:count], labels[count:], self.request)
        return schema, np.concatenate(numbered)

    def _warn_of_leaks(self, x: Floats, y: Array, schema: Schema) -> None:
        if names := giveaways(x, y, schema):
            self.request.notices.append(
                f"Warning: {listing(names, 20)} {'gives' if len(names) == 1 else 'give'} the label away, so scores "
                f'will look too good. Unless known before the label is, leave out with --ignore "{",".join(names)}".'
            )

    def _facts(self, schema: Schema, x: Floats) -> dict[str, Any]:
        place = {name: at for at, name in enumerate(self.names.values())}
        columns = [_column_facts(column, values) for column, values in zip(schema.columns, x.T, strict=True)]
        read_as = [
            note
            for table in self.tables
            for note in table.read_as
            + ["decimal commas"] * (table.notation.decimal == "comma")
            + [f"dates in the order {table.notation.date_order}"] * bool(table.notation.date_order)
        ]
        return {
            "columns": sorted(columns, key=lambda column: place[column["name"]]),
            "left_out": [{"name": name, "why": verdict.why} for name, verdict in self.left_out.items()],
            "read_as": list(dict.fromkeys(read_as)),
        }


def _are_classes_with_unit(cells: Sequence[Cells], unit: str) -> bool:
    """Labels such as 4G and 5G are names, though they read as numbers with a unit."""
    return bool(unit) and all(each.texts is not None and len(each.texts) <= 20 for each in cells)


def _agreed(choices: Sequence[str | None]) -> str | None:
    made = set(choices) - {None}
    return made.pop() if len(made) == 1 else None


def _pieces(array: Array) -> Iterator[Array]:
    return (array[start : start + 4096] for start in range(0, len(array), 4096))


def _slots(schema: Schema) -> list[Slot]:
    return [Slot(column.name, column.type != "number" or bool(column.unit)) for column in schema.columns]


def _label_slot(schema: Schema) -> Slot:
    return Slot(schema.label or "", schema.task == "classify" or bool(schema.label_unit))


def _encode(cells: Sequence[Cells], column: Column, advice: str = "") -> None:
    for each in cells:
        if (values := each.encoded(column, advice)) is not each.values:
            each.values[:] = values


def _groups(cells: Cells) -> tuple[Ids, list[str]]:
    places, keys = cells.keyed
    used = sorted({keys[place] for place in np.flatnonzero(np.bincount(places))}, key=natural)
    spelled = dict(zip(keys, map(tidy, cells.texts if cells.texts is not None else keys), strict=False))
    numbers = {key: number for number, key in enumerate(used)}
    owners = np.array([numbers.get(key, 0) for key in keys])[places]
    return owners, [spelled[key] if key else "(missing)" for key in used]


def _every_cell(table: Table) -> Iterator[Floats]:
    """All of a table as numbers, with a checksum for each text, in a way that re-saving keeps."""
    slots = [Slot(name) for name in table.names]
    for chunk in table.chunks(plain_columns(table, slots)):
        columns = []
        for column in chunk.frame:
            if column.dtype == pl.String:
                cells = Cells.of(table, column, chunk.rows)
                sums = pl.Series([zlib.crc32(fold(text).encode()) for text in cells.clean], dtype=pl.Float64)
                values = table.notation.numbers(cells.clean).fill_null(sums).to_numpy()
                columns.append(
                    np.append(np.where(cells.gaps.to_numpy(), np.nan, values), np.nan)[cells.codes]
                )
            else:
                columns.append(column.cast(pl.Float64).to_numpy())
        yield np.column_stack(columns)


def _column_facts(column: Column, values: Floats) -> dict[str, Any]:
    if column.type == "category":
        missing = int((values == column.values.index("")).sum()) if "" in column.values else 0
        known = [value for value in column.values if value]
        detail = f"{'over ' if column.buckets else ''}{len(known)} values: {listing(known, 5)}"
    else:
        missing, ends = int(np.isnan(values).sum()), (np.nanmin(values), np.nanmax(values))
        if column.type == "date":
            moments = (datetime(1970, 1, 1) + timedelta(seconds=max(float(end), -6e10)) for end in ends)
            detail = " to ".join(f"{moment:%Y-%m-%d %H:%M}".removesuffix(" 00:00") for moment in moments)
        else:
            detail = (
                "yes or no" if column.type == "flag" else f"{ends[0]:g} to {ends[1]:g} {column.unit}".strip()
            )
    return {"name": column.name, "type": column.type, "missing": missing, "detail": detail}


def batches(source: Any, schema: Schema, options: ReadOptions, *, labelled: bool) -> Iterator[Batch]:
    table = open_table(source, "the data frame", options, schema)
    sites.conform(table, schema, labelled=labelled)
    slots = _slots(schema) + [_label_slot(schema)] * labelled
    keys = {name: own for name in schema.keys if (own := table.find(name))}
    step = batch_rows(schema.input_shape)
    for chunk in table.chunks(plain_columns(table, slots)):
        gathered = Gathered(slots)
        gathered.add(table, [chunk])
        for slot, column in enumerate(schema.columns):
            _encode(gathered.cells(slot), column)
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


def _trimmed(column: pl.Series) -> list[Any]:
    return (column.str.strip_chars() if column.dtype == pl.String else column).to_list()
