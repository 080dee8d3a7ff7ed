"""One device's server half for one turn. It lives in memory, and a turn that loses it is done again."""

import asyncio
import math
import time
from typing import NamedTuple

import numpy as np

from tierfed.core.arrays import Array, Floats
from tierfed.core.job import Job
from tierfed.core.pipeline import EdgeHalf, pack, packed_size
from tierfed.deploy.split import wire
from tierfed.deploy.split.engines import Engine
from tierfed.deploy.split.parcel import Parcel
from tierfed.deploy.split.wire import Answer, Batch, Opening
from tierfed.learn.plans.errors import PlanError, PlanLost
from tierfed.learn.plans.stage import PlanStage, optimizer_copies
from tierfed.privacy.wire import Buffer, Refused, require
from tierfed.protocol.field.briefing import offered_job
from tierfed.protocol.field.messages import Offer, Seat
from tierfed.protocol.field.splitting import Division

Outcome = tuple[Answer, Buffer]
RESEND: Outcome = Answer(state="resend"), b""
LOST: Outcome = Answer(state="lost"), b""


async def awaited(coming: asyncio.Future[Outcome] | None, hold: float) -> Outcome:
    if coming is None:
        return RESEND
    await asyncio.wait([coming], timeout=hold)
    return coming.result() if coming.done() else (Answer(state="wait"), b"")


class Terms(NamedTuple):
    offer: Offer
    seat: Seat
    opening: Opening

    @property
    def job(self) -> Job:
        return offered_job(self.offer)

    @property
    def division(self) -> Division:
        assert self.offer.split
        return self.offer.split.cuts[self.seat.cut or 0]

    def read(self, batch: Batch, data: Buffer) -> tuple[Floats, Array | None]:
        division, int8, data = self.division, wire.in_int8(self.job, batch.task), memoryview(data)
        tasks = ("forward", "backward") if division.head else ("learn",)
        expected = batch.task in tasks if self.opening.lesson else batch.task == "predict"
        require(expected and batch.rows <= self.opening.rows, "The turn has no such batch.")
        width = (
            division.cut.back_width if batch.task == "backward" else division.cut.width * bool(division.front)
        )
        end = packed_size(batch.rows * width, int8=int8) if division.sends_labels else len(data)
        values = wire.read_values(data[:end], batch.rows, (width,), int8=int8)
        return values, wire.read_labels(data[end:], batch.rows, self.offer) if division.sends_labels else None

    @property
    def memory(self) -> int:
        """Bytes that the lease may come to hold."""
        lesson, cut, back = self.opening.lesson, self.division.cut, self.division.back
        assert back
        copies = 2 + (optimizer_copies(lesson.recipe) if lesson else 0)
        batches = 2 * wire.window(self.job) * self.opening.rows * (cut.width + cut.back_width)
        return np.dtype(self.offer.dtype).itemsize * (copies * back.size + batches)


class Lease:
    """Batches come over many connections in any order, and are run in the order of their numbers."""

    def __init__(self, terms: Terms, engine: Engine) -> None:
        self.terms, self.engine, self._stage = terms, engine, PlanStage(engine.plan)
        self._half, self._lock = EdgeHalf(self._stage), asyncio.Lock()
        self._batches: dict[int, tuple[Batch, Floats, Array | None]] = {}
        self._answers: dict[int, asyncio.Future[Outcome]] = {}
        self._working: asyncio.Task[None] | None = None
        self.failure: str | None = None
        self.done, self.used, self.checked = 0, time.monotonic(), time.monotonic()
        self.closed = self.stored = False
        engine.leases += 1

    async def begin(self, weights: Floats, state: dict[str, Array] | None = None) -> None:
        def work() -> None:
            self._stage.load(weights)
            if lesson := self.terms.opening.lesson:
                shift = None if lesson.shift is None else np.array(lesson.shift)
                self._stage.begin(lesson.recipe, lesson.lr, shift)
                if state:
                    self._stage.restore(state)

        try:
            async with self._lock:
                await self.engine.run(work)
        except BaseException:
            self.close()
            raise

    def take(self, batch: Batch, data: Buffer) -> asyncio.Future[Outcome] | None:
        """The coming answer to a batch. None if it has to be sent again."""
        require(not self.failure, str(self.failure))
        require(not self.stored, "The turn has ended.")
        if self.closed or batch.number in self._answers or batch.number < self.done or not len(data):
            return self._answers.get(batch.number)
        most = wire.window(self.terms.job)
        require(
            batch.number < min(batch.heard, self.done) + most and len(self._half.waiting) <= most,
            "More batches are in flight than the job allows.",
        )
        return self.queue(batch, *self.terms.read(batch, data))

    def queue(self, batch: Batch, values: Floats, labels: Array | None) -> asyncio.Future[Outcome]:
        require(not self.closed, self.failure or "The turn has ended.")
        self._answers = {n: answer for n, answer in self._answers.items() if n >= min(batch.heard, self.done)}
        self._batches[batch.number], self.used = (batch, values, labels), time.monotonic()
        answer = self._answers[batch.number] = asyncio.get_running_loop().create_future()
        if self._working is None or self._working.done():
            self._working = asyncio.create_task(self._work())
        return answer

    async def _work(self) -> None:
        while True:
            async with self._lock:
                if self.closed or self.done not in self._batches:
                    return
                try:
                    outcome = await self.engine.run(self._answer, *self._batches.pop(self.done))
                except Exception as error:  # A device's batch can be wrong in many ways.
                    why = (
                        error
                        if isinstance(error, PlanError | Refused)
                        else "It does not follow from the others."
                    )
                    self.failure = (
                        None if isinstance(error, PlanLost) else f"A batch failed at the edge. {why}"
                    )
                    self.close(LOST if self.failure is None else RESEND)
                    return
                if not self.closed:
                    self._answers[self.done].set_result(outcome)
                    self.done += 1

    def _answer(self, batch: Batch, values: Floats, labels: Array | None) -> Outcome:
        found: Floats | None
        if batch.task != "predict":
            key = np.array([batch.key], np.uint64)
            (found, loss), counted = self._half.answer(batch.task, key, values, labels), 0
        elif labels is None:
            found, loss, counted = self._stage.infer(values), 0.0, 0
        else:
            found, loss, counted = self._stage.outputs_and_loss(values, labels)
        answer = Answer(
            state="done",
            loss=loss if math.isfinite(loss) else None,
            counted=counted,
            shape=None if found is None else found.shape[1:],
        )
        with np.errstate(all="ignore"):
            return answer, b"" if found is None else pack(
                found, int8=wire.in_int8(self.terms.job, batch.task)
            )

    @property
    def lost(self) -> bool:
        """A lease that failed is not lost: doing its turn again would fail again."""
        return self.closed and not (self.failure or self.stored)

    @property
    def at_work(self) -> bool:
        return self._lock.locked()

    async def weights(self) -> Floats:
        async with self._lock:
            return await self.engine.run(self._stage.weights)

    async def packed(self) -> list[Buffer]:
        """Stop after the batch in hand. The device sends those that were waiting to the next edge."""
        async with self._lock:
            require(not self.closed, "The turn has ended.")
            arrays = await self.engine.run(self._stage.state)
            arrays |= {f"waiting/{key}": values for key, values in self._half.waiting.items()}
            answers = {n: future.result() for n, future in self._answers.items() if future.done()}
            arrays |= {f"answer/{n}": np.frombuffer(data, np.uint8) for n, (_, data) in answers.items()}
            parcel = Parcel(
                opening=self.terms.opening, done=self.done, answers={n: a for n, (a, _) in answers.items()}
            )
            self.close(RESEND)
        return parcel.parts(arrays)

    async def unpack(self, parcel: Parcel, arrays: dict[str, Array]) -> None:
        self.done = parcel.done
        self._half.waiting = {
            k.removeprefix("waiting/"): a for k, a in arrays.items() if k.startswith("waiting/")
        }
        for number, answer in parcel.answers.items():
            self._answers[number] = asyncio.get_running_loop().create_future()
            self._answers[number].set_result((answer, arrays[f"answer/{number}"].data))
        await self.begin(arrays["weights"], arrays)

    def close(self, outcome: Outcome = LOST) -> None:
        """Give back the memory, and tell `outcome` to whoever waits."""
        if self.closed:
            return
        self.closed = True
        for answer in self._answers.values():
            if not answer.done():
                answer.set_result(outcome)
        self._batches, self._answers = {}, {}
        self.engine.release(self._stage.close)
