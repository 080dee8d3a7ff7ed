"""Whole DP-SGD steps a second, against Opacus in the same run: python benchmarks/dp_sgd.py

A step draws a Poisson sample, sums clipped gradients, adds noise and updates the weights. tierfed's sample
and noise are cryptographically secure. Opacus gets every advantage: its ordinary generator, tensors in
memory in place of its data loader, and the best of its modes and of the two memory formats.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable

import torch
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import Tensor, nn

from tierfed.learn.clipping import ClippedGradient
from tierfed.privacy.noise import noised, poisson_sample

ROWS, BATCH, CLIP, NOISE, LEARNING_RATE = 4096, 256, 1.0, 1.0, 0.05
Step = Callable[[], None]


def image_mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


def tanh_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )


def table_mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


MODELS = {"mlp": (image_mlp, (1, 28, 28)), "cnn": (tanh_cnn, (1, 28, 28)), "table": (table_mlp, (20,))}


class OwnClass(nn.Module):
    """The same layers behind a user's `forward`, which tierfed must run under `vmap`."""

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


def tierfed_step(model: nn.Module, x: Tensor, y: Tensor) -> Step:
    parameters = list(model.parameters())
    sizes = [parameter.numel() for parameter in parameters]
    clipped = ClippedGradient(model, parameters, nn.CrossEntropyLoss(reduction="none"), (x, y))

    def step() -> None:
        rows = torch.from_numpy(poisson_sample(ROWS, BATCH / ROWS))
        totals = clipped(x.index_select(0, rows), y[rows], CLIP)
        released = noised(torch.cat([total.view(-1) for total in totals]).numpy(), NOISE * CLIP)
        with torch.no_grad():
            for parameter, total in zip(parameters, torch.from_numpy(released).split(sizes), strict=True):
                parameter.sub_(total.view_as(parameter), alpha=LEARNING_RATE / BATCH)

    return step


def opacus_step(model: nn.Module, x: Tensor, y: Tensor, *, ghost: bool) -> Step:
    sgd, loss = torch.optim.SGD(model.parameters(), LEARNING_RATE), nn.CrossEntropyLoss()
    settings = {"noise_multiplier": NOISE, "max_grad_norm": CLIP, "expected_batch_size": BATCH}
    if ghost:
        wrapped = GradSampleModuleFastGradientClipping(model, max_grad_norm=CLIP, use_ghost_clipping=True)
        optimizer = DPOptimizerFastGradientClipping(sgd, **settings)
        loss = DPLossFastGradientClipping(wrapped, optimizer, loss)
    else:
        wrapped, optimizer = GradSampleModule(model), DPOptimizer(sgd, **settings)

    def step() -> None:
        rows = (torch.rand(ROWS) < BATCH / ROWS).nonzero()[:, 0]
        optimizer.zero_grad()
        loss(wrapped(x.index_select(0, rows)), y[rows]).backward()
        optimizer.step()

    return step


def rate(step: Step, seconds: float) -> float:
    start, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        step()
        steps += 1
    return steps / elapsed


def compare(name: str, seconds: float, turns: int) -> None:
    make, shape = MODELS[name]
    x, y = torch.randn(ROWS, *shape), torch.randint(10, (ROWS,))
    steps = {
        "tierfed": tierfed_step(make(), x, y),
        "tierfed, own class": tierfed_step(OwnClass(make()), x, y),
    }
    for mode in ("hooks", "ghost"):
        steps[f"Opacus {mode}"] = opacus_step(make(), x, y, ghost=mode == "ghost")
        if name == "cnn":
            model = make().to(memory_format=torch.channels_last)
            steps[f"Opacus {mode}, channels last"] = opacus_step(model, x, y, ghost=mode == "ghost")
    # Taking turns spreads the machine's other work over all contenders. The first turn warms up.
    rates = [{label: rate(step, seconds) for label, step in steps.items()} for _ in range(turns + 1)][1:]
    medians = {label: statistics.median(turn[label] for turn in rates) for label in steps}
    best = max(value for label, value in medians.items() if label.startswith("Opacus"))
    for label, value in medians.items():
        print(f"{name:6} {label:28} {value:8.1f} steps/s {value / best:6.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.5, help="the length of one turn")
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    warnings.filterwarnings("ignore", "Full backward hook|grad and param do not obey")
    for model_name in arguments.models:
        compare(model_name, arguments.seconds, arguments.turns)
