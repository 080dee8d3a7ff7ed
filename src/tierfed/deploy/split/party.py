"""A device's part in a vertical job. It holds rows as wide as the schema, with nothing in the others' columns."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tierfed.core.arrays import Flags, Floats, Ids
from tierfed.core.errors import InputError
from tierfed.core.job import Job
from tierfed.core.policy import Policy
from tierfed.core.stored import restore, store
from tierfed.data.corpus import Corpus, Request
from tierfed.data.dealing import fleet_of
from tierfed.data.fleet import Fleet, Shards
from tierfed.data.labels import labelled
from tierfed.data.load import Loaded
from tierfed.data.schema import Schema
from tierfed.data.sources import kind_of
from tierfed.data.words import counted, listing
from tierfed.deploy.device.holdings import DealtShard, Holdings, OwnData
from tierfed.deploy.device.participant import Fetch
from tierfed.deploy.members.membership import Membership
from tierfed.deploy.split.joining import SplitParticipant
from tierfed.deploy.split.matching import matched
from tierfed.privacy.wire import digest, require
from tierfed.protocol.field.briefing import Briefing, Tally
from tierfed.protocol.field.messages import Brief, Offer, Work
from tierfed.protocol.field.splitting import Party

if TYPE_CHECKING:
    from tierfed.data.vertical import Joined

_DEALT = "party "


def _labelled_as(fleet: Fleet, y: np.ndarray, x: np.ndarray) -> Fleet:
    roles = {role: getattr(fleet, role) for role in ("train", "validation", "holdout")}
    return replace(fleet, **{role: own and replace(own, x=x, y=y) for role, own in roles.items()})


def _no_labels(schema: Schema, like: np.ndarray) -> np.ndarray:
    """Labels that add nothing to the label's scale."""
    return np.full_like(like, np.nan) if like.dtype.kind == "f" and schema.kind == "table" else like * 0


def deal(joined: "Joined", party: int, path: Path) -> None:
    """For `--engine processes`: one party's columns, of rows that are aligned already."""
    fleet, own = joined.loaded.fleet, joined.features[party]
    train: Shards = fleet.train
    whole = train.x[np.arange(len(train.y))]
    x = np.full(whole.shape, np.nan, np.promote_types(whole.dtype, np.float32))
    x[:, own] = whole[:, own]
    y = train.y if party == joined.holder else _no_labels(joined.loaded.schema, train.y)
    DealtShard(path).write(_labelled_as(fleet, y, x), 0, f"{_DEALT}{party}")


@dataclass
class _Columns:
    """A party's own table. Until the parties have met, all its rows are kept."""

    own: OwnData
    path: Path

    def read(self, briefing: Briefing, parties: list[Party]) -> int:
        """Returns which party this is."""
        from tierfed.data.vertical import read_party

        if kind_of(self.own.source) != "table":
            raise InputError(
                "A party's rows are matched by id, so it needs a table. Give a file or a data frame."
            )
        job, schema = briefing.offered, briefing.empty.schema
        options = job.model_copy(update=self.own.reading.model_dump(exclude_unset=True))
        found = read_party(self.own.source, options, schema, job.id_column or "")
        fitting = [
            place
            for place, party in enumerate(parties)
            if party.features == tuple(found.features.tolist()) and (found.y is not None or not party.labels)
        ]
        if not fitting:
            wanted = [
                [schema.features[at] for at in p.features] + [str(schema.label)] * p.labels for p in parties
            ]
            raise InputError(
                f"This table has the columns of no one party. The job's have: {'; '.join(map(listing, wanted))}."
            )
        y = found.y if parties[fitting[0]].labels else None
        rows = np.arange(len(found.ids)) if y is None else np.flatnonzero(labelled(y))
        blank = np.zeros(len(rows), np.int64 if briefing.offer.whole_labels else np.float64)
        self._x, self._y = found.x[rows], _no_labels(schema, blank) if y is None else y[rows]
        self.ids = [found.ids[row] for row in rows]
        self._digest, self.kept = digest("\0".join(self.ids).encode()).hex(), None
        if self.path.exists() and (stored := restore(self.path))[1]["ids"] == self._digest:
            self.kept = stored[0]["kept"]
        return fitting[0]

    def keep(self, kept: Flags) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        store(self.path, {"kept": kept}, {"ids": self._digest})
        self.kept = kept

    def load(self, job: Job, schema: Schema) -> Loaded:
        rows = slice(None) if self.kept is None else self.kept
        x, y = self._x[rows], self._y[rows]
        # Every party must give each row the same role, so the labels have no say in it.
        corpus = Corpus(schema, x, np.zeros(len(y), np.int64), [len(y)], list)
        fleet = fleet_of(
            corpus, [self.own.source], Request(job.model_copy(update={"devices": 1}), schema=schema)
        )
        return Loaded(schema, _labelled_as(fleet, y, x), [], list)

    @property
    def place(self) -> Path | None:
        return self.own.place

    def identity(self) -> str:
        return self.own.identity()

    def steady(self) -> "_Columns":
        return self


class PartyParticipant(SplitParticipant):
    def __init__(
        self,
        offer: Offer,
        member: Membership,
        holdings: Holdings,
        policy: Policy,
        folder: Path,
        fetch: Fetch,
    ) -> None:
        assert offer.split
        parties = [division.party for division in offer.split.cuts if division.party]
        self._columns = _Columns(holdings, folder / "aligned") if isinstance(holdings, OwnData) else None
        if self._columns:
            self._place = self._columns.read(Briefing(offer, Brief()), parties)
        else:
            self._place = int(holdings.identity().removeprefix(_DEALT))
        self._party, self._silent = parties[self._place], False
        if self._party.labels and "labels" not in policy.allow:
            raise InputError(
                "This party has the labels, and its policy keeps those here. Add labels to --allow."
            )
        super().__init__(offer, member, self._columns or holdings, policy, folder, fetch)

    def _choose(self) -> None:
        self.wish = self._place

    def release(self, work: Work, weights: Floats | None, group_size: int) -> tuple[Floats, int]:
        require(work.seat.cut == self._place, "The order is for another party.")
        if self._columns and work.ask.kind in ("scaling", "census"):
            self._align(self._columns, work)
        if self._columns and self._columns.kept is None:
            raise InputError("This party's ids are not those that the job aligned. Restore its table.")
        self._silent = not self._party.labels and work.ask.kind != "scaling"
        in_step = work.seat.model_copy(update={"slot": 0})  # All parties draw the same batches.
        return super().release(work.model_copy(update={"seat": in_step}), weights, group_size)

    def _answer(self, tally: Tally, rows: Ids, sensitivity: float, multiplier: float) -> Floats:
        """Rows are counted and scored once, where their labels are."""
        found = tally(rows)
        return np.zeros_like(found) if self._silent else found

    def _align(self, columns: _Columns, work: Work) -> None:
        def swap(phase: int, message: bytes) -> bytes:
            state = "resend"
            while state != "done":
                body = b"\1" + message if state == "resend" else b"\0"
                answer, data = self._line.ask(f"meetings/{work.ask.step}/{phase}", body)
                state = answer.state
            return data

        before, kept = (
            columns.kept,
            matched(columns.ids, self._place, self._line.member, work.ask.sum_id(0), swap),
        )
        told = (
            f"Of this party's {counted(len(kept), 'id')}, {int((~kept).sum()):,} are not at every other party"
        )
        if not kept.any():
            raise InputError(f"{told}, so no row is left. Write ids alike, in case and leading zeros too.")
        if before is None or not np.array_equal(before, kept):
            if not kept.all():
                logging.getLogger("tierfed").warning(
                    f"Warning: {told[0].lower()}{told[1:]}, and are left out."
                )
            columns.keep(kept)
            self._loaded = columns.load(self.briefing.offered, self._loaded.schema)
            vars(self).pop("_fleet", None)
