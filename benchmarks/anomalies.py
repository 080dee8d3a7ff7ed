"""Trains on the normal rows of NSL-KDD with default settings, and scores its test file.

    python benchmarks/anomalies.py DATA_FOLDER [--seeds 3]

NSL-KDD is by Tavallaee, Bagheri, Lu and Ghorbani (2009). Its last column was computed from classifiers' results.
"""

import argparse
import statistics
from pathlib import Path

import tierfed

SETTINGS = {
    "3 devices": {},
    "15 devices, 2 edges": {"devices": 15, "edges": 2},
    "pooled": {"method": "pooled"},
    "epsilon 3": {"epsilon": 3},
}
SHOWN = ("roc_auc", "pr_auc", "f1", "recall", "false_alarms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    data, test = (args.data / f"nsl-kdd/{name}.txt.gz" for name in ("KDDTrain+_20Percent", "KDDTest+"))
    reading = {"task": "anomaly", "label": "column42", "negative": "normal", "ignore": "column43"}
    for name, options in SETTINGS.items():
        runs = [tierfed.train(data, test=test, seed=seed, **reading, **options) for seed in range(args.seeds)]
        means = (f"{key} {statistics.mean(run.summary['metrics'][key] for run in runs):.3f}" for key in SHOWN)
        print(f"{name:20}", *means, sep="  ", flush=True)
    print(
        f"{'constant guess':20}",
        *(f"{key} {runs[0].summary['baseline'][key]:.3f}" for key in SHOWN),
        sep="  ",
    )


if __name__ == "__main__":
    main()
