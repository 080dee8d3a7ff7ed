import contextlib
import re
import runpy
import subprocess
import sys
import time
from pathlib import Path

import pytest
from product.conftest import command  # noqa: F401

from tierfed import placement
from tierfed.placement import lessons

EXAMPLES = Path(__file__).parents[2] / "examples" / "placement"


@contextlib.contextmanager
def _brief_lessons():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lessons, "_LOADS", (0.5,))
        patch.setattr(lessons, "_TASKS", (1500, 1500))
        yield


@pytest.fixture
def brief_lessons():
    with _brief_lessons():
        yield


@pytest.fixture(scope="session")
def examples():
    return EXAMPLES


@pytest.fixture(scope="session")
def histories(tmp_path_factory):
    write, folder = (
        runpy.run_path(str(EXAMPLES / "histories.py"))["write"],
        tmp_path_factory.mktemp("histories"),
    )
    return {
        name: write(folder / name, seed, 800)
        for seed, name in enumerate(["public", "north", "south", "east", "west"])
    }


@pytest.fixture(scope="session")
def run(histories, tmp_path_factory):
    """Three centres' run, under Paillier."""
    out, centres = (
        tmp_path_factory.mktemp("placement") / "run",
        [histories[n] for n in ("north", "south", "east")],
    )
    with _brief_lessons():
        placement.train(centres, public=histories["public"], out=out, key_bits=2048, lr=0.005)
    return out


@pytest.fixture(scope="session")
def until():
    def wait(found, seconds=180):
        end = time.monotonic() + seconds
        while not (value := found()):
            assert time.monotonic() < end, "it never happened"
            time.sleep(0.1)
        return value

    return wait


@pytest.fixture(scope="session")
def serving(tmp_path_factory, until):
    """Runs a `tierfed place` server, and gives its URL, its log and its process."""

    @contextlib.contextmanager
    def start(*words):
        log = tmp_path_factory.mktemp("server") / "log"
        call = [
            sys.executable,
            "-c",
            "from tierfed.cli.main import main; main()",
            "place",
            *map(str, words),
            "--port=0",
        ]
        with log.open("w") as file, pytest.MonkeyPatch.context() as patch:
            patch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
            process = subprocess.Popen(call, stderr=file)

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"https?://127.0.0.1:\d+", log.read_text())

        try:
            yield until(address)[0], log, process
        finally:
            process.kill()
            process.wait()

    return start
