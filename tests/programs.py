"""Finds the outside programs that tests start. `.ci/run` installs them all, so there a missing one fails."""

import os
import shutil
import socket
import time
from pathlib import Path

import pytest

_FOLDERS = [
    Path(__file__).parents[1] / ".tools" / "bin",
    *Path("/usr/lib/postgresql").glob("*/bin"),
    Path("/usr/sbin"),
]


def program(name):
    if found := shutil.which(name) or shutil.which(name, path=os.pathsep.join(map(str, _FOLDERS))):
        return found
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(
        f"{name} is not installed: .ci/run installs it"
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for_port(port, process, seconds=120):
    until = time.monotonic() + seconds
    while True:
        try:
            return socket.create_connection(("127.0.0.1", port), 1).close()
        except OSError:
            assert process.poll() is None, f"{process.args} ended with status {process.returncode}"
            assert time.monotonic() < until, f"{process.args} never listened"
            time.sleep(0.05)
