"""PyTorch's arithmetic, in ONNX's operators."""

from functools import partial
from typing import Any

import torch

from tierfed.learn.plans.dialect import KINDS
from tierfed.learn.plans.export.graph import Graph, kind_of, lowers
from tierfed.learn.plans.export.tape import Value, Varying


def _elementwise(operator: str, g: Graph, out: Value, *operands: Any) -> str:
    return g(operator, *(g.typed(operand, out.dtype) for operand in operands))


for _operator in "Abs Ceil Cos Erf Exp Floor Log Neg Reciprocal Relu Sigmoid Sign Sin Sqrt Tanh".split():  # noqa: SIM905
    lowers(_operator.lower())(partial(_elementwise, _operator))
for _names, _operator in {
    "round.default": "Round",
    "div.Tensor div.Scalar": "Div",
    "maximum": "Max",
    "minimum": "Min",
    "logical_not bitwise_not": "Not",
    "logical_and bitwise_and": "And",
    "logical_or bitwise_or": "Or",
    "logical_xor bitwise_xor": "Xor",
    "mm": "Gemm",
    "bmm dot": "MatMul",
}.items():
    lowers(_names)(partial(_elementwise, _operator))


@lowers("mul")
def _mul(g: Graph, out: Value, a: Any, b: Any) -> str:
    if b == 1:
        return g.typed(a, out.dtype)
    return _elementwise("And" if out.dtype == torch.bool else "Mul", g, out, a, b)


def _sum_of_two(operator: str, g: Graph, out: Value, a: Any, b: Any, alpha: Any = 1) -> str:
    return g(operator, g.typed(a, out.dtype), _mul(g, out, b, alpha))


lowers("add")(partial(_sum_of_two, "Add"))
lowers("sub")(partial(_sum_of_two, "Sub"))
lowers("rsub")(lambda g, out, a, b, alpha: _sum_of_two("Sub", g, out, b, a, alpha))
lowers("rsqrt")(lambda g, out, x: g("Reciprocal", g("Sqrt", g.typed(x, out.dtype))))
lowers("log1p")(lambda g, out, x: g("Log", _elementwise("Add", g, out, x, 1)))
lowers("expm1")(lambda g, out, x: g("Sub", g("Exp", x), g.typed(1, out.dtype)))
lowers("sgn")(partial(_elementwise, "Sign"))
lowers("isnan")(lambda g, out, x: g("IsNaN", x))
lowers("silu")(lambda g, out, x: g("Mul", x, g("Sigmoid", x)))
lowers("_softmax")(lambda g, out, x, axis, _: g("Softmax", x, axis=axis))
lowers("_log_softmax")(lambda g, out, x, axis, _: g("LogSoftmax", x, axis=axis))
lowers("cumsum")(lambda g, out, x, axis, _: g("CumSum", g.typed(x, out.dtype), g.literal(axis)))


@lowers("div.Tensor_mode div.Scalar_mode floor_divide")
def _rounded_quotient(g: Graph, out: Value, a: Any, b: Any, mode: str | None = "floor") -> str:
    quotient = g("Div", g.typed(a, torch.float64), g.typed(b, torch.float64))
    if mode == "trunc":
        quotient = g("Cast", quotient, to=KINDS["int64"])
    return g("Cast", g("Floor", quotient) if mode == "floor" else quotient, to=KINDS[kind_of(out.dtype)])


@lowers("remainder")
def _remainder(g: Graph, out: Value, a: Any, b: Any, mode: str = "floor") -> str:
    whole = g("Mul", _rounded_quotient(g, out, a, b, mode), g.typed(b, out.dtype))
    return g("Sub", g.typed(a, out.dtype), whole)


lowers("fmod")(partial(_remainder, mode="trunc"))


@lowers("pow")
def _pow(g: Graph, out: Value, base: Any, exponent: Any) -> str:
    if exponent in (1, 2):
        return _mul(g, out, base, base if exponent == 2 else 1)
    return _elementwise("Pow", g, out, base, exponent)


def _compare(operator: str, g: Graph, out: Value, a: Value, b: Any) -> str:
    other = b.dtype if isinstance(b, Value) else torch.float32 if isinstance(b, float) else torch.int64
    dtype = torch.promote_types(a.dtype, other)
    return g(operator, g.typed(a, dtype), g.typed(b, dtype))


_COMPARISONS = {"eq": "Equal", "gt": "Greater", "ge": "GreaterOrEqual", "lt": "Less", "le": "LessOrEqual"}
for _names, _operator in _COMPARISONS.items():
    lowers(_names)(partial(_compare, _operator))
lowers("ne")(lambda g, out, a, b: g("Not", _compare("Equal", g, out, a, b)))


@lowers("where")
def _where(g: Graph, out: Value, condition: Value, a: Any, b: Any) -> str:
    return g("Where", condition, g.typed(a, out.dtype), g.typed(b, out.dtype))


lowers("masked_fill")(lambda g, out, x, mask, value: _where(g, out, mask, value, x))


@lowers("clamp clamp_min hardtanh")
def _clamp(g: Graph, out: Value, x: Value, low: Any, high: Any = None) -> str:
    result = g.typed(x, out.dtype)
    for operator, bound in (("Max", low), ("Min", high)):
        result = result if bound is None else g(operator, result, g.typed(bound, out.dtype))
    return result


lowers("clamp_max")(lambda g, out, x, high: _clamp(g, out, x, None, high))


@lowers("threshold_backward")
def _relu_gradient(g: Graph, out: Value, gradient: Value, x: Value, threshold: float) -> str:
    # Several times quicker than Where.
    passed = g("Cast", g("Greater", x, g.typed(threshold, x.dtype)), to=KINDS[kind_of(out.dtype)])
    return g("Mul", gradient, passed)


@lowers("silu_backward")
def _silu_gradient(g: Graph, out: Value, gradient: Value, x: Value) -> str:
    gate = g("Sigmoid", x)
    value = g("Mul", x, gate)
    return g("Mul", gradient, g("Add", value, g("Sub", gate, g("Mul", gate, value))))


@lowers("mv")
def _times_vector(g: Graph, out: Value, matrix: Value, vector: Value) -> str:
    # Given a transposed matrix and a vector as it is, onnxruntime's MatMul gets the product wrong.
    return g.reshape(g("Gemm", matrix, g.reshape(vector, [-1, 1])), out.shape)


@lowers("addmm")
def _addmm(g: Graph, out: Value, bias: Value, a: Value, b: Value, beta: float, alpha: float) -> str:
    return g("Gemm", a, b, bias, alpha=float(alpha), beta=float(beta))


def _reduce(
    operator: str, g: Graph, out: Value, x: Value, axes: Any = None, keep: Any = False, *_: Any
) -> str:
    axes = [axes] if isinstance(axes, int) else axes if isinstance(axes, list) else []
    if out.dtype != torch.bool:
        return g(operator, g.typed(x, out.dtype), g.literal(axes if x.shape else []), keepdims=int(keep))
    flags = g("Cast", g.typed(x, torch.bool), to=KINDS["int32"])
    return g("Cast", g(operator, flags, g.literal(axes), keepdims=int(keep)), to=KINDS["bool"])


lowers("sum")(partial(_reduce, "ReduceSum"))
lowers("mean")(partial(_reduce, "ReduceMean"))
lowers("amax max.default any")(partial(_reduce, "ReduceMax"))
lowers("amin min.default all")(partial(_reduce, "ReduceMin"))


def _place_of(extreme: str, g: Graph, out: Value, x: Value, axis: int | None, keep: bool) -> str:
    return g(f"Arg{extreme}", g.reshape(x, [-1]) if axis is None else x, axis=axis or 0, keepdims=int(keep))


def _extreme(extreme: str, g: Graph, outs: list[Value], *arguments: Any) -> list[str]:
    return [_reduce(f"Reduce{extreme}", g, outs[0], *arguments), _place_of(extreme, g, outs[1], *arguments)]


for _operator in ("Max", "Min"):
    lowers(f"arg{_operator.lower()}")(partial(_place_of, _operator))
    lowers(f"{_operator.lower()}.dim")(partial(_extreme, _operator))


@lowers("var.correction")
def _variance(g: Graph, out: Value, x: Value, axes: list[int] | None, correction: Any, keep: bool) -> str:
    over = g.literal(axes or [])
    centred = g("Sub", x, g("ReduceMean", x, over, keepdims=1))
    count = g.typed(1, out.dtype)
    for axis in axes or range(len(x.shape)):
        count = g("Mul", count, g.typed(x.shape[axis], out.dtype))
    freedom = g("Sub", count, g.typed(1 if correction is None else correction, out.dtype))
    return g("Div", g("ReduceSum", g("Mul", centred, centred), over, keepdims=int(keep)), freedom)


lowers("std.correction")(lambda g, *arguments: g("Sqrt", _variance(g, *arguments)))


@lowers("native_layer_norm")
def _layer_norm(
    g: Graph, outs: list[Value], x: Value, sides: list[int | Varying], scale: Any, bias: Any, epsilon: float
) -> list[str]:
    scale = scale or g.expand(g.typed(1, x.dtype), sides)
    inputs = [x, scale, bias] if bias else [x, scale]
    result, *moments = g.many(3, "LayerNormalization", *inputs, axis=-len(sides), epsilon=float(epsilon))
    return [result, *(g("Cast", moment, to=KINDS[kind_of(x.dtype)]) for moment in moments)]
