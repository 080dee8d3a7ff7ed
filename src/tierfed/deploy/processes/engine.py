"""Runs one job through a federation of real processes, whose folder is the run's checkpoint."""

import contextlib
import secrets
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from tierfed.core import runs
from tierfed.core.errors import InputError, TierfedError
from tierfed.core.events import Listener, Notice, Serving
from tierfed.core.job import Job
from tierfed.deploy.device.holdings import DealtShard
from tierfed.deploy.device.personal import gathered
from tierfed.deploy.jobs.operating import Jobs
from tierfed.deploy.jobs.packing import make_offer, unpack
from tierfed.deploy.members.founding import init
from tierfed.deploy.members.operator import Operator
from tierfed.deploy.net.errors import Unavailable
from tierfed.deploy.processes.troupe import Troupe
from tierfed.deploy.split.party import deal
from tierfed.deploy.trust.files import read_json, write_json
from tierfed.learn.finished import Finished
from tierfed.privacy.budget import Budget
from tierfed.privacy.guard import Guard
from tierfed.privacy.ledger import default_path
from tierfed.protocol.agreement import Agreement, census_tally
from tierfed.protocol.field.messages import LEFT, Status
from tierfed.protocol.splitting import split_notice
from tierfed.simulate.channel import Channel
from tierfed.simulate.inputs import Given, Inputs

MOST_DEVICES = 200
_CAST = "cast.json"


@dataclass(frozen=True)
class _Cast:
    edges: list[str]  # Invitations. There are none where the cloud serves as the one edge.
    devices: list[tuple[str, str, int]]  # Each one's name, invitation and edge.
    digests: list[str]
    salt: str


def _inputs(job: Job, given: Given) -> Inputs:
    """Read as the local engine reads, with the same validation rows, so that both train the same model."""
    inputs = Inputs(job, given)
    loaded, train = inputs.loaded, inputs.loaded.fleet.train
    if len(train) > MOST_DEVICES:
        raise InputError(
            f"Each device is a process, so there can be at most {MOST_DEVICES}. Use the local engine."
        )
    channel = Channel(inputs.job, train, None)  # It refuses too few devices, as does the defence.
    channel.defence(loaded.fleet.names)
    if job.unit:
        return inputs
    counts = census_tally(loaded.schema, train.y)(train.rows)
    agreed = Agreement.reach(inputs.job, loaded.schema, inputs.terms(None), counts, len(channel.eligible)).job
    inputs.adopt(agreed)
    return inputs


def train(job: Job, given: Given, folder: runs.RunFolder | None, listen: Listener) -> Finished:
    inputs = _inputs(job, given)
    for notice in inputs.loaded.notices:
        listen(Notice(notice))
    with contextlib.ExitStack() as stack:
        home = (
            folder.path.resolve() / runs.FEDERATION
            if folder
            else Path(stack.enter_context(tempfile.TemporaryDirectory())) / "f"
        )
        digests = [*inputs.loaded.fingerprints, inputs.loaded.arrangement]
        stored = read_json(home / _CAST)
        salt = stored.get("salt") or secrets.token_hex(16)
        if job.unit:  # A plain digest would confirm a guessed row.
            with Guard(Budget(job, 1.0, ()), {}, default_path(), salt) as guard:
                digests = guard.concealed(digests)
        if stored and stored["digests"] != digests:
            what = "data, or the privacy ledger in TIERFED_HOME," if job.unit else "data"
            raise InputError(f"The {what} has changed since this run began. Restore it, or start a new run.")
        if not stored:
            shutil.rmtree(home, ignore_errors=True)
            home.mkdir(mode=0o700)
            init(home)
        troupe = stack.enter_context(Troupe(home, len(inputs.loaded.fleet.names)))
        troupe.start("cloud", role="cloud", home=str(home))
        troupe.await_ready("cloud")
        operator = stack.enter_context(Operator(home))
        listen(Serving(home))
        cast = (
            _Cast(stored["edges"], stored["devices"], digests, salt)
            if stored
            else _cast(inputs, given, operator, home, digests, salt)
        )
        _start(troupe, cast, home, inputs.job)

        jobs = Jobs(operator, patience=1)
        id = _see_through(jobs, troupe, cast, inputs, given, job, listen)
        finished = unpack(jobs.fetch(id), job.out, given.model, given.loss, inputs.loaded)
        if job.personalize_epochs:
            names = [name for name, _, _ in cast.devices]
            homes = [home / f"device-{number}" for number in range(len(names))]
            finished = replace(finished, names=names, personal=gathered(homes, id, finished.weights))
    if "split" in finished.summary:
        listen(Notice(split_notice(finished.job)))
    if joined := inputs.joined:
        finished.summary["split"] |= {"parties": joined.names, "alignment": joined.counts}
    stated = {name: getattr(job, name) for name in ("data", "test", "holdout", "devices", "edges")}
    finished.summary.update({} if job.unit else {"data_digest": digests})
    finished.summary["notices"][:0] = [] if job.unit else inputs.loaded.notices
    return replace(finished, job=finished.job.model_copy(update=stated))


def _cast(
    inputs: Inputs, given: Given, operator: Operator, home: Path, digests: list[str], salt: str
) -> _Cast:
    job, fleet = inputs.job, inputs.loaded.fleet
    places = inputs.places() if job.unit else {}
    known = [(name, places[name]) for name in inputs.loaded.fingerprints] if job.unit else [("-", None)]
    apart = job.edges > 1 or job.protection == "paillier"  # The cloud's own edge could open each ciphertext.
    edges = [operator.invite(edge=True, name=f"edge {n + 1}")[0] for n in range(job.edges * apart)]
    devices: list[tuple[str, str, int]] = []
    for number, name in enumerate((inputs.joined or fleet).names):
        if inputs.joined:
            deal(inputs.joined, number, home / f"device-{number}.rows")
            devices.append((name, operator.invite(name=name)[0], 0))
        elif job.unit or fleet.train.sizes[number]:
            DealtShard(home / f"device-{len(devices)}.rows").write(
                fleet, number, *known[number if len(known) > 1 else 0]
            )
            devices.append((name, operator.invite(name=name)[0], number * job.edges // len(fleet.names)))
    write_json(home / _CAST, **vars(cast := _Cast(edges, devices, digests, salt)))
    return cast


def _start(troupe: Troupe, cast: _Cast, home: Path, job: Job) -> None:
    for number, code in enumerate(cast.edges):
        troupe.start(f"edge-{number}", role="edge", home=str(home / f"edge-{number}"), code=code)
    for number in range(len(cast.edges)):
        troupe.await_ready(f"edge-{number}")
    for number, (_, code, edge) in enumerate(cast.devices):
        part = {"code": code, "edge": f"edge {edge + 1}", "code_names": [job.model, job.method]}
        troupe.start(f"device-{number}", role="device", home=str(home / f"device-{number}"), **part)


def _see_through(
    jobs: Jobs, troupe: Troupe, cast: _Cast, inputs: Inputs, given: Given, asked: Job, listen: Listener
) -> str:
    def watch(status: Status) -> None:
        troupe.revive()
        for number, (name, _, _) in enumerate(cast.devices):
            if status.declined.get(name, LEFT) != LEFT:
                raise TierfedError(f"{name} cannot go on. {troupe.last_words(f'device-{number}')}")

    holdout = (
        0.2 if inputs.loaded.fleet.holdout else 0.0
    )  # Devices are dealt their rows, so only zero or not matters.
    devices = None if inputs.joined else len(cast.devices)
    job = inputs.job.model_copy(update={"devices": devices, "holdout": holdout, "partition": "iid"})
    parts = inputs.loaded.schema, inputs.architecture, inputs.network, given.loss, inputs.loaded
    while True:
        try:
            if not jobs.all():
                jobs.submit(
                    *make_offer(job, *parts, delta_given=asked.delta is not None, joined=inputs.joined)
                )
            jobs.follow(id := jobs.named(None), listen, watch)
            return id
        except Unavailable:
            troupe.revive()
