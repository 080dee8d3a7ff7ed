"""The sum of clipped gradients that DP-SGD adds noise to (Abadi et al. 2016).

Privacy rests on each row moving the sum by at most the clip, so no row may affect another's gradient. A test
on sample rows cannot show that: think of `if x.max() > 1: x = x / 255`. So a user's code only ever sees a
batch of one row, under `vmap` where it can and in a loop where it cannot.
"""

import math
import secrets
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.linalg import vector_norm

from tierfed.core.errors import InputError
from tierfed.learn.row_gradients import Dense, RowGradients, joined
from tierfed.learn.stacks import StackTaps, layers_of
from tierfed.learn.stateless import refuse_batch_norm, writes_refused, writes_undone
from tierfed.learn.taps import RowTaps, Taps, precise

Method = Literal["stack", "layers", "vmap", "loop"]

_PIECE_VALUES = 1 << 23  # Roughly the most numbers held at once, whatever the batch.
_MOST_ROWS = 1024


class _Missed(RuntimeError):
    """Parameters were used in a way that no tap caught."""

    def __init__(self, places: list[int]) -> None:
        self.places = places


class ClippedGradient:
    """Sums the gradients of a batch's rows, each clipped to one L2 norm over all of `parameters`.

    `row_losses(outputs, y)` gives each row's loss from that row alone. Only the shapes and types of the batch
    `example` are read. `method` says how the sum is found:

    - stack: from the inputs and output gradients of a plain stack of common layers;
    - layers: likewise but under `vmap`, where any other parameter is copied for each row;
    - vmap: with every parameter copied;
    - loop: a row at a time.

    >>> model = nn.Linear(3, 2)
    >>> x, y = torch.randn(8, 3), torch.randint(2, (8,))
    >>> losses = nn.CrossEntropyLoss(reduction="none")
    >>> clipped = ClippedGradient(model, list(model.parameters()), losses, (x, y))
    >>> [tuple(total.shape) for total in clipped(x, y, clip=1.0)], clipped.method
    ([(2, 3), (2,)], 'stack')
    """

    def __init__(
        self,
        module: nn.Module,
        parameters: Sequence[nn.Parameter],
        row_losses: Callable[[Any, Tensor], Tensor],
        example: tuple[Tensor, Tensor],
    ) -> None:
        self._module, self._parameters, self._row_losses = module, list(parameters), row_losses
        names = {
            id(parameter): name for name, parameter in module.named_parameters() if parameter.requires_grad
        }
        distinct = {id(parameter) for parameter in parameters}
        if not distinct or len(distinct) < len(parameters) or not distinct <= names.keys():
            raise InputError(
                "Private training needs the model's trainable parameters: at least one, each once."
            )
        self._names = [names[id(parameter)] for parameter in parameters]
        self._copied: list[int] = []
        self._rows = 1
        self.method: Method = "loop"

        refuse_batch_norm(module)
        generator = torch.Generator().manual_seed(0)
        x, y = (_synthetic(tensor, generator) for tensor in example)
        unused = torch.get_rng_state()
        with torch.enable_grad():
            try:
                activations = self._activations(x, y)
            except InputError:
                raise
            except Exception as error:
                raise InputError(
                    f"Private training tries the model on a made-up row of shape {list(x.shape[1:])}, "
                    f"with values from 0 to 1. It must accept that, but gave {type(error).__name__}: {error}"
                ) from error
            self._random = not torch.equal(unused, torch.get_rng_state())
            self._choose(x, y, activations)

    def __call__(self, x: Tensor, y: Tensor, clip: float) -> list[Tensor]:
        """One new contiguous tensor for each parameter, in at least float32. It has no noise yet."""
        if not 0 < clip < math.inf:
            raise InputError(f"The clipping norm must be a positive number, but it is {clip}.")
        if len(x) != len(y):
            raise InputError(f"A batch has {len(x)} rows but {len(y)} labels.")
        # With a known seed, one more row would shift the dropout masks of all the rows after it.
        if not x.is_cpu:
            torch.manual_seed(secrets.randbits(63))
        elif self._random:
            torch.default_generator.manual_seed(secrets.randbits(63))
        with torch.enable_grad():
            if self.method == "loop" or not len(x):
                return self._looped(x, y, clip)
            if len(x) <= self._rows:
                return self._piece(x, y, clip)
            totals, pieces = self._zeros(), math.ceil(len(x) / self._rows)
            for rows, labels in zip(x.tensor_split(pieces), y.tensor_split(pieces), strict=True):
                _add(totals, self._piece(rows, labels, clip))
            return totals

    def _piece(self, x: Tensor, y: Tensor, clip: float) -> list[Tensor]:
        try:
            return self._batched(x, y, clip)
        except RuntimeError:
            # The model took a path that it did not take on trial. The loop shows real errors.
            return self._looped(x, y, clip)

    def _batched(self, x: Tensor, y: Tensor, clip: float) -> list[Tensor]:
        found = self._row_gradients(x, y)
        if not found:
            return self._zeros()
        with torch.autocast(x.device.type, enabled=False):
            norms = vector_norm(torch.stack([gradients.norms() for gradients in found.values()]), dim=0)
            if not math.isfinite(norms.sum()):
                # A weight of zero would not silence a NaN, and a finite row may only have overflowed.
                sound = norms.isfinite()
                totals = self._looped(x[~sound], y[~sound], clip)
                if sound.any():
                    found = {place: gradients.only(sound) for place, gradients in found.items()}
                    _add(totals, self._totals(found, norms[sound], clip))
                return totals
            return self._totals(found, norms, clip)

    def _totals(self, found: dict[int, RowGradients], norms: Tensor, clip: float) -> list[Tensor]:
        weights = clip / norms.clamp(min=clip)
        return [
            found[place].total(weights).contiguous() if place in found else _zeros(parameter)
            for place, parameter in enumerate(self._parameters)
        ]

    def _forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Taps, list[Tensor]]:
        """The rows' losses, the calls that were caught, and each row's own copy of the other parameters."""
        rows, parameters = len(x), self._parameters
        watched = {id(each): place for place, each in enumerate(parameters) if place not in self._copied}
        if self.method == "stack":
            if (layers := layers_of(self._module)) is None:
                raise RuntimeError("The model is not a plain stack of layers.")
            stack = StackTaps(watched)
            return self._row_losses(stack.run(layers, x), y).reshape(rows), stack, []

        made: list[Taps] = []

        def forward(x: Tensor, y: Tensor, zero: Tensor, *own: Tensor) -> tuple[Tensor, ...]:
            swapped = {self._names[place]: copy for place, copy in zip(self._copied, own, strict=True)}
            with RowTaps(watched, zero) as taps:
                outputs = functional_call(self._module, swapped, (x,)) if own else self._module(x)
            made.append(taps)
            return self._row_losses(outputs, y), *taps.inputs, *taps.probes

        copies = [parameters[place].detach().expand(rows, *parameters[place].shape) for place in self._copied]
        leaves = [leaf.requires_grad_() for leaf in (torch.zeros(rows, device=x.device), *copies)]
        with writes_undone(self._module):
            losses, *tapped = vmap(forward, randomness="different")(x.clone()[:, None], y[:, None], *leaves)
        (taps,) = made
        taps.inputs, taps.probes = tapped[: len(taps.calls)], tapped[len(taps.calls) :]
        return losses, taps, copies

    def _row_gradients(self, x: Tensor, y: Tensor) -> dict[int, RowGradients]:
        """Every row's gradient for each parameter that the loss depends on, from one backward pass."""
        losses, taps, copies = self._forward(x, y)
        gradients = iter(_gradients(losses, [*taps.probes, *copies, *self._parameters]))
        uses: defaultdict[int, list[RowGradients]] = defaultdict(list)
        with torch.autocast(x.device.type, enabled=False):
            for call, seen, gradient in zip(taps.calls, taps.inputs, gradients, strict=False):
                for place, use in () if gradient is None else call.gradients(seen.detach(), gradient):
                    uses[place].append(use)
            for place, gradient in zip(self._copied, gradients, strict=False):
                if gradient is not None:
                    uses[place].append(Dense(precise(gradient)))
            if missed := [place for place, gradient in enumerate(gradients) if gradient is not None]:
                raise _Missed(missed)
            return {place: joined(each) for place, each in uses.items()}

    def _looped(self, x: Tensor, y: Tensor, clip: float) -> list[Tensor]:
        totals = self._zeros()
        for row in range(len(x)):
            with writes_undone(self._module):
                gradients = _gradients(self._loss(x, y, row), self._parameters)
            used = [
                (total, each.to_dense())
                for total, each in zip(totals, gradients, strict=True)
                if each is not None
            ]
            norm = math.hypot(*(float(vector_norm(each, dtype=torch.float64)) for _, each in used))
            if math.isfinite(norm):
                weight = clip / max(norm, clip)
                for total, each in used:
                    total.add_(each, alpha=weight) if weight > 1e-30 else total.add_(each.double() * weight)
        return totals

    def _loss(self, x: Tensor, y: Tensor, row: int) -> Tensor:
        return self._row_losses(self._module(x[row : row + 1].clone()), y[row : row + 1])

    def _zeros(self) -> list[Tensor]:
        return [_zeros(parameter) for parameter in self._parameters]

    def _activations(self, x: Tensor, y: Tensor) -> int:
        """How many values one row gives rise to, from a pass that must leave the model as it was."""
        sizes = [x[0].numel()]

        def count(layer: nn.Module, inputs: Any, output: Any) -> None:
            sizes.append(output.numel() if isinstance(output, Tensor) else 0)

        with writes_undone(self._module), writes_refused(self._module), ExitStack() as hooks:
            for layer in self._module.modules():
                if not isinstance(layer, torch.jit.ScriptModule):
                    hooks.enter_context(layer.register_forward_hook(count))
            self._loss(x, y, 0)
        return sum(sizes)

    def _choose(self, x: Tensor, y: Tensor, activations: int) -> None:
        """Take the first method that runs, and that agrees with the loop once dropout is off."""
        everything = list(range(len(self._parameters)))
        half = any(parameter.dtype.itemsize < 4 for parameter in self._parameters)
        tolerance = 0.05 if half or torch.is_autocast_enabled(x.device.type) else 1e-3
        methods: list[Method] = ["stack", "layers", "vmap"]
        for self.method in methods:
            self._copied = everything if self.method == "vmap" else []
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                try:
                    found = self._row_gradients(x, y)
                except _Missed as missed:
                    if self.method == "stack":
                        continue
                    self._copied = missed.places
                    found = self._row_gradients(x, y)
                with writes_undone(self._module):
                    for layer in self._module.modules():
                        layer.training = False
                    # At so small a clip, every row's norm counts.
                    if not _close(self._batched(x, y, 1e-3), self._looped(x, y, 1e-3), tolerance):
                        continue
                held = sum(
                    t.numel() for each in found.values() for t in vars(each).values() if torch.is_tensor(t)
                )
                self._rows = max(1, min(_MOST_ROWS, _PIECE_VALUES // (3 * activations + 2 * held // len(x))))
                self.method = "vmap" if self._copied == everything else self.method
                return
        self.method = "loop"


def _gradients(losses: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor | None]:
    if not losses.requires_grad:
        return [None] * len(tensors)
    return torch.autograd.grad(losses.sum(), tensors, allow_unused=True)


def _synthetic(like: Tensor, generator: torch.Generator) -> Tensor:
    """Three rows of values from 0 to 1, which are also valid as classes, tokens and probabilities."""
    values = torch.rand(3, *like.shape[1:], generator=generator)
    return (values if like.is_floating_point() else values.round()).to(like)


def _zeros(parameter: Tensor) -> Tensor:
    return precise(parameter.new_zeros(parameter.shape))


def _add(totals: list[Tensor], others: list[Tensor]) -> None:
    for total, other in zip(totals, others, strict=True):
        total += other


def _close(found: list[Tensor], expected: list[Tensor], tolerance: float) -> bool:
    error = math.hypot(*(float(vector_norm(a - b)) for a, b in zip(found, expected, strict=True)))
    return error <= tolerance * math.hypot(*(float(vector_norm(each)) for each in expected))
