"""A federation run by the real commands, each member in a process that can be killed and started again."""

import contextlib
import json
import os
import random
import re
import socket
import subprocess
import threading
import time

import numpy as np
import polars as pl
from deploy.field import COMMAND

import tierfed
from tierfed.deploy.jobs.operating import Jobs
from tierfed.deploy.members.operator import Operator
from tierfed.protocol.field.course import ENDED

PLACES = {"north": "60,10", "south": "40,10"}
# One full batch a round, which a few lines of PyTorch can repeat.
JOB = {"label": "state", "model": "linear", "lr": 0.05, "batch_size": 1000, "local_epochs": 1}
_ACKNOWLEDGED = re.compile(r"Round (\d+): the edge has")


def until(condition, seconds=180, explain=str):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.02)
    return result


def table(path, seed):
    """Each site has its own size and its own rule, so that the model shows who was counted."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(200 + 37 * seed, 4))
    state = np.where(x @ (1 + 0.4 * rng.normal(size=4)) > 0, "on", "off")
    pl.DataFrame(x, schema=list("abcd")).with_columns(state=state).write_csv(path)
    return path


def flags(options):
    return [text for name, value in options.items() for text in (f"--{name.replace('_', '-')}", str(value))]


def _free_port():
    """Below the range that outgoing connections use, so that none takes it while its server restarts."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := random.SystemRandom().randrange(10_000, 32_000)))
            return port


class Member:
    def __init__(self, home, *command):
        """`home` is its TIERFED_HOME, so each has a ledger of its own."""
        self.home, self._command, self.lines = home, list(map(str, command)), []
        self.start()

    def start(self):
        quiet = {"TIERFED_HOME": str(self.home), "OMP_NUM_THREADS": "1", "POLARS_MAX_THREADS": "1"}
        self.process = subprocess.Popen(
            self._command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=os.environ | quiet
        )
        threading.Thread(target=self._listen, args=(self.process.stdout,), daemon=True).start()

    def _listen(self, output):
        with output:
            for line in output:
                self.lines.append(line.rstrip())

    def kill(self):
        self.process.kill()
        self.process.wait()

    def said(self, text):
        return any(text in line for line in self.lines)

    @property
    def acknowledged(self):
        return [int(found[1]) for line in self.lines if (found := _ACKNOWLEDGED.match(line))]


class Rig(contextlib.ExitStack):
    """With `commands`, the operator also uses the command line, and pays for loading PyTorch each time."""

    def __init__(self, folder, *, commands=False, host="127.0.0.1"):
        super().__init__()
        folder.mkdir(exist_ok=True)
        self.base, self.folder, self.commands, self._host = folder, folder / "federation", commands, host
        self.members, self.data, self.job = {}, {}, None

    def __enter__(self):
        self.run("init", self.folder, "--address", f"{self._host}:{_free_port()}")
        try:
            self._serve("cloud", *COMMAND, "cloud", "--host", self._host, "--federation", self.folder)
            self.jobs = Jobs(self.enter_context(Operator(self.folder)), patience=60)
        except BaseException:
            self.close()
            raise
        return self

    def run(self, *arguments):
        environment = os.environ | {"TIERFED_FEDERATION": str(self.folder)}
        done = subprocess.run(
            [*COMMAND, *map(str, arguments)], capture_output=True, text=True, env=environment
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def _start(self, name, *command):
        member = self.members[name] = Member(self.base / name, *command)
        self.callback(member.kill)
        return member

    def _serve(self, name, *command):
        member = self._start(name, *command)
        until(lambda: member.said("listening at"), explain=lambda: member.lines)

    def _invite(self, name, edge=False):
        if self.commands:
            return self.run("invite", "--name", name, *["--edge"] * edge).strip()
        return self.jobs.operator.invite(name=name, edge=edge)[0]

    def edge(self, name, *, host=None, prefix=()):
        where = {"host": host or self._host, "port": _free_port(), "position": PLACES[name]}
        self._serve(name, *prefix, *COMMAND, "edge", self._invite(name, edge=True), *flags(where))

    def device(self, near, data=None, *, prefix=()):
        name = f"site{len(self.data) + 1}"
        self.data[name] = data = data or table(self.base / f"{name}.csv", len(self.data))
        options = {"position": self.move(name, near), "allow": "plain"}
        self._start(name, *prefix, *COMMAND, "device", self._invite(name), data, *flags(options))
        return name

    def move(self, name, near):
        (path := self.base / f"{name}.position").write_text(PLACES[near])
        return path

    def populate(self, **counts):
        for edge in counts:
            self.edge(edge)
        for edge, count in counts.items():
            for _ in range(count):
                self.device(edge)
        return self

    def submit(self, **options):
        options, sample = {"devices": len(self.data)} | options, self.data["site1"]
        self.excused = ()  # Rounds that may lose acknowledged updates.
        for member in self.members.values():
            member.lines.clear()
        if self.commands:
            self.job = json.loads(self.run("submit", sample, "--json", *flags(options)))["job"]
        else:
            self.job = tierfed.Federation(self.folder).submit(sample, **options)

    def status(self):
        return self.jobs.status(self.job, 2**40)

    def reached(self):
        """The latest round in which a device was thanked. Unlike `status`, it needs no cloud."""
        return max(max(self.members[name].acknowledged, default=0) for name in self.data)

    def until(self, condition, seconds=180):
        return until(condition, seconds, self.account)

    def account(self):
        tails = {
            name: (member.process.poll(), [line[:200] for line in member.lines[-4:]])
            for name, member in self.members.items()
        }
        return "\n".join(map(str, [self.status(), *tails.items()]))

    def finish(self, seconds=180):
        self.until(lambda: time.sleep(0.1) or self.status().state in ENDED, seconds)
        for name, member in self.members.items():
            assert not member.said("Traceback"), (
                f"{name}: " + "\n".join(member.lines).partition("Traceback")[2][:4000]
            )
        if self.commands:
            assert json.loads(self.run("status", "--json"))["jobs"][-1]["state"] in ENDED
            self.run("fetch", "--out", self.base / self.job)
        return self.jobs.fetch(self.job)
