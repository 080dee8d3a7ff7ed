"""Quicker routes for two operations that PyTorch sends to MKL, which is slow on AMD processors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_WIDE = torch.backends.cpu.get_cpu_capability() == "AVX512"
_ONEDNN = getattr(torch.ops.mkldnn, "_linear_pointwise", None) if _WIDE else None
# Below these sizes the detour costs more than it saves.
_FEWEST_PRODUCTS, _FEWEST_VALUES = 1 << 22, 1 << 14


def product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, for tensors that need no gradient."""
    if _ONEDNN and _is_large(rows, weight):
        result: Tensor = _ONEDNN(rows, weight, None, "none", [], "")
        return result
    return functional.linear(rows, weight)


def linear(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, with gradients."""
    if _ONEDNN and _is_large(rows, weight) and not weight.requires_grad:
        return _apply(_Linear, rows, weight)
    return functional.linear(rows, weight)


def tanh(values: Tensor) -> Tensor:
    return _apply(_Tanh, values) if values.numel() >= _FEWEST_VALUES and _suits(values) else values.tanh()


def _apply(function: type[torch.autograd.Function], *inputs: Tensor) -> Tensor:
    result: Tensor = function.apply(*inputs)
    return result


def _suits(tensor: Tensor) -> bool:
    return _WIDE and tensor.is_cpu and tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def _is_large(rows: Tensor, weight: Tensor) -> bool:
    return rows.numel() * weight.shape[0] >= _FEWEST_PRODUCTS and _suits(rows) and _suits(weight)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(weight)
        return product(rows, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return product(gradient, context.saved_tensors[0].T), None


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        result = torch.from_numpy(np.tanh(values.detach().numpy()))
        context.save_for_backward(result)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return torch.ops.aten.tanh_backward(gradient, context.saved_tensors[0])
