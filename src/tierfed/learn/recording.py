"""Writes down the operations that a function of tensors runs. `make_fx` does too, but takes a second to import."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import TorchDispatchMode


class UntraceableError(Exception):
    """The function cannot be replayed faithfully."""


class Mode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.


class _Recorder(Mode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph, self.constants = fx.Graph(), nn.Module()
        self._nodes: dict[
            int, tuple[Tensor, fx.Node]
        ] = {}  # Each tensor is held, so that its id stays its own.
        for at, tensor in enumerate(inputs):
            self._note(tensor, self.graph.placeholder(f"input{at}"))

    def node_of(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._nodes:
            self.constants.register_buffer(name := f"constant{len(self.graph.nodes)}", value)
            self._note(value, self.graph.create_node("get_attr", name))
        return self._nodes[id(value)][1]

    def _note(self, result: Any, node: fx.Node) -> None:
        node.meta["varies"] = node.op == "placeholder" or any(n.meta["varies"] for n in node.all_input_nodes)
        if isinstance(result, Tensor):
            node.meta["shape"], self._nodes[id(result)] = result.shape, (result, node)
        elif isinstance(result, list | tuple):
            for at, part in enumerate(result):
                self._note(part, self.graph.call_function(operator.getitem, (node, at)))
        elif result is not None and node.meta["varies"]:
            raise UntraceableError("its Python code reads a tensor's value")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.lift_fresh.default:  # A literal, which each replay may write to.
            func = torch.ops.aten.lift_fresh_copy.default
        places, named = fx.node.map_aggregate((args, kwargs or {}), self.node_of)
        result = func(*args, **(kwargs or {}))
        self._note(result, self.graph.call_function(func, places, named))
        return result


def record(function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> tuple[nn.Module, fx.Graph]:
    """The tensors that `function` takes from elsewhere, and its graph, where `meta` has each tensor's `shape`."""
    with _Recorder(inputs) as recorder:
        outputs = function(*inputs)
    recorder.graph.output([recorder.node_of(output) for output in outputs])
    return recorder.constants, recorder.graph
