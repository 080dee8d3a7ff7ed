"""The command line, as a user types it."""

import csv
import io
import json
import random
import subprocess
import sys
import time
import tomllib

import numpy as np
import onnxruntime
import polars as pl
import pytest
from PIL import Image
from safetensors.numpy import load_file

import tierfed

STATE = ("--label", "state", "--ignore", "wear", "--rounds", 8)
TIERFED = [sys.executable, "-m", "tierfed"]


@pytest.fixture
def run(command, machines, tmp_path):
    assert command("train", machines, *STATE, "--out", "run").status == 0
    return tmp_path / "run"


def test_train_writes_the_run_and_prints_its_summary(command, machines, tmp_path):
    summary = command("train", machines, *STATE, "--devices", 4, "--edges", 2, "--out", "run", "--json").json
    assert summary == json.loads((tmp_path / "run/summary.json").read_text())
    expected = {
        "format": 1,
        "run": "run",
        "rounds": 8,
        "devices": 4,
        "edges": 2,
        "aggregation": "plain",
        "privacy": None,
    }
    assert {key: summary[key] for key in expected} == expected
    assert summary["metrics"]["f1"] > 0.8 and summary["metrics"]["accuracy"] > summary["baseline"]["accuracy"]
    assert all(
        summary["cost"][key] > 0 for key in ("train_seconds", "device_seconds", "bytes_up", "bytes_down")
    )
    files = {path.name for path in (tmp_path / "run").iterdir() if path.name[0] != "."}
    assert files == {
        "job.toml",
        "schema.json",
        "model.safetensors",
        "history.jsonl",
        "report.html",
        "summary.json",
    }
    lines = (tmp_path / "run/history.jsonl").read_text().splitlines()
    assert [json.loads(line)["round"] for line in lines] == list(range(1, 9))


def test_flags_a_job_file_and_python_are_one_job(command, run, machines, tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/job.toml").write_text(
        'data = "../machines.csv"\nlabel = "state"\nignore = ["wear"]\nrounds = 3'
    )
    assert command("train", "jobs/job.toml", "--rounds", 8, "--out", "file").status == 0
    assert command("train", run / "job.toml", "--out", "again").status == 0
    tierfed.train(machines, label="state", ignore="wear", rounds=8, out="python")
    for other in ("file", "again", "python"):
        assert (tmp_path / other / "model.safetensors").read_bytes() == (
            run / "model.safetensors"
        ).read_bytes()


def test_python_writes_nothing_unless_asked_and_takes_frames(command, machines, tmp_path):
    table = pl.read_csv(machines)
    result = tierfed.train([table[:500], table[500:]], label="state", ignore="wear", rounds=8)
    assert [path.name for path in tmp_path.iterdir()] == ["machines.csv"]
    assert (result.predict(table)["prediction"] == table["state"]).mean() == result.evaluate(table)[
        "metrics"
    ]["accuracy"]


def test_predict_gives_a_row_for_each_row_and_evaluate_scores_them(command, run, machines, tmp_path):
    table = pl.read_csv(machines)
    new = table.drop("state").with_columns(id=pl.lit("=cmd()") + pl.col("id")).select(pl.all().reverse())
    new.select(new.columns[::-1]).write_csv(tmp_path / "new.csv")
    rows = list(csv.DictReader(io.StringIO(command("predict", run, "new.csv").out)))
    assert all(
        row["id"].endswith(id_) and row["id"][0] != "=" for row, id_ in zip(rows, new["id"], strict=True)
    )
    right = np.mean(
        [row["prediction"] == state for row, state in zip(rows, table["state"].reverse(), strict=True)]
    )
    assert command("evaluate", run, machines, "--json").json["metrics"]["accuracy"] == pytest.approx(right)
    assert right > 0.93


def test_a_regression_is_in_the_labels_unit_and_exports(command, machines, tmp_path):
    summary = command(
        "train", machines, "--label", "wear", "--ignore", "state", "--out", "run", "--json"
    ).json
    assert (
        summary["metrics"]["rmse"] < 12
        and summary["metrics"]["r2"] > 0.98
        and summary["baseline"]["rmse"] > 100
    )
    assert command("predict", "run", machines, "--out", "wear.csv").status == 0
    predicted = pl.read_csv(tmp_path / "wear.csv")["prediction"].to_numpy()
    assert np.abs(predicted - pl.read_csv(machines)["wear"].to_numpy()).mean() < 8
    np.testing.assert_allclose(
        exported(command, "run", machines, tmp_path)[1][0].ravel(), predicted, rtol=1e-5
    )


def exported(command, run, table, folder):
    assert command("export", run, "model.onnx").status == 0
    schema, rows = json.loads((folder / "model.schema.json").read_text()), pl.read_csv(table)
    columns = [
        [column["values"].index(v) for v in rows[column["name"]]]
        if column["type"] == "category"
        else rows[column["name"]]
        for column in schema["columns"]
    ]
    assert b"site-packages" not in (folder / "model.onnx").read_bytes()
    return schema, onnxruntime.InferenceSession(folder / "model.onnx").run(
        None, {"rows": np.column_stack(columns)}
    )


def test_the_exported_graph_predicts_what_predict_does(command, run, machines, tmp_path):
    schema, (chosen, probabilities) = exported(command, run, machines, tmp_path)
    expected = tierfed.predict(run, machines)
    assert [schema["classes"][number] for number in chosen] == expected["prediction"].to_list()
    np.testing.assert_allclose(
        probabilities[:, 0], expected[f"probability_{schema['classes'][0]}"], atol=1e-5
    )


def pictures(folder):
    rng = np.random.default_rng(0)
    for name, stripes in (("across", np.s_[::4]), ("down", np.s_[:, ::4])):
        (folder / name).mkdir(parents=True)
        for number in range(30):
            pixels = rng.integers(0, 120, (20, 20), dtype=np.uint8)
            pixels[stripes] += 120
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


def test_images_train_predict_and_export(command, tmp_path):
    summary = command("train", pictures(tmp_path / "pictures"), "--rounds", 6, "--out", "run", "--json").json
    assert (summary["model"], summary["metrics"]["accuracy"]) == ("cnn", 1)
    assert set(tierfed.predict("run", "pictures/down")["prediction"]) == {"down"}
    assert command("export", "run", "model.onnx").status == 0
    shape = json.loads((tmp_path / "model.schema.json").read_text())["shape"]
    picture = np.asarray(Image.open("pictures/down/0.png").resize(shape[:0:-1]), np.float32)
    assert onnxruntime.InferenceSession("model.onnx").run(None, {"rows": picture[None, None]})[
        0
    ].tolist() == [1]


def test_a_factory_in_the_working_folder_may_print(command, machines, tmp_path):
    source = (
        "from torch import nn\ndef make(shape, n):\n    print('hello')\n    return nn.Linear(shape[0], n)"
    )
    (tmp_path / "chatty_model.py").write_text(source)
    assert (
        command("train", machines, *STATE, "--model", "chatty_model:make", "--out", "run", "--json").json[
            "rounds"
        ]
        == 8
    )
    assert set(load_file("run/model.safetensors")) == {"weight", "bias"}
    assert command("evaluate", "run", machines, "--json").json["rows"] == 900


def test_init_from_goes_on_from_a_run_and_personal_models_are_kept(command, run, machines):
    more = (
        "--init-from",
        run,
        "--rounds",
        1,
        "--lr",
        1e-9,
        "--personalize-epochs",
        1,
        "--out",
        "more",
        "--json",
    )
    summary = command("train", machines, *STATE[:4], *more).json
    for name, value in load_file(run / "model.safetensors").items():
        np.testing.assert_allclose(load_file("more/model.safetensors")[name], value, atol=1e-6)
    assert summary["personalized"]["accuracy"] > 0.9
    assert command("evaluate", "more", machines, "--device", "device2").status == 0
    assert "device2" in command("evaluate", "more", machines, "--device", "Device2").err


def test_inspect_says_what_is_left_out(command, machines):
    assert [
        c["name"] for c in command("inspect", machines, "--label", "state", "--json").json["left_out"]
    ] == ["id"]
    assert all(
        word in command("inspect", machines, "--label", "wear").out
        for word in ("900 rows", "regress", "heat")
    )


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("train nowhere.csv --label state", "nowhere.csv"),
        ("train machines.csv --label stat", "'state'"),
        ("train machines.csv", "--label"),
        ("train one.csv --label state", "only one class"),
        ("train machines.csv --label state --devices 5000", "more devices"),
        ("train machines.csv --label state --round 3", "--rounds"),
        ("train machines.csv --label state --rounds many", "rounds"),
        ("train machines.csv --label state --lr nan", "lr"),
        ("train machines.csv --label state --method fedavgg", "Did you mean 'fedavg'"),
        ("train machines.csv --label state --model cnn", "Use mlp"),
        ("train machines.csv --label state --partition dirichlet", "ALPHA"),
        ("train machines.csv --label state --aggregation masked --robust median", "robust_over"),
        ("train machines.csv --label state --robust krum", "Add devices"),
        ("train machines.csv --label state --out machines.csv", "another out"),
        ("train typo.toml", "Did you mean 'local_epochs'"),
        ("train broken.toml", "TOML"),
        ("train pictures", "3.png"),
        ("train", "no data"),
        ("train --resume nowhere", "no run"),
        ("evaluate nowhere machines.csv", "no run"),
        ("trian", "train"),
    ],
)
def test_bad_input_gets_status_2_and_advice_and_leaves_no_run(command, machines, tmp_path, words, advice):
    pl.read_csv(machines).filter(state="fine").write_csv("one.csv")
    (tmp_path / "typo.toml").write_text("local_epoch = 2")
    (tmp_path / "broken.toml").write_text("rounds = ")
    if "pictures" in words:
        (pictures(tmp_path / "pictures") / "down/3.png").write_bytes(b"\x89PNG\r\n\x1a\nbroken")
    done = command(*words.split())
    assert (done.status, done.out) == (2, "")
    assert advice in done.err
    assert not list(tmp_path.glob("runs/*"))


def test_nothing_is_overwritten_and_a_failed_predict_leaves_no_half_file(command, run, machines, tmp_path):
    before = {path: path.read_bytes() for path in [machines, *run.glob("[!.]*")]}
    assert "never overwritten" in command("train", machines, *STATE, "--out", run).err
    assert command("predict", run, machines, "--out", machines).status == 2
    assert command("train", "--resume", run, "--json").json["rounds"] == 8
    assert before == {path: path.read_bytes() for path in before}
    pl.read_csv(machines).drop("heat").write_csv("short.csv")
    assert "heat" in command("predict", run, "short.csv", "--out", "out.csv").err
    assert not list(tmp_path.glob("*out.csv*"))


@pytest.mark.parametrize("name", ["job.toml", "schema.json", "model.safetensors"])
def test_a_damaged_or_newer_run_is_named(command, run, machines, name):
    whole = (run / name).read_bytes()
    newer = whole.replace(b"format = 1", b"format = 7").replace(b'"format": 1', b'"format": 7')
    (run / name).write_bytes(newer.replace(b'\\"format\\": 1', b'\\"format\\": 7'))
    assert "Upgrade tierfed" in command("evaluate", run, machines).err
    (run / name).write_bytes(whole[:9])
    done = command("evaluate", run, machines)
    assert done.status == 2 and name in done.err


def test_a_run_killed_again_and_again_ends_as_an_unbroken_one(command, machines, tmp_path):
    options = [
        str(word)
        for word in (machines, *STATE[:4], "--rounds", 160, "--local-epochs", 1, "--executor", "eager")
    ]
    unbroken, history, rng = (
        command("train", *options, "--out", "whole", "--json").json,
        tmp_path / "cut/history.jsonl",
        random.Random(0),
    )
    moments = [lambda: (tmp_path / "cut/job.toml").exists()]
    moments += [
        lambda n=n: history.exists() and history.read_bytes().count(b"\n") > n
        for n in (rng.randrange(40), 120)
    ]
    for attempt, reached in enumerate(moments):
        words = ["--resume", "cut"] if attempt else [*options, "--out", "cut"]
        with subprocess.Popen(
            [*TIERFED, "train", *words], stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        ) as process:
            while not reached() and process.poll() is None:
                time.sleep(0.002)
            process.kill()
    assert command("train", "--resume", "cut", "--json").json["metrics"] == unbroken["metrics"]
    assert (tmp_path / "cut/model.safetensors").read_bytes() == (
        tmp_path / "whole/model.safetensors"
    ).read_bytes()
    assert [json.loads(line)["round"] for line in history.read_text().splitlines()] == list(range(1, 161))


def test_help_loads_no_heavy_library():
    script = "import sys; from tierfed.cli.main import cli; cli(['train', '-h'], standalone_mode=False)"
    script += "; print(*sys.modules)"
    words = set(
        subprocess.run(
            [sys.executable, "-c", script], capture_output=True, text=True, check=True
        ).stdout.split()
    )
    assert "--local-epochs" in words
    assert not words & {"torch", "numpy", "polars", "rich", "sqlalchemy", "cryptography"}


def test_the_demo_shows_what_federating_costs_and_gains(command, tmp_path):
    done = command("demo", "--out", "demo")
    assert all(word in done.out for word in ("synthetic", "Pooled", "Federated", "Alone", "Constant guess"))
    f1 = {
        way: json.loads((tmp_path / "demo" / way / "summary.json").read_text())["metrics"]["f1"]
        for way in ("pooled", "federated", "alone")
    }
    assert f1["alone"] + 0.05 < f1["federated"] > f1["pooled"] - 0.08
    assert len(tomllib.loads((tmp_path / "demo/federated/job.toml").read_text())["data"]) == 3
    assert command("demo", "--out", "demo").status == 2
