"""Measures what the default settings score on public data sets and on generated tables.

    python benchmarks/accuracy.py DATA_FOLDER                   # every experiment: half an hour on one core
    python benchmarks/accuracy.py DATA_FOLDER ai4i heart --seeds 3

It leaves every training setting but the rounds on MNIST to its default. The `tables`, `stragglers` and
`liars` experiments need scikit-learn.
"""

import argparse
import statistics
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import tierfed

Options = dict[str, Any]
Row = tuple[str, dict[str, float]]
Experiment = Callable[[Path, int], Iterator[Row]]  # From the data folder and a seed.

FLEET = {"devices": 15, "edges": 2}
RULES = ("norm", "median", "trimmed", "krum")
SHOWN = ("accuracy", "macro_f1", "f1", "pr_auc", "r2")


def scores(result: Any) -> dict[str, float]:
    metrics, cost = result.summary["metrics"], result.summary["cost"]
    shown = {name: metrics[name] for name in SHOWN if name in metrics}
    if result.summary["privacy"]:
        shown["constant_guess"] = result.summary["baseline"]["accuracy"]
    return shown | {"train_seconds": cost["train_seconds"]}


def compare(base: Options, seed: int, variants: dict[str, Options]) -> Iterator[Row]:
    for name, options in variants.items():
        yield name, scores(tierfed.train(**(base | options), seed=seed))


def against_pooled(name: str, base: Options, seed: int) -> Iterator[Row]:
    return compare(base, seed, {name: {}, f"{name}, pooled": {"method": "pooled"}})


def machines(folder: Path) -> Options:
    path = folder / "ai4i2020/predictive_maintenance.csv"
    return {"data": path, "label": "Target", "ignore": "Failure Type", "devices": 3}


def digits(folder: Path) -> Options:
    return {"data": folder / "mnist", "rounds": 6} | FLEET


def ai4i(folder: Path, seed: int) -> Iterator[Row]:
    return against_pooled("3 devices", machines(folder), seed)


def heart(folder: Path, seed: int) -> Iterator[Row]:
    files = sorted((folder / "heart-disease").glob("processed.*.data"))
    return against_pooled("4 hospitals", {"data": files, "label": "column14", "negative": "0"}, seed)


def fleets(folder: Path, seed: int) -> Iterator[Row]:
    variants: dict[str, Options] = {f"AI4I, {count} devices": {"devices": count} for count in (15, 100, 1000)}
    variants["AI4I, 15 devices, dirichlet:0.5"] = {"devices": 15, "partition": "dirichlet:0.5"}
    return compare(machines(folder), seed, variants)


def tables(_: Path, seed: int) -> Iterator[Row]:
    from sklearn import datasets, ensemble, linear_model

    rng = np.random.default_rng(seed)

    def noisy(rows: int, offset: float = 0) -> tuple[Any, Any]:
        x = rng.normal(size=(rows, 20))
        return x, (x @ rng.normal(size=20) / 2 + rng.logistic(size=rows) > offset).astype(int)

    def clusters(rows: int) -> tuple[Any, Any]:
        x, y = datasets.make_classification(rows, n_informative=8, flip_y=0.2, random_state=seed)
        return x, y

    def friedman(rows: int) -> tuple[Any, Any]:
        x, y = datasets.make_friedman1(rows, noise=1, random_state=seed)
        return x, y

    cases: list[tuple[str, int, Callable[[int], tuple[Any, Any]]]] = [
        ("two moons", 200, lambda rows: datasets.make_moons(rows, noise=0.2, random_state=seed)),
        ("noisy linear", 200, noisy),
        ("noisy linear", 8000, noisy),
        ("rare class", 8000, lambda rows: noisy(rows, 5.5)),
        ("flipped labels", 2000, clusters),
        ("flipped labels", 1_000_000, clusters),
        ("regression", 200, friedman),
        ("regression", 8000, friedman),
    ]
    for name, rows, make in cases:
        x, y = make(rows + 5000)
        frame = pl.from_numpy(x).with_columns(y=y)
        metric = {"regression": "r2", "rare class": "f1"}.get(name, "accuracy")
        ours = scores(tierfed.train(frame[:rows], test=frame[rows:], label="y", seed=seed))
        row = {metric: ours[metric]}
        if metric == "r2":
            peers = linear_model.Ridge(), ensemble.HistGradientBoostingRegressor(random_state=seed)
        else:
            peers = (
                linear_model.LogisticRegression(),
                ensemble.HistGradientBoostingClassifier(random_state=seed),
            )
        for label, peer in zip(("pooled_linear", "pooled_trees"), peers, strict=True):
            row[label] = _peer_score(metric, y[rows:], peer.fit(x[:rows], y[:rows]).predict(x[rows:]))
        yield f"{name}, {rows:,} rows", row | {"train_seconds": ours["train_seconds"]}


def _peer_score(metric: str, truth: Any, guess: Any) -> float:
    from sklearn import metrics

    return float(getattr(metrics, f"{metric}_score")(truth, guess))


def mnist(folder: Path, seed: int) -> Iterator[Row]:
    """Also the cost of int8, which needs the same run to compare with."""
    for compress in ("none", "int8"):
        result = tierfed.train(**digits(folder), compress=compress, seed=seed)
        cost = result.summary["cost"]
        yield f"compress {compress}", scores(result) | {"MB": (cost["bytes_up"] + cost["bytes_down"]) / 1e6}


@contextmanager
def chests(folder: Path, seed: int, sources: tuple[str, ...] = ("guangzhou",)) -> Iterator[Options]:
    """A fifth of the patients are held out, so that nobody is on both sides."""
    manifest = pl.read_csv(folder / "chest-xray/manifest.csv").filter(pl.col("source").is_in(sources))
    patients = np.random.default_rng(seed).permutation(sorted(set(manifest["patient"])))
    held = set(patients[: len(patients) // 5])
    with (
        tempfile.TemporaryDirectory() as temp,
        zipfile.ZipFile(folder / "chest-xray/chest-xray-64.zip") as images,
    ):
        for file, patient in manifest.select("file", "patient").iter_rows():
            images.extract(file, Path(temp, "test" if patient in held else "train"))
        yield {"data": Path(temp, "train"), "test": Path(temp, "test")}


def xray(folder: Path, seed: int) -> Iterator[Row]:
    with chests(folder, seed) as data:
        yield from against_pooled("3 devices", data, seed)


def flows(folder: Path) -> Options:
    table = pl.read_csv(folder / "iotid20/IoT_2020_b_0.01_fs.csv.gz", infer_schema_length=None)
    table = table.drop("Flow_ID", "Src_IP", "Src_Port", "Dst_IP", "Dst_Port", "Timestamp")
    return {"data": table.unique(maintain_order=True), "label": "Label", "model": "cnn1d"} | FLEET


def iotid20(folder: Path, seed: int) -> Iterator[Row]:
    return against_pooled("no identifiers or repeats", flows(folder), seed)


def connections(folder: Path) -> Options:
    files = {
        "data": folder / "nsl-kdd/KDDTrain+_20Percent.txt.gz",
        "test": folder / "nsl-kdd/KDDTest+.txt.gz",
    }
    return files | {"label": "column42", "ignore": "column43", "model": "cnn1d"} | FLEET


def nsl_kdd(folder: Path, seed: int) -> Iterator[Row]:
    yield from against_pooled("attack or normal", connections(folder) | {"negative": "normal"}, seed)
    yield from against_pooled("all labels", connections(folder), seed)


def private(folder: Path, seed: int) -> Iterator[Row]:
    variants: dict[str, Options] = {f"AI4I, epsilon {e}": {"epsilon": e} for e in (1, 3, 8)}
    variants["AI4I, epsilon 8 for each of 1,000 devices"] = {
        "epsilon": 8,
        "privacy_unit": "device",
        "devices": 1000,
    }
    return compare(machines(folder), seed, variants)


def methods(folder: Path, seed: int) -> Iterator[Row]:
    names = ("fedprox", "fedadam", "fedyogi", "scaffold", "fedbuff")
    return compare(machines(folder), seed, {f"AI4I, {name}": {"method": name} for name in names})


def _handwriting() -> Options:
    """scikit-learn's small digits, as a table. Its ten even classes show harm that a rare class would hide."""
    from sklearn import datasets

    x, y = datasets.load_digits(return_X_y=True)
    return {"data": pl.from_numpy(x).with_columns(y=y), "label": "y", "task": "classify", "devices": 20}


def stragglers(folder: Path, seed: int) -> Iterator[Row]:
    """The simulated time at which each method first reaches the accuracy that fedavg ends with."""
    for name, base in (("AI4I", machines(folder) | {"devices": 20}), ("digits", _handwriting())):
        runs = [tierfed.train(**base, method=m, slow_share=0.1, seed=seed) for m in ("fedavg", "fedbuff")]
        curves = [
            [(h["simulated_seconds"], h["metrics"]["accuracy"]) for h in r.history if "metrics" in h]
            for r in runs
        ]
        for method, run, curve in zip(("fedavg", "fedbuff"), runs, curves, strict=True):
            reached = min((at for at, accuracy in curve if accuracy >= curves[0][-1][1]), default=np.inf)
            yield f"{name}, {method}", scores(run) | {"reached_at": reached, "ended_at": curve[-1][0]}


def liars(_: Path, seed: int) -> Iterator[Row]:
    lying = {"liar_share": 0.2}
    variants: dict[str, Options] = {"clean": {}, "liars, no rule": lying}
    variants |= {f"liars, {rule}": lying | {"robust": rule} for rule in RULES}
    masked = {"aggregation": "masked", "group_size": 3, "robust": "norm", "robust_over": "groups"}
    variants["liars, norm over masked groups of 3"] = lying | masked
    return compare(_handwriting(), seed, {f"digits, {name}": v for name, v in variants.items()})


TABLES = (ai4i, heart, fleets, tables, iotid20, nsl_kdd, private, methods, stragglers, liars)
IMAGES = (mnist, xray)


def report(experiment: Experiment, folder: Path, seeds: int) -> None:
    start, rows = time.perf_counter(), dict[str, list[dict[str, float]]]()
    for seed in range(seeds):
        for name, row in experiment(folder, seed):
            rows.setdefault(name, []).append(row)
    print(f"{experiment.__name__}: means of {seeds} seeds, in {time.perf_counter() - start:.0f} s")
    for name, runs in rows.items():
        cells = (f"{key} {statistics.fmean(run[key] for run in runs):.4g}" for key in runs[0])
        print(f"  {name:<44}" + "".join(f"{cell:<22}" for cell in cells).rstrip(), flush=True)


def main() -> None:
    known: dict[str, Experiment] = {experiment.__name__: experiment for experiment in TABLES + IMAGES}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="the folder of public data sets")
    parser.add_argument("experiments", nargs="*", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--seeds", type=int, help="5 for tables and 1 for images by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.experiments) - set(known):
        parser.error(f"no experiment {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    for name in arguments.experiments or known:
        report(known[name], arguments.folder, arguments.seeds or (1 if known[name] in IMAGES else 5))


if __name__ == "__main__":
    main()
