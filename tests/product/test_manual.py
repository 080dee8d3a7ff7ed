"""The manual's tables are the code's, its examples run, and its links lead somewhere."""

import re
import runpy
import shlex
import sys
from collections import OrderedDict
from pathlib import Path

import click
import numpy as np
import polars as pl
import pytest
import torch

import tierfed
from tierfed.cli.main import cli
from tierfed.core.job import Job, read_job, validated
from tierfed.data.collect.settings import settings_from
from tierfed.data.factories import FACTORIES, machine_log

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GENERATOR = runpy.run_path(str(ROOT / "docs/generate.py"))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), flags=re.S)


def commands(page):
    """The words of each line that is a tierfed command, up to any pipe or redirection."""
    lines = re.findall(r"^(?:    )?tierfed ([a-z].*)", re.sub(r"\\\n", "", shown(page)), flags=re.M)
    return [shlex.split(re.split(r" [|>] ", line)[0], comments=True) for line in lines]


def shown(page):
    indented = re.findall(r"^    .*\n", (ROOT / page).read_text(), flags=re.M)
    return "".join(blocks(page, "sh") + indented)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_is_up_to_date_and_its_links_work(page):
    text = page.read_text()
    assert GENERATOR["regenerated"](text) == text, "run: python docs/generate.py"
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists()
        if heading:
            assert f"# {heading.replace('-', ' ')}\n" in linked.read_text().lower()


def test_every_command_in_the_manual_has_real_options_with_good_values():
    found = [words for page in PAGES for words in commands(page)]
    assert len(found) > 50
    for words in found:
        command = cli
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        given = command.make_context(command.name, words).params
        if "local_epochs" in given and "method" in given and "history" not in given:
            validated(Job, {name: given[name] for name in given.keys() & Job.model_fields.keys() - {"data"}})


def test_the_commands_in_the_guides_run(command, monkeypatch):
    assert command("demo", "--out", "demo").status == 0
    lines = [
        line
        for page in ("training", "methods", "privacy", "anomalies")
        for block in blocks(f"docs/{page}.md", "sh")
        for line in block.splitlines()
    ]
    assert len(lines) > 8
    for line in lines:
        done = command(*shlex.split(line, comments=True)[1:])
        assert done.status == 0, (line, done.err)
    monkeypatch.syspath_prepend(ROOT / "examples")
    own = command(
        "train", "demo/data/warm-hall.csv", "--label", "failure", "--method", "nesterov:Nesterov", "--json"
    ).json
    assert own["metrics"]["f1"] > 0.6


@pytest.fixture
def own_files(command):
    """Small files with the names that the manual takes a reader to have."""
    rng = np.random.default_rng(0)
    log = machine_log(FACTORIES["warm-hall"], 400, rng)
    for name in ("machines", "north", "south", "west"):
        log.sample(fraction=0.9, seed=len(name) + ord(name[0])).write_csv(f"{name}.csv")
    log.drop("failure").head(3).write_csv("new.csv")
    log.rename({"failure": "failed"}).write_csv("plant.csv")
    named = log.with_columns(machine=pl.format("M{}", pl.int_range(pl.len())), failed="failure")
    for prefix in ("", "new-"):
        named.select("machine", "speed", "torque").write_csv(f"{prefix}sensors.csv")
        named.select("machine", "tool_wear", "failed").write_parquet(f"{prefix}repairs.parquet")
    time = np.arange(6000) / 10
    worn = time // 50 % 2 == 1
    shake = np.sin(time * np.where(worn, 9, 3)) + rng.normal(0, 0.1, len(time))
    pl.DataFrame({"time": time, "shake": shake, "state": np.where(worn, "worn", "fine")}).write_csv(
        "motors.csv"
    )


@pytest.mark.parametrize(
    ("page", "mark"),
    [
        ("README.md", ".csv"),
        ("docs/data.md", "plant.csv"),
        ("docs/signals.md", "motors.csv"),
        ("docs/splitting.md", "sensors.csv"),
        ("docs/monitoring.md", "machines.csv --label failure --tensorboard"),
    ],
)
def test_the_commands_on_a_reader_s_own_files_run(command, own_files, page, mark):
    chosen = [words for words in commands(page) if mark in " ".join(words)]
    assert chosen
    for words in chosen:
        done = command(*words, *["--rounds", 2] * (words[0] == "train"))
        assert done.status == 0 and done.out, (words, done.err)


def test_the_manual_s_job_file_model_file_and_settings_work(command, own_files, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("job.toml").write_text(blocks("docs/options.md", "toml")[0])
    Path("net.py").write_text(blocks("docs/training.md", "python")[1])
    summary = command(
        "train", "job.toml", "--model", "net.py:small", "--rounds", 2, "--out", "run", "--json"
    ).json
    assert (summary["devices"], read_job(Path("run/job.toml")).model) == (3, "net:small")
    Path("plant.toml").write_text(blocks("docs/collecting.md", "toml")[0])
    assert settings_from("plant.toml", {}).nodes[0] == "press1/heat=ns=2;s=Press1.Heat"


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{name}.md" for name in ("training", "cryptography", "simulation", "flower", "placement")),
    ],
)
def test_the_python_examples_run(page, capsys):
    for block in blocks(page, "python"):
        exec(block, {})
    assert capsys.readouterr().out


def test_the_fragment_on_splitting_runs():
    (fragment,) = blocks("docs/splitting.md", "python")
    layers = OrderedDict(layer1=torch.nn.Linear(4, 3), relu=torch.nn.ReLU(), fc=torch.nn.Linear(3, 2))
    names = {"tierfed": tierfed, "resnet": torch.nn.Sequential(layers)}
    exec(fragment, names := names | {"devices": [(x, x[:, 0] > 0) for x in torch.randn(3, 16, 4)]})
    assert names["result"].summary["split"]["cut"] == "layer1"
