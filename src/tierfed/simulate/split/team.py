"""A device and its edge, training one cut of a model between them in this process."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.compression import through_int8
from tierfed.core.job import Job
from tierfed.core.pipeline import (
    EdgeHalf,
    Front,
    Kind,
    Piece,
    Reply,
    Unchanged,
    packed_size,
    train_turn,
    turn_steps,
)
from tierfed.core.seeds import Keys
from tierfed.core.sums import Traffic
from tierfed.data.fleet import Shards
from tierfed.learn.setting import Setting
from tierfed.learn.split.cutting import Cutter, Part
from tierfed.learn.split.stage import Stage
from tierfed.learn.split.vertical import Adding, Parties, divided


@dataclass(frozen=True)
class _Answered:
    reply: Reply

    def result(self) -> Reply:
        return self.reply


class _Link:
    """Hands each message to the edge at once, as the wire would leave it, and counts what that cost."""

    def __init__(self, edge: Piece, traffic: Traffic, *, int8: bool) -> None:
        self._edge, self._traffic, self._int8 = EdgeHalf(edge), traffic, int8

    def send(self, kind: Kind, key: Keys, values: Floats, labels: Array | None) -> _Answered:
        traffic, received, start = self._traffic, self._carried(values), time.process_time()
        answer, loss = self._edge.answer(kind, key, received, labels)
        answer = self._carried(answer)
        traffic.edge_seconds += time.process_time() - start
        traffic.device_up += packed_size(values.size, int8=self._int8) + 4 * np.size(
            () if labels is None else labels
        )
        traffic.device_down += packed_size(answer.size, int8=self._int8)
        return _Answered((answer, loss))

    def _carried(self, values: Floats) -> Floats:
        return through_int8(values.reshape(1, -1)).reshape(values.shape) if self._int8 else values


class Team:
    """`own` has the places, in the model's vector, of the weights that the device trains.

    Under privacy the device trains none, and its rows are the activations that it released. With `columns`,
    the device stands for all the parties of a vertical job.
    """

    def __init__(
        self,
        job: Job,
        setting: Setting,
        cutter: Cutter,
        cut: str,
        traffic: Traffic,
        columns: Sequence[Ids] = (),
    ) -> None:
        self._job, self._traffic, self._batch_size = job, traffic, setting.recipe.batch_size

        def staged(part: Part, decorrelation: float | None = None) -> Stage:
            overlaps = (job.in_flight or 1) > 1
            return Stage(
                part, setting.recipe, setting.objective, overlaps=overlaps, decorrelation=decorrelation or 0
            )

        front, back, *head = cutter.parts(cut, *filter(None, [job.back_cut]))
        columns = [own for own in columns if len(own)]  # A party may bring only the labels.
        parts = [] if job.unit else divided(cutter, cut, columns) if columns else [front]
        fronts, served = [staged(part, job.decorrelation) for part in parts], staged(back)
        self._head = staged(*head) if head else None  # type: ignore[arg-type]
        self._front: Front = Parties(fronts, columns) if columns else fronts[0] if fronts else Unchanged()
        self._served: Piece = Adding(served, len(columns)) if columns else served
        self._stages = [served, *fronts, *filter(None, [self._head])]
        self.own = np.concatenate([back.places[:0], *(stage.part.places for stage in self._stages[1:])])

    def train(
        self,
        start: Floats,
        shards: Shards,
        device: int,
        key: Keys,
        epochs: float,
        lr: float,
        shift: Floats | None,
    ) -> tuple[Floats, float]:
        """One turn from the whole model `start`. Returns the model at its end, and the mean loss."""
        job, traffic, rows, end = self._job, self._traffic, shards.of(device), start.copy()
        began = time.process_time() - traffic.edge_seconds
        for stage in self._stages:
            stage.begin(start[stage.part.places], lr, shift)
        with np.errstate(all="ignore"):
            loss = train_turn(
                turn_steps(key, len(rows), self._batch_size, epochs),
                lambda positions: (shards.x[rows[positions]], shards.y[rows[positions]]),
                self._front,
                self._head,
                _Link(self._served, traffic, int8=job.compress == "int8"),
                job.in_flight or 1,
            )
        traffic.device_seconds += time.process_time() - traffic.edge_seconds - began
        for stage in self._stages:
            end[stage.part.places] = stage.weights()
        return end, loss
