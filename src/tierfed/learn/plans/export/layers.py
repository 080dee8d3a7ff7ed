"""Layers restated in simpler operations, so that autograd finds gradients that a plan can hold."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tierfed.learn.plans.export.tape import unrecorded

_LONG = 256  # Places on an axis, past which pooling by a matrix costs more than by a convolution.


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.dim() - 2))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * _by_channel(weight, x)
    return x if bias is None else x + _by_channel(bias, x)


def _group_norm(x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    grouped = x.reshape(len(x), groups, -1)
    return _affine(functional.layer_norm(grouped, grouped.shape[2:], eps=eps).reshape(x.shape), weight, bias)


def _batch_norm(x: Tensor, running_mean: Any, running_var: Any, **settings: Any) -> Tensor:
    flat, mean, variance = x.reshape(*x.shape[:2], -1), running_mean, running_var
    if settings["training"]:
        mean = flat.mean((0, 2))
    centred = flat - mean[:, None]
    if settings["training"]:
        variance, count = (centred * centred).mean((0, 2)), flat[:, 0].numel()
        if count == 1:
            raise ValueError("one value has no variance")
        if running_mean is not None:
            with torch.no_grad():
                running_mean += settings["momentum"] * (mean - running_mean)
                running_var += settings["momentum"] * (variance * count / (count - 1) - running_var)
    scale = (variance + settings["eps"]).rsqrt()
    scale = scale if settings["weight"] is None else scale * settings["weight"]
    return _affine(centred, scale, settings["bias"]).reshape(x.shape)


def _instance_norm(x: Tensor, **settings: Any) -> Tensor:
    if settings["running_mean"] is not None:
        return functional.instance_norm(x, **settings)
    return _group_norm(x, x.shape[1], settings["weight"], settings["bias"], settings["eps"])


def _separable(layer: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A layer that is linear and treats each spatial axis alone, as one matrix for each axis."""
    sides, matrices = x.shape[2:], []
    with unrecorded():
        corner = layer(torch.ones(1, 1, *sides, dtype=x.dtype), *args, **kwargs).flatten()[0]
        for axis, side in enumerate(sides):
            shape = [side if i == axis else 1 for i in range(len(sides))]
            pulses = torch.eye(side, dtype=x.dtype).reshape(side, 1, *shape).expand(side, 1, *sides)
            answers = layer(pulses, *args, **kwargs).movedim(axis + 2, 1)
            # Each matrix also carries what the other axes do to ones, which must count only once.
            matrices.append(answers.flatten(2)[:, :, 0] / (corner if axis else 1))
    for axis, matrix in reversed(list(enumerate(matrices, 2))):
        x = (x.transpose(axis, -1) @ matrix).transpose(axis, -1)
    return x


def _average_1d(
    x: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, *rest: Any, **kwargs: Any
) -> Tensor:
    def pool(values: Tensor) -> Tensor:
        return functional.avg_pool1d(values, kernel_size, stride or kernel_size, padding, *rest, **kwargs)

    if x.shape[-1] <= _LONG:
        return _separable(pool, x)
    width, step, pad = (
        n if isinstance(n, int) else n[0] for n in (kernel_size, stride or kernel_size, padding)
    )

    def sums(values: Tensor) -> Tensor:
        signals = functional.pad(values.reshape(-1, 1, values.shape[-1]), (pad, pad + width))
        return functional.conv1d(signals, values.new_ones(1, 1, width), stride=step)

    with unrecorded():
        pooled = pool(ones := torch.ones(1, 1, x.shape[-1], dtype=x.dtype))
        shares = pooled / sums(ones)[..., : pooled.shape[-1]]
    return (sums(x)[..., : shares.shape[-1]] * shares).reshape(*x.shape[:-1], -1)


def _adaptive_average(layer: Callable[..., Tensor], x: Tensor, output_size: Any) -> Tensor:
    if output_size == 1 or (not isinstance(output_size, int) and set(output_size) == {1}):
        return x.mean(list(range(2, x.dim())), keepdim=True)
    return _separable(layer, x, output_size)


def _adaptive_max(layer: Callable[..., Tensor], x: Tensor, output_size: Any, **kwargs: Any) -> Tensor:
    sides = x.shape[2:]
    wanted = [output_size] * len(sides) if isinstance(output_size, int) else output_size
    if any(side % (count or side) for side, count in zip(sides, wanted, strict=True)):
        return layer(x, output_size, **kwargs)
    kernel = [side // (count or side) for side, count in zip(sides, wanted, strict=True)]
    pooled: Tensor = getattr(functional, f"max_pool{len(sides)}d")(x, kernel)
    return pooled


def _pad(x: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Tensor:
    if mode == "constant":
        return functional.pad(x, pad, mode, value)
    for axis, before, after in zip(range(-1, -x.dim(), -1), pad[::2], pad[1::2], strict=False):
        with unrecorded():
            places = torch.arange(x.shape[axis], dtype=torch.float64)[None, None]
            places = functional.pad(places, (before, after), mode).flatten().long()
        x = x.index_select(axis, places)
    return x


def _one_hot(labels: Tensor, num_classes: int = -1) -> Tensor:
    return (
        labels[..., None] == torch.arange(num_classes if num_classes > 0 else int(labels.max()) + 1)
    ).long()


def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    others = [axis for axis in range(direction.dim()) if axis != dim]
    return direction * (length * direction.square().sum(others, keepdim=True).rsqrt())


def _embedding(*args: Any, **kwargs: Any) -> Tensor:
    kwargs["sparse"] = False
    return functional.embedding(*args, **kwargs)


def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    products = (a[..., :, None] * b[..., None, :]).flatten(-2)
    return functional.linear(products, weight.flatten(1), bias)


_RESTATED: dict[Any, Callable[..., Tensor]] = {
    functional.group_norm: _group_norm,
    functional.batch_norm: _batch_norm,
    functional.instance_norm: _instance_norm,
    functional.avg_pool1d: _average_1d,
    functional.pad: _pad,
    torch._C._nn.pad: _pad,
    functional.one_hot: _one_hot,
    functional.bilinear: _bilinear,
    functional.embedding: _embedding,
    torch._weight_norm: _weight_norm,
    **{
        f: partial(_separable, f)
        for f in (functional.avg_pool2d, functional.avg_pool3d, functional.interpolate)
    },
    **{
        (f := getattr(functional, f"adaptive_avg_pool{n}d")): partial(_adaptive_average, f) for n in (1, 2, 3)
    },
    **{(f := getattr(functional, f"adaptive_max_pool{n}d")): partial(_adaptive_max, f) for n in (1, 2, 3)},
}


class Restated(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _RESTATED.get(func, func)(*args, **kwargs or {})
