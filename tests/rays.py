"""Ray for tests. It only ever runs in a network namespace that has nothing but loopback."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from deploy.namespaces import missing

from tierfed.simulate.ray_start import private_settings


def run_sealed(*arguments, private=True, timeout=400):
    """The output of Python with these arguments. Whatever it starts ends with it.

    With `private`, a Ray that the script starts by itself calls nobody; tierfed's own needs no such help.
    """
    if reason := missing():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    seal = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    shell = ["sh", "-c", 'ip link set lo up && "$@"', "sh"]
    with tempfile.TemporaryDirectory(prefix="r") as home:  # Short, since Ray's sockets lie under it.
        settings = private_settings(Path(home)) if private else {}
        done = subprocess.run(
            [*seal, *shell, sys.executable, *map(str, arguments)],
            env=os.environ | settings | {"RAY_TMPDIR": home},
            capture_output=True,
            text=True,
            timeout=timeout,
        )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout
