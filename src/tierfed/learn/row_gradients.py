"""One parameter's gradient for every row of a batch, in the cheapest form that gives norms and sums.

A linear layer's gradient for a row is a sum of outer products of its inputs and output gradients. Its norm
follows from those factors without building it (Goodfellow 2015; "ghost" norms, Li et al. 2022), and so does
the weighted sum over rows, which saves a second backward pass (Bu et al. 2023).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self, TypeAlias

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn import functional

from tierfed.learn.cpu_kernels import product

Windows: TypeAlias = tuple[tuple[int, int, int], ...]  # A kernel's size, stride and dilation on each axis.
_CACHED_VALUES = 1 << 18


@dataclass
class Dense:
    """Gradients written out, as [rows, ...], with the parameter's second axis last if `channels_last`."""

    values: Tensor
    channels_last: bool = False

    def norms(self) -> Tensor:
        norms: Tensor = vector_norm(self.values.reshape(len(self.values), -1), dim=1)
        return norms

    def total(self, weights: Tensor) -> Tensor:
        flat = weights.to(self.values.dtype) @ self.values.reshape(len(weights), -1)
        total = flat.view(self.values.shape[1:])
        return total.movedim(-1, 1) if self.channels_last else total

    def dense(self) -> "Dense":
        return self

    def only(self, rows: Tensor) -> Self:
        return replace(self, values=self.values[rows])


@dataclass
class Outer:
    """The sum over places of gradient x input, from [rows, places, outputs] and [rows, places, inputs]."""

    inputs: Tensor
    gradients: Tensor
    shape: tuple[int, ...]  # Of one row's gradient, with a convolution's input channels last.

    def norms(self) -> Tensor:
        if self.inputs.shape[1] == 1:
            norms: Tensor = vector_norm(self.inputs, dim=(1, 2)) * vector_norm(self.gradients, dim=(1, 2))
            return norms
        return _ghost_norms(self, self.inputs @ self.inputs.mT)

    def total(self, weights: Tensor) -> Tensor:
        scaled = self.gradients * weights.to(self.gradients.dtype)[:, None, None]
        return product(scaled.flatten(0, 1).T, self.inputs.flatten(0, 1).T).view(self.shape).movedim(-1, 1)

    def dense(self) -> Dense:
        return Dense(
            (self.gradients.mT @ self.inputs).view(-1, *self.shape), channels_last=len(self.shape) > 2
        )

    def only(self, rows: Tensor) -> Self:
        return replace(self, inputs=self.inputs[rows], gradients=self.gradients[rows])


@dataclass
class Lookup:
    """An embedding's gradients [rows, places, width] for the entries `inputs` [rows, places]."""

    inputs: Tensor
    gradients: Tensor
    shape: tuple[int, ...]

    def norms(self) -> Tensor:
        return _ghost_norms(self, self.inputs[:, :, None] == self.inputs[:, None, :])

    def total(self, weights: Tensor) -> Tensor:
        scaled = self.gradients * weights.to(self.gradients.dtype)[:, None, None]
        return scaled.new_zeros(self.shape).index_add_(0, self.inputs.flatten(), scaled.flatten(0, 1))

    def dense(self) -> Dense:
        zeros = self.gradients.new_zeros(len(self.inputs), *self.shape)
        return Dense(zeros.scatter_add_(1, self.inputs[..., None].expand_as(self.gradients), self.gradients))

    def only(self, rows: Tensor) -> Self:
        return replace(self, inputs=self.inputs[rows], gradients=self.gradients[rows])


RowGradients: TypeAlias = Dense | Outer | Lookup


def joined(uses: Sequence[RowGradients]) -> RowGradients:
    """The sum of a parameter's gradients from each of its uses, written out only where that is cheaper."""
    whole = uses[0]
    if len(uses) > 1:
        alike = [use for use in uses if not isinstance(use, Dense) and type(use) is type(whole)]
        if isinstance(whole, Dense) or len(alike) < len(uses):
            dense = [use.dense() for use in uses]
            values = [use.values.movedim(-1, 2) if use.channels_last else use.values for use in dense]
            return Dense(sum(values[1:], start=values[0]))
        inputs, gradients = (
            torch.cat(each, 1) for each in zip(*((u.inputs, u.gradients) for u in alike), strict=True)
        )
        whole = replace(whole, inputs=inputs, gradients=gradients)
    if isinstance(whole, Dense):
        return whole
    places, outputs = whole.gradients.shape[1:]
    if isinstance(whole, Lookup):
        return whole if places <= whole.shape[0] else whole.dense()
    return whole if _stays_factored(places, whole.inputs.shape[2], outputs) else whole.dense()


def convolved(images: Tensor, gradients: Tensor, padding: Sequence[int], windows: Windows) -> Outer | Dense:
    """A kernel's gradients, from inputs [rows, n, channels, *size] and gradients [rows, places, outputs].

    `padding` is in the order of `functional.pad`.
    """
    rows, places, outputs = gradients.shape
    shape = (outputs, *(size for size, _, _ in windows), images.shape[2])
    width = math.prod(shape[1:])

    def seen(images: Tensor) -> Tensor:
        return _patches(images.flatten(0, 1), padding, windows).reshape(len(images), places, width)

    if _stays_factored(places, width, outputs):
        return Outer(seen(images), gradients, shape)
    # Patches are many times the size of the images, so they are made and used while they are in the cache.
    values, step = gradients.new_empty(rows, outputs, width), max(1, _CACHED_VALUES // (places * width))
    for some, theirs, out in zip(
        images.split(step), gradients.mT.split(step), values.split(step), strict=True
    ):
        torch.bmm(theirs, seen(some), out=out)
    return Dense(values.view(rows, *shape), channels_last=True)


def _stays_factored(places: int, width: int, outputs: int) -> bool:
    # Ghost norms cost places^2 * (width + outputs) more products; writing out costs about 8 for each value.
    quicker = places**2 * (width + outputs) < 8 * width * outputs
    much_smaller = 4 * places * (width + outputs) < width * outputs
    return places == 1 or quicker or much_smaller


def _patches(images: Tensor, padding: Sequence[int], windows: Windows) -> Tensor:
    """What a kernel sees of [n, channels, *size]: for each image, [*places, *kernel, channels]."""
    images = images.movedim(1, -1)
    images = functional.pad(images, (0, 0, *padding)) if any(padding) else images.contiguous()
    # A strided copy is quick only where it moves long runs of memory.
    if images.shape[-1] >= 8:
        return _unfolded(images, windows)
    return images.flatten(1).index_select(1, _positions(images.shape[1:], windows, images.device))


def _unfolded(images: Tensor, windows: Windows) -> Tensor:
    for axis, (size, stride, dilation) in enumerate(windows, start=1):
        images = images.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return images.movedim(len(windows) + 1, -1)


@lru_cache(maxsize=16)
def _positions(shape: torch.Size, windows: Windows, device: torch.device) -> Tensor:
    return _unfolded(torch.arange(shape.numel(), device=device).view(1, *shape), windows).flatten()


def _ghost_norms(factors: Outer | Lookup, overlaps: Tensor) -> Tensor:
    terms = (factors.gradients @ factors.gradients.mT).mul_(overlaps)
    squares = terms.sum((1, 2))
    norms = squares.sqrt()
    # Where large terms cancel, rounding could understate the norm and let a row past the clip.
    doubtful = squares < 1e-3 * terms.diagonal(dim1=1, dim2=2).sum(1)
    for row in doubtful.nonzero():
        norms[row] = factors.only(row).dense().norms()
    return norms
