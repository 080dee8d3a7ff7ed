"""Gives every use of dropout a mask from outside, so that a plan draws no random numbers of its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tierfed.learn.dropout import GivenDropout, Site
from tierfed.learn.recording import Mode

_DRAWS = (torch.ops.aten.bernoulli.p, torch.ops.aten.bernoulli_.float)
_FIRST_INNER = 2**20  # Keeps these sites from renumbering those that every executor shares.


class _InnerDropout(Mode):
    """Dropout within attention and recurrent layers, which other executors leave to PyTorch's generator."""

    def __init__(self, mask_for: Callable[[Site], Tensor]) -> None:
        super().__init__()
        self._mask_for, self._count = mask_for, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _DRAWS:
            return func(*args, **kwargs or {})
        like, chance = args[0], args[1] if len(args) > 1 else 0.5
        self._count += 1
        site = Site(_FIRST_INNER + self._count, tuple(like.shape), 1 - chance)
        kept = (self._mask_for(site) > 0).to(like.dtype) if chance else torch.zeros_like(like)
        return like.copy_(kept) if func._schema.is_mutable else kept


@contextmanager
def given_masks(mask_for: Callable[[Site], Tensor]) -> Iterator[None]:
    with GivenDropout(mask_for), _InnerDropout(mask_for):
        yield
