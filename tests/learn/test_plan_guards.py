"""Plans that a device must refuse or stop, written here with the onnx library."""

import os
import resource
import struct
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save

from tierfed.core.errors import InputError
from tierfed.core.work import Assignment, PrivateSteps, Recipe
from tierfed.data.fleet import Shards
from tierfed.learn.plans import dialect
from tierfed.learn.plans.bundle import Manifest, Rows, pack, unpack
from tierfed.learn.plans.check import checked
from tierfed.learn.plans.errors import PlanError
from tierfed.learn.plans.executor import PlanExecutor
from tierfed.learn.plans.plan import Limits, Plan
from tierfed.learn.plans.predictor import PlanPredictor

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits on a process")
node = helper.make_node
MANIFEST = Manifest(
    size=3,
    trainable=3,
    kind="float32",
    x=Rows(kind="float32", shape=(3,)),
    y=Rows(kind="int64", shape=()),
    outputs=None,
    shifted=False,
    shift=0,
    custom_loss=False,
    has_batch_norm=False,
    changes_buffers=False,
    graphs={"batch": (), "predict": ()},
)
X, Y = np.arange(12, dtype=np.float32).reshape(4, 3), np.zeros(4, np.int64)
LOSS = node("ReduceSum", ["x"], ["loss"], keepdims=0)
GRADIENT = node("ReduceSum", ["x", "first"], ["gradient"], keepdims=0)


def model(*nodes, **constants):
    """By default, the gradient is the sum of the rows."""
    tensors = [numpy_helper.from_array(np.array(v), name) for name, v in ({"first": [0]} | constants).items()]
    graph = helper.make_graph(
        nodes or [LOSS, GRADIENT],
        "plan",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", 3])],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("loss", "gradient")],
        tensors,
    )
    opset = onnx.OperatorSetIdProto(version=dialect.OPSET)
    return onnx.ModelProto(ir_version=dialect.IR_VERSION, graph=graph, opset_import=[opset])


def bundle(graph=None, **changes):
    raw = np.frombuffer((graph or model()).SerializeToString(), np.uint8)
    return pack(MANIFEST.model_copy(update=changes), save({"batch": raw, "predict": raw}))


def update(plan, private=None):
    only, shards = np.zeros(1, np.int64), Shards(X, Y, np.arange(4), np.array([0, 4]))
    executor = PlanExecutor(plan, shards, Recipe(0, 4, private=private))
    return next(executor.train(Assignment(only, np.zeros((1, 3), np.float32), only, 0, 1, 1.0))).updates[0]


def test_the_harmless_plan_runs():
    with Plan(bundle(), limits=Limits(threads=2)) as plan:
        np.testing.assert_array_equal(update(plan), -X.sum(0))
        assert (plan.size, plan.trainable, len(plan.digest)) == (3, 3, 64)


def test_the_dialect_has_onnx_s_field_numbers_and_operators():
    def compare(ours, theirs):
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            assert (field.number, field.is_repeated) == (other.number, other.is_repeated)
            if field.message_type:
                compare(field.message_type, other.message_type)

    compare(dialect.Model.DESCRIPTOR, onnx.ModelProto.DESCRIPTOR)
    assert all(onnx.defs.has(operator) for operator in dialect.OPERATORS)
    assert all(helper.tensor_dtype_to_np_dtype(code) == kind for kind, code in dialect.KINDS.items())


def external(path):
    tensor = TensorProto(
        name="secret", dims=[3], data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL
    )
    tensor.external_data.add(key="location", value=str(path))
    return tensor


@pytest.mark.parametrize("place", ["initializer", "sparse", "attribute", "subgraph", "function"])
def test_a_plan_that_reads_a_file_is_refused(place, tmp_path):
    (tmp_path / "key").write_bytes(bytes(12))
    tensor, graph = external(tmp_path / "key"), model(LOSS, node("Identity", ["secret"], ["gradient"]))
    constant = node("Constant", [], ["secret"], value=tensor)
    if place == "initializer":
        graph.graph.initializer.append(tensor)
    elif place == "sparse":
        graph.graph.sparse_initializer.add(values=tensor, dims=[3])
    elif place == "attribute":
        graph.graph.node.insert(0, constant)
    elif place == "subgraph":
        graph.graph.node[0].attribute.append(
            helper.make_attribute("body", helper.make_graph([constant], "", [], []))
        )
    else:
        graph.functions.add(name="Identity", node=[constant])
    with pytest.raises(PlanError, match=r"refused.*external data"):
        Plan(bundle(graph))


def whole(name):
    return node("Cast", ["x"], [name], to=TensorProto.INT64)


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ([node("Loop", ["first"], ["loss"])], "not on the list"),
        ([node("NonZero", ["x"], ["loss"])], "not on the list"),
        ([node("RandomNormalLike", ["x"], ["loss"])], "not on the list"),
        ([node("Relu", ["x"], ["loss"], domain="com.microsoft")], "a domain"),
        ([node("Relu", ["b"], ["a"]), node("Relu", ["a"], ["b"])], "before defining"),
        ([node("Relu", ["x"], ["first"])], "twice"),
        ([node("Cast", ["x"], ["loss"], to=TensorProto.STRING)], "casts"),
        (
            [whole("a"), node("Abs", ["a"], ["b"]), node("Expand", ["first", "b"], ["c"])],
            "depends on the data",
        ),
        ([whole("a"), node("Div", ["first", "a"], ["b"])], "divides whole numbers"),
    ],
)
def test_what_is_not_listed_is_refused(nodes, reason):
    with pytest.raises(PlanError, match=reason):
        checked(model(*nodes).SerializeToString())


def test_a_tensor_that_lies_about_its_size_is_refused():
    graph = model()
    graph.graph.initializer[0].dims[0] = 2**40
    with pytest.raises(PlanError, match="size that it claims"):
        checked(graph.SerializeToString())


def squarings(side, times):
    nodes = [node("Expand", ["loss", "sides"], ["m0"])]
    nodes += [node("MatMul", [f"m{i}", f"m{i}"], [f"m{i + 1}"]) for i in range(times)]
    last = node("ReduceSum", [f"m{times}"], ["total"], keepdims=0)
    return model(
        LOSS, *nodes, last, node("Expand", ["total", "three"], ["gradient"]), sides=[side] * 2, three=[3]
    )


@linux
@pytest.mark.parametrize("private", [None, PrivateSteps(1.0, 1, 1.0, 1.0, 1.0)])
def test_a_plan_that_never_ends_is_stopped(private):
    plan = Plan(bundle(squarings(2000, 2000)), limits=Limits(seconds=0.3, threads=1))
    with pytest.raises(PlanError, match=r"more than the 0\.3 s"):
        update(plan, private)
    assert plan._sandbox.process.poll() is not None


@linux
def test_a_plan_that_allocates_hugely_is_stopped():
    with pytest.raises(PlanError, match="more memory"):
        update(Plan(bundle(squarings(20_000, 0)), limits=Limits(memory=2**29)))
    with pytest.raises(PlanError, match="more memory"):
        Plan(bundle(size=2**39))
    mask = {"number": 0, "rate": 0.5, "sides": ((0, 2**15),) * 2}
    text = MANIFEST.model_dump() | {"graphs": {"batch": (mask,), "predict": ()}}
    with pytest.raises(PlanError, match="more memory"):
        update(Plan(bundle(graphs=Manifest.model_validate(text).graphs), limits=Limits(memory=2**29)))


@pytest.mark.parametrize("private", [None, PrivateSteps(1.0, 1, 1.0, 1.0, 1.0)])
def test_a_gradient_of_the_wrong_shape_is_caught(private):
    with Plan(bundle(model(LOSS, node("Identity", ["x"], ["gradient"])))) as plan:
        with pytest.raises(PlanError, match="gradient is not of the type or size"):
            update(plan, private)
        assert PlanPredictor(plan).load(np.zeros(3)).outputs_and_loss(X, Y) == (None, 4 * X.sum(), 4)


def test_a_plan_that_mixes_rows_moves_a_private_step_by_one_clip_a_record():
    with Plan(bundle()) as plan:
        expected = -(X / np.linalg.norm(X, axis=1, keepdims=True)).sum(0)
        np.testing.assert_allclose(update(plan, PrivateSteps(1.0, 1, 1.0, 1e-7, 1.0)), expected, atol=1e-5)


@linux
def test_the_process_has_no_folder_files_or_secrets_and_is_replaced_when_it_dies(monkeypatch):
    monkeypatch.setenv("A_SECRET", "1")
    with Plan(bundle()) as plan:
        process = plan._sandbox.process
        about = Path("/proc", str(process.pid))
        assert str((about / "cwd").readlink()).endswith("(deleted)")
        assert b"A_SECRET" not in (about / "environ").read_bytes()
        assert resource.prlimit(process.pid, resource.RLIMIT_NOFILE) == (0, 0)
        process.kill()
        process.wait()
        np.testing.assert_array_equal(update(plan), -X.sum(0))
        pid = plan._sandbox.process.pid
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_damaged_newer_or_oversized_bundle_is_refused():
    good = bundle()
    newer = good[:12] + struct.pack("<I", 2) + good[16:]
    for bad, reason in [
        (b"", "not a plan"),
        (newer, "format 2"),
        (good[:40], "damaged"),
        (good[:-9], "damaged"),
    ]:
        with pytest.raises(PlanError, match=reason):
            Plan(bad)
    with pytest.raises(PlanError, match="limit of 100 bytes"):
        Plan(good, limits=Limits(bundle=100))
    with pytest.raises(InputError):
        Limits(seconds=0)


@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), min_size=1, max_size=4))
def test_altered_bytes_are_refused_or_stay_within_the_dialect(changes):
    def altered(data):
        data = bytearray(data)
        for place, value in changes:
            data[place % len(data)] = value
        return bytes(data)

    try:
        graph = onnx.ModelProto.FromString(checked(altered(model().SerializeToString())))
        assert not graph.functions and not any(tensor.external_data for tensor in graph.graph.initializer)
        assert all(step.op_type in dialect.OPERATORS and not step.domain for step in graph.graph.node)
    except PlanError as error:
        assert str(error)
    try:
        assert unpack(altered(bundle()))[0].trainable > 0
    except PlanError as error:
        assert "plan" in str(error)
