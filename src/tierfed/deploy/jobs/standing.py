"""A standing job: a chain of ordinary jobs, each of which starts from the version in use and may replace it.

The servers know nothing of the chain. Its whole state is one file at the operator's, written before each job is
submitted and after it has ended, so a restart takes up the job that was running.
"""

import contextlib
import re
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tierfed.core.defaults import before_reading
from tierfed.core.errors import InputError, TierfedError
from tierfed.core.events import Listener, Notice
from tierfed.core.job import Job
from tierfed.core.split_options import SPLIT_METHODS
from tierfed.deploy.jobs.declaring import declare
from tierfed.deploy.jobs.operating import Jobs
from tierfed.deploy.members.enrolment import occupy
from tierfed.deploy.net.errors import NotFound, Unavailable, Unreachable
from tierfed.deploy.trust.files import read_json, write_json
from tierfed.learn.saved import SavedModel
from tierfed.privacy import accounting
from tierfed.protocol.field.briefing import Briefing
from tierfed.protocol.field.course import ENDED
from tierfed.protocol.field.messages import SPENT, Brief, Contest, Status

STATE, CURRENT = "standing.json", "current"
_LEAST_WAIT = 60.0  # For absent devices, before those that declined are asked afresh.
_PAUSE = 5.0


@dataclass
class Record:
    """Plain values only, since it is stored as JSON."""

    terms: dict[str, Any]  # What no version may change.
    versions: list[dict[str, Any]] = field(default_factory=list)
    in_use: int | None = None
    pending: str | None = None  # A job that may have been submitted.
    due: float = 0.0
    counts: list[float] | None = None
    charges: list[list[float]] = field(default_factory=list)  # The most that any device can have paid.


@dataclass(frozen=True)
class Orders:
    job: Job
    sample: Any
    schema: Any
    model: Any
    loss: Any
    every: float
    versions: int | None
    total_epsilon: float | None


class _Stopped(Exception):
    pass


class StandingJob:
    def __init__(
        self,
        orders: Orders,
        folder: Path,
        jobs: Jobs,
        save: Callable[[str, Path], dict[str, Any]],
        listen: Listener,
        stop: threading.Event,
    ) -> None:
        """`save` writes an ended job's run to a folder, and returns its summary."""
        self._orders, self._folder, self._jobs = orders, folder.absolute(), jobs
        self._save, self._listen, self._stop = save, listen, stop
        self._job = orders.job.filled(holdout=0.2)
        self._name = re.sub(r"[^0-9a-z]+", "-", self._folder.name.lower()).strip("-")[:80] or "model"
        job, total = before_reading(self._job), orders.total_epsilon
        if job.personalize_epochs:
            raise InputError("A standing job validates only the shared model. Leave out personalize_epochs.")
        if job.method in SPLIT_METHODS:
            raise InputError(
                "A standing job compares two whole models, which a split one is not. Use fedavg."
            )
        if not job.holdout:
            raise InputError("A standing job compares its models on held-out rows. Give holdout above 0.")
        if bool(job.epsilon) != (total is not None) or (job.epsilon and total and not total >= job.epsilon):
            raise InputError(
                "Each version spends epsilon anew. Give both epsilon, for one version, and a total_epsilon of at "
                "least that, for all."
            )
        self._terms = job.model_dump(
            include={"holdout", "seed", "privacy_unit", "delta", "label", "init_from"}
        )

    def run(self) -> dict[str, Any]:
        """Go on until the budget is spent, `versions` have been made or `stop` is set."""
        if not (self._folder / STATE).exists():
            self._jobs.all()  # A new one finds out at once whether the cloud is there.
            if self._folder.is_dir() and any(path.name != "lock" for path in self._folder.iterdir()):
                raise InputError(
                    f"{self._folder} holds other files. Give the standing job a folder of its own."
                )
        lock = occupy(self._folder)
        try:
            self._record = self._read()
            self._point()
            stopped = None
            while stopped is None:
                try:
                    stopped = self._advance()
                except _Stopped:
                    stopped = "asked"
                except (Unreachable, Unavailable) as error:
                    self._say(f"Warning: {str(error).rstrip('.')}. Trying again.")
                    stopped = "asked" if self._stop.wait(_PAUSE) else None
        finally:
            lock.release()
        record = self._record
        spent = self._spent if self._job.epsilon else None
        return {"in_use": record.in_use, "versions": record.versions, "stopped": stopped, "epsilon": spent}

    def _read(self) -> Record:
        stored = read_json(self._folder / STATE)
        if not stored:
            return Record(self._terms, in_use=0 if self._job.init_from else None)
        record = Record(**{name: value for name, value in stored.items() if name != "format"})
        for name, was in record.terms.items():
            if self._terms[name] != was:
                raise InputError(
                    f"The standing job in {self._folder} has {name} {was!r}, not {self._terms[name]!r}. Its versions "
                    "could not be compared or accounted for. Give the same again, or another out."
                )
        return record

    def _write(self) -> None:
        write_json(self._folder / STATE, **asdict(self._record))

    def _say(self, text: str) -> None:
        self._listen(Notice(text))

    @property
    def _spent(self) -> float:
        charges = [accounting.Charge(noise, rate, int(count)) for noise, rate, count in self._record.charges]
        return accounting.epsilon(charges, self._terms["delta"]) if charges else 0.0

    def _advance(self) -> str | None:
        """See one job through. Returns why to stop, if there is a reason."""
        record, orders = self._record, self._orders
        if record.pending is None:
            if orders.versions is not None and len(record.versions) >= orders.versions:
                return "versions"
            # The next job's noise is not known before its census, so it counts in full.
            if self._job.epsilon and self._spent + self._job.epsilon > (orders.total_epsilon or 0):
                self._say(
                    f"The budget has run out: epsilon {self._spent:.3g} of {orders.total_epsilon:g} is spent."
                )
                return "budget"
            if self._stop.wait(min(max(record.due - time.time(), 0), orders.every)):
                return "asked"
            self._submit()
        assert record.pending
        try:
            hindrance = self._follow(record.pending)
        except NotFound:  # A crash came before it was submitted.
            record.pending, record.due = None, 0.0
            return None
        return self._close(record.pending, hindrance)

    def _run_of(self, version: int) -> Path:
        return self._folder / f"v{version}" if version else Path(self._job.init_from or "")

    def _submit(self) -> None:
        record, orders, job = self._record, self._orders, self._job
        sample, schema, holder = orders.sample, orders.schema, {}
        if record.in_use is not None:
            saved = SavedModel(run := self._run_of(record.in_use))
            holder = {"holder": record.in_use, "rare": saved.card.rare, "threshold": saved.card.threshold}
            job, schema = job.model_copy(update={"init_from": str(run)}), None
            if saved.schema.kind != "tensor":  # Only a sample shows the types of tensors.
                job, sample = job.model_copy(update={"data": ()}), None
        offer, blobs, notices = declare(job, sample, schema, orders.model, orders.loss)
        contest = Contest(name=self._name, version=len(record.versions) + 1, counts=record.counts, **holder)
        for notice in notices if not record.due else ():  # The sample is the same each time.
            self._say(notice)
        record.pending, record.due = offer.id, time.time() + orders.every
        self._write()
        self._jobs.submit(offer.model_copy(update={"contest": contest}), blobs)

    def _follow(self, id: str) -> str | None:
        """Wait for the job's end. If too many devices decline it, cancel it and say why."""
        hindrance, began = None, time.monotonic()

        def watch(status: Status) -> None:
            nonlocal hindrance
            if self._stop.is_set():
                raise _Stopped
            if status.state != "waiting" or not status.declined:
                return
            members = self._jobs.operator.overview(0)["members"]
            devices = {m["name"] for m in members if m["role"] == "device" and m["state"] != "revoked"}
            fewest = 1 if self._job.protection == "plain" else self._job.min_group
            fewest = max(fewest, 1 if status.round else self._job.devices or 1)
            spent = {name for name, why in status.declined.items() if why == SPENT}
            overdue = not status.round and time.monotonic() - began > max(self._orders.every, _LEAST_WAIT)
            if overdue or len(devices - status.declined.keys()) < fewest:
                hindrance = "budget" if spent and len(devices - spent) < fewest else "declined"
                self._jobs.cancel(id)

        if self._jobs.status(id).state not in ENDED:
            self._jobs.follow(id, self._listen, watch)
        return hindrance

    def _close(self, id: str, hindrance: str | None) -> str | None:
        record, (briefing, course) = self._record, self._jobs.account(id)
        version, verdict = len(record.versions) + 1, course.verdict
        entry: dict[str, Any] | None = None
        if course.phase == "done":
            first = {"accepted": course.journal.learned, "why": "there was no model before it"}
            entry = {"version": version, "job": id, "time": round(time.time())}
            entry |= asdict(verdict) if verdict else first
            if entry["accepted"]:
                shutil.rmtree(self._run_of(version), ignore_errors=True)  # Left by a crash just here.
                entry["metrics"] = self._save(id, self._run_of(version))["metrics"]
                record.in_use = version
            record.versions.append(entry)
            record.counts = list(briefing.brief.counts or ())
        # A job that failed may have no plan that can be worked out, so it counts as its whole epsilon.
        budget = (Briefing(briefing.offer, Brief()) if course.phase == "failed" else briefing).budget
        if course.step and budget:
            record.charges += [[charge.noise, charge.rate, charge.count] for charge in budget.plan]
        record.pending = None
        self._write()
        self._point()
        if course.phase == "failed":
            raise TierfedError(f"Job {id} failed. {course.failure} The version in use stays.")
        if entry:
            self._say(
                f"Version {version} is {'now in use' if entry['accepted'] else 'rejected'}: {entry['why']}."
            )
        elif hindrance == "budget":
            self._say("The devices' own privacy budgets have run out. Their owners can raise them.")
            return "budget"
        elif hindrance or not course.journal.stopped:
            self._say(
                f"No version this time: {'too many devices declined' if hindrance else 'no rows are new'}."
            )
        return None

    def _point(self) -> None:
        """Keep `current` a link to the run in use, where the system has links."""
        if version := self._record.in_use:
            with contextlib.suppress(OSError):
                (scratch := self._folder / f".{CURRENT}").unlink(missing_ok=True)
                scratch.symlink_to(self._run_of(version).name, target_is_directory=True)
                scratch.replace(self._folder / CURRENT)
