"""Rounds off ReLU and max pooling. Their gradients jump, which gives a search for inputs no slope to follow."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class Smoothed:
    """Changes `module` in place. `width`, in standard deviations of a layer's input, may shrink as it is used."""

    def __init__(self, module: nn.Module, width: float) -> None:
        self.width, self.kinked = width, False
        for layer in module.modules():
            if type(layer) is nn.ReLU:
                layer.forward = self._relu  # type: ignore[method-assign,assignment]
                self.kinked = True
            elif type(layer) is nn.MaxPool2d and _tiles(layer):
                layer.register_forward_hook(self._pool)
                self.kinked = True

    def _scale(self, x: Tensor) -> Tensor:
        return self.width * x.detach().square().mean().sqrt() + 1e-12

    def _relu(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(x / self._scale(x))

    def _pool(self, layer: Any, inputs: Any, largest: Tensor) -> Tensor:
        x, side, largest = inputs[0], layer.kernel_size, largest.detach()
        height, width = (
            min(have, side * out) for have, out in zip(x.shape[-2:], largest.shape[-2:], strict=True)
        )
        spread = largest.repeat_interleave(side, -1).repeat_interleave(side, -2)[..., :height, :width]
        scale = self._scale(x)
        shares = ((x[..., :height, :width] - spread) / scale).clamp(min=-30).exp()
        return largest + scale * functional.avg_pool2d(shares, side, ceil_mode=True).log()


def _tiles(pool: nn.MaxPool2d) -> bool:
    square = isinstance(pool.kernel_size, int) and pool.kernel_size == pool.stride
    return square and (pool.padding, pool.dilation, pool.return_indices) == (0, 1, False)
