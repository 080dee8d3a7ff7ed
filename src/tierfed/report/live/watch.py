"""Hands a run's events to the live page and to trackers, as its options ask."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tierfed.core.errors import InputError
from tierfed.core.events import Event, Listener, Notice, Serving, Simulating
from tierfed.core.job import Job
from tierfed.core.runs import RunFolder

if TYPE_CHECKING:
    from tierfed.report.live.loopback import LoopbackPage

# The page stays up after its run, for as long as the process does, and the next run takes it over.
pages: list["LoopbackPage"] = []


@dataclass
class Watch:
    on_event: Listener
    watchers: list[Listener] = field(default_factory=list)
    summary: dict[str, Any] | None = None

    def listen(self, event: Event) -> None:
        for watcher in self.watchers:
            watcher(event)
        if not isinstance(event, Serving | Simulating):
            self.on_event(event)

    def finish(self, summary: dict[str, Any]) -> None:
        self.summary = summary


@contextlib.contextmanager
def _shown(watch: Watch, port: int | None, folder: RunFolder | None) -> Iterator[None]:
    from tierfed.report.live.loopback import LoopbackPage
    from tierfed.report.live.view import RunView

    view = RunView(folder)
    if pages and port not in (None, pages[0].port):
        pages.pop().close()
    if not pages:
        pages.append(LoopbackPage(view.scene, port))
    pages[0].source = view.scene
    watch.watchers.append(view.listen)
    watch.on_event(Notice(f"Watch this run at {pages[0].link}"))
    try:
        yield
    finally:
        view.end(watch.summary)


@contextlib.contextmanager
def _tracked(watch: Watch, job: Job, folder: RunFolder | None) -> Iterator[None]:
    from tierfed.report.live.trackers import Tracking

    tracking = Tracking(job, job, folder)
    watch.watchers.append(tracking.listen)
    try:
        yield
    finally:
        for failure in tracking.close(watch.summary):
            again = f" Send the history later with: tierfed track {folder.path}" if folder else ""
            watch.on_event(Notice(f"Warning: {str(failure).rstrip('.')}.{again}"))


@contextlib.contextmanager
def watched(job: Job, folder: RunFolder | None, on_event: Listener) -> Iterator[Watch]:
    """`job` is as this command was given it, since a stored one has no options for watching."""
    if job.live_port and not job.live:
        raise InputError("live_port is the port of the live page. Add live.")
    watch = Watch(on_event)
    with contextlib.ExitStack() as stack:
        if job.tensorboard or job.mlflow or job.mlflow_experiment:
            stack.enter_context(_tracked(watch, job, folder))
        if job.live:
            stack.enter_context(_shown(watch, job.live_port, folder))
        yield watch
