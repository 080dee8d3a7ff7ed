"""An edge's leases: how many it grants, when they lapse, and how one follows its device from another edge."""

import asyncio
import time
from dataclasses import dataclass
from functools import partial

import numpy as np

from tierfed.core.arrays import Floats
from tierfed.deploy.jobs.blobs import pieces_of
from tierfed.deploy.members.edge import Edge
from tierfed.deploy.net.errors import Busy, NotFound, Rejected, Unavailable
from tierfed.deploy.net.routes import PIECE, Caller
from tierfed.deploy.split import bearings
from tierfed.deploy.split.engines import Engine, Engines
from tierfed.deploy.split.halves import WEIGHT
from tierfed.deploy.split.lease import Lease, Outcome, Terms, awaited
from tierfed.deploy.split.parcel import Parcel
from tierfed.deploy.split.wire import Answer, Batch, Ending, Opening, Turn
from tierfed.learn.plans.errors import PlanLost
from tierfed.privacy.wire import Buffer, Refused, require
from tierfed.protocol.field.splitting import taken
from tierfed.protocol.tiers import usable

MOST_LEASES = 256
_LAPSE = 900.0  # Seconds for which a silent device's lease is kept.
_IDLE = 60.0  # The same once another device needs the room, and for a process with no lease.
_CHECK = 2.0  # Seconds between looks at whether a lease's step is still on.


@dataclass
class _Departure:
    """A lease that another edge has asked for. Its bytes are kept until that edge has them all."""

    name: tuple[int, int, int]
    to: int
    parcel: "asyncio.Task[list[Buffer]] | None"
    at: float


class Leases:
    """A device has one lease at most."""

    def __init__(self, edge: Edge) -> None:
        self._edge, self.engines = edge, Engines()
        self._held: dict[int, Lease] = {}
        self._left: dict[int, _Departure] = {}
        self._locks: dict[int, asyncio.Lock] = {}
        self._sweeping: asyncio.TimerHandle | None = None

    def _lock(self, device: int) -> asyncio.Lock:
        return self._locks.setdefault(device, asyncio.Lock())

    def _current(self, job: str, device: int, turn: Turn) -> Lease | None:
        lease = self._held.get(device)
        same = lease and (lease.terms.offer.id, lease.terms.opening.name) == (job, turn.name)
        return lease if lease and same and not lease.lost else None

    async def open(self, job: str, device: Caller, opening: Opening) -> Lease:
        async with self._lock(device.id):
            if lease := self._current(job, device.id, opening):
                return lease
            terms = await bearings.terms(self._edge, job, device.id, opening)
            assert terms.division.back
            model = await bearings.model(self._edge, job, device, opening.step, opening.model)
            weights = np.frombuffer(model, terms.offer.dtype)
            require(len(weights) == terms.offer.size, "That is not a model.")
            lease = await self._granted(device.id, terms)
            await lease.begin(taken(weights, terms.division.back.spans))
            return lease

    async def _engine(self, terms: Terms) -> Engine:
        back, alone = terms.division.back, terms.job.method in ("split", "vertical")
        assert back
        self._sweep_later()
        bundle = partial(bearings.signed_bundle, self._edge, terms.offer.id, back)
        return await self.engines.least_busy(back.digest, bundle, alone=alone)

    async def _granted(self, device: int, terms: Terms) -> Lease:
        if terms.memory > (most := self.engines.limits.memory):
            raise Rejected(
                f"This turn needs {terms.memory / 1e6:,.0f} MB at the edge, which has {most / 1e6:,.0f} for all "
                "its devices. Lower batch_size or in_flight, or give the edge more memory."
            )
        engine = await self._engine(terms)
        if old := self._held.pop(device, None):
            old.close()
        for idle in (_LAPSE, _IDLE):
            self._lapse(idle, terms)
            others = [lease.terms.memory for lease in self._held.values() if not lease.closed]
            if len(others) < MOST_LEASES and sum(others) + terms.memory <= most:
                self._held[device] = Lease(terms, engine)
                self._left.pop(device, None)
                return self._held[device]
        raise Busy("The edge has no room for another server half until some device ends its turn")

    def _lapse(self, idle: float, newest: Terms | None = None) -> None:
        for device, lease in list(self._held.items()):
            own = lease.terms
            over = newest and (own.offer.id != newest.offer.id or own.opening.step < newest.opening.step)
            if over or (time.monotonic() - lease.used > idle and not lease.at_work):
                self._held.pop(device).close()

    def _sweep_later(self) -> None:
        def sweep() -> None:
            self._sweeping = None
            self._lapse(_LAPSE)
            self._left = {d: left for d, left in self._left.items() if time.monotonic() - left.at < _IDLE}
            self.engines.close_idle(_IDLE)
            if self._held or self._left or self.engines:
                self._sweep_later()

        self._sweeping = self._sweeping or asyncio.get_running_loop().call_later(_IDLE / 2, sweep)

    async def answer(self, job: str, device: Caller, batch: Batch, data: Buffer, hold: float) -> Outcome:
        if isinstance(lease := await self._find(job, device, batch), Answer):
            return lease, b""
        return await awaited(lease.take(batch, data), hold)

    async def _find(self, job: str, device: Caller, turn: Turn) -> Lease | Answer:
        """The lease, fetched from the edge that has it if the device has moved; or else what to tell the device."""
        async with self._lock(device.id):
            lease, left = self._current(job, device.id, turn), self._left.get(device.id)
            if not lease and left and left.name == turn.name and turn.holder == self._edge.id:
                return Answer(state="resend", edge=left.to)  # This request was under way as the device moved.
            if (lease := lease or await self._fetched(job, device, turn)) is None:
                return Answer(state="lost")
        lease.used = time.monotonic()
        if lease.used - lease.checked > _CHECK:
            lease.checked = lease.used
            await bearings.seat(self._edge, job, device.id, turn.step)
        return lease

    async def _fetched(self, job: str, device: Caller, turn: Turn) -> Lease | None:
        if (holder := turn.holder) is None or holder == self._edge.id:
            return None
        await bearings.seat(self._edge, job, device.id, turn.step)  # If this must wait, the lease stays put.
        path, offset = f"/v1/split/{job}/parcels/{'/'.join(map(str, turn.name))}", 0

        async def piece() -> bytes:
            nonlocal offset
            link = await self._edge.peer(holder)
            found = await link.request("POST", f"{path}?offset={offset}", None, 120, on_behalf=device)
            offset += len(found)
            return found

        try:
            parcel, first = Parcel.unframed(await piece())
            terms = await bearings.terms(self._edge, job, device.id, parcel.opening)
            # Starting a process takes about as long as the rest of the lease does to come.
            arrays, _ = await asyncio.gather(
                parcel.arrays(first, piece, self.engines.limits.memory), self._engine(terms)
            )
        except (Refused, Unavailable):
            return None
        lease = await self._granted(device.id, terms)
        await lease.unpack(parcel, arrays)
        return lease

    async def hand_over(self, job: str, device: Caller, turn: Turn, offset: int) -> bytes:
        """A piece of a lease, for the edge that its device is now at."""
        assert device.via is not None
        if not offset and (lease := self._current(job, device.id, turn)):
            del self._held[device.id]
            packing = asyncio.create_task(lease.packed())
            self._left[device.id] = _Departure(turn.name, device.via, packing, time.monotonic())
        left = self._left.get(device.id)
        if not (left and left.parcel and (left.name, left.to) == (turn.name, device.via)):
            raise NotFound("This edge has no such lease.")
        piece = next(pieces_of(parts := await asyncio.shield(left.parcel), offset), b"")
        left.parcel, left.at = (
            left.parcel if offset + PIECE < sum(map(len, parts)) else None,
            time.monotonic(),
        )
        return piece

    async def end(self, job: str, device: Caller, ending: Ending) -> Answer:
        """Store a trained half at the edge that sums its device."""
        if isinstance(lease := await self._find(job, device, ending), Answer):
            return lease
        async with self._lock(device.id):
            require(not lease.failure, str(lease.failure))
            if lease.closed:  # It is stored already, or has just gone to another edge.
                return Answer(state="done" if lease.stored else "resend")
            require(lease.done == ending.batches, "The turn has batches that were not answered.")
            if lesson := lease.terms.opening.lesson:
                try:
                    weights: Floats = await lease.weights()
                except PlanLost:
                    lease.close()
                    return Answer(state="lost")
                if not usable(weights[None])[0]:
                    lease.close()
                    return Answer(state="done", loss=None)
                parts: list[Buffer] = [WEIGHT.pack(lesson.weight), weights.data.cast("B")]
                await bearings.store_half(self._edge, device, lease.terms, parts)
            lease.stored = True
            lease.close()
        return Answer(state="done")
