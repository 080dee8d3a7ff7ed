"""Columns that are empty where they are first looked at."""

import polars as pl

import tierfed
from tierfed.report import terminal


def test_a_label_with_no_values_is_described(capsys):
    frame = pl.DataFrame({"heat": [1.0, 2.0, 3.0], "wear": pl.Series([None] * 3, dtype=pl.Float64)})
    terminal.inspection(tierfed.inspect(frame, label="wear", task="regress"))
    assert "to regress: no values" in capsys.readouterr().out


def test_ids_that_begin_late_are_still_copied_beside_predictions():
    rows = pl.DataFrame({"part_id": [f"p{n}" for n in range(60)], "heat": range(60), "bad": [0, 1] * 30})
    result = tierfed.train(rows, label="bad", rounds=1, executor="eager")
    ids = pl.Series("part_id", [None] * 20_000 + ["last"], pl.String)
    assert result.predict(ids.to_frame().with_columns(heat=1.0))["part_id"].equals(ids)
