"""PyTorch's ways of making, shaping and picking from tensors, in ONNX's operators."""

from typing import Any

import torch

from tierfed.learn.plans.dialect import KINDS
from tierfed.learn.plans.errors import UnexportableError
from tierfed.learn.plans.export.graph import Graph, kind_of, lowers
from tierfed.learn.plans.export.tape import Value

_END = 2**63 - 1


@lowers("alias clone detach lift_fresh lift_fresh_copy _to_copy convert_element_type")
def _same(g: Graph, out: Value, x: Value, *_: Any) -> str:
    return g.typed(x, out.dtype)


def _filled(g: Graph, out: Value, value: Any) -> str:
    filler = g.typed(value, out.dtype)
    return filler if getattr(value, "shape", ()) == out.shape else g.expand(filler, out.shape)


lowers("view _unsafe_view squeeze unsqueeze")(lambda g, out, x, *_: g.reshape(x, out.shape))
lowers("expand")(lambda g, out, x, *_: g.expand(x, out.shape))
lowers("zeros zeros_like new_zeros zero")(lambda g, out, *_: _filled(g, out, 0))
lowers("empty empty_like empty_strided new_empty new_empty_strided")(lambda g, out, *_: _filled(g, out, 0))
lowers("ones ones_like new_ones")(lambda g, out, *_: _filled(g, out, 1))
lowers("scalar_tensor")(lambda g, out, value, *_: _filled(g, out, value))
lowers("full full_like fill copy")(lambda g, out, _, value, *__: _filled(g, out, value))
lowers("new_full")(lambda g, out, _, __, value, *___: _filled(g, out, value))


@lowers("arange.start_step")
def _arange(g: Graph, out: Value, start: Any, _: Any = None, step: Any = 1, *__: Any) -> str:
    counts = g("Range", g.literal(0), g.typed(out.shape[0], torch.int64), g.literal(1))
    counts = g("Cast", counts, to=KINDS[kind_of(out.dtype)])
    return g("Add", g("Mul", counts, g.typed(step, out.dtype)), g.typed(start, out.dtype))


lowers("arange.default")(lambda g, out, *_: _arange(g, out, 0))
lowers("arange.start")(lambda g, out, start, *_: _arange(g, out, start))


@lowers("permute")
def _permute(g: Graph, out: Value, x: Value, axes: list[int]) -> str:
    axes = [axis % len(axes) for axis in axes]
    return x.name if axes == sorted(axes) else g("Transpose", x, perm=axes)


@lowers("t transpose.int")
def _transpose(g: Graph, out: Value, x: Value, first: int = 0, second: int = -1) -> str:
    axes = list(range(len(x.shape)))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return _permute(g, out, x, axes)


@lowers("broadcast_in_dim")
def _broadcast(g: Graph, out: Value, x: Value, shape: list[Any], axes: list[int]) -> str:
    sides = dict(zip(axes, x.shape, strict=True))
    return g.expand(g.reshape(x, [sides.get(axis, 1) for axis in range(len(shape))]), shape)


@lowers("repeat")
def _repeat(g: Graph, out: Value, x: Value, times: list[Any]) -> str:
    sides = [1] * (len(times) - len(x.shape)) + list(x.shape)
    spaced = g.reshape(x, [side for own in sides for side in (1, own)])
    return g.reshape(g.expand(spaced, [side for count in times for side in (count, 1)]), out.shape)


@lowers("slice")
def _slice(g: Graph, _: Any, x: Value | str, axis: int, start: Any, end: Any, step: int = 1) -> str:
    bounds = g.ints([start or 0]), g.ints([_END if end is None else end])
    return g("Slice", x, *bounds, g.literal([axis]), g.literal([step]))


@lowers("flip")
def _flip(g: Graph, _: Any, x: Value | str, axes: list[int]) -> str:
    starts, ends = g.literal([-1] * len(axes)), g.literal([-_END] * len(axes))
    return g("Slice", x, starts, ends, g.literal(axes), starts)


lowers("select")(lambda g, out, x, axis, index: g("Gather", x, g.typed(index, torch.int64), axis=axis))
lowers("index_select")(lambda g, out, x, axis, index: g("Gather", x, index, axis=axis))
lowers("gather")(lambda g, out, x, axis, index, _: g("GatherElements", x, index, axis=axis))


@lowers("embedding")
def _embedding(g: Graph, out: Value, table: Value, index: Value, *_: Any) -> str:
    return g("Gather", table, index, axis=0)


@lowers("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(g: Graph, outs: Value | list[Value], x: Value, _: Any, axis: int) -> list[str]:
    if isinstance(outs, Value):
        return [x.name]
    return g.many(len(outs), "Split", x, g.ints([out.shape[axis] for out in outs]), axis=axis)


@lowers("cat")
def _cat(g: Graph, out: Value, parts: list[Value], axis: int) -> str:
    names = [g.typed(part, out.dtype) for part in parts if part.shape != (0,)]
    return names[0] if len(names) == 1 else g("Concat", *names, axis=axis)


@lowers("constant_pad_nd")
def _pad(g: Graph, out: Value, x: Value, pads: list[Any], value: float) -> str:
    pads = pads + [0] * (2 * len(x.shape) - len(pads))
    return g("Pad", x, g.ints(pads[-2::-2] + pads[::-2]), g.typed(value, out.dtype))


@lowers("slice_scatter")
def _slice_scatter(
    g: Graph, out: Value, x: Value, part: Value, axis: int, start: Any, end: Any, step: int = 1
) -> str:
    if part.shape == x.shape:
        return part.name
    if step == 1:
        before, after = (
            _slice(g, out, x, axis, 0, start or 0),
            _slice(g, out, x, axis, _END if end is None else end, None),
        )
        return g("Concat", before, part, after, axis=axis)
    everywhere = g("Range", g.literal(0), g.typed(x.shape[axis], torch.int64), g.literal(1))
    places = _along(g, _slice(g, out, everywhere, 0, start, end, step), axis, part)
    return g("ScatterElements", x, places, part, axis=axis)


def _along(g: Graph, places: Value | str, axis: int, part: Value) -> str:
    rank = len(part.shape)
    return g.expand(g.reshape(places, [-1 if i == axis % rank else 1 for i in range(rank)]), part.shape)


@lowers("select_scatter")
def _select_scatter(g: Graph, out: Value, x: Value, part: Value, axis: int, index: int) -> str:
    shape = tuple(1 if i == axis % len(x.shape) else side for i, side in enumerate(x.shape))
    slab = Value(g.reshape(part, shape), shape, part.dtype)
    return _slice_scatter(g, out, x, slab, axis, index, index + 1 or None)


@lowers("scatter.src scatter.value")
def _scatter(g: Graph, out: Value, x: Value, axis: int, index: Value, source: Any, **how: str) -> str:
    values = _filled(g, Value("", index.shape, out.dtype), source)
    return g("ScatterElements", x, index, values, axis=axis, **how)


lowers("scatter_add")(lambda *arguments: _scatter(*arguments, reduction="add"))


def _flat_index(g: Graph, x: Value, indices: list[Value | None]) -> tuple[str, int, int]:
    """One index into the indexed axes of `x` taken as one, and the first and last of those axes."""
    axes = [axis for axis, index in enumerate(indices) if index]
    if axes[-1] - axes[0] >= len(axes) or any(index and index.dtype == torch.bool for index in indices):
        raise UnexportableError("it indexes with a mask, or with tensors that have a slice between them")
    flat = g.literal(0)
    for axis in axes:
        index, side = g.typed(indices[axis], torch.int64), g.typed(x.shape[axis], torch.int64)
        index = g("Where", g("Less", index, g.literal(0)), g("Add", index, side), index)
        flat = g("Add", g("Mul", flat, side), index)
    return flat, axes[0], axes[-1]


@lowers("index.Tensor")
def _index(g: Graph, out: Value, x: Value, indices: list[Value | None]) -> str:
    flat, first, last = _flat_index(g, x, indices)
    return g("Gather", g.reshape(x, [*x.shape[:first], -1, *x.shape[last + 1 :]]), flat, axis=first)


@lowers("index_put _unsafe_index_put _index_put_impl")
def _index_put(
    g: Graph, out: Value, x: Value, indices: list[Value | None], part: Value, add: bool, *_: Any
) -> str:
    flat, first, last = _flat_index(g, x, indices)
    before, after = list(x.shape[:first]), list(x.shape[last + 1 :])
    picked = g("Concat", g.ints(before), g("Shape", flat), g.ints(after), axis=0)
    values = g.reshape(g("Expand", g.typed(part, out.dtype), picked), [*before, -1, *after])
    places = g("Expand", g.reshape(flat, [1] * first + [-1] + [1] * len(after)), g("Shape", values))
    target = g.reshape(x, [*before, -1, *after])
    written = g("ScatterElements", target, places, values, axis=first, reduction="add" if add else "none")
    return g.reshape(written, out.shape)
