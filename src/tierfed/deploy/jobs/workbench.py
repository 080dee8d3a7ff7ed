"""An edge's stored step. Whatever a device is told or thanked for is on disk first."""

import time
from collections.abc import Callable

import numpy as np
import sqlalchemy as sa
from pydantic import TypeAdapter
from safetensors import numpy as safetensors

from tierfed.core.sums import Partial
from tierfed.deploy.jobs.blobs import Blobs
from tierfed.deploy.net.store import Store, upsert
from tierfed.privacy.wire import Buffer, Refused, require
from tierfed.protocol.credentials import Credential
from tierfed.protocol.field.edge_step import EdgeStep, StepRecord
from tierfed.protocol.field.messages import Offer, Part, Reply, Result, Task, upload_name
from tierfed.protocol.field.sums import Sealed
from tierfed.protocol.tiers import EdgeRound

# Row -1 holds the step's record, and the others each group's sum.
STEP = sa.Table(
    "step",
    sa.MetaData(),
    sa.Column("part", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("state", sa.LargeBinary, nullable=False),
)
_RECORD, _PUT, _ALL, _CLEAR = TypeAdapter(StepRecord), upsert(STEP), STEP.select(), STEP.delete()


def forget_step(store: Store) -> None:
    with store.write() as db:
        db.execute(_CLEAR)


class Workbench:
    def __init__(
        self, edge: int, store: Store, blobs: Blobs, offer: Offer, task: Task, credentials: dict[int, bytes]
    ) -> None:
        """Takes up `task` where the store left it, or else begins it."""
        self._edge, self._store, self.blobs, self.credentials = edge, store, blobs, credentials
        saved = {row.part: row.state for row in store.read(_ALL)}
        record = _RECORD.validate_json(saved.pop(-1)) if saved else None
        begun = record is not None and record.task.ask == task.ask
        enrolled = {device: Credential.from_bytes(data).key for device, data in credentials.items()}
        record, saved = (record, saved) if record and begun else (StepRecord(task), {})
        self.step = EdgeStep(edge, offer, record, enrolled, saved, time.monotonic())
        if not begun:
            self.save_all()

    def take(self, device: int, reply: Reply, data: Buffer) -> bool:
        """Take in a reply that the step wants, unless its blob is not all here. A refusal changes nothing."""
        step, name = self.step, upload_name(reply.step, reply.turn, device)
        if reply.withdrawn:
            step.withdraw(device, reply.withdrawn)
            return True
        found = step.sums[step.group_of[device]]
        uploading, inline = reply.stage == found.upload_stage, reply.blob_size is None
        require(
            max(len(data), reply.blob_size or 0) <= found.largest and (uploading or inline),
            "The message is too long.",
        )
        if inline:
            step.receive(device, data, time.monotonic())
            if uploading:
                self.blobs.write(name, data)
            return True
        if self.blobs.received(name) != reply.blob_size:
            return False
        try:
            step.receive(device, self.blobs.read(self.blobs.seal(name)), time.monotonic())
        except Refused:
            self.blobs.remove(name)
            raise
        return True

    def save(self, group: int, *, record: bool) -> None:
        rows = [{"part": group, "state": self.step.sums[group].save()}]
        with self._store.write() as db:
            db.execute(_PUT, rows + [{"part": -1, "state": _RECORD.dump_json(self.step.record)}] * record)

    def save_all(self) -> None:
        """Then drop the uploads of the turn before, which are summed or given up."""
        step, record = self.step, self.step.record
        rows = [
            {"part": group, "state": found.save()}
            for group, found in enumerate(step.sums)
            if not record.result
        ]
        with self._store.write() as db:
            db.execute(_CLEAR)
            db.execute(_PUT, [*rows, {"part": -1, "state": _RECORD.dump_json(record)}])
        ask, own = step.ask, {part.blob for part in record.result.parts} if record.result else set()
        wanted = {
            "offer",
            step.offer.plan,
            ask.brief,
            ask.model,
            ask.shared,
            record.carried,
            record.model,
            *own,
        }
        self.blobs.keep_only(wanted.__contains__)

    def end_turn(self, silence: Callable[[int], float]) -> None:
        """Sum the turn. Then begin the next from the edge's own model, or make the step's result."""
        step, record, ask, start = self.step, self.step.record, self.step.ask, time.thread_time()
        parts = step.parts(lambda device: self.blobs.read(upload_name(ask.step, record.turn, device)))
        if not (ask.statistics or step.job.robust != "none" or step.job.protection == "paillier"):
            total = None
            for part in parts:
                assert isinstance(part, Partial)
                total = part if total is None else total + part
            parts = iter(self._carry(total))
        if record.turn + 1 < ask.turns:
            step.next_turn(silence, time.monotonic())
        else:
            written = tuple(self._written(number, part) for number, part in enumerate(parts))
            counts = {
                name: getattr(record, name) for name in ("slowest", "cut_off", "bytes_up", "bytes_down")
            }
            record.result = Result(
                job=ask.job, step=ask.step, parts=written, broken=tuple(record.broken), **counts
            )
        record.seconds += time.thread_time() - start
        record.result = record.result and record.result.model_copy(update={"seconds": record.seconds})

    def _carry(self, total: Partial | None) -> list[Partial]:
        """Add a turn's sum to the earlier turns'. Returns what would go up if this turn were the last."""
        step, record, ask = self.step, self.step.record, self.step.ask
        if ask.turns == 1:
            return [total] if total else []
        so_far = None
        if record.carried:
            stored = safetensors.load(bytes(self.blobs.read(record.carried)))
            so_far = EdgeRound(
                stored["moved"], float(stored["weight"][0]), stored["devices"], int(stored["turns"][0])
            )
        if total is None:
            return [so_far.partial(ask.length - (step.job.unit is None))] if so_far else []
        so_far = EdgeRound.after(so_far, total)
        assert ask.model
        name = f"{ask.step}-{self._edge}-{record.turn}"
        arrays = {key: np.atleast_1d(value) for key, value in vars(so_far).items()}
        record.carried = self.blobs.write(f"carried-{name}", safetensors.save(arrays))
        model = so_far.model(np.frombuffer(self.blobs.read(ask.model), step.offer.dtype))
        record.model = self.blobs.write(f"turn-{name}", model.data.cast("B"))
        return [so_far.partial(ask.length - (step.job.unit is None))]

    def _written(self, number: int, part: Partial | Sealed) -> Part:
        ask = self.step.ask
        name = f"sum-{ask.step}-{self._edge}-{number}"
        if isinstance(part, Sealed):
            return Part(
                blob=self.blobs.write(name, part.data), devices=part.devices, weight=len(part.devices)
            )
        mean = np.empty(len(part.total), "float64" if ask.statistics else self.step.offer.dtype)
        np.divide(part.total, part.weight, out=mean, casting="same_kind")
        devices = tuple(part.devices.tolist())
        return Part(blob=self.blobs.write(name, mean.data.cast("B")), devices=devices, weight=part.weight)
