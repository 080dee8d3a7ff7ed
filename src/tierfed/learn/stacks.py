"""Models that are only a stack of PyTorch's own layers, none of which lets one row affect another.

Such a model can take a whole batch without `vmap`, and no code of the user's sees what passes between its
layers, so their memory format and kernels are ours to choose.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tierfed.learn import cpu_kernels
from tierfed.learn.taps import Taps

_ROW_WISE = {
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding, nn.GroupNorm, nn.LayerNorm),
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Softplus),
    *(nn.MaxPool1d, nn.MaxPool2d, nn.AvgPool1d, nn.AvgPool2d, nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d),
    *(nn.Identity, nn.Dropout, nn.Flatten, nn.Unflatten),
}


def layers_of(module: nn.Module) -> list[nn.Module] | None:
    """The layers in order, or None if the module is anything more than such a stack."""
    own, shared = vars(module), nn.modules.module
    if (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or shared._global_forward_hooks
        or shared._global_forward_pre_hooks
        or "forward" in own
    ):
        return None
    if type(module) is nn.Sequential:
        layers = []
        for child in module:
            if (inner := layers_of(child)) is None:
                return None
            layers += inner
        return layers
    axis = own.get("start_dim", own.get("dim", 1))
    return [module] if type(module) in _ROW_WISE and axis >= 1 and not own.get("inplace") else None


class StackTaps(Taps):
    """Runs a stack on a whole batch. No layer works in place, so outputs are their own probes."""

    def run(self, layers: list[nn.Module], x: Tensor) -> Tensor:
        for layer in layers:
            if type(layer) is nn.Tanh:
                x = cpu_kernels.tanh(x)
            elif layer._parameters:
                with self:
                    x = layer.forward(x)
            else:
                x = layer.forward(x)
        return x

    def _multiply(self, input: Tensor, weight: Tensor) -> Tensor:
        return cpu_kernels.linear(input, weight)

    def _convolve(self, input: Tensor, weight: Tensor, *settings: Any) -> Tensor:
        # The output takes the weight's format, and pooling is several times quicker with channels last.
        weight = weight.to(memory_format=torch.channels_last) if weight.ndim == 4 else weight
        return super()._convolve(input, weight, *settings)

    def _probed(self, output: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        output = (output if bias is None else output.add_(bias)).requires_grad_()
        return output, output
