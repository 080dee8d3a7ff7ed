"""Scores each new reading with the model that a device has kept. It needs neither PyTorch nor the edge."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from tierfed.core.errors import InputError
from tierfed.data.collect.readings import Reading, as_datetime
from tierfed.data.collect.recent import Inputs, Recent, Sensors
from tierfed.data.collect.settings import SECOND, Settings
from tierfed.data.collect.store import Store
from tierfed.data.transform import model_inputs
from tierfed.data.words import fold, listing
from tierfed.deploy.device import kept
from tierfed.deploy.device.alarms import Publisher
from tierfed.learn.decisions import predictions
from tierfed.learn.plans.plan import Limits, Plan
from tierfed.learn.plans.predictor import PlanPredictor

_LOOK_EVERY = 0.5
_MOST_WAITING = 1_000  # Deliveries. Past that, scoring has stalled, and must not take the collector's memory.
# When readings come faster than they can be scored, the newest are, so that an alarm is never behind.
_MOST_ROWS, _MOST_WINDOWS = 256, 8


class _Model:
    def __init__(self, model: kept.Kept, settings: Settings) -> None:
        self._kept, self._settings, schema = model, settings, model.schema
        self.inputs, self._constants = Inputs(schema, settings.layout), schema.preprocessing()
        self.most = _MOST_WINDOWS if schema.signal else _MOST_ROWS
        usual = schema.classes[model.rare :][:1] if len(schema.classes) == 2 else ()
        self._alarming = {fold(name) for name in settings.alarm or usual}
        if unknown := self._alarming - set(map(fold, schema.classes)):
            raise InputError(f"alarm names {listing(unknown)}, and its classes are {listing(schema.classes)}")
        with Store(Path(settings.store)) as store:
            self.history = store.recent(self.inputs.reach)
        self.plan = Plan(model.plan, limits=Limits(threads=1))
        self._predictor = PlanPredictor(self.plan).load(model.weights)
        self._outputs(
            np.zeros((1, *schema.shape))
        )  # So that the first reading does not wait for the weights.

    def _outputs(self, rows: Any) -> dict[str, list[Any]]:
        model, labels = self._kept, self.plan.manifest.y
        with np.errstate(over="ignore"):
            x = model_inputs(np, rows, self._constants)
        outputs, _, _ = self._predictor.outputs_and_loss(x, np.zeros((len(x), *labels.shape), labels.kind))
        if outputs is None:
            raise InputError("its answer is not one tensor")
        columns = predictions(outputs, model.schema, rare=model.rare, threshold=model.threshold)
        return {name: column.tolist() for name, column in columns.items()}

    def messages(self, machine: str, sensors: Sensors, times: Sequence[int]) -> list[dict[str, Any]]:
        times, rows = self.inputs.at(machine, sensors, times)
        columns = self._outputs(rows) if times else {}
        return [
            {"time": as_datetime(time).isoformat(timespec="microseconds")}
            | ({"machine": machine} if machine else {})
            | {name: column[place] for name, column in columns.items()}
            | ({"missing": missing} if (missing := self.inputs.missing(row)) else {})
            | {"model": self._kept.name, "version": self._kept.version}
            for place, (time, row) in enumerate(zip(times, rows, strict=True))
        ]

    def calls(self, prediction: str | float) -> bool | None:
        """Whether a prediction calls for the alarm. None if nothing would, or it cannot tell."""
        above, below = self._settings.alarm_above, self._settings.alarm_below
        if isinstance(prediction, str):
            undecided = prediction not in self._kept.schema.classes
            return None if undecided or not self._alarming else fold(prediction) in self._alarming
        if above is None and below is None:
            return None
        return (above is not None and prediction > above) or (below is not None and prediction < below)


class Predicting:
    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self._settings, self._say, self._home = settings, say, Path(settings.predict or "")
        self._publisher, self._recent = Publisher(settings, say), Recent(round(settings.late * SECOND))
        self._inbox: queue.Queue[Sequence[Reading]] = queue.Queue(_MOST_WAITING)
        self._model: _Model | None = None
        self._stamp: object = None
        self._told: set[str] = set()
        self.counts = {"predicted": 0, "skipped": 0}

    def see(self, readings: Sequence[Reading]) -> None:
        with contextlib.suppress(queue.Full):
            self._inbox.put_nowait(readings)

    def run(self, stop: threading.Event) -> None:
        """A new model is loaded on the side, while the old one goes on scoring."""
        with self._publisher, ThreadPoolExecutor(1) as side:
            loading: Future[_Model | None] = side.submit(self._newer)
            if loading.result() is None and self._stamp is None:
                self._say(f"The device in {self._home} has no model yet. Predictions start once it has.")
            looked = time.monotonic()
            while not stop.is_set():
                new = loading.result() if loading.done() else None
                news = self._recent.add(self._waiting())
                if new and new is not self._model:
                    old, self._model = self._model, new
                    self._recent.add(reversed(new.history), history=True)
                    new.history = []
                    if old:
                        side.submit(old.plan.close)
                if (
                    loading.done()
                    and loading.result() in (None, self._model)
                    and time.monotonic() > looked + _LOOK_EVERY
                ):
                    loading, looked = side.submit(self._newer), time.monotonic()
                for machine, times in news.items():
                    self._score(machine, times)
            for model in filter(None, (self._model, loading.result())):
                model.plan.close()

    def _waiting(self) -> list[Reading]:
        readings: list[Reading] = []
        with contextlib.suppress(queue.Empty):
            readings += self._inbox.get(timeout=0.1)
            for _ in range(self._inbox.qsize()):
                readings += self._inbox.get_nowait()
        return readings

    def _warn(self, text: str) -> None:
        if text not in self._told and len(self._told) < 100:
            self._told.add(text)
            self._say(f"Warning: {text.rstrip('.')}.")

    def _newer(self) -> _Model | None:
        try:
            file = kept.in_use(self._home, self._settings.standing)
            if file is None or (stamp := (file, file.stat().st_ino, file.stat().st_mtime_ns)) == self._stamp:
                return None
            self._stamp, found = stamp, kept.Kept.read(file)
            model = _Model(found, self._settings)
        except Exception as error:  # A server sent it. Whatever it does, collection and the old model go on.
            self._warn(f"cannot use the device's newest model: {error}")
            return None
        self._say(f"Predicting with {found}.")
        return model

    def _score(self, machine: str, times: list[int]) -> None:
        model, sensors, sent = self._model, self._recent.machines[machine], 0
        if model and model.inputs.reads(sensors):
            try:
                for message in model.messages(machine, sensors, times[-model.most :]):
                    sent += self._publisher.publish(machine, message, model.calls(message["prediction"]))
            except Exception as error:
                self._warn(f"cannot predict: {error}")
            self.counts["predicted"] += sent
            self.counts["skipped"] += len(times) - sent
        elif model:
            self._warn(f"the model reads none of {listing(sensors)}{f' at {machine}' * bool(machine)}")
        self._recent.forget(machine, model.inputs.reach if model else self._settings.step)
