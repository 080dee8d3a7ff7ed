"""Cuts a model into parts. Whatever crosses a cut is packed into one matrix, with a row for each input row."""

import math
import operator
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx, nn

from tierfed.core.arrays import Array, Ids
from tierfed.core.cuts import Cut
from tierfed.core.errors import InputError, nearest
from tierfed.learn.network import Network
from tierfed.learn.split.trace import TRIAL_ROWS, Trace

NO_CUT = "No cut works: use a model with more layers, or a method that does not split."
_JOINS = (torch.cat, torch.concat, torch.concatenate, torch.stack, torch.hstack)  # These hide no input.


@dataclass(frozen=True)
class Part:
    """`network.module` takes one tensor. Its weights are `whole_vector[places]`, trainable ones first."""

    network: Network
    places: Ids
    takes: int | None  # Values in a row of its input; None for the model's own input.
    gives: int | None
    first_dropout: int = 0  # Uses of dropout before this part, so that it draws the whole model's masks.
    dropouts: int = 0
    random: bool = False  # It draws other random numbers.


class Cutter:
    """`example` is a row or more of input. Only its shape and type matter."""

    def __init__(
        self, network: Network, example: Array, *, training: bool = True, edge_may_idle: bool = False
    ) -> None:
        self._edge_may_idle = edge_may_idle
        trace = self._trace = Trace(network, example, training=training)
        self._network, self._nodes = network, trace.nodes
        self._place = {node: place for place, node in enumerate(trace.nodes)}
        # What holds rows stays on its side of a cut. Sizes and constants are worked out again where needed.
        self._rows: set[fx.Node] = set()
        self._raw: set[fx.Node] = set()  # Holds rows that no weights have touched.
        self._state: dict[fx.Node, dict[int, Tensor]] = {}
        for node in trace.nodes:
            state = self._state[node] = {id(t): t for t in trace.state_of(node)}
            sources = [source for source in node.all_input_nodes if source in self._rows]
            if node.op == "output" or trace.small[node].shapes:
                for source in set(node.all_input_nodes) - self._rows:
                    state |= self._state[source]
            if node.op in ("placeholder", "output") or (sources and trace.small[node].shapes):
                self._rows.add(node)
                weighed = any(isinstance(t, nn.Parameter) for t in state.values())
                raw = [source in self._raw for source in sources]
                if not weighed and (any(raw) if node.target in _JOINS else all(raw)):
                    self._raw.add(node)
        self._read_out = [
            node
            for node in filter(self._is_size, trace.nodes)
            if node.target in ("item", "tolist")
            or not _follows_rows(trace.small[node].plain, trace.large[node].plain)
        ]
        model = trace.model
        self._trained = {id(model.get_parameter(slot.name)): slot for slot in network.parameters}
        self._moving = self._trained | {id(model.get_buffer(slot.name)): slot for slot in network.buffers}

    @cached_property
    def cuts(self) -> list[Cut]:
        """Every cut that works, from the shallowest."""
        ends = self._trace.ends
        return [self._cost(name, end) for name, end in ends.items() if not self._obstacle(end)]

    @cached_property
    def uncut(self) -> Cut:
        """What the whole model costs a device."""
        return self._cost(None, len(self._nodes))

    def costs(self, back_cut: str | None = None) -> list[Cut]:
        """The cuts before `back_cut`, for a device that also runs all that follows it."""
        if back_cut is None:
            return self.cuts
        resumes = self._end(back_cut)
        ends = self._trace.ends
        return [
            self._cost(cut.name, ends[cut.name], resumes)
            for cut in self.cuts
            if cut.name and self._used(ends[cut.name], resumes).keys() & self._trained.keys()
        ]

    def parts(self, *names: str) -> list[Part]:
        """Front and back for one cut; front, middle and head for two."""
        self.check(*names)
        ends = [0, *map(self._end, names), len(self._nodes)]
        return [self._part(start, end) for start, end in pairwise(ends)]

    def check(self, cut: str, back_cut: str | None = None) -> None:
        self._end(cut)
        if cut not in (earlier := [each.name for each in self.costs(back_cut)]):
            raise InputError(
                f"The cuts at {cut!r} and {back_cut!r} leave the edge nothing to train. "
                + _listed(earlier, f"Cuts that work with back_cut {back_cut!r}")
            )

    def _end(self, name: str) -> int:
        end, layers = self._trace.ends.get(name), dict(self._trace.model.named_modules())
        works = [cut.name for cut in self.cuts]
        if name not in layers:
            why = f"it has no such layer.{nearest(name, map(str, works))}"
        elif end is None:
            why = "that layer is never called, or lies inside one that runs in one piece."
        elif obstacle := self._obstacle(end):
            why = f"{obstacle}."
        else:
            return end
        raise InputError(f"Cannot cut the model at {name!r}: {why} {_listed(works, 'Cuts that work')}")

    def _between(self, start: int, end: int) -> list[fx.Node]:
        return [node for node in self._nodes[start:end] if node in self._rows]

    def _used(self, start: int, end: int) -> dict[int, Tensor]:
        return {key: t for node in self._between(start, end) for key, t in self._state[node].items()}

    def _crossing(self, end: int) -> list[fx.Node]:
        return [
            node
            for node in self._between(0, end)
            if any(user in self._rows and self._place[user] >= end for user in node.users)
        ]

    def _row_axis(self, node: fx.Node) -> int | None:
        """The one axis that grows with the batch, if there is one."""
        (small,), (large,) = self._trace.small[node].shapes, self._trace.large[node].shapes
        axes = [axis for axis, (a, b) in enumerate(zip(small, large, strict=False)) if a != b]
        fits = len(small) == len(large) and len(axes) == 1 and _per_row(small[axes[0]], large[axes[0]])
        return axes[0] if fits else None

    def _obstacle(self, end: int) -> str | None:
        seen, crossing, last = self._trace.small, self._crossing(end), len(self._nodes)
        before, after = self._used(0, end), self._used(end, last)
        if not (self._edge_may_idle or after.keys() & self._trained.keys()):
            return "no weights follow it, so the edge would have nothing to train"
        if not crossing or self._raw.intersection(crossing):
            return "rows would cross the cut without passing through any weights"
        if shared := before.keys() & after.keys() & self._moving.keys():
            return f"both sides use {min(self._moving[key].name for key in shared)!r}"
        if not all(seen[node].floats and self._row_axis(node) is not None for node in crossing):
            return "something would cross the cut that is not floating-point numbers for each row"
        if any(self._place[node] < end for node in self._read_out):
            return "a number that is read from the rows, as by item(), might cross the cut"
        twins = {
            storage for storage, count in Counter(seen[n].storage for n in crossing).items() if count > 1
        }
        if any(seen[node].overwrites & twins for node in self._nodes[end:]):
            return "two tensors that share memory would cross the cut, and one is then changed in place"
        return None

    def _is_size(self, node: fx.Node) -> bool:
        return node not in self._rows and not self._rows.isdisjoint(node.all_input_nodes)

    def _values(self, node: fx.Node) -> int:
        return sum(map(math.prod, self._trace.small[node].shapes)) // TRIAL_ROWS[0]

    def _width(self, end: int) -> int:
        return sum(map(self._values, self._crossing(end)))

    def _cost(self, name: str | None, end: int, resumes: int | None = None) -> Cut:
        seen, last = self._trace.small, len(self._nodes)
        resumes = resumes or last
        own = [node for node in self._between(0, end) + self._between(resumes, last) if node.op != "output"]
        state = self._used(0, end) | self._used(resumes, last)
        held = {seen[node].storage: self._values(node) for node in own}
        # The backward pass takes twice the forward one. Operations that the counter skips get one a value.
        flops = 3 * sum(seen[node].flops // TRIAL_ROWS[0] or self._values(node) for node in own[1:])
        return Cut(
            name,
            flops,
            weights=sum(t.numel() for key, t in state.items() if key in self._moving),
            frozen=sum(t.numel() for key, t in state.items() if key not in self._moving),
            held=sum(held.values()),
            width=self._width(end),
            back_width=self._width(resumes),
        )

    def _part(self, start: int, end: int) -> Part:
        trace, graph, last = self._trace, fx.Graph(), end == len(self._nodes)
        given, tracer = graph.placeholder("x"), fx.proxy.GraphAppendingTracer(graph)
        made = self._unpacked(fx.Proxy(given, tracer), start) if start else {self._nodes[0]: given}

        def value(node: fx.Node) -> Any:
            if node not in made:
                if self._is_size(node) and not made.keys() >= self._rows.intersection(node.all_input_nodes):
                    return _for_rows(graph, given, trace.small[node].plain, trace.large[node].plain)
                made[node] = graph.node_copy(node, value)
            return made[node]

        for node in self._between(start, end):
            value(node)
        if not last:
            graph.output(self._packed(made, end, tracer).node)
        module = fx.GraphModule(trace.root, graph)
        if last:  # Weights that nothing uses still decay, as they do in the whole model.
            used = self._used(0, end)
            for number, slot in enumerate(slot for key, slot in self._trained.items() if key not in used):
                module.register_parameter(f"unused_{number}", trace.model.get_parameter(slot.name))
        return Part(
            *self._network.part(trace.model, module),
            first_dropout=sum(trace.small[node].dropouts for node in self._nodes[:start]),
            dropouts=sum(trace.small[node].dropouts for node in self._nodes[start:end]),
            random=any(seen.random for seen in trace.small.values()),
            takes=self._width(start) if start else None,
            gives=None if last else self._width(end),
        )

    def _packed(self, made: dict[fx.Node, Any], end: int, tracer: fx.proxy.TracerBase) -> Any:
        pieces: list[Any] = []
        for node in self._crossing(end):
            tensor, axis = fx.Proxy(made[node], tracer), self._row_axis(node)
            pieces.append((tensor.transpose(0, axis) if axis else tensor).reshape(-1, self._values(node)))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)

    def _unpacked(self, packed: Any, start: int) -> dict[fx.Node, Any]:
        made, crossing, at = {}, self._crossing(start), 0
        for node in crossing:
            shape, axis = list(self._trace.small[node].shapes[0]), self._row_axis(node) or 0
            shape[axis], shape[0] = shape[0], -1
            piece = packed[:, at : (at := at + self._values(node))] if len(crossing) > 1 else packed
            piece = piece.reshape(shape).transpose(0, axis) if axis else piece.reshape(shape)
            # A copy, since the next operation may work in place.
            made[node] = piece.clone(memory_format=torch.contiguous_format).node
        return made


def _listed(names: list[str | None], title: str) -> str:
    if not names:
        return NO_CUT
    return f"{title}: {', '.join(map(str, names))}."


def _per_row(small: Any, large: Any) -> int:
    """How much a whole number grows with each row, if it is in proportion to the batch; else 0."""
    fits = isinstance(small, int) and small * TRIAL_ROWS[1] == large * TRIAL_ROWS[0]
    return small // TRIAL_ROWS[0] if fits else 0


def _follows_rows(small: Any, large: Any) -> bool:
    """Whether this is a size, a type or the like, which the other side can work out from its own batch."""
    if isinstance(small, tuple | list):
        return len(small) == len(large) and all(map(_follows_rows, small, large))
    return not isinstance(small, float) and (small == large or bool(_per_row(small, large)))


def _for_rows(graph: fx.Graph, given: fx.Node, small: Any, large: Any) -> Any:
    if isinstance(small, tuple | list):
        return tuple(_for_rows(graph, given, *pair) for pair in zip(small, large, strict=True))
    if isinstance(small, torch.device):
        return graph.call_function(getattr, (given, "device"))
    if small == large:
        return small
    return graph.call_function(operator.mul, (graph.call_method("size", (given, 0)), _per_row(small, large)))
