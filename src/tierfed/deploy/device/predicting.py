"""Scores each new reading with the model that a device has kept. It needs neither PyTorch nor the edge."""

import contextlib
import math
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

_LOOK_EVERY, _RETRY = 0.5, 60.0
_MOST_WARNINGS = 20
_MOST_WAITING = 1_000  # Deliveries. Past that, scoring has stalled, and must not take the collector's memory.
# When readings come faster than they can be scored, the newest are, so that an alarm is never behind.
_MOST_ROWS, _MOST_WINDOWS = 256, 8


class _Model:
    def __init__(self, model: kept.Kept, settings: Settings) -> None:
        self._kept, self._settings, schema = model, settings, model.schema
        self.inputs, self._constants = Inputs(schema, settings.layout), schema.preprocessing()
        self.columns = schema.features
        self.most = _MOST_WINDOWS if schema.signal else _MOST_ROWS
        usual = schema.classes[model.rare :][:1] if len(schema.classes) == 2 else ()
        self._alarming = {fold(name) for name in settings.alarm or usual}
        if unknown := self._alarming - set(map(fold, schema.classes)):
            raise InputError(f"alarm names {listing(unknown)}, and its classes are {listing(schema.classes)}")
        if schema.classes and (settings.alarm_above, settings.alarm_below) != (None, None):
            raise InputError("it predicts a class, so give alarm in place of alarm_above and alarm_below")
        with Store(Path(settings.store)) as store:
            self.history = store.recent(self.inputs.reach)
        self.plan = Plan(model.plan, limits=Limits(threads=1))
        self._predictor = PlanPredictor(self.plan).load(model.weights)
        self._outputs(np.zeros((1, *schema.shape)))  # The first reading need not wait for the weights.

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
        inputs = self.inputs.at(machine, sensors, times)
        columns = self._outputs(np.stack([one.row for one in inputs])) if inputs else {}
        return [
            {"time": as_datetime(time).isoformat(timespec="microseconds")}
            | ({"machine": machine} if machine else {})
            | {name: column[place] for name, column in columns.items()}
            | ({"missing": missing} if missing else {})
            | {"model": self._kept.name, "version": self._kept.version}
            for place, (time, _, missing) in enumerate(inputs)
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
        self._retry = math.inf
        self._told: set[str] = set()
        self.counts = {"predicted": 0, "skipped": 0}

    def see(self, readings: Sequence[Reading]) -> None:
        try:
            self._inbox.put_nowait(readings)
        except queue.Full:
            self.counts["skipped"] += len(readings)

    def run(self, stop: threading.Event) -> None:
        """A new model is loaded on the side, while the old one goes on scoring."""
        with self._publisher, ThreadPoolExecutor(1) as side:
            loading: Future[_Model | None] | None = side.submit(self._newer)
            if loading and not loading.result() and self._stamp is None:
                self._say(f"The device in {self._home} has no model yet. Predictions start once it has.")
            due = 0.0
            while not stop.is_set():
                history: list[Reading] = []
                if loading and loading.done():
                    if new := loading.result():
                        side.submit(self._close, self._model)
                        self._model, history, new.history = new, new.history, []
                    loading, due = None, time.monotonic() + _LOOK_EVERY
                elif not loading and time.monotonic() > due:
                    loading = side.submit(self._newer)
                # The store may have the waiting readings already, and they must still count as news.
                news = self._recent.add(self._waiting(), self._model.inputs.sensors if self._model else ())
                self._recent.add(history, history=True)
                for machine, times in news.items():
                    self._score(machine, times)
            self._close(self._model)
            self._close(loading.result() if loading else None)

    @staticmethod
    def _close(model: _Model | None) -> None:
        if model:
            model.plan.close()

    def _waiting(self) -> list[Reading]:
        readings: list[Reading] = []
        with contextlib.suppress(queue.Empty):
            readings += self._inbox.get(timeout=0.1)
            for _ in range(self._inbox.qsize()):
                readings += self._inbox.get_nowait()
        return readings

    def _warn(self, text: str) -> None:
        if text not in self._told and len(self._told) < _MOST_WARNINGS:
            self._told.add(text)
            self._say(f"Warning: {text.rstrip('.')}.")

    def _newer(self) -> _Model | None:
        try:
            if not (file := kept.in_use(self._home, self._settings.standing)):
                return None
            stamp = file, file.stat().st_ino, file.stat().st_mtime_ns
            if stamp == self._stamp and time.monotonic() < self._retry:
                return None
            self._stamp, self._retry = stamp, time.monotonic() + _RETRY
            model = _Model(found := kept.Kept.read(file), self._settings)
        except Exception as error:  # A server sent it. Whatever it does, collection and the old model go on.
            self._warn(f"cannot use the device's newest model: {error}")
            return None
        self._retry = math.inf
        self._say(f"Predicting with {found}.")
        return model

    def _score(self, machine: str, times: list[int]) -> None:
        model, sensors, sent = self._model, self._recent.machines[machine], 0
        if model and times:
            try:
                for message in model.messages(machine, sensors, times[-model.most :]):
                    sent += self._publisher.publish(machine, message, model.calls(message["prediction"]))
            except Exception as error:
                self._warn(f"cannot predict: {error}")
            self.counts["predicted"] += sent
            self.counts["skipped"] += len(times) - sent
        elif model and not self.counts["predicted"]:
            self._warn(f"readings have come that the model does not read. It reads {listing(model.columns)}")
        self._recent.forget(machine, model.inputs.reach if model else self._settings.step)
