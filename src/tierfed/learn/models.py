"""The built-in models. Their norms keep no statistics and never mix rows."""

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tierfed.core.errors import InputError
from tierfed.core.plugins import resolve
from tierfed.data.schema import Schema
from tierfed.learn.network import clone
from tierfed.learn.setting import seeded
from tierfed.learn.step import scores_of

Shape = tuple[int, ...]


def linear(shape: Shape, outputs: int) -> nn.Module:
    layer = nn.Linear(math.prod(shape), outputs)
    # The problem is convex, so there is no symmetry to break, and random weights are only error to undo.
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return nn.Sequential(nn.Flatten(), layer)


def mlp(shape: Shape, outputs: int) -> nn.Module:
    """The norm keeps one learning rate stable for any number of columns."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(shape), 128),
        nn.SiLU(),
        nn.Linear(128, 32),
        nn.LayerNorm(32),
        nn.SiLU(),
        nn.Linear(32, outputs),
    )


def cnn1d(shape: Shape, outputs: int) -> nn.Module:
    """SPEI-FL's model for table rows: two convolutions of width 10, each with a norm and ReLU."""
    if len(shape) > 2:
        raise InputError("cnn1d is for table rows and signals. For images use cnn.")
    channels, length = shape if len(shape) == 2 else (1, shape[0])
    layers: list[nn.Module] = [nn.Flatten(), nn.Unflatten(1, (channels, length))]
    for width in (8, 16):
        # An even kernel with this padding adds one place, so no row is too short.
        layers += [nn.Conv1d(channels, width, 10, padding=5), nn.GroupNorm(1, width), nn.ReLU()]
        channels, length = width, length + 1
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * length, outputs))


def signal_cnn1d(shape: Shape, outputs: int) -> nn.Module:
    """Shortens a window, block by block, until it is at most 4 long. No norm comes first, so loudness counts."""
    channels, length = shape if len(shape) == 2 else (1, shape[0])
    layers: list[nn.Module] = [nn.Conv1d(channels, 16, 7, stride=2, padding=3), nn.ReLU()]
    channels, length = 16, math.ceil(length / 2)
    while length > 4:
        layers += [nn.Conv1d(channels, 24, 5, stride=2, padding=2), nn.ReLU()]
        channels, length = 24, math.ceil(length / 2)
    for layer in layers[::2]:
        assert isinstance(layer, nn.Conv1d)
        nn.init.kaiming_normal_(
            layer.weight, nonlinearity="relu"
        )  # Keeps the signal's size through the blocks.
    head = [nn.Linear(channels * length, 32), nn.LayerNorm(32), nn.SiLU(), nn.Linear(32, outputs)]
    return nn.Sequential(*[nn.Unflatten(1, (1, -1))] * (len(shape) == 1), *layers, nn.Flatten(), *head)


def _image_layers(shape: Shape) -> tuple[list[nn.Module], Shape]:
    if len(shape) == 3:
        return [], shape
    if len(shape) == 2:
        return [nn.Unflatten(1, (1, shape[0]))], (1, *shape)
    raise InputError(f"cnn is for images, and one row here has shape {list(shape)}. Use mlp or cnn1d.")


def cnn(shape: Shape, outputs: int) -> nn.Module:
    """Halves the image, block by block, until it is at most 4 across."""
    layers, (channels, *sides) = _image_layers(shape)
    width = 16
    while True:
        first = width == 16
        layers += [
            nn.Conv2d(channels, width, 5 if first else 3, padding=2 if first else 1),
            nn.MaxPool2d(2, ceil_mode=True),
            nn.GroupNorm(4, width),
            nn.ReLU(),
        ]
        channels, width, sides = width, min(2 * width, 64), [math.ceil(side / 2) for side in sides]
        if max(sides) <= 4:
            return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * math.prod(sides), outputs))


def private_cnn(shape: Shape, outputs: int) -> nn.Module:
    """Small, since every weight gets noise. The norms stop that noise from inflating the activations."""
    layers, (channels, *sides) = _image_layers(shape)
    layers += [nn.Conv2d(channels, 16, 5, stride=2, padding=2), nn.MaxPool2d(2, ceil_mode=True)]
    layers.append(nn.GroupNorm(8, 16, affine=False))
    channels, sides = 16, [math.ceil(side / 4) for side in sides]
    while channels == 16 or max(sides) > 4:
        layers += [nn.ReLU(), nn.Conv2d(channels, 32, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True)]
        channels, sides = 32, [math.ceil(side / 2) for side in sides]
        # A group needs several values to compare, which a tiny image has only across channels.
        layers.append(nn.GroupNorm(16 if math.prod(sides) >= 4 else 1, 32, affine=False))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * math.prod(sides), outputs))


def private_mlp(shape: Shape, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 32), nn.SiLU(), nn.Linear(32, outputs))


Factory = Callable[[Shape, int], nn.Module]
# A stored run names its model by these keys, so what a key builds must never change.
ARCHITECTURES: dict[str, Factory] = {
    "linear": linear,
    "mlp": mlp,
    "cnn": cnn,
    "cnn1d": cnn1d,
    "signal-cnn1d": signal_cnn1d,
    "private-mlp": private_mlp,
    "private-cnn": private_cnn,
}


class Reconstruction(nn.Module):
    """Gives each row's root mean squared error after `autoencoder`. Regressing that on 0 trains it."""

    def __init__(self, autoencoder: nn.Module) -> None:
        super().__init__()
        self.autoencoder = autoencoder

    def forward(self, rows: Tensor) -> Tensor:
        errors = scores_of(self.autoencoder(rows)).flatten(1) - rows.flatten(1)
        return (errors.square().mean(1) + 1e-12).sqrt()


class Jitter(nn.Module):
    """Adds +-0.5 to each value in training. The signs come from dropout, which every executor seeds alike."""

    def __init__(self) -> None:
        super().__init__()
        self.coin = nn.Dropout(0.5)

    def forward(self, rows: Tensor) -> Tensor:
        signs: Tensor = self.coin(torch.ones_like(rows)) - 1
        return rows + signs / 2


def autoencoder(encoder: Factory, shape: Shape, outputs: int) -> nn.Module:
    """Denoising (Vincent et al. 2008): it learns to pull a row towards the normal ones, at any width of code.

    The code is bounded, so a row far outside the usual range cannot be rebuilt either.
    """
    code = min(max(math.isqrt(outputs), 16), 32)
    hidden = 32 if encoder in (private_mlp, private_cnn) else 128
    decoder = [nn.Linear(code, hidden), nn.SiLU()] if encoder is not linear else []
    return nn.Sequential(
        Jitter(), encoder(shape, code), nn.Tanh(), *decoder, nn.Linear(hidden if decoder else code, outputs)
    )


def architecture(model: str, *, private: bool, signal: bool = False) -> str:
    variants = [f"signal-{model}"] * signal + [f"private-{model}"] * private
    return next((name for name in variants if name in ARCHITECTURES), model)


def model_of(architecture: str) -> str:
    """The `model` option that leads to `architecture`."""
    return architecture.rpartition("-")[2] if architecture in ARCHITECTURES else architecture


def for_schema(model: Any, schema: Schema, seed: int) -> nn.Module:
    """As `build`. For anomalies a built-in model is the encoder, and any other must rebuild its input."""
    shape, outputs = schema.input_shape, schema.outputs
    if schema.task != "anomaly" or isinstance(model, Reconstruction):
        return build(model, shape, outputs, seed)
    if isinstance(model, str) and model in ARCHITECTURES:
        return Reconstruction(build(partial(autoencoder, ARCHITECTURES[model]), shape, outputs, seed))
    module = Reconstruction(build(model, shape, outputs, seed))
    try:
        with seeded(seed), torch.no_grad():
            rebuilt = scores_of(clone(module.autoencoder).float().cpu().eval()(torch.zeros(2, *shape)))
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError):
        return module  # The executor's trial says why it cannot run.
    if rebuilt.numel() != 2 * outputs:
        raise InputError(
            f"For anomalies the model must rebuild its input, {outputs:,} values a row, and this one gives "
            f"{list(rebuilt.shape[1:])}. Give an autoencoder, or leave out model."
        )
    return module


def _arguments(factory: Any, shape: Shape, outputs: int) -> tuple[Any, ...]:
    """None for a class or a factory that knows its own sizes."""
    signature = inspect.signature(factory)
    with suppress(TypeError):
        return signature.bind(shape, outputs).args
    with suppress(TypeError):
        return signature.bind().args
    return shape, outputs


def build(model: Any, shape: Shape, outputs: int, seed: int) -> nn.Module:
    """A module from an architecture's name, `package.module:factory`, a factory, or a module."""
    if isinstance(model, str):
        model = ARCHITECTURES.get(model) or resolve(model, "model")
    with seeded(seed):
        try:
            module = model if isinstance(model, nn.Module) else model(*_arguments(model, shape, outputs))
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The model must be an nn.Module, or a factory that works as factory({shape}, {outputs}). "
                f"That call gave {type(error).__name__}: {error}"
            ) from error
        if not isinstance(module, nn.Module):
            raise InputError(f"The model's factory must return an nn.Module, not {type(module).__name__}.")
        if any(map(nn.parameter.is_lazy, module.parameters())):
            module = clone(module).eval()
            example: Tensor = torch.zeros(2, *shape)
            module(example)
    return module
