"""Convolutions and max pooling with their gradients, for which ONNX has no operators."""

import math
from typing import Any

import numpy as np

from tierfed.learn.plans.dialect import KINDS
from tierfed.learn.plans.export.graph import Graph, kind_of, lowers
from tierfed.learn.plans.export.tape import Value

_FEW = 9  # Places in a pooling window, up to which each gets operators of its own.


def _each(values: list[int], x: Value) -> list[int]:
    """A setting for each spatial axis, from one that may be given once for all."""
    return values * (len(x.shape) - 2) if len(values) == 1 else values


def _window(x: Value, stride: list[int], padding: list[int], dilation: list[int]) -> dict[str, Any]:
    return {"strides": _each(stride, x), "pads": 2 * _each(padding, x), "dilations": _each(dilation, x)}


def _spare(wide: Value, narrow: Value, kernel: Any, window: dict[str, Any]) -> list[int]:
    """Places at the end of each padded axis of `wide` that no window reaches. Negative if they overhang."""
    settings = zip(wide.shape[2:], narrow.shape[2:], kernel, *window.values(), strict=False)
    return [n + 2 * pad - (m - 1) * stride - gap * (k - 1) - 1 for n, m, k, stride, pad, gap in settings]


@lowers("convolution")
def _convolution(g: Graph, out: Value, x: Value, weight: Value, bias: Value | None, *settings: Any) -> str:
    stride, padding, dilation, transposed, extra, groups = settings
    inputs, window = [x, weight, bias] if bias else [x, weight], _window(x, stride, padding, dilation)
    if transposed:
        return g("ConvTranspose", *inputs, group=groups, output_padding=_each(extra, x), **window)
    return g("Conv", *inputs, group=groups, **window)


@lowers("convolution_backward")
def _gradients(
    g: Graph, outs: list[Any], gradient: Value, x: Value, weight: Value, *settings: Any
) -> list[str]:
    _, stride, padding, dilation, transposed, _, groups, _ = settings
    window = _window(x, stride, padding, dilation)
    if transposed:
        of_input = g("Conv", gradient, weight, group=groups, **window)
        of_weight = _weight_gradient(g, gradient, x, weight, groups, window)
    else:
        of_input = _input_gradient(g, x, gradient, weight, groups, window)
        of_weight = _weight_gradient(g, x, gradient, weight, groups, window)
    by_channel = g.reshape(gradient, [*gradient.shape[:2], math.prod(gradient.shape[2:])])
    return [of_input, of_weight, g("ReduceSum", by_channel, g.literal([0, 2]), keepdims=0)]


def _input_gradient(
    g: Graph, x: Value, gradient: Value, weight: Value, groups: int, window: dict[str, Any]
) -> str:
    spare = _spare(x, gradient, weight.shape[2:], window)
    return g("ConvTranspose", gradient, weight, group=groups, output_padding=spare, **window)


def _rows_last(g: Graph, x: Value) -> str:
    return g("Transpose", g.reshape(x, [x.shape[0], math.prod(x.shape[1:])]), perm=[1, 0])


def _weight_gradient(
    g: Graph, x: Value, gradient: Value, weight: Value, groups: int, window: dict[str, Any]
) -> str:
    """One matrix product of the gradient with every patch of the input.

    With rows last, each place of a patch is one run of memory for the whole batch, so cutting them is cheap.
    """
    (channels, *sides), kernel, rank = x.shape[1:], weight.shape[2:], len(x.shape) - 2
    pads = window["pads"][:rank]
    source = g.reshape(_rows_last(g, x), [channels, *sides, -1])
    if any(pads):
        source = g("Pad", source, g.literal([0, *pads, 0] * 2))
    sides = [side + 2 * pad for side, pad in zip(sides, pads, strict=True)]
    places = g.literal(0)
    steps = zip([*kernel, *gradient.shape[2:]], window["dilations"] + window["strides"], strict=True)
    for axis, (count, step) in enumerate(steps):
        offsets = np.arange(count) * step * math.prod(sides[axis % rank + 1 :])
        places = g("Add", places, g.literal(offsets.reshape([-1] + [1] * (2 * rank - axis - 1))))
    patches = g("Gather", g.reshape(source, [channels, math.prod(sides), -1]), places, axis=1)
    patches = g.reshape(patches, [groups, math.prod(weight.shape[1:]), -1])
    outputs = g.reshape(_rows_last(g, gradient), [groups, weight.shape[0] // groups, -1])
    return g.reshape(g("MatMul", outputs, g("Transpose", patches, perm=[0, 2, 1])), weight.shape)


@lowers("max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(
    g: Graph, outs: list[Value], x: Value, kernel: list[int], stride: list[int], *settings: Any
) -> list[str]:
    """The places are counted through the whole batch, as ONNX does, and serve only the gradient below."""
    kernel, window = _each(kernel, x), _window(x, stride or kernel, *settings[:2])
    pads = window["pads"][: len(kernel)]
    overhang = [max(-spare, 0) for spare in _spare(x, outs[0], kernel, window)]
    window["pads"] = pads + [pad + more for pad, more in zip(pads, overhang, strict=True)]
    return g.many(2, "MaxPool", x, kernel_shape=kernel, **window)


@lowers("max_pool2d_with_indices_backward max_pool3d_with_indices_backward")
def _max_pool_gradient(g: Graph, out: Value, gradient: Value, x: Value, *settings: Any) -> str:
    kernel, stride, padding, dilation, _, places = settings
    kernel, stride = _each(kernel, x), _each(stride or kernel, x)
    if kernel == stride and not any(padding) and set(dilation) == {1} and 1 < math.prod(kernel) <= _FEW:
        return _tiled_gradient(g, gradient, x, kernel)
    zeros = g.reshape(g.expand(g.typed(0, out.dtype), out.shape), [-1])
    places, values = g.reshape(places, [-1]), g.reshape(gradient, [-1])
    return g.reshape(g("ScatterElements", zeros, places, values, axis=0, reduction="add"), out.shape)


def _tiled_gradient(g: Graph, gradient: Value, x: Value, kernel: list[int]) -> str:
    """For windows that do not overlap, in a third of the time. The first maximum of each takes it all."""
    sides, area = x.shape[2:], math.prod(gradient.shape[2:])
    corners = np.indices(gradient.shape[2:]).reshape(len(sides), -1) * np.array(kernel)[:, None]
    # A window that overhangs repeats its last place, which has had its chance by then.
    taps = [
        np.ravel_multi_index(tuple(corners + np.array(offset)[:, None]), sides, mode="clip")
        for offset in np.ndindex(*kernel)
    ]
    source, left = (
        g("Transpose", g.reshape(value, [-1, math.prod(value.shape[2:])]), perm=[1, 0])
        for value in (x, gradient)
    )
    values = [g("Gather", source, g.literal(tap, "int32"), axis=0) for tap in taps]
    largest, shares = g("Max", *values), []
    for value in values[:-1]:
        shares.append(g("Mul", left, g("Cast", g("Equal", value, largest), to=KINDS[kind_of(x.dtype)])))
        left = g("Sub", left, shares[-1])
    nothing = g("Mul", g("Gather", left, g.literal([0]), axis=0), g.typed(0, x.dtype))
    origins = np.full(math.prod(sides), len(taps) * area)
    reached, firsts = np.unique(taps, return_index=True)
    origins[reached] = firsts
    placed = g("Gather", g("Concat", *shares, left, nothing, axis=0), g.literal(origins, "int32"), axis=0)
    return g.reshape(g("Transpose", placed, perm=[1, 0]), x.shape)
