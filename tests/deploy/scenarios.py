"""Seeded faults. Each asserts what must hold and returns its figures. The tests run short forms of them."""

import contextlib
import json
import os
import random
import resource
import time
from pathlib import Path

import psutil
from deploy import accounts, namespaces
from deploy.field import COMMAND
from deploy.rig import JOB, PLACES, Member, Rig, flags, table, until
from reference import assert_same

import tierfed
from tierfed.core import runs


@contextlib.contextmanager
def job(rig, rounds=None, **options):
    """Faults go in the block, and their figures in what it yields. Without `rounds` the job ends with it."""
    rig.submit(**JOB, rounds=rounds or 100_000, **options)
    start = time.monotonic()
    yield (figures := {})
    if not rounds:
        rig.jobs.cancel(rig.job)
    fetched = rig.finish()
    assert len(fetched.history) == rounds or (not rounds and fetched.history)
    check = accounts.check_ledgers if "epsilon" in options else accounts.check_model
    figures["acknowledged"] = check(rig, fetched)
    figures["counted"] = sum(record["devices"] for record in fetched.history)
    figures["seconds in all"] = round(time.monotonic() - start, 1)


def kills(rig, seed, count):
    """kill -9, of the cloud, an edge and a device in turn. Returns the round in which each came."""
    rng, moments, goal = random.Random(seed), [], 0
    edges = [name for name in PLACES if rig.members[name].process.poll() is None]
    roles = [["cloud"], edges, [*rig.data]]
    rig.until(lambda: any(member.said("Taking job") for member in rig.members.values()))
    for number in range(count):
        rig.until(lambda goal=goal: rig.reached() >= goal)
        time.sleep(rng.uniform(0, 0.06 if rig.reached() else 1.5))
        victim = rig.members[rng.choice(roles[(seed + number) % 3])]
        victim.kill()
        moments.append(rig.reached())
        victim.start()
        if rng.random() < 0.25:  # The next comes while this one is being mended.
            time.sleep(rng.uniform(0, 1.5))
        else:
            goal = moments[-1] + rng.randint(1, 2)
    return moments


def all_take_part(rig, names=None):
    """Wait for a new round that counts just those devices."""
    then = rig.status().round
    rig.until(
        lambda: len(names or rig.data) in [r["devices"] for r in rig.jobs.status(rig.job, then).history]
    )


def dead_device(rig, seed, name="site1"):
    """The seconds from its death until the round in hand, and two more, have closed."""
    all_take_part(rig)
    time.sleep(random.Random(seed).uniform(0, 0.1))
    rig.members[name].kill()
    died, then = time.monotonic(), rig.status().round
    rig.until(lambda: rig.status().round >= then + 3)
    seconds = time.monotonic() - died
    all_take_part(rig, rig.data.keys() - {name})
    rig.members[name].start()
    return seconds


def dead_edge(rig, name="south", nearest="north"):
    """The seconds from its death until a round counts every device again."""
    all_take_part(rig)
    rig.members[name].kill()
    died, then = time.monotonic(), rig.status().round
    rig.excused = range(then + 1, then + 3)  # What that edge had not passed on has died with it.
    rig.until(lambda: (status := rig.status()).state == "waiting" and name in status.why)
    all_take_part(rig)
    seconds, members = time.monotonic() - died, rig.jobs.operator.overview()["members"]
    places = {member["edge"] for member in members if member["name"] in rig.data}
    assert [member["name"] for member in members if member["id"] in places] == [nearest] and len(places) == 1
    return seconds


def full_disk(rig, name):
    """No file of one member can grow, for a while. A device must be one that its group cannot spare."""
    all_take_part(rig)
    member = rig.members[name]
    usual = resource.prlimit(member.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(member.process.pid, resource.RLIMIT_FSIZE, (0, usual[1]))
    status = rig.until(lambda: "disk is full" in (s := rig.status()).why and name in s.why and s)
    assert status.state == "waiting"
    rig.until(lambda: member.said("disk is full"))
    resource.prlimit(member.process.pid, resource.RLIMIT_FSIZE, usual)
    all_take_part(rig)
    return status.why


def bad_network(folder, *, lossy_rounds, cut_seconds, edges, commands=False):
    """Every device is across the cable from its edge, and the edge `south` is across it from the cloud."""
    with namespaces.Cable() as cable, Rig(folder, host=namespaces.NEAR, commands=commands) as rig:
        rig.edge("south", host=namespaces.FAR, prefix=cable.far)
        if edges == 2:
            rig.edge("north")
        for near in ["south", "north"][:edges] * 3:
            rig.device(near, prefix=cable.far if near == "north" else ())
        rig.submit(**JOB, rounds=lossy_rounds + 25)
        rig.until(rig.reached)
        cable.lose(20)
        start, then = time.monotonic(), rig.status().round
        rig.until(lambda: rig.status().round >= then + lossy_rounds, 600)
        lossy = (time.monotonic() - start) / lossy_rounds
        cable.lose(100)
        start = time.monotonic()
        rig.until(lambda: rig.status().state == "waiting")
        why = rig.status().why
        time.sleep(max(start + cut_seconds - time.monotonic(), 0))
        cable.lose(0)
        start, fetched = time.monotonic(), rig.finish()
        rig.excused = (
            range(then, rig.reached() + 1) if cut_seconds > 10 else ()
        )  # The cloud may give up on an edge.
        accounts.check_model(rig, fetched)
        assert fetched.history[-1]["devices"] >= 3
        missed = sum(len(rig.data) - record["devices"] for record in fetched.history)
        return {
            "lossy round": lossy,
            "cut": why,
            "to finish": time.monotonic() - start,
            "updates missed": missed,
        }


def same_as_local(folder, devices, **options):
    data = [table(folder / f"{number}.csv", number) for number in range(devices)]
    found, expected = (
        tierfed.train(data, label="state", engine=e, **options) for e in ("processes", "local")
    )
    assert not _members(psutil.Process())
    if "epsilon" not in options:
        assert_same(found.model, expected.model, 1e-4)
    scores = [result.evaluate(data[0])["metrics"]["accuracy"] for result in (found, expected)]
    return {
        "accuracy": scores,
        "privacy": [(r.summary["privacy"] or {}).get("epsilon") for r in (found, expected)],
    }


def _members(parent):
    found = []
    for process in parent.children():
        with contextlib.suppress(psutil.Error):
            found += [process] * ("tierfed.deploy.processes.member" in process.cmdline())
    return found


def _running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def killed_engine(folder, *, everyone, **options):
    """kill -9 of `train --engine processes`, or of it and all that it started; and then `--resume`."""
    data, run = [table(folder / f"{number}.csv", number) for number in range(3)], folder / "run"
    options, log = JOB | {"rounds": 40, **options}, run / runs.FEDERATION / "device-0.log"
    home = os.environ["TIERFED_HOME"]
    parent = Member(home, *COMMAND, "train", *data, *flags(options), "--engine", "processes", "--out", run)
    try:
        until(lambda: log.exists() and "Round 3:" in log.read_text(), explain=lambda: parent.lines)
        family = psutil.Process(parent.process.pid).children(recursive=True)
    finally:
        parent.kill()
    for process in family if everyone else ():
        with contextlib.suppress(psutil.Error):
            process.kill()
    until(lambda: not any(map(_running, family)), 60)
    cast = json.loads((run / runs.FEDERATION / "cast.json").read_text())
    found = tierfed.train(resume=run)
    assert [record["devices"] for record in found.history] == [3] * 40 and not _members(psutil.Process())
    if "epsilon" in options:
        ledger, noise = Path(home, "ledger.sqlite"), found.summary["privacy"]["noise_multiplier"]
        assert (
            sum(accounts.uploads_in(charges, noise) >= 40 for charges in accounts.paid(ledger).values()) == 3
        )
        assert not set(cast["digests"]) & accounts.fingerprints(ledger)
    else:
        assert_same(found.model, tierfed.train(data, **options).model, 1e-5)
    return {"processes that ended": len(family)}
