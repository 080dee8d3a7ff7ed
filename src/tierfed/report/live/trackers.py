"""A run's history, written to TensorBoard or sent to MLflow. Only the figures that `history.jsonl` has."""

import contextlib
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from tierfed.core.errors import InputError, TierfedError
from tierfed.core.events import Event, RoundEnded, Started
from tierfed.core.extras import needed
from tierfed.core.job import Job
from tierfed.core.runs import CHECKPOINT, FEDERATION, RunFolder
from tierfed.core.watch_options import WATCHING, TrackOptions
from tierfed.deploy.watching.logs import redacted
from tierfed.protocol.scene import figures

Point = tuple[int, float, dict[str, float]]  # A round, when it ended, and its figures.
_BATCH = 1000  # MLflow's limit.
_ORIGIN = "tierfed-run.txt"
_PATHS = ("data", "test", "out", "init_from")


class _Sink(Protocol):
    name: str

    def begin(self, resumed: bool, options: Mapping[str, Any]) -> int:
        """Returns the last round that it already has."""

    def write(self, points: Sequence[Point]) -> None: ...

    def close(self, *, finished: bool) -> None: ...


@contextlib.contextmanager
def _blamed(name: str, kind: type[TierfedError]) -> Iterator[None]:
    try:
        yield
    except TierfedError:
        raise
    except Exception as error:  # Each library, and each of MLflow's stores, has errors of its own.
        raise kind(redacted(f"Cannot write to {name}: {' '.join(str(error).split()):.300}")) from None


class _TensorBoard:
    name = "TensorBoard's folder"

    def __init__(self, logs: str, run: str, folder: Path | None) -> None:
        with needed("tensorboard"):
            from tensorboardX import SummaryWriter
        self._open, self._origin = SummaryWriter, os.fsencode(folder or "")
        self._writer: Any = None
        self._folder = Path(logs).expanduser().resolve() / run
        self._folder.parent.mkdir(parents=True, exist_ok=True)

    def begin(self, resumed: bool, options: Mapping[str, Any]) -> int:
        # Another run of the same name keeps its curves, so each folder notes whose it is.
        folder, copies = self._folder, []
        while folder.exists():
            copies.append(folder / _ORIGIN)
            folder = self._folder.with_name(f"{self._folder.name}-{len(copies) + 1}")
        for note in copies if resumed else ():
            folder = note.parent if note.is_file() and note.read_bytes() == self._origin else folder
        folder.mkdir(exist_ok=True)
        (folder / _ORIGIN).write_bytes(self._origin)
        # A resumed run writes every round again, and the purge hides what was written before.
        self._writer = self._open(str(folder), purge_step=0, filename_suffix=f".{time.time_ns()}")
        return 0

    def write(self, points: Sequence[Point]) -> None:
        for step, when, values in points:
            for name, value in values.items():
                self._writer.add_scalar(name, value, step, when)
        self._writer.flush()

    def close(self, *, finished: bool) -> None:
        if self._writer:
            self._writer.close()


class _MLflow:
    name = "MLflow"

    def __init__(self, uri: str, experiment: str, run: str, folder: Path | None) -> None:
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # It is read at import, and again at each call.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # Its own default waits for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        with needed("mlflow"):
            from mlflow import MlflowClient, entities
        logging.getLogger("mlflow").setLevel(logging.WARNING)
        self._client, self._entities, self._name, self._id = MlflowClient(uri), entities, run, ""
        self._tags = {"tierfed.folder": str(folder)} if folder else {}
        found = self._client.get_experiment_by_name(experiment)
        self._experiment = found.experiment_id if found else self._client.create_experiment(experiment)

    def begin(self, resumed: bool, options: Mapping[str, Any]) -> int:
        client = self._client
        for run in client.search_runs([self._experiment]) if resumed else ():  # Newest first.
            if self._tags.items() <= run.data.tags.items() and run.info.status != "FINISHED":
                client.update_run(id := run.info.run_id, "RUNNING")
                self._id = id
                return max((point.step for point in client.get_metric_history(id, "seconds")), default=0)
        self._id = client.create_run(self._experiment, tags=self._tags, run_name=self._name).info.run_id
        params = [self._entities.Param(name, str(value)[:500]) for name, value in options.items()]
        for start in range(0, len(params), 100):
            client.log_batch(self._id, params=params[start : start + 100])
        return 0

    def write(self, points: Sequence[Point]) -> None:
        metrics = [
            self._entities.Metric(name, value, int(when * 1000), step)
            for step, when, values in points
            for name, value in values.items()
        ]
        for start in range(0, len(metrics), _BATCH):
            self._client.log_batch(self._id, metrics[start : start + _BATCH])

    def close(self, *, finished: bool) -> None:
        if self._id:
            self._client.set_terminated(self._id, "FINISHED" if finished else "KILLED")


def _final_figures(summary: Mapping[str, Any]) -> dict[str, float]:
    spent = {"epsilon": summary["privacy"]["epsilon"]} if summary["privacy"] else {}
    found = figures({"metrics": summary["metrics"] | summary["cost"] | spent})
    return {name.replace("metrics/", "final/", 1): value for name, value in found.items()}


class _Tracker:
    """Feeds one sink from a thread, so that a slow server never slows a round, and a dead one ends no run."""

    def __init__(self, make: Callable[[], _Sink], name: str) -> None:
        with _blamed(name, InputError):
            self._sink = make()
        self._waiting: queue.SimpleQueue[Point | bool] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self.failure: TierfedError | None = None

    def begin(self, resumed: bool, options: Mapping[str, Any]) -> None:
        self._thread = threading.Thread(target=self._feed, args=(resumed, options), daemon=True)
        self._thread.start()

    def add(self, point: Point) -> None:
        if not self.failure:
            self._waiting.put(point)

    def close(self, *, finished: bool) -> None:
        self._waiting.put(finished)
        if self._thread:
            self._thread.join()

    def _feed(self, resumed: bool, options: Mapping[str, Any]) -> None:
        try:
            with _blamed(self._sink.name, TierfedError):
                had = self._sink.begin(resumed, options)
                while True:
                    items = [self._waiting.get()]
                    items += [self._waiting.get() for _ in range(self._waiting.qsize())]
                    points = [item for item in items if not isinstance(item, bool)]
                    self._sink.write([p for p in points if p[0] > had or "seconds" not in p[2]])
                    if isinstance(items[-1], bool):
                        return self._sink.close(finished=items[-1])
                    time.sleep(0.5)  # So that quick rounds go together.
        except TierfedError as error:
            self.failure = error


class Tracking:
    """Hands a run's rounds to its trackers. A place that cannot be written to is refused before any training."""

    def __init__(self, places: TrackOptions, job: Job, folder: RunFolder | None) -> None:
        self._job, self._folder = job, folder
        self._round: int | None = None  # The last one handed on.
        self._trackers: list[_Tracker] = []
        path = folder.path.resolve() if folder else None
        self._resumed = bool(path and any((path / name).exists() for name in (CHECKPOINT, FEDERATION)))
        run = path.name if path else time.strftime("run-%Y%m%d-%H%M%S")
        if places.mlflow_experiment and not places.mlflow:
            raise InputError("mlflow_experiment needs mlflow, the tracking URI.")
        if uri := places.mlflow:
            experiment = places.mlflow_experiment or "tierfed"
            self._trackers.append(_Tracker(lambda: _MLflow(uri, experiment, run, path), _MLflow.name))
        if logs := places.tensorboard:
            self._trackers.append(_Tracker(lambda: _TensorBoard(logs, run, path), _TensorBoard.name))

    def listen(self, event: Event) -> None:
        # A run whose cloud restarts is told from its first round again.
        if isinstance(event, Started) and self._round is None:
            job, self._round = self._folder.job() if self._folder else self._job, 0
            options = job.model_dump(exclude_none=True, exclude={*_PATHS, *WATCHING})
            for tracker in self._trackers:
                tracker.begin(self._resumed, options)
            for record in self._folder.history(event.done) if self._folder else ():
                self.listen(RoundEnded(record))
        elif (
            isinstance(event, RoundEnded) and self._round is not None and event.record["round"] > self._round
        ):
            self._round = event.record["round"]
            for tracker in self._trackers:
                tracker.add((event.record["round"], time.time(), figures(event.record)))

    def close(self, summary: Mapping[str, Any] | None) -> list[TierfedError]:
        """There is no `summary` if the run did not finish. Returns what went wrong."""
        for tracker in self._trackers:
            if summary:
                tracker.add((summary["rounds"], time.time(), _final_figures(summary)))
            tracker.close(finished=summary is not None)
        return [tracker.failure for tracker in self._trackers if tracker.failure]
