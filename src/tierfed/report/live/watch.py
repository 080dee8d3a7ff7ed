"""Hands a run's events to the live page and to trackers, as its options ask."""

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tierfed.core.errors import InputError, TierfedError
from tierfed.core.events import Event, Listener, Notice, RoundEnded, Serving, Simulating, Started
from tierfed.core.job import Job
from tierfed.core.runs import RunFolder
from tierfed.core.watch_options import WATCHING

if TYPE_CHECKING:
    from tierfed.report.live.loopback import LoopbackPage
    from tierfed.report.live.trackers import Tracker
    from tierfed.report.live.view import RunView

# The page stays up after its run, for as long as the process does, and the next run takes it over.
pages: list["LoopbackPage"] = []


def _serve(view: "RunView", port: int | None) -> str:
    from tierfed.report.live.loopback import LoopbackPage

    if pages and port not in (None, pages[0].port):
        pages.pop().close()
    if not pages:
        pages.append(LoopbackPage(view.scene, port))
    pages[0].source = view.scene
    return pages[0].link


class Watch:
    def __init__(self, job: Job, folder: RunFolder | None, on_event: Listener) -> None:
        self._job, self._folder, self._on_event = job, folder, on_event
        self._view: RunView | None = None
        self._trackers: list[Tracker] = []
        self._round: int | None = None  # The last that the trackers were given.
        self.summary: dict[str, Any] | None = None
        if job.live_port and not job.live:
            raise InputError("live_port is the port of the live page. Add live.")
        if job.tensorboard or job.mlflow or job.mlflow_experiment:
            from tierfed.report.live.trackers import trackers

            self._trackers = trackers(job, folder.path if folder else None)
        if job.live:
            from tierfed.report.live.view import RunView

            self._view = RunView(self._history)
            on_event(Notice(f"Watch this run at {_serve(self._view, job.live_port)}"))

    def _history(self, rounds: int) -> list[dict[str, Any]]:
        return self._folder.history(rounds) if self._folder else []

    def listen(self, event: Event) -> None:
        if self._view:
            self._view.listen(event)
        if self._trackers:
            self._track(event)
        if not isinstance(event, Serving | Simulating):
            self._on_event(event)

    def _track(self, event: Event) -> None:
        # A run whose cloud restarts is told from its first round again.
        if isinstance(event, Started) and self._round is None:
            job, self._round = self._folder.job() if self._folder else self._job, 0
            options = job.model_dump(
                exclude_none=True, exclude={"data", "test", "out", "init_from", *WATCHING}
            )
            for tracker in self._trackers:
                tracker.begin(event.done, options)
            for record in self._history(event.done):
                self._track(RoundEnded(record))
        elif (
            isinstance(event, RoundEnded) and self._round is not None and event.record["round"] > self._round
        ):
            from tierfed.protocol.scene import figures

            self._round = event.record["round"]
            for tracker in self._trackers:
                tracker.add((event.record["round"], time.time(), figures(event.record)))

    def finish(self, summary: dict[str, Any]) -> None:
        self.summary = summary

    def close(self, why: str | None = None) -> list[TierfedError]:
        """Returns what went wrong with trackers."""
        for tracker in self._trackers:
            if self.summary:
                from tierfed.report.live.trackers import final_figures

                tracker.add((self.summary["rounds"], time.time(), final_figures(self.summary)))
            tracker.close(finished=self.summary is not None)
        if self._view:
            self._view.end("done" if self.summary else "failed", why, self.summary)
        return [tracker.failure for tracker in self._trackers if tracker.failure]


@contextlib.contextmanager
def watched(job: Job, folder: RunFolder | None, on_event: Listener) -> Iterator[Watch]:
    watch = Watch(job, folder, on_event)
    try:
        yield watch
    finally:
        # An error's own words may quote the data, so they stay in the terminal.
        for failure in watch.close(None if watch.summary else "It was stopped, or failed: see its output."):
            again = f" Send the history later with: tierfed track {folder.path}" if folder else ""
            on_event(Notice(f"Warning: {str(failure).rstrip('.')}.{again}"))
