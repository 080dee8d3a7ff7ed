"""Decides whether a graph may be given to onnxruntime at all."""

import math
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from tierfed.learn.plans.dialect import IR_VERSION, KINDS, OPERATORS, OPSET, Model
from tierfed.learn.plans.errors import PlanError

MAX_BYTES = 2**25
MAX_NODES = 100_000
_WIDTHS = {code: np.dtype(name).itemsize for name, code in KINDS.items()}
_FLOATS = {KINDS["float32"], KINDS["float64"]}
_GIVE_WHOLE_NUMBERS = {"ArgMax", "ArgMin", "IsNaN", "Shape"}
_GIVE_WHOLE_NUMBERS |= {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}


def checked(graph: bytes) -> bytes:
    """The graph, written afresh from what was checked, so that no parser can find more in it."""
    if len(graph) > MAX_BYTES:
        raise PlanError(f"a graph is over {MAX_BYTES:,} bytes")
    try:
        model = Model.FromString(graph)
    except DecodeError as error:
        raise PlanError("a graph is damaged") from error
    whole = model.ByteSize()
    model.DiscardUnknownFields()
    if model.ByteSize() != whole:
        raise PlanError("it holds external data, a subgraph, a function, a domain or another unlisted field")
    if model.ir_version != IR_VERSION or [opset.version for opset in model.opset_import] != [OPSET]:
        raise PlanError(f"it is not written in version {OPSET} of ONNX's operators")
    if len(model.graph.node) > MAX_NODES:
        raise PlanError(f"a graph has over {MAX_NODES:,} operations")
    for tensor in model.graph.initializer:
        width = _WIDTHS.get(tensor.data_type)
        shaped = len(tensor.dims) <= 16 and min(tensor.dims, default=0) >= 0
        if not width or not shaped or math.prod(tensor.dims) * width != len(tensor.raw_data):
            raise PlanError("a tensor is not of the type or size that it claims")
    _check_flow(model.graph)
    return bytes(model.SerializeToString())


def _check_flow(graph: Any) -> None:
    """A record's values must not decide how much work is done, or crash it: either would give them away."""
    kinds = [(port.name, port.type.tensor_type.elem_type) for port in graph.input]
    from_data = {name for name, _ in kinds}
    kinds += [(tensor.name, tensor.data_type) for tensor in graph.initializer]
    floating = dict.fromkeys([""], False)  # An input that is left out has no name.

    def define(name: str, is_float: bool) -> None:
        if name in floating:
            raise PlanError("it defines a value twice")
        floating[name] = is_float

    for name, kind in kinds:
        define(name, kind in _FLOATS)
    for node in graph.node:
        operator, inputs = node.op_type, list(node.input)
        if operator not in OPERATORS:
            raise PlanError(f"it uses the operator {operator[:40]!r}, which is not on the list")
        if not inputs or not all(name in floating for name in inputs):
            raise PlanError("it uses a value before defining it")
        if any(inputs[i] in from_data for i in OPERATORS[operator] if i < len(inputs)):
            raise PlanError(f"the size of a result of {operator} depends on the data")
        is_float = floating[inputs[-1 if operator == "Where" else 0]] and operator not in _GIVE_WHOLE_NUMBERS
        if operator == "Cast":
            targets = [attribute.i for attribute in node.attribute if attribute.name == "to"]
            if len(targets) != 1 or targets[0] not in _WIDTHS:
                raise PlanError("it casts to a type that is not on the list")
            is_float = targets[0] in _FLOATS
        if operator == "Div" and not is_float:
            raise PlanError("it divides whole numbers, which can crash a processor")
        for place, name in enumerate(node.output):
            define(name, is_float and not (operator == "MaxPool" and place))
        if operator != "Shape" and not from_data.isdisjoint(inputs):
            from_data.update(node.output)
