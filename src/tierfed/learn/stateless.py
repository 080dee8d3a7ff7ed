"""Under privacy a row may reach the model only through its clipped gradient, never through stored state."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from tierfed.core.errors import InputError


def refuse_batch_norm(module: nn.Module) -> None:
    """Frozen batch norm is only a fixed scale and shift, and passes."""
    for name, layer in module.named_modules():
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
            raise InputError(
                f"Layer {name!r} is batch norm, which mixes rows and keeps their exact statistics. "
                "For private training, replace it with GroupNorm or LayerNorm."
            )


@contextmanager
def writes_refused(module: nn.Module) -> Iterator[None]:
    """Raises InputError if the block changes a parameter or a buffer."""

    def tensors() -> dict[str, Tensor]:
        return {**dict(module.named_parameters()), **dict(module.named_buffers())}

    values = {name: tensor.detach().to_dense().clone() for name, tensor in tensors().items()}
    # Versions also show a write that happened to change nothing this time, as `max_norm` often does.
    versions = {name: parameter._version for name, parameter in module.named_parameters()}
    yield
    for name, tensor in tensors().items():
        if (
            name not in values
            or tensor.shape != values[name].shape
            or tensor._version != versions.get(name, tensor._version)
            or not torch.allclose(tensor.to_dense(), values[name], 0, 0, equal_nan=True)
        ):
            raise InputError(
                f"The model changes {name!r} as rows pass through it, which no noise would protect. "
                "For private training, turn off that layer's running statistics, `max_norm` or the like."
            )


@contextmanager
def writes_undone(module: nn.Module) -> Iterator[None]:
    """Puts back every layer's attributes and buffers, which a model may write for some values only."""
    attributes = [(vars(layer), vars(layer).copy()) for layer in module.modules()]
    buffers = [
        (layer._buffers, name, buffer, buffer.clone())
        for layer in module.modules()
        for name, buffer in layer._buffers.items()
        if buffer is not None
    ]
    try:
        yield
    finally:
        for current, before in attributes:
            current.clear()
            current.update(before)
        for owner, name, buffer, values in buffers:
            buffer.data = values
            owner[name] = buffer
