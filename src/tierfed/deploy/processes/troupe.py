"""Starts the engine's processes, starts again any that die, and leaves none running."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from tierfed.core.errors import TierfedError
from tierfed.privacy.cores import cores

_RESTARTS = 5  # For a process that exits by itself. One that is killed is always started again.


class Troupe(contextlib.ExitStack):
    def __init__(self, folder: Path, devices: int) -> None:
        super().__init__()
        threads = str(max(cores() // devices, 1))
        self._folder, self._environment = folder, {"OMP_NUM_THREADS": threads} | dict(os.environ)
        self._running: dict[str, tuple[subprocess.Popen[bytes], dict[str, Any]]] = {}
        self._failures: dict[str, int] = {}
        self.callback(self._stop)

    def start(self, name: str, **part: Any) -> None:
        with (self._folder / f"{name}.log").open("ab") as log:
            command = [sys.executable, "-m", "tierfed.deploy.processes.member"]
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=self._environment,
                bufsize=0,
            )
        self._running[name] = process, part
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(part).encode() + b"\n")

    def await_ready(self, name: str) -> None:
        while (stdout := self._running[name][0].stdout) and not stdout.readline():
            self._running[name][0].wait()
            self.revive()

    def revive(self) -> None:
        for name, (process, part) in list(self._running.items()):
            if (status := process.poll()) is not None:
                self._failures[name] = self._failures.get(name, 0) + (status >= 0)
                if self._failures[name] > _RESTARTS:
                    raise TierfedError(f"The process of {name} keeps failing. {self.last_words(name)}")
                with process:
                    self.start(name, **part)

    def last_words(self, name: str) -> str:
        return "".join((self._folder / f"{name}.log").read_text(errors="replace").strip().splitlines()[-1:])

    def _stop(self) -> None:
        for process, _ in self._running.values():
            process.kill()
        for process, _ in self._running.values():
            with process:
                pass
