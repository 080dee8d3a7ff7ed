"""Reads a job's sources, deals their rows to devices, and makes them ready for a model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tierfed.core.arrays import Floats, Ids
from tierfed.core.data_options import DataOptions, Partition
from tierfed.core.errors import InputError
from tierfed.core.survey import Survey
from tierfed.data import arrays, fingerprint, grids, scaling
from tierfed.data.corpus import Corpus, Request
from tierfed.data.dealing import fleet_of
from tierfed.data.fleet import Fleet, Shards
from tierfed.data.labels import as_anomaly
from tierfed.data.schema import Kind, Scale, Schema
from tierfed.data.sources import KIND_NAMES, Source, kind_of
from tierfed.data.transform import model_ready

PUBLIC_PIXELS = Scale(pivot=64, unit=80)  # Between dark drawings and photographs.
_SURVEYED_ROWS = 200_000  # Enough for scaling, where there is no noise to outweigh.
_SPOTS = 32  # Places sampled in each channel of a row.


@dataclass(frozen=True)
class Loaded:
    """A job's data. `fleet` holds encoded rows; `scaled` gives them as the model takes them."""

    schema: Schema
    fleet: Fleet
    notices: list[str]
    _fingerprints: Callable[[], list[str]]
    validating: "Callable[[float], Loaded] | None" = None  # Deals again, with this share for validation.

    @cached_property
    def fingerprints(self) -> list[str]:
        """A hash of each source's content. A table's does not depend on the order of its rows."""
        return self._fingerprints()

    @cached_property
    def arrangement(self) -> str:
        """A hash of which row is where. If it changes, rows that were trained on may now be held out."""
        train = self.fleet.train
        sample = [train.x[:: max(1, len(train.y) // 1000)]] if isinstance(train.x, np.ndarray) else []
        return fingerprint.ordered([train.rows.astype(np.int64, copy=False), train.offsets, train.y, *sample])

    @property
    def questions(self) -> int:
        """How often `scaled` asks a private survey."""
        return scaling.QUESTIONS if not self.schema.fitted and any(self._surveyed(private=True)) else 0

    def scaled(self, survey: Survey) -> tuple[Schema, Fleet]:
        """The fitted schema and model-ready rows. `survey` must ask about `fleet.train`."""
        if self.schema.kind == "tensor":
            return self.schema, self.fleet
        schema = self.schema if self.schema.fitted else self._fit(survey)
        fleet = self.fleet

        def ready(shards: Shards) -> dict[str, Any]:
            return {"x": model_ready(shards.x, schema), "y": schema.scale_target(shards.y)}

        shared = ready(fleet.train)
        return schema, Fleet(
            fleet.names,
            replace(fleet.train, **shared),
            None if fleet.validation is None else replace(fleet.validation, **shared),
            None if fleet.holdout is None else replace(fleet.holdout, **shared),
            None if fleet.test is None else replace(fleet.test, **ready(fleet.test)),
        )

    def _surveyed(self, *, private: bool) -> tuple[int, bool]:
        """How many input scales come from the survey, and whether the label's does."""
        schema = self.schema
        if schema.kind == "tensor":
            return 0, False
        inputs = len(schema.numeric) if schema.kind == "table" else schema.shape[0]
        return 0 if schema.pixels and private else inputs, schema.task == "regress"

    def _fit(self, survey: Survey) -> Schema:
        schema, train = self.schema, self.fleet.train
        inputs, target = self._surveyed(private=survey.private)
        numeric = schema.numeric if schema.kind == "table" else slice(None)
        area = math.prod(schema.shape[1:])
        spots = 1 if survey.private else min(area, _SPOTS)
        share = 1 if survey.private else _SURVEYED_ROWS / spots / max(1, len(train.rows))
        chosen = np.random.default_rng(0).random(len(train.y), np.float32) < share if share < 1 else None

        def values(rows: Ids) -> Floats:
            rows = rows if chosen is None else rows[chosen[rows]]
            if len(rows) > (most := arrays.batch_rows(schema.shape)) and schema.signal:
                return np.concatenate([values(rows[at : at + most]) for at in range(0, len(rows), most)])
            block = train.x[rows]
            if len(schema.shape) > 1:
                # Multiples of the golden ratio spread the places evenly over the picture.
                marks = (fingerprint.of_each_row(block) % 2**20).astype(np.int64) if survey.private else rows
                places = ((marks[:, None] * spots + np.arange(spots)) * 0.6180339887 % 1 * area).astype(
                    np.intp
                )
                channels = block.reshape(len(rows), schema.shape[0], area)
                block = channels[np.arange(len(rows))[:, None], :, places].reshape(-1, schema.shape[0])
            block = block[:, numeric][:, :inputs].astype(np.float64, copy=False)
            return np.column_stack([block, np.repeat(train.y[rows], spots)]) if target else block

        linear = [schema.pixels] * inputs + [True] * target
        scales = scaling.fit(values, linear, survey, waves=schema.signal is not None) if linear else []
        fitted = [PUBLIC_PIXELS] * schema.shape[0] if schema.pixels and not inputs else scales[:inputs]
        return schema.model_copy(
            update={"scales": tuple(fitted), "target": scales[-1] if target else Scale()}
        )


def load(
    sources: Sequence[Source],
    options: DataOptions,
    *,
    test: "Source | None" = None,
    private: bool = False,
    schema: Schema | None = None,
) -> Loaded:
    """Read `sources` through one schema: one device for each, or one source split by `options.partition`.

    With `private`, the schema and the notices hold nothing from single rows but column types and the
    label's values, and each row's device and split are drawn independently of all other rows.
    """
    partition = Partition.parse(options.partition)
    if len(sources) > 1 and options.devices not in (None, len(sources)):
        raise InputError(
            f"Each of the {len(sources)} sources is one device, so devices={options.devices} cannot hold. "
            "Leave `devices` out, or give one source to split."
        )
    if len(sources) > 1 and partition.kind != "iid":
        raise InputError(
            "A partition splits one source, and with several each is a device already. Leave `partition` out."
        )
    request = Request(options, private, schema)
    return dealt(read(sources, test, request), sources, request)


def dealt(corpus: Corpus, sources: Sequence[Source], request: Request) -> Loaded:
    told = list(request.notices)

    def validating(share: float) -> Loaded:
        options = request.options.model_copy(update={"validation": share})
        return dealt(corpus, sources, replace(request, options=options, notices=list(told)))

    fleet = fleet_of(corpus, sources, request)
    return Loaded(corpus.schema, fleet, request.notices, corpus.fingerprints, validating)


def read(sources: Sequence[Any], test: Any, request: Request) -> Corpus:
    """Every row of `sources` and `test`, by the reader for their kind."""
    if not sources:
        raise InputError("There is no data. Give a table, a folder of images, or (x, y) pairs.")
    kinds = {kind_of(source) for source in [*sources, *([] if test is None else [test])]}
    if len(kinds) > 1:
        mixed = " and ".join(sorted(KIND_NAMES[kind] for kind in kinds))
        raise InputError(f"The data mixes {mixed}, which one model cannot read. Give one kind.")
    kind, given = kinds.pop(), request.schema
    kind = "signal" if (given and given.signal) or request.options.windowed else kind
    if given and given.kind != kind:
        raise InputError(
            f"The earlier run was trained on {KIND_NAMES[given.kind]}, and this is {KIND_NAMES[kind]}. "
            "Give the same kind of data, or train a new model."
        )
    if (
        request.anomaly
        and request.options.negative
        and kind == "table"
        and not (given or request.options.label)
    ):
        raise InputError("`negative` names values of a label. Give --label too, or leave it out.")
    corpus = _read(kind, sources, test, request)
    return replace(corpus, schema=given or as_anomaly(corpus.schema)) if request.anomaly else corpus


def _read(kind: Kind, sources: Sequence[Any], test: Any, request: Request) -> Corpus:
    if kind == "signal":
        from tierfed.data.signals.reader import read as read_signals

        return read_signals(sources, test, request)
    if kind == "table":
        from tierfed.data.tables import reader

        return reader.read(sources, test, request)
    if Partition.parse(request.options.partition).column:
        raise InputError(f"by:COLUMN needs a table, not {KIND_NAMES[kind]}. Give one source for each device.")
    if kind == "tensor" and request.anomaly:
        options = request.options.model_copy(update={"task": "classify"})
        corpus = arrays.read(sources, test, replace(request, options=options, schema=None))
        if request.schema and request.schema.shape != corpus.schema.shape:
            raise InputError(f"The model takes rows of shape {request.schema.shape}. Reshape these.")
        return corpus
    return (arrays.read if kind == "tensor" else grids.read)(sources, test, request)
