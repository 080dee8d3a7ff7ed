"""The part of ONNX that plans are written in.

The messages below have ONNX's field numbers and only the fields that a plan needs. External data, subgraphs,
functions, domains and metadata have no field here, so they can be neither written nor passed on.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

IR_VERSION = 10
OPSET = 20
KINDS = {"float32": 1, "uint8": 2, "int8": 3, "int16": 5, "int32": 6, "int64": 7, "bool": 9, "float64": 11}

# For each operator, the inputs that decide the size of its result.
OPERATORS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "IsNaN", "Log", "Neg", "Not"), ()),
    **dict.fromkeys(("Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Sqrt", "Tanh"), ()),
    **dict.fromkeys(("Add", "And", "Div", "Max", "Min", "Mul", "Or", "Pow", "Sub", "Where", "Xor"), ()),
    **dict.fromkeys(("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "ArgMax", "ArgMin"), ()),
    **dict.fromkeys(("Cast", "Concat", "Identity", "Shape", "Transpose", "CumSum"), ()),
    **dict.fromkeys(("Gather", "GatherElements", "ScatterElements"), ()),
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul", "MaxPool"), ()),
    **dict.fromkeys(("LayerNormalization", "LogSoftmax", "Softmax"), ()),
    **dict.fromkeys(("Expand", "Reshape", "Split"), (1,)),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"), (1,)),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Slice": (1, 2, 3, 4),
}

_MESSAGES = {
    "Model": "1 int64 ir_version, 7 Graph graph, 8 Opset* opset_import",
    "Opset": "2 int64 version",
    "Graph": "1 Node* node, 2 string name, 5 Tensor* initializer, 11 Port* input, 12 Port* output",
    "Node": "1 string* input, 2 string* output, 4 string op_type, 5 Attribute* attribute",
    "Attribute": "1 string name, 2 float f, 3 int64 i, 4 bytes s, 8 int64* ints, 20 int32 type",
    "Tensor": "1 int64* dims, 2 int32 data_type, 8 string name, 9 bytes raw_data",
    "Port": "1 string name, 2 Type type",
    "Type": "1 TensorType tensor_type",
    "TensorType": "1 int32 elem_type, 2 Shape shape",
    "Shape": "1 Side* dim",
    "Side": "1 int64 dim_value, 2 string dim_param",
}


def _model_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="plan.proto")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, kind, label in map(str.split, fields.split(",")):
            field = message.field.add(name=label, number=int(number))
            field.label = field.LABEL_REPEATED if kind.endswith("*") else field.LABEL_OPTIONAL
            kind = kind.rstrip("*")
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))


Model = _model_class()
