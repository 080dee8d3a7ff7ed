"""Catches calls of common layers, so that their weights' gradients can be worked out for each row.

It watches functions and not modules, so it also sees a layer that is used twice, a tied weight, and
`functional.linear` called by hand. A caught call uses its weights detached; any other use of a parameter
leaves it in the autograd graph, where the caller can see that it was missed.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tierfed.learn.row_gradients import Dense, Lookup, Outer, RowGradients, convolved

# From a layer's inputs and its outputs' gradients, each with a leading axis of rows.
Derivative = Callable[[Tensor, Tensor], RowGradients]


@dataclass
class Call:
    """One use of a layer. `weight` and `bias` are places among the watched parameters."""

    weight: int | None
    bias: int | None
    derivative: Derivative
    bias_shape: tuple[int, ...]
    trailing: int  # Axes of the output after the bias's.

    def gradients(self, inputs: Tensor, gradients: Tensor) -> Iterator[tuple[int, RowGradients]]:
        gradients = precise(gradients)
        if self.weight is not None:
            inputs = inputs.to(gradients.dtype) if inputs.is_floating_point() else inputs
            yield self.weight, self.derivative(inputs, gradients)
        if self.bias is not None:
            yield self.bias, _summed(gradients, self.bias_shape, self.trailing)


class Taps(TorchFunctionMode, ABC):
    """Records each call's inputs, and a probe: a tensor whose gradient is that of the call's output.

    `watched` maps the `id` of each parameter to its place.
    """

    def __init__(self, watched: Mapping[int, int]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.inputs: list[Tensor] = []
        self.probes: list[Tensor] = []
        self._watched = watched

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        layer = _LAYERS.get(func)
        if (
            layer
            and torch.is_grad_enabled()
            and any(id(value) in self._watched for value in (*args, *kwargs.values()))
        ):
            output = layer(self, *args, **kwargs)
            if output is not None:
                return output
        return func(*args, **kwargs)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            return None

        def derivative(inputs: Tensor, gradients: Tensor) -> Outer:
            return Outer(_places(inputs), _places(gradients), weight.shape)

        return self._tap(input, self._multiply(input, self._fixed(weight)), weight, bias, derivative)

    def _convolution(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        if groups != 1:
            return None
        kernel = weight.shape[2:]
        axes = len(kernel)

        def each(setting: int | Sequence[int]) -> list[int]:
            return ([setting] * axes if isinstance(setting, int) else list(setting) * axes)[:axes]

        def derivative(inputs: Tensor, gradients: Tensor) -> RowGradients:
            if padding == "same":
                margins = [(size - 1) * gap for size, gap in zip(kernel, each(dilation), strict=True)]
            else:
                margins = [2 * side for side in each(0 if padding == "valid" else padding)]
            sides = [side for margin in margins[::-1] for side in (margin // 2, margin - margin // 2)]
            images = inputs.reshape(len(inputs), -1, *inputs.shape[-axes - 1 :])
            windows = tuple(zip(kernel, each(stride), each(dilation), strict=True))
            return convolved(images, _places(gradients.movedim(-axes - 1, -1)), sides, windows)

        output = self._convolve(input, self._fixed(weight), stride, padding, dilation)
        return self._tap(input, output, weight, bias, derivative, trailing=axes)

    def _group_norm(
        self, input: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor | None:
        return self._affine(functional.group_norm(input, num_groups, eps=eps), weight, bias, input.ndim - 2)

    def _layer_norm(
        self,
        input: Tensor,
        normalized_shape: list[int],
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
    ) -> Tensor | None:
        return self._affine(functional.layer_norm(input, normalized_shape, eps=eps), weight, bias, 0)

    def _affine(
        self, input: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int
    ) -> Tensor | None:
        if weight is None:
            return None

        def derivative(inputs: Tensor, gradients: Tensor) -> Dense:
            return _summed(inputs * gradients, weight.shape, trailing)

        output = (input * _aligned(self._fixed(weight), trailing)).to(input.dtype)
        return self._tap(input, output, weight, bias, derivative, trailing)

    def _embedding(
        self, input: Tensor, weight: Tensor, padding_idx: int | None, **options: Any
    ) -> Tensor | None:
        if options["max_norm"] is not None or options["scale_grad_by_freq"]:
            return None

        def derivative(inputs: Tensor, gradients: Tensor) -> Lookup:
            entries, gradients = inputs.reshape(len(inputs), -1).long(), _places(gradients)
            if padding_idx is not None:
                gradients = gradients.masked_fill((entries == padding_idx % len(weight))[..., None], 0)
            return Lookup(entries, gradients, weight.shape)

        return self._tap(input, functional.embedding(input, self._fixed(weight)), weight, None, derivative)

    def _multiply(self, input: Tensor, weight: Tensor) -> Tensor:
        return functional.linear(input, weight)

    def _convolve(self, input: Tensor, weight: Tensor, *settings: Any) -> Tensor:
        return (torch.conv1d, torch.conv2d, torch.conv3d)[weight.ndim - 3](input, weight, None, *settings)

    @abstractmethod
    def _probed(self, output: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """`output` plus `bias`, and its probe."""

    def _fixed(self, tensor: Tensor) -> Tensor:
        return tensor.detach() if id(tensor) in self._watched else tensor

    def _tap(
        self,
        input: Tensor,
        output: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        derivative: Derivative,
        trailing: int = 0,
    ) -> Tensor:
        output, probe = self._probed(output, None if bias is None else _aligned(self._fixed(bias), trailing))
        places = self._watched.get(id(weight)), self._watched.get(id(bias))
        self.calls.append(Call(*places, derivative, () if bias is None else bias.shape, trailing))
        self.inputs.append(input)
        self.probes.append(probe)
        return output


class RowTaps(Taps):
    """For use inside `vmap`. `zero` has one value a row, and requires a gradient.

    The probe is a broadcast of `zero` that is added with the bias, so it keeps its meaning whatever the model
    later does to the output in place.
    """

    def __init__(self, watched: Mapping[int, int], zero: Tensor) -> None:
        super().__init__(watched)
        self._zero = zero

    def _probed(self, output: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        probe = (self._zero if bias is None else self._zero + bias).to(output.dtype).expand(output.shape)
        return output + probe, probe


_LAYERS: dict[object, Callable[..., Tensor | None]] = {
    functional.linear: Taps._linear,
    functional.conv1d: Taps._convolution,
    functional.conv2d: Taps._convolution,
    functional.conv3d: Taps._convolution,
    functional.group_norm: Taps._group_norm,
    functional.layer_norm: Taps._layer_norm,
    functional.embedding: Taps._embedding,
}


def precise(tensor: Tensor) -> Tensor:
    """At least float32: in half precision, rounding alone would move a sum by more than the clip."""
    return tensor if tensor.dtype.itemsize >= 4 else tensor.float()


def _aligned(tensor: Tensor, trailing: int) -> Tensor:
    return tensor.reshape(*tensor.shape, *[1] * trailing) if trailing else tensor


def _places(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[0], -1, tensor.shape[-1])


def _summed(values: Tensor, shape: tuple[int, ...], trailing: int) -> Dense:
    """For each row, the gradient of a vector that was broadcast to make `values`."""
    end = values.ndim - trailing
    axes = [
        axis for axis in (*range(1, end - len(shape)), *range(end, values.ndim)) if values.shape[axis] > 1
    ]
    return Dense((values.sum(axes) if axes else values).reshape(-1, *shape))
