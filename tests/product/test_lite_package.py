"""Both packages, built as a release is: an sdist, and then a wheel from it."""

import ast
import email
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from tierfed.learn.models import build as build_model
from tierfed.learn.network import Network
from tierfed.learn.plans.export import export_plan
from tierfed.learn.step import Objective

ROOT = Path(__file__).parents[2]
ABSENT = ["torch", "onnx", "onnxscript", "jinja2", "pandas", "sklearn"]
ABSENT += ["scipy", "dp_accounting", "fastexcel", "aiohttp", "sqlalchemy", "starlette", "uvicorn"]
DEVICE = """
import json, sys
import numpy as np
import tierfed.cli.main, tierfed.learn.scoring, tierfed.privacy.ledger, tierfed.privacy.masks, tierfed.privacy.paillier
from tierfed.core.data_options import DataOptions
from tierfed.core.work import Assignment, Recipe
from tierfed.learn.plans.executor import PlanExecutor
from tierfed.learn.plans.plan import Plan
from tierfed.learn.plans.predictor import PlanPredictor
from tierfed.learn.plans.reading import load_apart

class Alone:
    private = False
    def ask(self, tally, *, sensitivity):
        return tally(loaded.fleet.train.rows), 0.0

loaded = load_apart("rows.csv", DataOptions(label="label", devices=1))
train, only, weights = loaded.scaled(Alone())[1].train, np.zeros(1, np.int64), np.load("weights.npy")
with Plan(open("plan", "rb").read()) as plan:
    (trained,) = PlanExecutor(plan, train, Recipe(0, 16)).train(Assignment(only, weights[None], only, 0, 10, 0.3))
    outputs, _, _ = PlanPredictor(plan).load(weights + trained.updates[0]).outputs_and_loss(train.x, train.y)
heavy = sorted({"polars", "onnxruntime"} & sys.modules.keys())
print(json.dumps([tierfed.__file__, (outputs.argmax(1) == train.y).mean(), heavy]))
"""


def build(project, target, out):
    command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", out]
    subprocess.run(command, cwd=project, check=True, capture_output=True)
    (made,) = out.iterdir()
    return made


def released(source, folder):
    with tarfile.open(build(source, "sdist", folder / "sdist")) as sdist:
        sdist.extractall(folder / "unpacked", filter="data")
    (project,) = (folder / "unpacked").iterdir()
    return project, build(project, "wheel", folder / "released")


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lite")
    return released(ROOT / "lite", folder)[1], build(ROOT / "lite", "wheel", folder / "direct")


def check_wheel(path):
    source = [file for file in (ROOT / "src/tierfed").rglob("*") if file.is_file() and file.suffix != ".pyc"]
    with zipfile.ZipFile(path) as wheel:
        info = "-".join(path.name.split("-")[:2]) + ".dist-info/"
        own = {name for name in wheel.namelist() if not name.startswith(info)}
        assert own == {file.relative_to(ROOT / "src").as_posix() for file in source}
        assert {"tierfed/report/live/static/page.js", "tierfed/report/templates/run.html"} <= own
        assert wheel.read(f"{info}licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()
        assert b"tierfed = tierfed.cli.main:main" in wheel.read(f"{info}entry_points.txt")


def test_a_wheel_holds_the_source_the_licence_and_the_command(wheels):
    for path in wheels:
        check_wheel(path)


def test_tierfed_s_release_takes_nothing_stray_from_a_checkout(tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT / "src", checkout / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    (checkout / "federation").mkdir()
    for name in ("federation/key.pem", "patients.csv"):
        (checkout / name).write_text("secret")
    project, wheel = released(checkout, tmp_path)
    assert {path.name for path in project.iterdir()} == {
        "src",
        "pyproject.toml",
        "README.md",
        "LICENSE",
        "PKG-INFO",
    }
    check_wheel(wheel)


def test_no_module_needs_a_posix_system_to_be_imported():
    posix = {"fcntl", "resource", "pwd", "grp", "termios", "tty", "pty", "syslog", "uvloop", "gunicorn"}
    for file in (ROOT / "src").rglob("*.py"):
        for statement in ast.parse(file.read_bytes()).body:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                names = (
                    [statement.module] if hasattr(statement, "module") else [n.name for n in statement.names]
                )
                assert posix.isdisjoint(name.partition(".")[0] for name in names), file


def test_its_metadata_keeps_step_with_tierfed_s_and_asks_for_nothing_heavy(wheels):
    full = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    with zipfile.ZipFile(wheels[0]) as wheel:
        metadata = email.message_from_bytes(wheel.read(f"tierfed_lite-{full['version']}.dist-info/METADATA"))
    assert (metadata["Name"], metadata["Requires-Python"]) == ("tierfed-lite", full["requires-python"])
    ranges = {need.name: need.specifier for need in map(Requirement, full["dependencies"])}
    needs = [Requirement(line) for line in metadata.get_all("Requires-Dist")]
    assert [need for need in needs if ranges.get(need.name, need.specifier) != need.specifier] == []
    always = {need.name.replace("-", "_") for need in needs if need.marker is None}
    assert "onnxruntime" in always and always.isdisjoint(ABSENT)
    assert not {"torch", "onnx", "onnxscript"} & {need.name for need in needs}


def test_a_device_reads_and_trains_where_pytorch_cannot_be_imported(wheels, tmp_path):
    site = tmp_path / "site"
    with zipfile.ZipFile(wheels[0]) as wheel:
        wheel.extractall(site)
    for name in ABSENT:  # Files rather than a hook, so that the device's child processes lack them too.
        (site / f"{name}.py").write_text(
            f"raise ModuleNotFoundError('No module named {name}', name='{name}')"
        )
    x = np.random.default_rng(0).standard_normal((300, 2), np.float32)
    y = (x[:, 0] > x[:, 1]).astype(np.int64)
    np.savetxt(tmp_path / "rows.csv", np.c_[x, y], "%g", ",", header="a,b,label", comments="")
    network = Network(build_model("mlp", (2,), 2, seed=0))
    np.save(tmp_path / "weights.npy", network.read())
    (tmp_path / "plan").write_bytes(export_plan(network, Objective(), x[:4], y[:4], shift=False))

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    def python(*arguments):
        done = run(*arguments)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    source, accuracy, heavy = python("-c", DEVICE)
    assert Path(source).is_relative_to(site)
    assert accuracy > 0.9
    assert heavy == []
    assert python("-m", "tierfed", "inspect", "rows.csv", "--json")["rows"] == 300
    (tmp_path / "rows.xlsx").touch()
    for words, advice in [
        ("train rows.csv", "install tierfed."),
        ("init", "[edge]"),
        ("inspect rows.xlsx", "[excel]"),
    ]:
        done = run("-m", "tierfed", *words.split())
        assert done.returncode == 2 and advice in done.stderr
