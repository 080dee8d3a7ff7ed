"""Records each graph of a plan, and bundles them."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.conv import _ConvNd

from tierfed.core.arrays import Array
from tierfed.learn.dropout import Site
from tierfed.learn.network import Network
from tierfed.learn.plans.bundle import GraphName, Manifest, Mask, Rows, pack
from tierfed.learn.plans.errors import PlanError, UnexportableError
from tierfed.learn.plans.export import arithmetic, indexing, steps, windows  # noqa: F401 (they fill LOWERINGS)
from tierfed.learn.plans.export.graph import LOWERINGS, Graph, kind_of
from tierfed.learn.plans.export.layers import Restated
from tierfed.learn.plans.export.randomness import given_masks
from tierfed.learn.plans.export.tape import Recorder, Tape, Varying, generalised, unrecorded
from tierfed.learn.plans.export.verify import verify
from tierfed.learn.step import Objective

_SIZES = (3, 5)
_WORTH_BATCHING = 2**15  # Weights, past which moving a record's gradient costs more than a call for it.
_ONE_AT_A_TIME = threading.Lock()  # The choice of kernels below is the whole process's.


def export_plan(
    network: Network,
    objective: Objective,
    x: Array,
    y: Array,
    *,
    shift: bool,
    inward: bool = False,
    first_mask: int = 0,
    predicting: Network | None = None,
) -> bytes:
    """A plan that trains and predicts as PyTorch does, on batches of any size of rows like `x` and `y`.

    The rows only show types and shapes and test the result. Neither they nor the weights are in the plan.
    For a part of a split model, the objective may be `steps.ONWARD`, and `predicting` the same part as
    traced out of training. `inward` and `first_mask` are as in `Manifest`.
    """
    if network.device.type != "cpu":
        network = Network(network.module)
    try:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad(), _plain_kernels():
            manifest, tensors = _Export(network, objective, x, y, shift, inward).parts(predicting or network)
            manifest = manifest.model_copy(update={"first_mask": first_mask})
            bundle = pack(manifest, save(tensors))
            if not verify(bundle, network, predicting or network, objective, x, y):
                del manifest.graphs["rows"], tensors["rows"]
                bundle = pack(manifest, save(tensors))
    except UnexportableError:
        raise
    except PlanError as error:
        raise UnexportableError(str(error).partition(": ")[2].rstrip(".") or str(error)) from error
    except Exception as error:  # A user's model can fail in any way when it is followed this closely.
        cause = str(error).partition("\n")[0][:200]
        raise UnexportableError(f"it cannot be recorded ({type(error).__name__}: {cause})") from error
    return bundle


@contextlib.contextmanager
def _plain_kernels() -> Iterator[None]:
    """Keeps PyTorch from running attention and recurrent layers as single opaque operations."""
    with _ONE_AT_A_TIME, sdpa_kernel(SDPBackend.MATH):
        before = torch._C._get_mkldnn_enabled()
        torch._C._set_mkldnn_enabled(False)
        try:
            yield
        finally:
            torch._C._set_mkldnn_enabled(before)


class _Export:
    def __init__(
        self, network: Network, objective: Objective, x: Array, y: Array, shift: bool, inward: bool
    ) -> None:
        for slot in network.parameters:
            if (dtype := network.module.get_parameter(slot.name).dtype) != network.dtype:
                raise UnexportableError(f"{slot.name} is {str(dtype).removeprefix('torch.')}")
        self._network, self._objective, self._shift, self._inward = network, objective, shift, inward
        self._weights, self._x, self._y = (
            torch.from_numpy(network.read()),
            network.tensor(x),
            network.labels(y),
        )
        self._constants: dict[str, Array] = {}
        self._tensors: dict[str, Array] = {}
        self._convolves = any(isinstance(layer, _ConvNd) for layer in network.module.modules())
        self._masks: dict[GraphName, tuple[Mask, ...]] = {}

    def parts(self, predicting: Network) -> tuple[Manifest, dict[str, Array]]:
        network, objective, x, y = self._network, self._objective, self._x, self._y
        module = steps.replica(predicting, training=False)
        scores = self._add("predict", steps.prediction(predicting, objective, module), _SIZES).outputs.get(
            "outputs"
        )
        outputs = scores.shape[1:] if scores else None
        shifted = self._shift and objective.custom is None and y.dim() == 1 and not y.is_floating_point()
        classes = outputs[0] if shifted and outputs and outputs[0] > 1 else 0
        extra = {"shift": torch.zeros(classes, dtype=network.dtype)} if classes else {}

        module, onward = steps.replica(network, training=True), objective is steps.ONWARD
        self._add("batch", steps.training(network, objective, module, inward=self._inward), _SIZES, **extra)
        if onward:
            self._add("forward", steps.forward(network, module), _SIZES)
        # A model that cannot take one row in PyTorch, as after `squeeze()`, gets by with the other graph.
        with contextlib.suppress(RuntimeError, ValueError, IndexError):
            module = steps.replica(network, training=True, one_row=True)
            self._add("row", steps.training(network, objective, module, inward=self._inward), (1,), **extra)
            if onward:
                self._add("forward row", steps.forward(network, module), (1,))
        plain = not (network.has_batch_norm or network.buffers or self._masks["batch"] or self._convolves)
        # vmap gives each row's padding index a gradient, where PyTorch gives it none.
        plain &= all(getattr(layer, "padding_idx", None) is None for layer in module.modules())
        if plain and network.trainable <= _WORTH_BATCHING and not (onward or self._inward):
            with contextlib.suppress(RuntimeError, UnexportableError):  # It is only a quicker way.
                self._add("rows", steps.row_gradients(network, objective, module), _SIZES)
        manifest = Manifest(
            size=network.size,
            trainable=network.trainable,
            kind=kind_of(network.dtype),
            x=Rows(kind=kind_of(x.dtype), shape=tuple(x.shape[1:])),
            y=Rows(kind=kind_of(y.dtype), shape=tuple(y.shape[1:])),
            outputs=outputs,
            shifted=self._shift,
            shift=classes,
            custom_loss=objective.custom is not None,
            has_batch_norm=network.has_batch_norm,
            changes_buffers=self._changes_buffers(),
            graphs=self._masks,
            inward=self._inward,
        )
        return manifest, self._tensors

    def _changes_buffers(self) -> bool:
        network = self._network
        if not network.buffers:
            return False
        module = steps.replica(network, training=True)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            module(self._x[torch.arange(_SIZES[1]) % len(self._x)])
        return not np.array_equal(network.read(module), self._weights.numpy())

    def _record(self, step: steps.Step, rows: int, extra: dict[str, Tensor]) -> tuple[Tape, list[Any]]:
        recorder, chosen = Recorder(LOWERINGS, self._constants), torch.arange(rows) % len(self._x)

        sites = []

        def mask(site: Site) -> Tensor:
            sites.append((site.number, float(site.rate), site.shape))
            with unrecorded():
                return recorder.given(f"mask{site.number}", torch.ones(site.shape))

        def restated(**inputs: Tensor) -> dict[str, Tensor]:
            with given_masks(mask), Restated():
                return step(**inputs)

        tape = recorder.run(
            restated, {"weights": self._weights, "x": self._x[chosen], "y": self._y[chosen], **extra}
        )
        return tape, sites

    def _add(self, name: GraphName, step: steps.Step, sizes: tuple[int, ...], **extra: Tensor) -> Tape:
        records = [self._record(step, rows, extra) for rows in sizes]
        tape: Tape
        tape, sites = generalised(records[0], records[1], sizes) if len(sizes) > 1 else records[0]
        if name == "predict" and sites:
            raise UnexportableError("it uses dropout when it predicts")
        graph, inputs = Graph(self._constants).write(tape, LOWERINGS)
        self._tensors |= {key: array for key, array in self._constants.items() if key in inputs}
        self._tensors[name] = np.frombuffer(graph, np.uint8)
        self._masks[name] = tuple(
            Mask(number=number, rate=rate, sides=tuple(map(_side, shape))) for number, rate, shape in sites
        )
        return tape


def _side(side: int | Varying) -> tuple[int, int]:
    return (int(side.scale), side.offset) if isinstance(side, Varying) else (0, side)
