"""Split learning in one process: that it equals the whole model, and how accurate its defaults are.

python benchmarks/splitting.py gradients         # every cut of ResNet-18, and every form
python benchmarks/splitting.py ai4i DATA_FOLDER  # five seeds; add --forms for the other methods
"""

import argparse
import logging
import statistics
import sys
from pathlib import Path
from typing import Any

import polars as pl
import torch
from torch import nn

import tierfed

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from resnet18 import ResNet18

STEP = {"lr": 0.1, "weight_decay": 0.01}


def gap(model: nn.Module, x: torch.Tensor, y: torch.Tensor, data: Any, forms: list[dict[str, Any]]) -> float:
    """The largest difference of one step's gradient from stock PyTorch's, over the largest gradient."""
    nn.functional.cross_entropy(model(x), y).backward()
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    expected = torch.cat([p.grad.ravel() for p in model.parameters()]) + STEP["weight_decay"] * start
    model.zero_grad()
    worst = 0.0
    for form in forms:
        result = tierfed.train(data, model=model, rounds=1, local_epochs=1, batch_size=len(y), **STEP, **form)
        found = (start - nn.utils.parameters_to_vector(result.model.parameters()).detach()) / STEP["lr"]
        worst = max(worst, float((found - expected).abs().max() / expected.abs().max()))
    return worst


def gradients(width: int) -> None:
    torch.manual_seed(0)
    x, y = torch.randn(8, 3, 32, 32, dtype=torch.float64), torch.arange(8)
    model = ResNet18((3, 32, 32), 8, width).double()
    for method in ("split", "splitfed", "u-split"):
        cuts = [cut["name"] for cut in tierfed.inspect([(x, y)], model=model, method=method)["cuts"]]
        found = gap(model, x, y, [(x, y)], [{"method": method, "cut": cut} for cut in cuts])
        print(
            f"{method}: {len(cuts)} cuts of ResNet-18, width {width}, differ by at most {found:.1e}",
            flush=True,
        )

    x = torch.randn(8, 9, dtype=torch.float64)
    model = nn.Sequential(
        nn.Linear(9, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 8)
    ).double()
    forms = [{"method": "vertical", "back_cut": back_cut} for back_cut in (None, "2", "3")]
    print(
        f"vertical: differs by at most {gap(model, x, y, [(part, y) for part in x.split(3, 1)], forms):.1e}"
    )


def ai4i(folder: Path, *, forms: bool) -> None:
    path = folder / "ai4i2020/predictive_maintenance.csv"
    devices = {"data": path, "ignore": "Failure Type", "devices": 3}
    jobs: dict[str, dict[str, Any]] = {"split": devices | {"method": "split"}}
    if forms:
        table = pl.read_csv(path)
        parties = [table.select("UDI", *table.columns[a:b]) for a, b in ((2, 5), (5, 8), (8, 9))]
        jobs["split, 8 in flight, int8"] = jobs["split"] | {"in_flight": 8, "compress": "int8"}
        jobs["splitfed"] = devices | {"method": "splitfed"}
        jobs["vertical"] = {"data": parties, "method": "vertical", "id_column": "UDI"}
    for name, job in jobs.items():
        runs = [tierfed.train(**job, label="Target", seed=seed).summary["metrics"] for seed in range(5)]
        accuracy, f1, pr_auc = ([run[metric] for run in runs] for metric in ("accuracy", "f1", "pr_auc"))
        print(
            f"{name}: accuracy {statistics.fmean(accuracy):.2%} (least {min(accuracy):.2%}), "
            f"F1 {statistics.fmean(f1):.3f} (least {min(f1):.3f}), PR-AUC {statistics.fmean(pr_auc):.3f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("gradients").add_argument(
        "--width", type=int, default=64, help="channels in the first layer"
    )
    accuracy = commands.add_parser("ai4i")
    accuracy.add_argument("folder", type=Path, help="the folder of public data sets")
    accuracy.add_argument("--forms", action="store_true", help="also the other methods and options")
    arguments = parser.parse_args()
    logging.getLogger("tierfed").setLevel(logging.ERROR)
    if arguments.command == "gradients":
        gradients(arguments.width)
    else:
        ai4i(arguments.folder, forms=arguments.forms)


if __name__ == "__main__":
    main()
