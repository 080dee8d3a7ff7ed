import json
import os
import re
import subprocess
import sys
from pathlib import Path

import polars as pl

import tierfed

EXAMPLE = Path(__file__).parents[2] / "examples/ecg/run.py"


def test_patients_train_on_real_processes_while_one_moves(tmp_path):
    command = [sys.executable, EXAMPLE, "--patients", "4", "--rounds", "12"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert re.search(r"patient-1 moved from \w+ to south", done.stdout)

    out = tmp_path / "ecg-demo"
    summary = json.loads((out / "run/summary.json").read_text())
    assert (summary["aggregation"], summary["executor"], summary["devices"]) == ("masked", "plan", 4)
    scores = tierfed.evaluate(out / "run", out / "others")
    assert scores["by_class"]["V"]["f1"] > 0.9 and scores["by_class"]["S"]["f1"] > 0.7
    assert pl.read_csv(out / "beats.csv").height == scores["rows"] == 600
