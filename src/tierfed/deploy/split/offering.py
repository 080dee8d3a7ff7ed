"""Cuts a job's model at the submitter, and makes a plan of each part for the offer."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from tierfed.core.arrays import Array, Ids
from tierfed.core.cuts import Cut, shortlist
from tierfed.core.errors import InputError
from tierfed.core.job import Job
from tierfed.data.schema import Schema
from tierfed.deploy.split.wire import check_batch
from tierfed.learn.network import Network
from tierfed.learn.plans.errors import UnexportableError
from tierfed.learn.plans.export import export_plan
from tierfed.learn.plans.export.parts import export_part
from tierfed.learn.split.choosing import cutter_for, menu, settle_split
from tierfed.learn.split.cutting import Part
from tierfed.learn.split.vertical import divided
from tierfed.learn.step import Objective
from tierfed.privacy.wire import digest
from tierfed.protocol.field.splitting import Division, Party, Piece, Spans, Splitting

if TYPE_CHECKING:
    from tierfed.data.vertical import Joined


def _spans(places: Ids) -> Spans:
    runs = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1) if len(places) else []
    return tuple((int(run[0]), int(run[-1]) + 1) for run in runs)


@dataclass
class Splitter:
    """`x` and `y` are example rows, and `shift` says whether the job may shift logits."""

    job: Job
    schema: Schema
    network: Network
    objective: Objective
    x: Array
    y: Array
    shift: bool
    plans: bytearray = field(default_factory=bytearray)  # Of all parts, end to end.

    def splitting(self, joined: "Joined | None") -> Splitting:
        """This also settles the cuts in `job`."""
        job, cutter = settle_split(self.job, self.network, self.schema, self.x, self.y)
        self.job, self._cutter = job, cutter
        self._at_rest = cutter_for(job, self.network, self.x, training=False)
        cuts = shortlist(menu(job, cutter), cutter.uncut)
        # Under privacy a device scores with the whole model, since no activations may leave it without noise.
        cuts += [cutter.uncut] * bool(job.cut == "auto" or job.unit)
        try:
            divisions = (
                self._parties(cuts[0], joined) if job.method == "vertical" else map(self._division, cuts)
            )
            return Splitting(cuts=tuple(divisions), uncut=cutter.uncut)
        except UnexportableError as error:
            raise InputError(
                f"Over a network both parts of a split model run as plans, and this one cannot: {error.reason}. "
                "Change that part, or use the local engine."
            ) from error

    def _piece(self, bundle: bytes, spans: Spans) -> Piece:
        self.plans += bundle
        return Piece(
            digest=digest(bundle).hex(), place=(len(self.plans) - len(bundle), len(self.plans)), spans=spans
        )

    def _exported(self, part: Part, at_rest: Part, x: Array) -> Piece:
        penalty = self.job.decorrelation or 0
        bundle = export_part(
            part, at_rest, self.objective, x, self.y, shift=self.shift, decorrelation=penalty
        )
        return self._piece(bundle, _spans(part.places))

    def _pairs(self, cut: Cut) -> list[tuple[Part, Part]]:
        check_batch(cut, 1, int8=self.job.compress == "int8")
        names = list(filter(None, (cut.name, self.job.back_cut)))
        return list(zip(self._cutter.parts(*names), self._at_rest.parts(*names), strict=True))

    def _division(self, cut: Cut) -> Division:
        if cut.name is None:
            whole = export_plan(self.network, self.objective, self.x, self.y, shift=self.shift)
            return Division(cut=cut, front=self._piece(whole, ((0, self.network.size),)))
        front, back, *head = (self._exported(*pair, self.x) for pair in self._pairs(cut))
        return Division(cut=cut, front=front, back=back, head=next(iter(head), None))

    def _parties(self, cut: Cut, joined: "Joined | None") -> list[Division]:
        from tierfed.data.vertical import input_places

        if joined is None:
            raise InputError(
                "A vertical job must say who has which columns. Give a sample table for each party."
            )
        schema, back, divisions = self.schema, self._exported(*self._pairs(cut)[1], self.x), []
        inputs = [own if schema.kind == "tensor" else input_places(schema, own) for own in joined.features]
        fronts = iter(divided(self._cutter, str(cut.name), [own for own in inputs if len(own)]))
        for place, (features, own) in enumerate(zip(joined.features, inputs, strict=True)):
            named = schema.features[features[0]] if schema.kind == "table" and len(own) else schema.label
            party = Party(
                name=named or joined.names[place],
                features=tuple(features.tolist()),
                inputs=tuple(own.tolist()),
                labels=place == joined.holder,
            )
            front = self._exported(part := next(fronts), part, self.x[:, own]) if len(own) else None
            cost = replace(cut, weights=front.size if front else 0)
            divisions.append(Division(cut=cost, front=front, back=back, party=party))
        return divisions
