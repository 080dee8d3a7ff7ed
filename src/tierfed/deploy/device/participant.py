"""A device's part in one job: the vector that it releases for each step, paid for and noised."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from safetensors import numpy as safetensors

from tierfed.core.arrays import Floats, Ids
from tierfed.core.errors import InputError
from tierfed.core.job import Job
from tierfed.core.marking import Marking
from tierfed.core.methods import Method, method_class
from tierfed.core.policy import Policy
from tierfed.core.work import Assignment, Executor
from tierfed.data.fleet import Fleet, Shards
from tierfed.deploy.device.bounding import bounded_tally, trained_or_not
from tierfed.deploy.device.comparing import comparison
from tierfed.deploy.device.holdings import Holdings
from tierfed.deploy.device.kept import keep
from tierfed.deploy.device.learner import Learner, learner_for
from tierfed.deploy.device.personal import personalise
from tierfed.deploy.device.spending import guarded
from tierfed.deploy.trust.files import write_private
from tierfed.learn.scoring import tally_rows
from tierfed.privacy.wire import Buffer, Refused, require
from tierfed.protocol.agreement import census_tally
from tierfed.protocol.field import contest, exams
from tierfed.protocol.field.briefing import Briefing, Tally, Unanswered
from tierfed.protocol.field.messages import Ask, Brief, Offer, Work
from tierfed.protocol.questions import private_answer
from tierfed.protocol.tiers import Layout, device_uploads, learning_rate

Fetch = Callable[..., Buffer]  # From the name of a blob, and optionally the most bytes that it may have.
_NOBODY = np.zeros(0, np.int64)
_ME = np.zeros(1, np.int64)


def _cpu_seconds() -> float:
    return float(sum(os.times()[:4]))


class Participant:
    wish: int | None = None  # For a cut, in a split job.

    def __init__(
        self,
        offer: Offer,
        device: int,
        holdings: Holdings,
        policy: Policy,
        folder: Path,
        fetch: Fetch,
        learner: Learner | None = None,
    ) -> None:
        holdings = holdings.steady() if offer.contest else holdings
        self._device, self._holdings, self._folder, self._fetch = device, holdings, folder, fetch
        self.briefing, self._brief_name = Briefing(offer, Brief()), ""
        job, schema = self.briefing.offered, self.briefing.empty.schema
        self._loaded, self._validation = holdings.load(job, schema), job.validation or 0
        self.notices = self._loaded.notices
        if not (job.unit or len(self._loaded.fleet.train.rows)):
            raise InputError("This device has no rows to train on.")
        with ExitStack() as stack:
            self._guard = stack.enter_context(guarded(self.briefing, device, holdings, policy))
            self._learner = learner or learner_for(offer, job, schema, policy, fetch)
            stack.callback(self._learner.close)
            self.close = stack.pop_all().close
        self._cpu_from: float | None = None

    def _follow(self, ask: Ask) -> None:
        """Read the job's newest brief. Once the census is in, it is final."""
        if ask.brief == self._brief_name:
            return
        require(not self.briefing.brief.counts, "The server changed a brief that was final.")
        briefing = Briefing(self.briefing.offer, Brief.parse(bytes(self._fetch(ask.brief))))
        if briefing.brief.counts:
            if (share := briefing.job.validation or 0) != self._validation:
                self._deal_again(briefing.job, share)
            if self._guard and briefing.budget:
                with suppress(InputError):  # It paid twice after a crash. Each payment is then checked alone.
                    self._guard.adopt(briefing.budget)
        self.briefing, self._brief_name = briefing, ask.brief
        vars(self).pop("_fleet", None)

    def _deal_again(self, job: Job, share: float) -> None:
        if self._loaded.validating:
            self._loaded = self._loaded.validating(share)
            return
        self._learner.close()  # Its process starts again when needed, so it never needs memory beside the reader's.
        self._loaded = self._holdings.load(job, self._loaded.schema)

    @cached_property
    def _fleet(self) -> Fleet:
        return self.briefing.scaled(self._loaded)[1]

    @cached_property
    def _method(self) -> Method:
        job = self.briefing.job
        method = method_class(job.method)(job, self.briefing.offer.trainable, 1)
        if (stored := self._folder / "method").exists():
            method.state |= {
                name: array.copy() for name, array in safetensors.load(stored.read_bytes()).items()
            }
        return method

    @property
    def _training_rows(self) -> Shards:
        return self._fleet.train

    @cached_property
    def _executor(self) -> Executor:
        agreed, train = self.briefing.agreement, self._training_rows
        return self._learner.executor(train, agreed.recipe(self._method.pull), agreed.shifts(train))

    def weights(self, work: Work, inline: bytes) -> Floats | None:
        """The model that an order names. A short one comes `inline`."""
        if not work.model:
            return None
        offer = self.briefing.offer
        size = offer.size * np.dtype(offer.dtype).itemsize
        model = bytearray(inline) or self._fetch(work.model, size)
        require(len(model) == size, "The model has the wrong size.")
        return np.frombuffer(model, offer.dtype)

    def aside(self) -> tuple[int, int]:
        """The bytes that went up and down outside sums since this was last called."""
        return 0, 0

    def release(self, work: Work, weights: Floats | None, group_size: int) -> tuple[Floats, int]:
        """The vector and its weight. Under privacy the ledger is charged, and may raise `BudgetSpent`."""
        ask = work.ask
        self._follow(ask)
        settled = bool(self.briefing.brief.counts)
        require(settled != (ask.kind in ("scaling", "census")), f"The job is not at its {ask.kind} step.")
        charge, budget = self.briefing.charge(ask), self.briefing.budget
        multiplier = budget.multiplier(charge, group_size) if budget and charge else 0.0
        own, home, job = weights, self._folder.parents[1], self.briefing.job
        if weights is not None:
            if ask.kind == "scores" and job.personalize_epochs:
                own = personalise(job, ask.job, self._executor, weights, work.seat.slot, home)
            assert own is not None
            keep(home, self.briefing, ask, own, self._fetch)
        if ask.kind == "round":
            require(weights is not None, "The round has no model.")
            assert weights is not None
            vector = self._train(work, weights, multiplier)
        else:
            vector = np.concatenate(
                [self._answer(*question, multiplier) for question in self._questions(ask, weights, own)]
            )
        if ask.exams:
            vector = np.append(vector, self._cpu_spent() if ask.kind == "scores" and not self._guard else 0)
        require(len(vector) == ask.length, "The server asked for a vector of another length.")
        if self._guard and charge:  # Only now, so that a crash during training costs nothing.
            self._guard.pay(charge)
        if ask.kind == "round" and self._method.extra_size:
            self._method.state["sent in"] = np.array([ask.round])
            write_private(self._folder / "method", safetensors.save(self._method.state))
        return vector, 1 if ask.statistics or self._guard else len(self._fleet.train.rows)

    def _answer(self, tally: Tally, rows: Ids, sensitivity: float, multiplier: float) -> Floats:
        return (
            private_answer(self.briefing.job, tally, rows, multiplier * sensitivity)
            if self._guard
            else tally(rows)
        )

    def _questions(
        self, ask: Ask, weights: Floats | None, own: Floats | None
    ) -> list[tuple[Tally, Ids, float]]:
        """Each tally that a step asks for, with its rows and its sensitivity."""
        briefing = self.briefing
        if ask.kind == "scaling":
            try:
                briefing.scaled(self._loaded)
            except Unanswered as question:
                return [(question.tally, self._loaded.fleet.train.rows, question.sensitivity)]
            raise Refused("Scaling has no further question.")
        if ask.kind == "census":
            return [(census_tally(briefing.schema, self._fleet.train.y), self._fleet.train.rows, 1.0)]
        if ask.kind == "comparison":
            require(weights is not None and contest.contested(briefing.offer), "The job compares no models.")
            assert weights is not None
            return [comparison(briefing, self._learner.predictor, self._fleet, self._fetch, weights)]
        require(
            weights is not None and len(ask.exams) in ((1,) if self._guard else (1, 2)),
            "The exam is malformed.",
        )
        assert weights is not None and own is not None
        questions: list[tuple[Tally, Ids, float]] = []
        for exam in ask.exams:
            shards: Shards = getattr(self._fleet, exam.rows) or replace(self._fleet.train, rows=_NOBODY)
            marking = exams.marking(briefing, exam, ask.threshold)
            sensitivity = marking.sensitivity(briefing.offer.label_shape)
            model = own if exam.scores == "personal" else weights
            questions.append(
                (partial(self._tally, model, marking, shards, sensitivity), shards.rows, sensitivity)
            )
        return questions

    def _tally(
        self, model: Floats, marking: Marking, shards: Shards, sensitivity: float, rows: Ids
    ) -> Floats:
        predictor = self._learner.predictor.load(model)
        if unit := self.briefing.job.unit:
            return bounded_tally(predictor, marking, shards, unit, sensitivity, rows)
        return tally_rows(predictor, marking, shards, rows)

    def _train(self, work: Work, weights: Floats, multiplier: float) -> Floats:
        job, offer, ask, method = self.briefing.job, self.briefing.offer, work.ask, self._method
        assert job.edge_rounds and job.local_epochs and job.rounds
        edge_round = work.turn // max(work.seat.relay, 1)
        require(ask.round < job.rounds and edge_round < job.edge_rounds, "The job has no such round.")
        self._cpu_from = self._cpu_from or _cpu_seconds()
        if method.extra_size:
            self._settle_method(work)
        turn = ask.round * job.edge_rounds + edge_round
        lr, drift = learning_rate(job, turn), method.drift if method.drifts else None
        assignment = Assignment(
            _ME, weights[None], _ME, turn, job.local_epochs, lr, drift, slot=work.seat.slot
        )
        if job.unit == "device":
            trained, noise = trained_or_not(self._executor, assignment), np.array([multiplier])
        else:
            (trained,), noise = self._executor.train(assignment), None
        layout = Layout.of(method, offer.trainable, offer.size)
        vector: Floats = device_uploads(method, layout, trained, lr, noise)[0]
        return vector

    def _settle_method(self, work: Work) -> None:
        """Take in the state that the cloud sends, and learn whether the last upload was counted."""
        method = self._method
        if "sent in" in method.state and method.state.pop("sent in")[0] == work.seat.counted:
            method.counted(_ME)
        if work.ask.shared:
            sent = safetensors.load(bytes(self._fetch(work.ask.shared)))
            method.state |= {name: sent[name] for name in method.broadcast}

    def _cpu_spent(self) -> float:
        self._learner.close()  # A plan's process is counted only once it has ended.
        return _cpu_seconds() - self._cpu_from if self._cpu_from else 0.0
