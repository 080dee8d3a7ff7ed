"""A device's part in a split job: which cut it asks for, and what it does with the one that it is given."""

import contextlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from tierfed.core.arrays import Floats
from tierfed.core.cuts import Load, Means, choose_cut, load_of
from tierfed.core.defaults import Census, settle
from tierfed.core.errors import InputError
from tierfed.core.policy import Policy
from tierfed.core.split_defaults import for_splitting
from tierfed.core.stored import restore, store
from tierfed.data.fleet import Shards
from tierfed.deploy.device.holdings import Holdings
from tierfed.deploy.device.participant import Fetch, Participant
from tierfed.deploy.jobs.blobs import download
from tierfed.deploy.members.membership import Membership
from tierfed.deploy.split.learner import SplitLearner
from tierfed.deploy.split.sizing import measured
from tierfed.deploy.split.tether import Line, TurnLost
from tierfed.learn.plans.errors import PlanLost
from tierfed.learn.plans.plan import Limits
from tierfed.privacy.activations import check_labels, release
from tierfed.privacy.wire import require
from tierfed.protocol.field.briefing import offered_job
from tierfed.protocol.field.messages import Offer, Work
from tierfed.protocol.field.splitting import Division

_IN_TRANSIT = 8  # Further copies of its weights that a device has, between its two processes and under masks.
_UNKNOWN_ROWS = 10_000
_MOST_LOSSES = 10  # Of one turn. Then it is more likely the turn that ends the edge's process than chance.


class SplitParticipant(Participant):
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
        self._line, self._splitting, self._policy = Line(member, offer), offer.split, policy
        self._split = SplitLearner(self._line, policy)
        super().__init__(offer, member.id, holdings, policy, folder, fetch, self._split)
        self._released: Shards | None = None
        self._losses: list[tuple[int, int]] = []
        self._means = Means(1, 1, memory=policy.max_memory * 1e6 if policy.max_memory else Limits().memory)
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            if auto := self.briefing.offered.cut == "auto":
                self._means = measured(partial(self._line.request, "POST", "echoes"), self._means.memory)
            self._choose()
            undo.pop_all()
        if auto:
            name = offer.split.cuts[self.wish or 0].cut.name
            what = f"the layers up to {name!r}" if name else "the whole model"
            self.notices = [*self.notices, f"This device asks to train {what}."]

    @property
    def _load(self) -> Load:
        """Until the census is in, the job's defaults are guessed from this device's own rows."""
        job, schema, rows = self.briefing.job, self._loaded.schema, max(len(self._loaded.fleet.train.rows), 1)
        rows = _UNKNOWN_ROWS if job.unit else rows  # Else whether a cut fits would tell of them.
        if not self.briefing.brief.counts:
            devices = job.devices or job.min_group
            census = Census(schema.kind, schema.input_shape, [], rows * devices, devices)
            job = settle(for_splitting(job, census), census)
        assert job.batch_size and job.local_epochs
        load = load_of(job, rows * job.local_epochs)
        copies = load.optimizer_copies + _IN_TRANSIT
        return replace(load, batch_size=min(job.batch_size, rows), optimizer_copies=copies)

    def _choose(self) -> None:
        offered, uncut = [division.cut for division in self._splitting.cuts], self._splitting.uncut
        allowed = [d.cut for d in self._splitting.cuts if d.size <= self._policy.max_parameters]
        sliced, whole = [cut for cut in allowed if cut.name], uncut in allowed and not self._guard
        self.wish = offered.index(choose_cut(sliced, uncut, self._load, self._means, whole=whole))

    def _division(self, work: Work) -> Division:
        self._follow(work.ask)
        self._choose()
        cut, cuts = work.seat.cut, self._splitting.cuts
        require(cut is not None and cut < len(cuts), "The order names no cut of the job.")
        division = cuts[cut or 0]
        private_round = self._guard and work.ask.kind == "round"
        require(division.back or not private_round, "Under privacy, only the edge's layers learn.")
        fits = self._load.memory(division.cut) <= self._means.memory
        require(
            fits and division.size <= self._policy.max_parameters, "The cut is too large for this device."
        )
        return division

    def weights(self, work: Work, inline: bytes) -> Floats | None:
        if not work.model:
            return None
        dtype = np.dtype(self.briefing.offer.dtype)
        size = self._division(work).size * dtype.itemsize
        own = download(self._line.request, f"weights/{work.ask.step}/{work.model}", size)
        require(len(own) == size, "The model has the wrong size.")
        return np.frombuffer(own, dtype)

    def release(self, work: Work, weights: Floats | None, group_size: int) -> tuple[Floats, int]:
        if not work.model:
            return super().release(work, weights, group_size)
        try:
            with self._split.following(work, self._division(work)):
                if self._guard and work.ask.kind == "round" and self._released is None:
                    assert weights is not None
                    self._released = self._table(weights)
                vector, weight = super().release(work, weights, group_size)
            return vector, weight if work.ask.statistics or self._released is None else len(
                self._released.rows
            )
        except (TurnLost, PlanLost) as error:
            self._losses = [*self._losses[1 - _MOST_LOSSES :], turn := (work.ask.step, work.turn)]
            if self._losses.count(turn) == _MOST_LOSSES:
                raise InputError(
                    f"This turn was lost {_MOST_LOSSES} times over. {error}. Check the edge's memory, and that any "
                    "load balancer sends all of this device's connections to one replica."
                ) from None
            raise TurnLost(str(error)) from None

    @property
    def _training_rows(self) -> Shards:
        return self._fleet.train if self._released is None else self._released

    def _table(self, weights: Floats) -> Shards:
        """The one noised table that this job gets. It is paid for and stored before any of it is sent."""
        if not (path := self._folder / "released").exists():
            budget, job, train = self.briefing.budget, self.briefing.job, self._fleet.train
            front, _ = self._split.stages(weights)
            assert self._guard and front and budget and budget.release and job.clip
            check_labels(self.briefing.schema, train.y)
            forward = front.infer_singly
            x, y = release(forward, train, train.rows, self.briefing.schema, job.clip, budget.release)
            self._guard.pay(*budget.release.charges)
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            store(path, {"x": x, "y": y}, {})
        table = restore(path)[0]
        return Shards(table["x"], table["y"], np.arange(len(table["y"])), np.array([0, len(table["y"])]))

    def aside(self) -> tuple[int, int]:
        return self._line.settled()


def participant_for(
    offer: Offer,
    member: Membership,
    holdings: Holdings,
    policy: Policy,
    folder: Path,
    fetch: Fetch,
) -> Participant:
    if offered_job(offer).method == "vertical":
        from tierfed.deploy.split.party import PartyParticipant

        return PartyParticipant(offer, member, holdings, policy, folder, fetch)
    if offer.split:
        return SplitParticipant(offer, member, holdings, policy, folder, fetch)
    return Participant(offer, member.id, holdings, policy, folder, fetch)
