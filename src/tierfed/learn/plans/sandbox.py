"""Starts the process that runs a plan, talks to it, and ends it when it misbehaves."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from tierfed.core.arrays import Array
from tierfed.learn.plans import pipe
from tierfed.learn.plans.errors import PlanError

_GRACE = 120  # Seconds for starting Python and moving weights on a slow, busy machine.
_INHERITED = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "PYTHONHOME", "SYSTEMROOT")


def child(module: str, environment: Mapping[str, str], **options: Any) -> subprocess.Popen[bytes]:
    """Run `module` with this process's packages, and pipes for its requests and replies."""
    packages = os.pathsep.join(filter(os.path.isabs, sys.path))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**environment, "PYTHONPATH": packages, "OPENBLAS_NUM_THREADS": "1"},
        **options,
    )


def _end(process: subprocess.Popen[bytes], folder: tempfile.TemporaryDirectory[str]) -> None:
    process.kill()
    process.wait()
    for stream in (process.stdin, process.stdout):
        with contextlib.suppress(OSError):
            stream.close()  # type: ignore[union-attr]
    folder.cleanup()


class _Backstop(threading.Thread):
    """Ends a process at a deadline. A timer for each request would cost more than a small step does."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        super().__init__(daemon=True)
        self._process, self.deadline = process, math.inf

    def run(self) -> None:
        while self._process.returncode is None:
            time.sleep(1)
            if time.monotonic() > self.deadline:
                self._process.kill()


def _widen(stream: Any) -> None:
    """A batch then passes in one write, and wakes the other process once."""
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(stream, fcntl.F_SETPIPE_SZ, pipe.BUFFER)


class Sandbox:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        try:
            folder = tempfile.TemporaryDirectory(prefix="tierfed-plan-", ignore_cleanup_errors=True)
            self.process = child(
                "tierfed.learn.plans.worker",
                environment,
                stderr=subprocess.DEVNULL,
                cwd=folder.name,
                bufsize=pipe.BUFFER,
                start_new_session=True,  # Ctrl-C is for the device, which then ends this process itself.
            )
        except OSError as error:
            raise PlanError(f"No process could be started to run the plan: {error}.") from error
        self.close = weakref.finalize(self, _end, self.process, folder)
        self._backstop = _Backstop(self.process)
        self._backstop.start()
        _widen(self.process.stdin)
        _widen(self.process.stdout)
        with contextlib.suppress(OSError):  # Where a folder in use can be removed, nothing can be put in it.
            os.rmdir(folder.name)  # noqa: PTH106

    def ask(self, do: str, expected: Mapping[str, Any] | None = None, runs: int = 1, **given: Any) -> Any:
        """Call a method of `worker.Runner`, which may run a graph `runs` times.

        `expected` names the arrays that must come back, each with its [type, shape].
        """
        process, expected = self.process, expected or {}
        assert process.stdin and process.stdout
        arrays: dict[str, Array] = {k: v for k, v in given.items() if isinstance(v, np.ndarray)}
        header = {"do": do} | {name: value for name, value in given.items() if name not in arrays}
        # The process times each run itself. This is for one that no longer can.
        self._backstop.deadline, in_step = time.monotonic() + _GRACE + runs * self._seconds, False
        try:
            with contextlib.suppress(BrokenPipeError):  # It may have said why before it stopped reading.
                pipe.send(process.stdin, header, arrays)
            reply, layout = pipe.receive_header(process.stdout)
            if reply or layout != expected:
                in_step = reply.get("goes on") is True and not layout
                reason = str(reply.get("error", "its answer is not what was asked for"))[:200]
                raise PlanError(f"The plan was {'refused' if do == 'open' else 'stopped'}: {reason}.")
            return pipe.receive_arrays(process.stdout, layout)
        except (EOFError, OSError, ValueError) as error:
            raise PlanError(f"The plan was stopped: {self._cause_of_death()}.") from error
        except BaseException:
            if not in_step:  # A reply may be half read.
                self.close()
            raise
        finally:
            self._backstop.deadline = math.inf

    def _cause_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self.close()
        if sys.platform != "win32" and self.process.returncode == -signal.SIGALRM:
            return f"one step took more than the {self._seconds:g} s that this device allows"
        return f"its process crashed, ran out of memory or was ended (status {self.process.returncode})"
