"""Split runs from the command line: vertical tables, the list of cuts, and the audit of a cut."""

import shlex
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tierfed
from tierfed.core.data_options import DataOptions
from tierfed.data.factories import FACTORIES, machine_log
from tierfed.data.vertical import join, read_party

VERTICAL = ("--method", "vertical", "--id-column", "id", "--label", "state", "--rounds", 4)


@pytest.fixture
def parties(machines, tmp_path):
    """Three parties, in three orders and formats. The first lacks 20 machines, and the second 10 others."""
    table = pl.read_csv(machines)
    table[20:].select("id", "kind", "heat").sample(fraction=1, shuffle=True, seed=1).write_csv(
        tmp_path / "a.csv"
    )
    second = table[:-10].select("load", "noise", pl.col("id").alias("ID")).reverse()
    second.write_csv(tmp_path / "b.csv", separator=";", decimal_comma=True)
    table.select("id", "state").write_parquet(tmp_path / "c.parquet")
    table[20:-10].drop("wear").write_csv(tmp_path / "joined.csv")
    return [tmp_path / name for name in ("a.csv", "b.csv", "c.parquet")]


def test_a_vertical_run_is_the_pooled_run_on_the_rows_that_all_have(command, parties):
    summary = command("train", *parties, *VERTICAL, "--out", "run", "--json").json
    assert summary["devices"] == 3
    assert summary["split"]["alignment"] == {
        "matched": 870,
        "rows": [880, 890, 900],
        "without_id": [0, 0, 0],
        "repeated": [0, 0, 0],
        "unmatched": [10, 20, 30],
    }
    assert any("0 repeated ids and 20 unmatched ids" in notice for notice in summary["notices"])
    assert any("sees every party's ids" in notice for notice in summary["notices"])
    pooled = tierfed.train(
        "joined.csv", label="state", devices=1, rounds=4, server_momentum=0, method="pooled"
    )
    assert summary["metrics"] == pytest.approx(pooled.summary["metrics"], abs=0.01)

    whole = command("evaluate", "run", "joined.csv", "--json").json
    assert command("evaluate", "run", *parties, "--json").json["metrics"] == pytest.approx(whole["metrics"])
    assert command("predict", "run", *parties, "--out", "parts.csv").status == 0
    found, expected = pl.read_csv("parts.csv"), tierfed.predict("run", "joined.csv")
    assert found["id"].to_list() == [own for own in pl.read_csv("a.csv")["id"] if own in expected["id"]]
    assert found.sort("id")["prediction"].to_list() == expected["prediction"].to_list()
    assert "'load'" in command("predict", "run", parties[0], parties[2]).err
    assert command("export", "run", "model.onnx").status == 0

    audited = command("audit", "run", "--json").json["cut"]
    assert audited["inputs"]["recovered"] == audited["inputs"]["scored"]


def test_a_vertical_linear_model_predicts_a_number(machines):
    table = pl.read_csv(machines)
    frames = [table.select("id", "kind", "heat"), table.select("id", "load", "wear").reverse()]
    options = {"method": "vertical", "id_column": "id", "label": "wear", "model": "linear", "rounds": 5}
    assert tierfed.train(frames, test=table, **options).summary["metrics"]["r2"] > 0.98


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda t: pl.concat([t, t[:3], t[:1]]), "3 repeated ids and 30 unmatched ids"),
        (lambda t: t.with_columns(pl.col("id").str.to_lowercase()), "No value of 'id' is in every"),
        (lambda t: t.rename({"id": "name"}), "c.parquet has no such column"),
        (lambda t: t.with_columns(heat=1.5), "Several parties have 'heat'"),
        (lambda t: t.rename({"state": "status"}), "--label names 'state'"),
    ],
)
def test_tables_that_do_not_align_are_refused(command, parties, change, said):
    change(pl.read_parquet(parties[2])).write_parquet(parties[2])
    done = command("train", *parties, *VERTICAL, "--out", "run")
    assert (done.status, said in done.err) == (2, True), done.err


def test_vertical_asks_for_the_id_column_and_for_several_tables(command, parties):
    assert (
        "All parties have 'id'" in command("train", *parties, "--method", "vertical", "--label", "state").err
    )
    assert "for each of 2 to" in command("train", parties[0], *VERTICAL).err


@given(st.permutations(range(40)), st.sets(st.integers(0, 39), max_size=10), st.booleans())
def test_rows_meet_by_id_whatever_their_order_or_type(order, gaps, as_floats):
    first = pl.DataFrame({"key": range(40), "u": np.arange(40) + 0.5, "y": np.arange(40) % 2})
    ids = pl.Series(
        [None if own in gaps else own for own in order], dtype=pl.Float64 if as_floats else pl.Int64
    )
    second = pl.DataFrame({"key": ids, "v": np.array(order) * 10.5})
    options = DataOptions(label="y")
    joined = join([first, second], options, "key", None, None)
    u, v = joined.corpus.x.T
    assert sorted(u - 0.5) == sorted(set(range(40)) - gaps)
    assert (v == (u - 0.5) * 10.5).all() and (joined.corpus.y == (u - 0.5) % 2).all()
    assert joined.counts["without_id"] == [0, len(gaps)]
    alone = read_party(second, options, joined.corpus.schema, "key")
    assert (alone.x[:, alone.features].ravel() == v).all() and alone.y is None


def test_inspect_lists_a_jobs_cuts_with_their_costs(command, machines):
    Path("job.toml").write_text('data = "machines.csv"\nlabel = "state"\nignore = "wear"\nmethod = "split"\n')
    found = command("inspect", "job.toml", "--json").json
    assert found["rows"] == 900
    assert [cut["name"] for cut in found["cuts"]] == list("12345")
    assert [cut["bytes_per_row"] for cut in found["cuts"]] == [512, 512, 128, 128, 128]
    assert found["cuts"][0]["weights"] == 7 * 128 and found["cuts_for"]["cut"] == "2"
    assert found["cuts"][0]["memory_bytes"] < found["uncut"]["memory_bytes"]
    assert "2 *" in command("inspect", "job.toml").out
    assert "No cut works" in command("inspect", machines, "--label", "state", "--model", "linear").out
    assert "cuts" not in command("inspect", machines, "--json").json
    assert "Cuts that work: 1, 2" in command("inspect", "job.toml", "--cut", "7").err


def test_the_audit_rebuilds_rows_and_labels_and_shows_what_noise_costs(command, machines):
    options = ("--label", "state", "--ignore", "wear", "--rounds", 3)
    assert command("train", machines, *options, "--method", "u-split", "--out", "run").status == 0
    found = command("audit", "run", "--json").json["cut"]
    assert found["inputs"]["verdict"] == "recovered"
    assert found["examples"][0]["rebuilt"]["kind"] == found["examples"][0]["original"]["kind"]
    assert found["labels"]["how"] == "from gradients" and found["labels"]["recovered"] > 0.95
    trials = {trial["defence"]: trial for trial in found["trials"]}
    assert {"none", "int8", "decorrelation", "labels kept", "deepest cut", "epsilon 8"} <= set(trials)
    assert trials["none"]["inputs"]["error"] < 0.05 < 0.7 < trials["epsilon 8"]["inputs"]["error"]
    assert trials["epsilon 8"]["labels"]["recovered"] < 0.9
    assert trials["none"]["metrics"]["accuracy"] > 0.93
    assert 'id="defences"' in Path("run-audit.html").read_text()

    assert (
        command("train", machines, *options, "--method", "split", "--epsilon", 3, "--out", "noised").status
        == 0
    )
    assert "(sent with noise)" in (shown := command("audit", "noised").out) and "epsilon 100" in shown


def test_the_audit_reads_tokens_from_their_embeddings(tmp_path):
    torch.manual_seed(0)
    data = [(torch.randint(20, (60, 6)), torch.randint(2, (60,))) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(20, 4), nn.Flatten(), nn.Linear(24, 2))
    tierfed.train(data, model=model, method="split", rounds=1, out=tmp_path / "run")
    found = tierfed.audit(tmp_path / "run", data, model=model)
    assert found["cut"]["inputs"]["technique"] == "look-up" and found["cut"]["inputs"]["error"] < 0.01
    assert any("Give clip" in note for note in found["notes"])


def test_the_commands_in_the_splitting_guide_run(command):
    Path("demo/data").mkdir(parents=True)
    for name, factory in FACTORIES.items():
        machine_log(factory, 300, np.random.default_rng(0)).write_csv(f"demo/data/{name}.csv")
    guide = (Path(__file__).parents[2] / "docs/splitting.md").read_text()
    lines = [line for line in guide.splitlines() if line.startswith("tierfed ") and "demo/data" in line]
    assert len(lines) > 3
    for line in lines:
        words = shlex.split(line, comments=True)[1:]
        done = command(*words, *["--rounds", 2] * (words[0] == "train"))
        assert done.status == 0, (line, done.err)
