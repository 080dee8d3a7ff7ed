"""Reads tables through one schema: drafting it first if none is given."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.data_options import Partition
from tierfed.core.errors import InputError
from tierfed.data import fingerprint
from tierfed.data.corpus import Corpus, Request
from tierfed.data.labels import choose_task, classify
from tierfed.data.schema import Column, Schema
from tierfed.data.tables import dates, draft, sites
from tierfed.data.tables.cells import Cells, encode
from tierfed.data.tables.draft import LeftOut
from tierfed.data.tables.formats import open_table
from tierfed.data.tables.gather import Gathered, Slot, input_slots, label_slot
from tierfed.data.tables.leaks import giveaways, leak_warning
from tierfed.data.tables.notation import shared_notation
from tierfed.data.tables.summary import column_facts, every_cell
from tierfed.data.words import listing, name_key, natural, tidy

_LABEL_ADVICE = ". If the labels are names of classes, use --task classify"


def read(sources: Sequence[Any], test: Any, request: Request) -> Corpus:
    return Reading(sources, test, request).corpus()


class Reading:
    """The steps from sources to a corpus. Test data is gathered with the rest, but has no say in the draft."""

    def __init__(self, sources: Sequence[Any], test: Any, request: Request, *, labelled: bool = True) -> None:
        self._labelled = labelled  # Whether the label of a given schema is read.
        self.reserved: dict[str, str] = {}  # Columns that may not become inputs, and why.
        self.beside: list[Slot] = []  # More columns to gather. `corpus` leaves their cells in `besides`.
        self.besides: dict[str, list[Cells]] = {}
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
            label, slots = self.given.label if self._labelled else None, input_slots(self.given)
            for table in self.tables:
                sites.conform(table, self.given, labelled=self._labelled)
        else:
            sites.check_alike(self.tables)
            if options.label is None and self.request.needs_label and not self.request.anomaly:
                raise sites.ask_for_label(first)
            # For anomalies, the test data alone may have the label.
            known = sites.all_names(self.tables + self.tests * self.request.anomaly)
            label = None if options.label is None else sites.resolve(options.label, "--label", known, first)
            slots = self._candidates(label, by)
        inputs = len(slots)
        if label:
            slots.append(self._label_slot(label))
        slots += self.beside
        if by:
            slots.append(Slot(by, text=True))

        gathered = Gathered(slots, sum(table.expected_rows for table in self.tables + self.tests))
        for table in self.tables + self.tests:
            gathered.add(table)
        schema, kept = (
            (self.given, list(range(inputs))) if self.given else self._draft(gathered, inputs, label)
        )
        for table in self.tests:
            sites.conform(table, schema, labelled=True)
        for slot, column in zip(kept, schema.columns, strict=True):
            # Drafting has already encoded the sites' own cells.
            encode(gathered.cells(slot)[0 if self.given else count :], column)
        if not self.given:
            schema = schema.model_copy(update=shared_notation([table.notation for table in self.tables]))
        schema, y = self._labels(gathered.cells(inputs), schema) if label else (schema, None)
        for at, extra in enumerate(self.beside, inputs + bool(label)):
            self.besides[extra.name] = [each.apart() for each in gathered.cells(at)]
        groups = groups_of(gathered.cells(len(slots) - 1)[0]) if by and count == 1 else None
        bounds = gathered.bounds[: count + 1]
        matrix = gathered.keep(kept)
        x = matrix[: bounds[-1]]
        if y is not None and not (self.given or self.request.private or self.request.anomaly):
            self._warn_of_leaks(x, y[: len(x)], schema)

        def fingerprints() -> list[str]:
            # A privacy ledger must know the data again whichever columns a job uses, so those are all read.
            if self.request.private or y is None:
                return self.identities()
            return [
                table.identity
                or fingerprint.unordered(
                    map(np.column_stack, zip(_pieces(x[a:b]), _pieces(y[a:b]), strict=True))
                )
                for table, (a, b) in zip(self.tables, pairwise(bounds), strict=True)
            ]

        draws = [table.lots for table in self.tables if table.lots]
        return Corpus(
            schema,
            x,
            None if y is None else y[: len(x)],
            np.diff(bounds).tolist(),
            fingerprints,
            test=(matrix[len(x) :], None if y is None else y[len(x) :]) if self.tests else None,
            groups=groups,
            facts=lambda: self._facts(schema, x),
            lots=(lambda purpose: np.concatenate([lots(purpose) for lots in draws]))
            if len(draws) == count
            else None,
        )

    def identities(self) -> list[str]:
        return [table.identity or fingerprint.unordered(every_cell(table)) for table in self.tables]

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
            elif name in self.reserved:
                self.left_out[name] = LeftOut(self.reserved[name])
            elif name not in self.forced and any(name in table.keys for table in self.tables):
                self.left_out[name] = LeftOut("says when or where a reading was taken", identifies=True)
            elif name in nested:
                self.left_out[name] = LeftOut("lists or raw bytes, which need a column for each value")
            elif verdict := self._plainly_identifier(name):
                self.left_out[name] = verdict
            else:
                slots.append(Slot(name, named or name in self.forced, draft.CATEGORY_ADVICE))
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
            if table.find(label) is None and not self.request.anomaly:
                sites.resolve(label, "--label", table.by_key, table)
        if self.given:
            return label_slot(self.given)
        if self.request.anomaly:
            return Slot(label, text=True)
        # Codes such as 007 keep their spelling only as text.
        sample = self.tables[0].sample[self.tables[0].find(label) or label]
        padded = sample.dtype == pl.String and sample.str.contains(r"^0[0-9]").any()
        return Slot(label, self.options.task == "classify" or padded, _LABEL_ADVICE)

    def _draft(self, gathered: Gathered, inputs: int, label: str | None) -> tuple[Schema, list[int]]:
        private, notices, count = self.request.private, self.request.notices, len(self.tables)
        columns: dict[int, Column] = {}
        for slot in range(inputs):
            name, cells = gathered.slots[slot].name, gathered.cells(slot)[:count]
            column = draft.draft_column(
                name, cells, category=name in self.forced, private=private, watched=self.request.anomaly
            )
            if isinstance(column, LeftOut):
                self.left_out[name] = column
                continue
            optional = any(table.find(name) is None for table in self.tables)
            columns[slot] = column.model_copy(update={"optional": optional})
            if not private and len(notices) < 30:
                notices += sites.differences(column, cells)
                if column.type == "number" and dates.may_be_serials([each.values for each in cells]):
                    notices.append(
                        f"{name!r} is read as numbers. If they are a spreadsheet's dates, put 'date' in its name."
                    )
        self.left_out = {name: self.left_out[name] for name in self.names.values() if name in self.left_out}
        reasons: dict[str, list[str]] = {}
        for name, verdict in self.left_out.items():
            reasons.setdefault(verdict.why, []).append(name)
        asked = {"ignored", *self.reserved.values()}
        told = [f"Left out {listing(names)}: {why}." for why, names in reasons.items() if why not in asked]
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

    def _labels(self, cells: Sequence[Cells], schema: Schema) -> tuple[Schema, Array]:
        options, count = self.options, len(self.tables)
        cells = [each.apart() for each in cells]
        if not self.given and options.task in ("auto", "regress"):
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
        return schema, numbered[0] if len(numbered) == 1 else np.concatenate(numbered)

    def _warn_of_leaks(self, x: Floats, y: Array, schema: Schema) -> None:
        if names := giveaways(x, y, schema):
            self.request.notices.append(leak_warning(names))

    def _facts(self, schema: Schema, x: Floats) -> dict[str, Any]:
        place = {name: at for at, name in enumerate(self.names.values())}
        columns = [column_facts(column, values) for column, values in zip(schema.columns, x.T, strict=True)]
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


def _pieces(array: Array) -> Iterator[Array]:
    return (array[start : start + 4096] for start in range(0, len(array), 4096))


def groups_of(cells: Cells) -> tuple[Ids, list[str]]:
    places, keys = cells.keyed
    used = sorted({keys[place] for place in np.unique(places)}, key=natural)
    spelled = dict(zip(keys, map(tidy, cells.texts if cells.texts is not None else keys), strict=False))
    numbers = {key: number for number, key in enumerate(used)}
    owners = np.array([numbers.get(key, 0) for key in keys])[places]
    return owners, [spelled[key] if key else "(missing)" for key in used]
