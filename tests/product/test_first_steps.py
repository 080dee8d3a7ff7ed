"""The slips that people make in their first hour, and the help that they read."""

import io
import re
import sys
from pathlib import Path

import click
import polars as pl
import pytest
import torch
from torch import nn

import tierfed
from tierfed.cli import helping
from tierfed.cli.main import cli, main
from tierfed.core.job import Job

QUICK = ("--label", "state", "--rounds", 1, "--local-epochs", 1)
DEVICES = [(x, x[:, 0] > 0) for x in torch.linspace(-1, 1, 96).reshape(3, 8, 4)]


class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)


def test_help_lists_every_command_and_each_option_once(command):
    assert sorted(re.findall(r"^  ([a-z]+)  ", command("help").out, flags=re.M)) == sorted(cli.commands)
    for name, one in cli.commands.items():
        listed = re.findall(r"^  (?:-h, )?(--[a-z-]+)", command("help", name).out, flags=re.M)
        options = [option.opts[0] for option in one.params if isinstance(option, click.Option)]
        assert set(listed) == {"--help", *options}, name
        assert listed[0] == "--label" or name not in ("train", "submit", "inspect")
    assert {name for names in helping.JOB_SECTIONS.values() for name in names} <= Job.model_fields.keys()


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("train machines.csv --clients 3", "Did you mean '--devices'?"),
        ("train machines.csv --learning_rate 1", "Did you mean '--lr'?"),
        ("train machines.csv --batch_size 1", "Did you mean '--batch-size'?"),
        ("inspect machines.csv --label its state", '--label "its state"'),
        ("train machines.csv --model net.py", "net.py:NAME"),
        ("device machines.csv device1_abc", "code comes before"),
    ],
)
def test_a_slip_on_the_command_line_is_answered(command, machines, words, advice):
    done = command(*words.split())
    assert done.status == 2 and advice in done.err


def test_a_run_in_the_wrong_place_is_pointed_out(command, machines):
    assert command("train", machines, *QUICK, "--out", "runs/one").status == 0
    one = Path("runs/one")
    for words, advice in [
        (("predict", machines, one), "folder before the data"),
        (("predict", one / "model.safetensors", machines), f"Give its folder, {one}"),
        (("predict", "runs", machines), f"newest run in it is {one}"),
        (("train", one), f"--resume {one}"),
        (("train", machines, *QUICK, "--out", one), f"--init-from {one}"),
    ]:
        done = command(*words)
        assert done.status == 2 and advice in done.err


def test_predictions_are_utf8_whatever_the_system_s_encoding(command, machines, monkeypatch):
    pl.read_csv(machines).with_columns(pl.col("state").replace("fine", "正常")).write_csv(machines)
    assert command("train", machines, *QUICK, "--out", "run").status == 0
    monkeypatch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252", newline="\r\n"))
    monkeypatch.setattr(sys, "argv", ["tierfed", "predict", "run", str(machines)])
    main()
    pipe.flush()
    written = pipe.buffer.getvalue()
    assert b"\r\r" not in written and "正常" in pl.read_csv(written)["prediction"]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"num_clients": 3}, "Did you mean 'devices'"),
        ({"criterion": nn.MSELoss()}, "Did you mean 'loss'"),
        ({"device": "cpu"}, "Did you mean 'accelerator'"),
        ({"loss": nn.MSELoss}, r"nn.MSELoss\(\)"),
        ({"loss": "mse"}, r"nn.MSELoss\(\)"),
        ({"optimizer": torch.optim.Adam}, "'sgd' or 'adam'"),
        ({"model": Net().state_dict()}, "load them into the module"),
    ],
)
def test_a_slip_in_python_is_answered(options, advice):
    with pytest.raises(tierfed.InputError, match=advice):
        tierfed.train(DEVICES, **options)


def test_a_model_may_be_a_class_that_takes_nothing(tmp_path):
    result = tierfed.train(DEVICES, model=Net, rounds=1, out=tmp_path / "run")
    assert torch.equal(tierfed.load(tmp_path / "run", model=Net).module.weight, result.model.weight)


def test_python_and_the_command_give_one_version(command):
    assert command("--version").out.split()[-1] == tierfed.__version__
