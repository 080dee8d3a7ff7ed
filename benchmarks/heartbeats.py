"""Classifies the beats of people who were not trained on, with one person a device and default settings.

    python benchmarks/heartbeats.py DATA_FOLDER            # trains on DS1, tests on DS2, beside pooled
    python benchmarks/heartbeats.py DATA_FOLDER --folds    # holds out DS1's own people in turn

DATA_FOLDER/mitbih holds an archive of these records of the MIT-BIH Arrhythmia Database (Moody and Mark 2001).
The two sets are de Chazal's.
"""

import argparse
import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np

import tierfed

DS1_FOLDS = (("101", "106", "223"), ("118", "208"), ("119", "201", "209"))
DS2 = ("100", "200", "210", "213", "221", "222", "232", "233")


def against_pooled(archive: Path, seeds: int) -> None:
    print(f"{'':10}{'class':>6}{'beats':>8}{'precision':>11}{'recall':>8}{'F1':>7}  F1 by seed")
    for method in ("fedavg", "pooled"):
        runs = [tierfed.train(archive, test_subjects=DS2, method=method, seed=seed) for seed in range(seeds)]
        for name, first in runs[0].summary["details"]["by_class"].items():
            own = [run.summary["details"]["by_class"][name] for run in runs]
            precision, recall, f1 = (
                statistics.mean(o[key] for o in own) for key in ("precision", "recall", "f1")
            )
            each = " ".join(f"{scores['f1']:.3f}" for scores in own)
            print(f"{method:10}{name:>6}{first['rows']:8,}{precision:11.3f}{recall:8.3f}{f1:7.3f}  {each}")


def within_ds1(archive: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        shutil.unpack_archive(archive, folder, filter="data")
        for header in list(Path(folder).rglob("*.hea")):
            if header.stem in DS2:
                header.unlink()
        details = [tierfed.train(folder, test_subjects=fold).summary["details"] for fold in DS1_FOLDS]
    confusion = sum(np.array(each["confusion"])[:-1] for each in details)
    f1 = 2 * np.diag(confusion) / np.maximum(confusion.sum(axis=0) + confusion.sum(axis=1), 1)
    print(
        "F1",
        *(f"{name} {score:.3f}" for name, score in zip(details[0]["classes"], f1, strict=True)),
        sep="  ",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--folds", action="store_true")
    args = parser.parse_args()
    archive = args.data / "mitbih/mitdb-16records.tar.gz"
    if args.folds:
        within_ds1(archive)
    else:
        against_pooled(archive, args.seeds)


if __name__ == "__main__":
    main()
