"""Rebuilds inputs from updates, by two published techniques."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd

from tierfed.core.arrays import Array, Floats
from tierfed.core.work import Recipe
from tierfed.learn.audit.smooth import Smoothed
from tierfed.learn.network import Network, Slot
from tierfed.learn.step import Descent, Objective

_MOST_NEURONS = 128
# The search's rate, in standard deviations, and the weight of its wish for smooth pictures. Kinks in a model
# of pictures or signals make many false minima, which take long steps to leave.
_GENTLE, _BOLD = (0.3, 0.05), (2.0, 0.5)
# The search starts on a blurred problem and ends on nearly the true one. These are the first and last widths:
_KINKS = (0.3, 0.03)  # of ReLU and pooling,
_SIGNS = (1.0, 0.03)  # and of Adam's sign, in mean gradients.


class Inapplicable(Exception):
    """A technique cannot be tried on this model. The message says why."""


@dataclass(frozen=True)
class Sight:
    """Updates as a server sees them, and what it is granted. Each is a sum of parts, and each part of rows."""

    gradients: Floats  # [updates, trainable], up to a positive factor.
    labels: Array  # [updates, parts, rows, ...]
    shifts: Floats | None = None  # [updates, parts, rows, classes]
    signed: bool = False  # Each part went through Adam, whose first step keeps little but signs.
    clip: float | None = None  # The bound on each part's gradient.


class Inverter:
    """`public` has rows that were in no update. Only their range, mean and spread are used."""

    def __init__(self, network: Network, objective: Objective, public: Array) -> None:
        self._network, self._objective, self._shape = network, objective, public.shape[1:]
        self._whole = public.dtype.kind != "f"
        self._low, self._high, self._mean, self._spread = (
            torch.tensor(summary(public, axis=0 if public.ndim == 2 else None), dtype=network.input_dtype)
            for summary in (np.min, np.max, np.mean, np.std)
        )
        if public.ndim == 2:  # A column's extremes are seldom in a sample, but a flag's are.
            slack = self._spread * torch.from_numpy(~np.isin(public, (0, 1)).all(axis=0))
            self._low, self._high = self._low - slack, self._high + slack
        self.work, self._first = self._probe(network.tensor(public[:2]))

    def _probe(self, x: Tensor) -> tuple[int, tuple[Slot, Slot] | None]:
        """Multiply-adds for a row, and the weight and bias of a linear layer that takes the rows as they are."""
        module, slots = self._network.replica(training=False), {s.name: s for s in self._network.parameters}
        names = {layer: f"{name}." if name else "" for name, layer in module.named_modules()}
        work, direct = [0], []

        def look(layer: Any, inputs: Any, output: Tensor) -> None:
            work.append(output.numel() * layer.weight[0].numel() // len(x))
            own = [slots.get(names[layer] + part) for part in ("weight", "bias")]
            if isinstance(layer, nn.Linear) and inputs and torch.equal(inputs[0], x.reshape(len(x), -1)):
                direct.extend([(own[0], own[1])] if own[0] and own[1] else [])

        for layer in names:
            if isinstance(layer, nn.Linear | _ConvNd):
                layer.register_forward_hook(look)
        with torch.no_grad():
            module(x.clone())
        return max(sum(work), self._network.trainable), direct[0] if direct else None

    def analytic(self, sight: Sight) -> Floats:
        """Candidates [updates, count, ...] from a first linear layer (Phong et al. 2018).

        A neuron's weight gradient is its bias gradient times the input, so their ratio is a mix of the
        batch's rows, and is one row exactly if only that row moved the neuron.
        """
        if self._first is None:
            raise Inapplicable("the model does not begin with a trainable linear layer that has a bias")
        weight, bias = self._first
        gradients = sight.gradients.astype(np.float64)
        weights, biases = gradients[:, weight.span].reshape(-1, *weight.shape), gradients[:, bias.span]
        if math.prod(sight.labels.shape[1:3]) == 1:  # Every neuron saw the same row, so fit them all.
            weights = np.einsum("un,uni->ui", biases, weights)[:, None]
            biases = np.square(biases).sum(axis=1, keepdims=True)
        strongest = np.argsort(-np.abs(biases), axis=1)[:, :_MOST_NEURONS, None]
        ratios = np.take_along_axis(weights / np.where(biases, biases, np.inf)[..., None], strongest, axis=1)
        found: Floats = ratios.reshape(len(ratios), -1, *self._shape)
        return found

    def matching(self, sight: Sight, steps: int) -> Floats:
        """Candidates [updates, count, ...] whose own update points the same way (Geiping et al. 2020)."""
        if self._whole:
            raise Inapplicable("the inputs are whole numbers, which a gradient cannot move")
        try:
            with warnings.catch_warnings(action="ignore"), torch.enable_grad():
                try:
                    return self._match(sight, steps, batched=True)
                except RuntimeError:  # Whatever vmap cannot follow, a loop still can.
                    return self._match(sight, steps, batched=False)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0][:200]
            raise Inapplicable(f"PyTorch cannot differentiate the model twice ({reason})") from error

    def _match(self, sight: Sight, steps: int, *, batched: bool) -> Floats:
        network, (updates, parts, rows) = self._network, sight.labels.shape[:3]
        module = network.replica(training=False)
        for layer in module.modules():
            if (
                isinstance(layer, _BatchNorm)
                and rows > 1
                and all(p.requires_grad for p in layer.parameters())
            ):
                layer.training, layer.track_running_stats = True, False
        smoothed = Smoothed(module, _KINKS[0])
        weights = {slot.name: module.get_parameter(slot.name) for slot in network.parameters}
        detached = {name: weight.detach() for name, weight in weights.items()}
        y = network.labels(sight.labels).flatten(0, 1)
        shifts = () if sight.shifts is None else (network.labels(sight.shifts).flatten(0, 1),)
        seen = network.split(sight.gradients)

        def loss(weights: dict[str, Tensor], x: Tensor, *labels: Tensor) -> Tensor:
            return self._objective.of_batch(functional_call(module, weights, (x.clone(),)), *labels)

        def of_part(x: Tensor, *labels: Tensor) -> tuple[Tensor, ...]:
            if batched:
                return tuple(grad(loss)(detached, x, *labels).values())
            value = self._objective.of_batch(module(x.clone()), *labels)
            return torch.autograd.grad(value, [*weights.values()], create_graph=True, materialize_grads=True)

        def of_parts(x: Tensor) -> list[Tensor]:
            if batched:
                return list(vmap(of_part, randomness="different")(x, y, *shifts))
            return [torch.stack(each) for each in zip(*map(of_part, x, y, *shifts), strict=True)]

        # The search runs in standard deviations from the mean, so that one rate suits all data.
        z = 0.1 * torch.randn(len(y), rows, *self._shape, dtype=network.input_dtype)
        rate, prior = _BOLD if smoothed.kinked and len(self._shape) > 1 else _GENTLE
        descent = Descent(Recipe(0, rows, "adam"), rate, [z], None)
        low, high = (
            (bound - self._mean) / self._spread.clamp(min=1e-30) for bound in (self._low, self._high)
        )
        for step in range(steps):
            done, trial = step / steps, z.detach().requires_grad_()
            smoothed.width, softness = (first * (last / first) ** done for first, last in (_KINKS, _SIGNS))
            made = _as_sent(of_parts(self._mean + self._spread * trial), sight, softness)
            distance = _cosine_distance([each.view(updates, parts, -1).sum(1) for each in made], seen)
            # As the match nears perfection the prior fades, so it never blurs what can be had exactly.
            cost = distance.sum() + prior * (distance.detach().sqrt() * roughness(trial, updates)).sum()
            if not cost.requires_grad:
                raise Inapplicable("no gradient reaches the model's inputs")
            (slope,) = torch.autograd.grad(cost, trial, materialize_grads=True)
            slope = slope.nan_to_num(0, 0, 0)
            descent.lr = rate * (1 + math.cos(math.pi * done)) / 2
            descent.step(
                [slope / slope.flatten(1).norm(dim=1).clamp(min=1e-30).view(-1, *[1] * (z.dim() - 1))]
            )
            z.clamp_(low, high)
        return (self._mean + self._spread * z).double().view(updates, parts * rows, *self._shape).numpy()


def _as_sent(gradients: list[Tensor], sight: Sight, softness: float) -> list[Tensor]:
    """What each part makes of its gradient before the sum."""
    flat = [each.reshape(len(each), -1) for each in gradients]
    if sight.signed:
        sizes = [each.abs() for each in flat]
        return [
            each / (size + softness * size.detach().mean(1, keepdim=True) + 1e-8)
            for each, size in zip(flat, sizes, strict=True)
        ]
    if sight.clip is None:
        return flat
    squares = torch.stack([each.square().sum(1, keepdim=True) for each in flat]).sum(0)
    factors = squares.clamp(min=sight.clip**2).rsqrt()
    return [each * factors for each in flat]


def _cosine_distance(made: list[Tensor], seen: list[Tensor]) -> Tensor:
    """Each tensor counts by its size, or a few large gradients would drown the rest."""
    total = sum(each.shape[1] for each in made)
    likeness = [
        ours.shape[1] / total * torch.cosine_similarity(ours, theirs.reshape(ours.shape), eps=1e-20)
        for ours, theirs in zip(made, seen, strict=True)
    ]
    return (1 - torch.stack(likeness).sum(0)).clamp(min=0)


def roughness(z: Tensor, updates: int) -> Tensor:
    """Total variation along the axes of pictures and signals, for each update. A table's row has none."""
    axes = [axis for axis in range(3, z.dim()) if z.shape[axis] > 1]
    return sum((z.diff(dim=a).abs().reshape(updates, -1).mean(1) for a in axes), start=z.new_zeros(updates))
