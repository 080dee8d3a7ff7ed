"""The fleets that the speed benchmarks train. Each is FedAvg for one local epoch, with no evaluation."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn


def small_mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 2))


def two_convolutions() -> nn.Module:
    blocks = [(nn.Conv2d(a, b, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((1, 16), (16, 32))]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


@dataclass(frozen=True)
class Workload:
    architecture: Callable[[], nn.Module]
    row: tuple[int, ...]
    classes: int
    sizes: list[int]
    cohort: int
    batch_size: int
    rounds: int
    optimizer: str = "sgd"
    lr: float = 0.05

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.architecture()

    def devices(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        rng = torch.Generator().manual_seed(0)
        x = torch.randn(sum(self.sizes), *self.row, generator=rng)
        y = (x.flatten(1) @ torch.randn(x[0].numel(), self.classes, generator=rng)).argmax(1)
        return list(zip(x.split(self.sizes), y.split(self.sizes), strict=True))


# From 1 row to 1,783, with a median of 31.
_UNEQUAL = np.ceil(np.random.default_rng(0).lognormal(3.5, 1.3, 1000)).astype(int).tolist()

WORKLOADS = {
    "fleet": Workload(small_mlp, (8,), 2, [64] * 1000, cohort=100, batch_size=16, rounds=40),
    "unequal": Workload(small_mlp, (8,), 2, _UNEQUAL, 100, 16, rounds=30, optimizer="adam", lr=0.005),
    "images": Workload(two_convolutions, (1, 28, 28), 10, [600] * 100, cohort=10, batch_size=32, rounds=6),
    "silos": Workload(small_mlp, (8,), 2, [2667] * 3, cohort=3, batch_size=32, rounds=40),
    "many-images": Workload(
        two_convolutions, (1, 28, 28), 10, [600] * 100, cohort=100, batch_size=32, rounds=4
    ),
}
