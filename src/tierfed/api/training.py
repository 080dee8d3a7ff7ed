"""`tierfed.train`. PyTorch is loaded only once the job is known to be sound and its folder exists."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tierfed.api.asking import Location, job_of
from tierfed.core import combinations
from tierfed.core.errors import InputError
from tierfed.core.events import Listener
from tierfed.core.job import Job
from tierfed.core.runs import RunFolder
from tierfed.core.watch_options import WATCHING
from tierfed.report.live.watch import watched
from tierfed.report.progress import log_notices

if TYPE_CHECKING:
    import polars
    from torch import nn

    from tierfed.api.model import Model
    from tierfed.learn.finished import Finished


@dataclass(frozen=True, repr=False)
class Result:
    summary: dict[str, Any]
    history: list[dict[str, Any]]
    _trained: Callable[[str | None], "Model"]

    @cached_property
    def _shared(self) -> "Model":
        return self._trained(None)

    @property
    def model(self) -> "nn.Module":
        """The trained module, on the CPU and in eval mode."""
        return self._shared.module

    def personal(self, device: str) -> "Model":
        """A device's own model, after `personalize_epochs` or `alone`."""
        return self._trained(device)

    def predict(self, data: Any, **options: Any) -> "polars.DataFrame":
        return self._shared.predict(data, **options)

    def evaluate(self, data: Any, **options: Any) -> dict[str, Any]:
        return self._shared.evaluate(data, **options)

    def __repr__(self) -> str:
        return f"<Result: {self.summary['description']}; {self.summary['metrics']}>"


def train(
    data: Any = None,
    *,
    loss: Callable[..., Any] | None = None,
    resume: Location | None = None,
    on_event: Listener = log_notices,
    default_out: Path | None = None,
    **options: Any,
) -> Result:
    """Train one model on every device's data.

    `data` has an entry for each device: an `(x, y)` pair, a Dataset, a data frame or a path. A single entry
    is split among `devices`. It may also be a `Job` or a job file. `options` are those of `Job`; here `model`
    may also be an `nn.Module`, its class or a factory, `method` a subclass of `Method`, and `test` any kind of data.
    Nothing is written unless `out` names a folder, or else `default_out` does.

    >>> import torch
    >>> devices = [(torch.randn(64, 4), torch.randint(2, (64,))) for _ in range(3)]
    >>> train(devices, model=torch.nn.Linear(4, 2), rounds=5, lr=0.05).summary["rounds"]
    5
    """
    job, data, given = job_of(data, options | {"loss": loss}, default_out)
    if job.engine == "field":
        raise InputError("A job for the field goes to its federation: tierfed submit. Or give engine local.")
    folder = None if (out := resume or job.out) is None else RunFolder(out)
    asked = job
    if resume and folder:
        job = _resumed(folder.job(), job)
    combinations.check(job)
    with ExitStack() as stack:
        if folder:
            stack.enter_context(folder.locked() if resume else folder.created(job))
            if folder.finished:
                folder.drop_checkpoint()
                return _stored(folder, given.get("model"))
        if data is None and not job.data:
            again = "This run's data was given in Python: pass it again, with resume. " if resume else ""
            raise InputError(
                f"{again}There is no data. Name a file or folder for each device, or one to split."
            )
        watch = stack.enter_context(watched(asked, folder, on_event))
        result = _train(job, job.data if data is None else data, given, folder, watch.listen)
        watch.finish(result.summary)
        return result


def _resumed(stored: Job, asked: Job) -> Job:
    for name in asked.model_fields_set - {"out", "trust", *WATCHING}:
        wanted, was = getattr(asked, name), getattr(stored, name)
        if wanted != was and wanted not in ("auto", ()):
            raise InputError(
                f"A resumed run keeps its options, and this one has {name} {was!r}, not {wanted!r}. To train on "
                "with others, start a new run with init_from."
            )
    return stored.model_copy(update={"trust": (*stored.trust, *asked.trust)})


def _stored(folder: RunFolder, model: Any) -> Result:
    from tierfed.api.model import load

    return Result(
        folder.summary(), folder.history(), lambda device: load(folder.path, model=model, device=device)
    )


def _train(job: Job, data: Any, given: dict[str, Any], folder: RunFolder | None, listen: Listener) -> Result:
    from tierfed.learn.sources import as_source, as_sources
    from tierfed.simulate.inputs import Given

    if job.networked:
        from tierfed.deploy.processes.engine import train as run
    else:
        from tierfed.simulate.training import train as run
    test = given.pop("test", job.test)
    sources = as_sources(data, unlabelled=job.task == "anomaly")
    inputs = Given(sources, None if test is None else as_source(test), **given)
    return keep(run(job, inputs, folder, listen), folder, inputs.loss)


def keep(finished: "Finished", folder: RunFolder | None, loss: Callable[..., Any] | None) -> Result:
    from tierfed.api.model import Model

    if folder:
        from tierfed.report.html import render

        finished.save(folder, render(finished.summary, finished.history, finished.job.to_toml()))
    return Result(
        finished.summary,
        finished.history,
        lambda device: Model(finished.module(device), finished.schema, finished.card, loss),
    )
