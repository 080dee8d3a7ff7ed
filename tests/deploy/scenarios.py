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
from deploy.rig import JOB, Member, Rig, flags, table, until
from reference import assert_same

import tierfed
from tierfed.core import runs


def kills(rig, seed, count, **options):
    """kill -9, of the cloud, an edge and a device in turn. One in four comes while the last is being mended."""
    rng, rounds, start = random.Random(seed), 4 * count + 10, time.monotonic()
    roles = [["cloud"], [name for name in rig.members if name not in (*rig.data, "cloud")], [*rig.data]]
    rig.submit(**JOB, rounds=rounds, **options)
    rig.until(lambda: any(member.said("Taking job") for member in rig.members.values()))
    killed = goal = 0
    for number in range(count):
        rig.until(lambda goal=goal: rig.reached() >= goal)
        time.sleep(rng.uniform(0, 0.06 if rig.reached() else 1.5))
        victim = rig.members[rng.choice(roles[(seed + number) % 3])]
        killed += (reached := rig.reached()) < rounds
        victim.kill()
        victim.start()
        if rng.random() < 0.25:
            time.sleep(rng.uniform(0, 1.5))
        else:
            goal = min(reached + rng.randint(1, 2), rounds)
    fetched = rig.finish()
    thanked = (accounts.check_ledgers if "epsilon" in options else accounts.check_model)(rig, fetched)
    counted = sum(record["devices"] for record in fetched.history)
    return {"kills": killed, "acknowledged": thanked, "counted": counted, "seconds": time.monotonic() - start}


def dead_device(rig, seed, name="site1", **options):
    """The seconds from its death until the round in hand, and the next, have closed."""
    rig.submit(**JOB, rounds=30, **options)
    rig.until(lambda: rig.reached() >= 2)
    time.sleep(random.Random(seed).uniform(0, 0.1))
    rig.members[name].kill()
    died, then = time.monotonic(), rig.status().round
    rig.until(lambda: rig.status().round >= min(then + 3, 30))
    seconds, fetched = time.monotonic() - died, rig.finish()
    accounts.check_model(rig, fetched)
    assert fetched.history[-1]["devices"] == len(rig.data) - 1
    rig.members[name].start()
    return {"seconds": seconds}


def dead_edge(rig, name="south"):
    rig.submit(**JOB, rounds=30)
    rig.until(lambda: rig.reached() >= 2)
    rig.members[name].kill()
    died, then = time.monotonic(), rig.status().round
    rig.until(lambda: (status := rig.status()).state == "waiting" and name in status.why)
    rig.until(lambda: rig.status().round >= then + 2)
    seconds, fetched = time.monotonic() - died, rig.finish()
    accounts.check_model(rig, fetched, lossless=False)  # What that edge had not passed on died with it.
    assert fetched.history[-1]["devices"] == len(rig.data)
    names = {member["id"]: member["name"] for member in rig.jobs.operator.overview()["members"]}
    assert {names.get(edge) for edge in fetched.course.edges.values()} == {"north"}
    return {"seconds": seconds}


def full_disks(rig, names):
    """No file can grow, at one member after another. A device must be one that its group cannot spare."""
    rig.submit(**JOB, rounds=10 * len(names) + 10)
    told, goal = {}, 1
    for name in names:
        rig.until(lambda goal=goal: rig.reached() >= goal)
        member = rig.members[name]
        usual = resource.prlimit(member.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(member.process.pid, resource.RLIMIT_FSIZE, (0, usual[1]))
        rig.until(lambda name=name: "disk is full" in (why := rig.status().why or "") and name in why)
        told[name] = (status := rig.status()).why
        assert status.state == "waiting"
        rig.until(lambda member=member: member.said("disk is full"))
        goal = rig.reached() + 2
        resource.prlimit(member.process.pid, resource.RLIMIT_FSIZE, usual)
    accounts.check_model(rig, rig.finish())
    return told


def bad_network(folder, *, lossy_rounds, cut_seconds, edges, commands=False):
    """Every device is across the cable from its edge, and the edge `south` is across it from the cloud."""
    with namespaces.Cable() as cable, Rig(folder, host=namespaces.NEAR, commands=commands) as rig:
        rig.edge("south", host=namespaces.FAR, prefix=cable.far)
        if edges == 2:
            rig.edge("north")
        for near in ["south", "north"][:edges] * 3:
            rig.device(near, prefix=cable.far if near == "north" else ())
        rig.submit(**JOB, rounds=lossy_rounds + 40)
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
        accounts.check_model(rig, fetched, lossless=False)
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
    scores = [result.summary["metrics"]["accuracy"] for result in (found, expected)]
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
