"""Records a cohort's gradient computation once, and replays it as a plain Python function.

`vmap` and autograd cost more than the arithmetic of a small model. The replay has neither, and it takes a
cohort of any size: the function is traced for two sizes, and the numbers that differ are made variables.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx

from tierfed.learn.recording import UntraceableError, record

aten = torch.ops.aten
Replay = Callable[..., list[Tensor]]

_SIZES = (2, 3)
_LANES = 16  # Floats in a wide vector register.
_SAME = {aten.detach.default, aten.alias.default}
_RESHAPES = {aten.view.default, aten._unsafe_view.default, aten.expand.default}


def trace(function: Callable[..., list[Tensor]], inputs_for: Callable[[int], Sequence[Tensor]]) -> Replay:
    """`replay(cohort_size, *inputs)`, which returns what `function(*inputs)` does."""
    (constants, small), (_, large) = (record(function, inputs_for(size)) for size in _SIZES)
    for graph in (small, large):
        _simplify(graph)
    _generalise(small, large)
    for node in small.nodes:
        if isinstance(node.target, torch._ops.OpOverload):
            _call_directly(node)
    return cast(Replay, fx.GraphModule(constants, small).forward)


def _shape(node: Any) -> Any:
    return node.meta.get("shape")


def _simplify(graph: fx.Graph) -> None:
    mutates = any(getattr(getattr(n.target, "_schema", None), "is_mutable", False) for n in graph.nodes)
    for node in list(graph.nodes):
        if node.op != "call_function":
            continue
        same_shape = node.target in _RESHAPES and _shape(node) == _shape(node.args[0])
        # Dropping a copy is safe only where nothing is written in place.
        times_one = node.target is aten.mul.Scalar and node.args[1] == 1 and not mutates
        if node.target in _SAME or same_shape or times_one:
            node.replace_all_uses_with(node.args[0])
        elif node.target is aten.transpose.int and not mutates:
            _transpose_factors(graph, node)
    graph.eliminate_dead_code()


def _transposed(graph: fx.Graph, node: Any) -> Any:
    if node.target is aten.transpose.int and sorted(node.args[1:]) == [1, 2]:
        return node.args[0]
    return graph.call_function(aten.transpose.int, (node, 1, 2))


def _transpose_factors(graph: fx.Graph, node: Any) -> None:
    """(AB)' = B'A' for a weight's gradient, which then lies in memory as the weight does."""
    product = node.args[0]
    is_result = all(user.op == "output" for user in node.users)
    if is_result and product.target is aten.bmm.default and sorted(node.args[1:]) == [1, 2]:
        _, rows, columns = _shape(node)
        if columns < min(rows, _LANES):
            return  # Products with such short rows are several times slower, which outweighs the layout.
        with graph.inserting_before(node):
            factors = tuple(_transposed(graph, factor) for factor in reversed(product.args))
            node.replace_all_uses_with(graph.call_function(aten.bmm.default, factors))


def _generalise(small: fx.Graph, large: fx.Graph) -> None:
    pairs = list(zip(small.nodes, large.nodes, strict=False))
    if len(small.nodes) != len(large.nodes) or any(a.target != b.target for a, b in pairs):
        raise UntraceableError("its operations depend on the size of the cohort")
    with small.inserting_before(pairs[0][0]):
        size = small.placeholder("cohort_size")

    def merged(a: Any, b: Any) -> Any:
        if isinstance(a, list | tuple):
            return [merged(*pair) for pair in zip(a, b, strict=True)]
        if isinstance(a, fx.Node) or a == b:
            return a
        if not isinstance(a, int) or a * _SIZES[1] != b * _SIZES[0]:
            raise UntraceableError("one of its constants is no multiple of the size of the cohort")
        return size if a == _SIZES[0] else small.call_function(operator.mul, (size, a // _SIZES[0]))

    for a, b in pairs:
        with small.inserting_before(a):
            a.args = tuple(merged(a.args, b.args))
            a.kwargs = {key: merged(value, b.kwargs[key]) for key, value in a.kwargs.items()}


# These take the same arguments through their Python bindings, which cost a third as much to call.
_METHODS = {"add", "bmm", "expand", "gather", "mul", "neg", "relu", "scatter_add", "select", "squeeze"}
_METHODS |= {"new_zeros", "sub", "sum", "tanh", "transpose", "unsqueeze"}


def _call_directly(node: Any) -> None:
    name = node.target.overloadpacket.__name__
    if name in ("view", "_unsafe_view") and not any(
        user.is_impure() for user in node.users if user.op != "output"
    ):
        # Real inputs may be laid out unlike the traced ones, and `reshape` copes with that.
        node.op, node.target = "call_method", "reshape"
    elif name in _METHODS and isinstance(node.args[0], fx.Node):
        node.op, node.target = "call_method", name
