"""Dropout whose masks follow from (seed, device, turn, step), so that all executors draw the same ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tierfed.core.dropout import dropout_masks
from tierfed.core.seeds import Keys

# How many trailing dimensions share one decision.
_SHARED = {functional.dropout: 0, functional.dropout1d: 1, functional.dropout2d: 2, functional.dropout3d: 3}


@dataclass(frozen=True)
class Site:
    """One use of dropout in a forward pass."""

    number: int
    shape: tuple[int, ...]
    rate: float

    def masks(self, step_keys: Keys) -> Tensor:
        return torch.from_numpy(dropout_masks(step_keys, self.number, self.shape, self.rate))


class GivenDropout(TorchFunctionMode):
    """While active in a thread, dropout there multiplies by `mask_for(site)`."""

    def __init__(self, mask_for: Callable[[Site], Tensor]) -> None:
        super().__init__()
        self._mask_for = mask_for
        self.sites: list[Site] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        shared = _SHARED.get(func)
        if shared is None or not kwargs["training"] or not 0 < kwargs["p"] < 1:
            return func(*args, **kwargs)
        (x,) = args
        if shared and x.dim() != shared + 2:
            return func(*args, **kwargs)
        site = Site(len(self.sites), (*x.shape[: x.dim() - shared], *[1] * shared), kwargs["p"])
        self.sites.append(site)
        return x * self._mask_for(site).to(x.device, x.dtype)


def seeded_dropout(step_key: Keys) -> GivenDropout:
    return GivenDropout(lambda site: site.masks(step_key)[0])
