"""Writes an ONNX graph, one operator at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from tierfed.core.arrays import Array
from tierfed.learn.plans.dialect import IR_VERSION, KINDS, OPSET, Model
from tierfed.learn.plans.errors import UnexportableError
from tierfed.learn.plans.export.tape import Tape, Value, Varying

# Takes the graph, the result (or a list of them) and an operation's arguments. Gives the results' names.
Lowering = Callable[..., Any]
_Function = TypeVar("_Function", bound=Lowering)
_INLINE = 64  # Values in a constant that is written into the graph rather than shared between graphs.


def kind_of(dtype: torch.dtype) -> Any:
    kind = str(dtype).removeprefix("torch.")
    if kind not in KINDS:
        raise UnexportableError(f"it computes in {kind}")
    return kind


class Graph:
    def __init__(self, constants: Mapping[str, Array]) -> None:
        self._shared = constants
        self._nodes: list[tuple[str, list[str], dict[str, Any], list[str]]] = []
        self._literals: dict[str, Array] = {}
        self._seen: dict[Any, Any] = {}
        self._reshaped: dict[str, str] = {}

    def many(self, count: int, operator: str, *inputs: Value | str, **attributes: Any) -> list[str]:
        names = [item.name if isinstance(item, Value) else item for item in inputs]
        key = repr((count, operator, names, attributes))
        if key not in self._seen:
            self._seen[key] = [f"v{len(self._nodes)}_{i}" for i in range(count)]
            self._nodes.append((operator, names, attributes, self._seen[key]))
        return list(self._seen[key])

    def __call__(self, operator: str, *inputs: Value | str, **attributes: Any) -> str:
        return self.many(1, operator, *inputs, **attributes)[0]

    def literal(self, values: Any, kind: str = "int64") -> str:
        array = np.array(values, kind)
        name: str = self._seen.setdefault((kind, array.shape, array.tobytes()), f"k{len(self._literals)}")
        self._literals[name] = array
        return name

    def typed(self, item: Any, dtype: torch.dtype) -> str:
        """A tensor or a number, as a tensor of this type."""
        kind = kind_of(dtype)
        if isinstance(item, Value):
            return item.name if item.dtype == dtype else self("Cast", item, to=KINDS[kind])
        if not isinstance(item, Varying):
            return self.literal(item, kind)
        rows = self("Cast", self("Reshape", self._rows(), self.literal([])), to=KINDS[kind])
        rows = self("Mul", rows, rows) if abs(item.power) == 2 else rows
        if item.power < 0 or item.scale != 1:
            rows = self("Div" if item.power < 0 else "Mul", self.literal(item.scale, kind), rows)
        return self("Add", rows, self.literal(item.offset, kind)) if item.offset else rows

    def _rows(self) -> str:
        return self("Shape", "x", end=1)

    def ints(self, items: Sequence[Any]) -> str:
        scales = [item.scale if isinstance(item, Varying) else 0 for item in items]
        offsets = self.literal([item.offset if isinstance(item, Varying) else item for item in items])
        return (
            self("Add", self("Mul", self._rows(), self.literal(scales)), offsets) if any(scales) else offsets
        )

    def reshape(self, x: Value | str, shape: Sequence[Any]) -> str:
        name = x.name if isinstance(x, Value) else x
        if isinstance(x, Value) and x.shape == tuple(shape):
            return name
        if sum(isinstance(side, Varying) or side == -1 for side in shape) == 1 and 0 not in shape:
            shape = [-1 if isinstance(side, Varying) else side for side in shape]
        source = self._reshaped.get(name, name)
        result = self("Reshape", source, self.ints(shape), allowzero=int(0 in shape))
        self._reshaped[result] = source
        return result

    def expand(self, x: Value | str, shape: Sequence[Any]) -> str:
        if isinstance(x, Value) and x.shape == tuple(shape):
            return x.name
        return self("Expand", x, self.ints(shape))

    def write(self, tape: Tape, lowerings: Mapping[str, Lowering]) -> tuple[bytes, set[str]]:
        """The graph for `tape`, and the names of the inputs that it uses."""
        names: dict[str, str] = {}

        def renamed(item: Any) -> Any:
            if isinstance(item, list):
                return [renamed(part) for part in item]
            return (
                Value(names.get(item.name, item.name), item.shape, item.dtype)
                if isinstance(item, Value)
                else item
            )

        for name, arguments, results in tape.calls:
            made = lowerings[name](self, results[0] if len(results) == 1 else results, *renamed(arguments))
            for result, made_name in zip(results, [made] if isinstance(made, str) else made, strict=True):
                if result:
                    names[result.name] = made_name
        for name, value in tape.outputs.items():
            self._nodes.append(("Identity", [renamed(value).name], {}, [name]))
        return self._serialised(tape)

    def _serialised(self, tape: Tape) -> tuple[bytes, set[str]]:
        needed, live = set(tape.outputs), []
        for operator, inputs, attributes, outputs in reversed(self._nodes):
            if not needed.isdisjoint(outputs):
                needed.update(inputs)
                # Pooling is several times quicker when it need not say where each maximum was.
                plain = operator == "MaxPool" and outputs[1] not in needed
                live.append((operator, inputs, attributes, outputs[:1] if plain else outputs))
        model = Model(ir_version=IR_VERSION, opset_import=[{"version": OPSET}], graph={"name": "plan"})
        graph = model.graph
        for operator, inputs, attributes, outputs in reversed(live):
            written = [_attribute(name, value) for name, value in attributes.items()]
            graph.node.add(op_type=operator, input=inputs, output=outputs, attribute=written)
        ports = [(value.name, kind_of(value.dtype), value.shape) for value in tape.inputs]
        for name, array in {**self._literals, **self._shared}.items():
            if name in self._shared and array.size > _INLINE:
                ports.append((name, array.dtype.name, array.shape))
            elif name in needed:
                kind, raw = KINDS[array.dtype.name], array.astype(array.dtype.newbyteorder("<")).tobytes()
                graph.initializer.add(name=name, dims=array.shape, data_type=kind, raw_data=raw)
        for name, kind, shape in ports:
            if name in needed:
                sides = [_side(side) for side in shape]
                graph.input.add(
                    name=name, type={"tensor_type": {"elem_type": KINDS[kind], "shape": {"dim": sides}}}
                )
        for name, value in tape.outputs.items():
            graph.output.add(name=name, type={"tensor_type": {"elem_type": KINDS[kind_of(value.dtype)]}})
        return model.SerializeToString(), {port.name for port in graph.input}


def _side(side: Any) -> dict[str, Any]:
    return (
        {"dim_param": f"{side.scale}n{side.offset:+}"} if isinstance(side, Varying) else {"dim_value": side}
    )


def _attribute(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, Varying) or (isinstance(value, list) and any(isinstance(v, Varying) for v in value)):
        raise UnexportableError("the size of one of its layers depends on the number of rows in a batch")
    if isinstance(value, float):
        return {"name": name, "f": value, "type": 1}
    if isinstance(value, int):
        return {"name": name, "i": int(value), "type": 2}
    if isinstance(value, str):
        return {"name": name, "s": value.encode(), "type": 3}
    return {"name": name, "ints": value, "type": 7}


LOWERINGS: dict[str, Lowering] = {}


def lowers(names: str) -> Callable[[_Function], _Function]:
    """Register how to write these PyTorch operations, each given as `name` or `name.overload`."""

    def register(lowering: _Function) -> _Function:
        LOWERINGS.update(dict.fromkeys(names.split(), lowering))
        return lowering

    return register
