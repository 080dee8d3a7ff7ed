"""Running in the field: an operator's calls, and a device's."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tierfed.api.asking import Location, entries_of, is_path, job_of
from tierfed.api.training import Result, keep
from tierfed.core.data_options import ReadOptions
from tierfed.core.errors import InputError
from tierfed.core.events import Listener, Notice
from tierfed.core.job import Job, read_toml, validated
from tierfed.core.policy import Policy
from tierfed.core.runs import RunFolder
from tierfed.core.spans import seconds_in
from tierfed.core.watch_options import WATCHING
from tierfed.report.progress import log_notices

if TYPE_CHECKING:
    from tierfed.deploy.jobs.operating import Jobs

_WATCHED_ELSEWHERE = (
    "A submitted job is watched with `tierfed live`, and its fetched run goes to TensorBoard or MLflow with "
    "`tierfed track`."
)


def _for_the_field(sample: Any, options: dict[str, Any], listen: Listener) -> tuple[Job, Any, dict[str, Any]]:
    job, sample, given = job_of(sample, options | {"engine": "field"})
    if "test" in given or job.test or job.out:
        raise InputError("A submitted job takes no test or out. Fetch its run, and then use evaluate.")
    if any(getattr(job, name) for name in WATCHING):
        listen(Notice(_WATCHED_ELSEWHERE))
    return job, sample, given


class Federation:
    """An operator's handle on a federation's jobs. `folder` is what `tierfed init` made.

    A `job` is an id that `submit` returned, or None for the newest.
    """

    def __init__(self, folder: Location = "federation") -> None:
        self._folder = folder

    @contextlib.contextmanager
    def _jobs(self, patience: float = 5) -> Iterator["Jobs"]:
        from tierfed.deploy.jobs.operating import Jobs
        from tierfed.deploy.members.operator import Operator

        with Operator(self._folder) as operator:
            yield Jobs(operator, patience)

    def submit(
        self,
        sample: Any = None,
        *,
        schema: Location | None = None,
        loss: Callable[..., Any] | None = None,
        on_event: Listener = log_notices,
        **options: Any,
    ) -> str:
        """Queue a job, and return its id. `options` are those of `train`, and `devices` is how many to wait for.

        The columns come from `schema`, a file that `inspect` drafted, or else from `sample`: data like the
        devices', or a job file that names some. No row of it is sent.
        """
        from tierfed.deploy.jobs.declaring import declare

        job, sample, given = _for_the_field(sample, options | {"loss": loss}, on_event)
        with self._jobs() as jobs:
            jobs.all()  # Finds out now, before the model is exported, whether the cloud is there.
            offer, blobs, notices = declare(job, sample, schema, given.get("model"), loss)
            for notice in notices:
                on_event(Notice(notice))
            jobs.submit(offer, blobs)
        return offer.id

    def retrain(
        self,
        sample: Any = None,
        *,
        out: Location,
        every: float | str = "1h",
        versions: int | None = None,
        total_epsilon: float | None = None,
        schema: Location | None = None,
        loss: Callable[..., Any] | None = None,
        stop: threading.Event | None = None,
        on_event: Listener = log_notices,
        **options: Any,
    ) -> dict[str, Any]:
        """Keep a model current: `submit` a job `every` so often, and keep its model unless it does worse.

        Accepted versions are runs in `out`, and `out/current` is the one in use. It returns when a privacy budget
        runs out, there are `versions`, or `stop` is set. The same call then goes on from there.
        """
        from tierfed.deploy.jobs.standing import Orders, StandingJob

        job, sample, given = _for_the_field(sample, options | {"loss": loss}, on_event)
        model = given.get("model")
        orders = Orders(job, sample, schema, model, loss, seconds_in(every, "every"), versions, total_epsilon)

        def save(id: str, run: Path) -> dict[str, Any]:
            return self.fetch(id, out=run, model=model).summary

        with self._jobs() as jobs:
            return StandingJob(orders, Path(out), jobs, save, on_event, stop or threading.Event()).run()

    def status(self) -> dict[str, Any]:
        """The newest `jobs`, with what each waits for; the `members`; and the end of the `audit` log."""
        with self._jobs() as jobs:
            return {
                "jobs": [job.model_dump(exclude={"history"}) for job in jobs.all()],
                **jobs.operator.overview(),
            }

    def wait(self, job: str | None = None, *, on_event: Listener = log_notices) -> None:
        """Follow a job to its end. A cloud that is restarting is waited for."""
        with self._jobs() as jobs:
            job = jobs.named(job)
        with self._jobs(patience=600) as jobs:
            jobs.follow(job, on_event)

    def fetch(self, job: str | None = None, *, out: Location | None = None, model: Any = None) -> Result:
        """An ended job's result, and with `out` its run folder. Give `model` again if `submit` was handed one."""
        from tierfed.deploy.jobs.packing import unpack

        with self._jobs() as jobs:
            finished = unpack(jobs.fetch(jobs.named(job)), None if out is None else os.fspath(out), model)
        if out is None:
            return keep(finished, None, None)
        with (folder := RunFolder(out)).created(finished.job):
            return keep(finished, folder, None)

    def cancel(self, job: str) -> None:
        with self._jobs() as jobs:
            jobs.cancel(jobs.named(job))

    def trust(self, device: str) -> None:
        """Let an isolated device back into the current job."""
        with self._jobs() as jobs:
            jobs.trust(device)


def device(
    code: str | None,
    data: Any,
    *,
    home: Location | None = None,
    policy: Location | None = None,
    position: str | None = None,
    edge: str | None = None,
    represent: str | None = None,
    jobs: int | None = None,
    say: Callable[[str], None] = print,
    **options: Any,
) -> None:
    """Join a federation with an invitation, and train on `data` in each job that the policy allows.

    `options` are those of the policy, which override the `policy` file, and of reading. `position` is
    "LAT,LON", or a file that holds that and is watched. It returns after `jobs` jobs, and otherwise never.
    """
    from tierfed.deploy.device.running import run_device

    reading = {name: options.pop(name) for name in ReadOptions.model_fields if name in options}
    stated = {name: value for name, value in options.items() if value is not None}
    rules = validated(Policy, (read_toml(Path(policy)) if policy else {}) | stated)
    if len(entries := entries_of(data)) != 1:
        raise InputError("A device has one data set. Run a device for each.")
    if is_path(entries[0]) and not os.path.exists(entries[0]):  # noqa: PTH110
        if code and os.path.exists(code):  # noqa: PTH110 - Path raises on a name as long as a code.
            raise InputError("The code comes before the data: tierfed device CODE DATA")
        raise InputError(f"There is no file or folder {entries[0]}. Check the path.")
    from tierfed.deploy.device.holdings import OwnData

    holdings = OwnData(entries[0], validated(ReadOptions, reading))
    run_device(home, code, holdings, rules, say, position=position, edge=edge, represent=represent, jobs=jobs)
