"""What an executor is given, and how it uses the machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from tierfed.core.arrays import Floats
from tierfed.core.errors import InputError
from tierfed.core.work import Recipe
from tierfed.data.fleet import Shards
from tierfed.learn.network import Network
from tierfed.learn.step import Objective


@dataclass(frozen=True)
class Setting:
    network: Network
    objective: Objective
    shards: Shards
    recipe: Recipe
    shifts: Floats | None = None  # A row for each device, added to its logits while it trains.

    @property
    def width(self) -> int:
        """Rows in a full batch. Capping the batch size at the largest device changes no batch."""
        return int(min(self.recipe.batch_size, max(self.shards.sizes.max(), 1)))


def torch_device(accelerator: str) -> torch.device:
    if accelerator == "cpu" or (accelerator == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError("PyTorch finds no CUDA device here. Leave out accelerator to train on the CPU.")
    return torch.device("cuda")


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed PyTorch's shared generator, and put the user's state back afterwards."""
    cuda = device is not None and device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if cuda else []):
        torch.default_generator.manual_seed(seed)
        if cuda:
            torch.cuda.manual_seed(seed)
        yield


def keep_freed_memory() -> None:
    """Stop the C allocator from returning each step's activations to the system and faulting them in again.

    glibc keeps blocks up to the size of the largest it has seen freed. Elsewhere this does nothing.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)
