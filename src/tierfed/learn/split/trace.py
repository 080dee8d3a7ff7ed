"""A model as a list of operations, with what two trial batches showed about each."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from tierfed.core.arrays import Array
from tierfed.core.errors import InputError
from tierfed.core.seeds import derive
from tierfed.learn.dropout import seeded_dropout
from tierfed.learn.network import Network
from tierfed.learn.setting import seeded
from tierfed.learn.step import scores_of

TRIAL_ROWS = (2, 3)  # Whatever differs between the two follows the size of the batch.
_ROOT = "model"


class _Called(nn.Module):
    """Calls a model as training does, so that its hooks run and its other arguments keep their defaults."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return self.model(x)


class _Tracer(fx.Tracer):
    """Notes where each layer ends. A layer in `whole` is called as it is, and not looked into."""

    def __init__(self, whole: set[str]) -> None:
        super().__init__()
        self._whole = whole
        self.ends: dict[str, int] = {}
        self.failed_in: str | None = None

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return module_qualified_name in self._whole or super().is_leaf_module(m, module_qualified_name)

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        name = self.path_of_module(m)
        try:
            result = super().call_module(m, forward, args, kwargs)
        except Exception:
            self.failed_in = self.failed_in or name
            raise
        self.ends.pop(name, None)
        self.ends[name] = len(self.graph.nodes)
        return result


@dataclass(frozen=True)
class Seen:
    """One operation in one trial batch."""

    plain: Any  # Its result, if that holds no tensor.
    shapes: tuple[torch.Size, ...]  # Of the tensors in its result.
    floats: bool  # Its result is one tensor of floating-point numbers.
    storage: int
    flops: int
    dropouts: int
    random: bool  # It draws on PyTorch's shared generator.
    overwrites: frozenset[int]  # The storages that it changed in place.


class _Trial(fx.Interpreter):
    def __init__(self, root: nn.Module, graph: fx.Graph) -> None:
        # Results are kept, so that no two of them have the same address by chance.
        super().__init__(root, garbage_collect_values=False, graph=graph)
        self.extra_traceback = False
        self.seen: dict[fx.Node, Seen] = {}
        self._dropout, self._counter = seeded_dropout(derive(0)), FlopCounterMode(display=False)

    def outputs(self, x: Tensor) -> Any:
        with self._dropout, self._counter:
            return self.run(x)

    def run_node(self, n: fx.Node) -> Any:
        given = [(t, t._version) for t in _tensors([self.env[source] for source in n.all_input_nodes])]
        flops, dropouts = self._counter.get_total_flops(), len(self._dropout.sites)
        generator = torch.get_rng_state()
        result = super().run_node(n)
        tensors = _tensors(result)
        self.seen[n] = Seen(
            None if tensors else result,
            tuple(t.shape for t in tensors),
            isinstance(result, Tensor) and result.is_floating_point(),
            _storage(tensors[0]) if tensors else 0,
            self._counter.get_total_flops() - flops,
            len(self._dropout.sites) - dropouts,
            not torch.equal(generator, torch.get_rng_state()),
            frozenset(_storage(t) for t, version in given if t._version != version),
        )
        return result


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _storage(tensor: Tensor) -> int:
    return 0 if tensor.is_sparse else tensor.untyped_storage().data_ptr()


class Trace:
    """`nodes` are in running order. The layer called `name` is done after the first `ends[name]` of them."""

    def __init__(self, network: Network, example: Array, *, training: bool) -> None:
        self.network, self.model = network, network.replica(training=training).cpu()
        self.root = _Called(self.model)
        graph, ends = _traced(self.root)
        self.nodes = list(graph.nodes)
        self.ends = {
            name.removeprefix(f"{_ROOT}."): self._past_unpacking(end)
            for name, end in ends.items()
            if name != _ROOT
        }
        self.small, self.large = (
            self._tried(graph, np.resize(example, (rows, *example.shape[1:]))) for rows in TRIAL_ROWS
        )

    def _past_unpacking(self, end: int) -> int:
        """A layer that returns a tuple ends once that is taken apart."""
        while (node := self.nodes[end]).target is operator.getitem and isinstance(node.args[1], int):
            end += 1
        return end

    def _tried(self, graph: fx.Graph, rows: Array) -> dict[fx.Node, Seen]:
        """Run the graph, and make sure that it does what the model does: tracing can miss things."""
        network, trial = self.network, _Trial(self.root, graph)
        start, results = network.read(), []

        def directly(x: Tensor) -> Any:
            with seeded_dropout(derive(0)):
                return self.model(x)

        for run in (directly, trial.outputs):
            network.write(self.model, start)
            with torch.no_grad(), seeded(0):
                try:
                    scores = scores_of(run(network.tensor(rows.copy()).cpu()))
                except Exception as error:
                    raise InputError(
                        f"The model fails on {len(rows)} rows of shape {list(rows.shape[1:])}: {error}"
                    ) from error
            results.append(np.append(scores.numpy(), network.read(self.model)[network.trainable :]))
        network.write(self.model, start)
        own, traced = results
        if own.shape != traced.shape or not np.allclose(own, traced, 1e-3, 1e-5, equal_nan=True):
            raise InputError(
                "The model cannot be cut: traced by torch.fx, it gives other results. Its forward may change "
                "a buffer, draw random numbers, or use += on a tensor that has a second name. Rewrite that, or "
                "use a method that does not split."
            )
        return trial.seen

    def state_of(self, node: fx.Node) -> list[Tensor]:
        """The parameters and buffers that an operation uses."""
        if node.op not in ("call_module", "get_attr"):
            return []
        held: Any = self.root
        for name in str(node.target).split("."):
            held = getattr(held, name)
        return [*held.parameters(), *held.buffers()] if isinstance(held, nn.Module) else _tensors(held)


def _traced(root: nn.Module) -> tuple[fx.Graph, dict[str, int]]:
    """A layer that cannot be traced stays in one piece, so the model can still be cut around it."""
    whole: set[str] = set()
    while True:
        tracer = _Tracer(whole)
        try:
            return tracer.trace(root), tracer.ends
        except Exception as error:
            if tracer.failed_in in (None, _ROOT, *whole):
                raise InputError(
                    f"The model cannot be cut, since torch.fx cannot trace its forward: {error}. Move that "
                    "code into a layer of its own, or use a method that does not split."
                ) from error
            whole.add(str(tracer.failed_in))
