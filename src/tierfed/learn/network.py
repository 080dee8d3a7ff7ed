"""A user's module seen as one flat vector of weights: trainable parameters first, then buffers."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.errors import InputError


@dataclass(frozen=True)
class Slot:
    name: str
    shape: torch.Size
    span: slice


def _is_frozen(module: nn.Module) -> bool:
    own = list(module.parameters(recurse=False))
    return isinstance(module, _NormBase) and bool(own) and not any(p.requires_grad for p in own)


def clone(module: nn.Module, *, sharing: bool = False) -> nn.Module:
    """With `sharing`, the copy's parameters use the same memory, so it costs the same for any size of model."""
    # Weight norm and its kin keep a computed tensor as an attribute, which deepcopy alone refuses.
    computed = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    shared = [p for p in module.parameters() if sharing and type(p) is nn.Parameter]
    return copy.deepcopy(
        module, computed | {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in shared}
    )


class Network:
    """Frozen parameters, and the statistics of frozen norm layers, are not in the vector: they never travel.

    A tied weight is in it once. An integer buffer is in it as its change since the start, which a float
    holds exactly. The vector is float32, also for half-precision modules, or float64 if the module is.
    """

    def __init__(
        self, module: nn.Module, device: torch.device | None = None, *, sharing: bool = False
    ) -> None:
        """`sharing` is for a network whose weights are never written: it and its replicas use `module`'s."""
        if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
            raise InputError(
                "A TorchScript module cannot be trained here. Give the module that it was made from."
            )
        self.module, self._sharing = clone(module, sharing=sharing).cpu(), sharing
        # Of PyTorch's own layers only embeddings take integers, so for the others those are just numbers.
        self._floats_only = all(
            type(layer).__module__.startswith("torch.nn.")
            and not isinstance(layer, nn.Embedding | nn.EmbeddingBag)
            for layer in module.modules()
        )
        self.device = device or torch.device("cpu")
        trainable = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
        if not trainable:
            raise InputError("The model has no trainable parameters. Set requires_grad on some of them.")
        if any(p.is_complex() for p in trainable.values()):
            raise InputError(
                "The model has complex parameters. Store them as pairs, with torch.view_as_real."
            )
        stored = self.module.state_dict()
        buffers = {
            name: buffer
            for name, buffer in self.module.named_buffers()
            if name in stored
            and buffer.dtype != torch.bool
            and not buffer.is_complex()
            and bool(buffer.isfinite().all())
            and not _is_frozen(self.module.get_submodule(name.rpartition(".")[0]))
        }
        slots, end = [], 0
        for name, tensor in (trainable | buffers).items():
            slots.append(Slot(name, tensor.shape, slice(end, end := end + tensor.numel())))
        self.parameters, self.buffers = slots[: len(trainable)], slots[len(trainable) :]
        self.trainable, self.size = self.parameters[-1].span.stop, end
        self.input_dtype = next(self.module.parameters()).dtype
        wide = any(p.dtype == torch.float64 for p in trainable.values())
        self.dtype = torch.float64 if wide else torch.float32
        self._origins = {name: b.clone() for name, b in buffers.items() if not b.is_floating_point()}

    @property
    def has_batch_norm(self) -> bool:
        """Whether training mixes rows, or keeps statistics of them, in a norm layer."""
        return any(
            isinstance(layer, _NormBase)
            and not (_is_frozen(layer) and layer.track_running_stats)
            and (layer.track_running_stats or isinstance(layer, nn.modules.batchnorm._BatchNorm))
            for layer in self.module.modules()
        )

    def replica(self, *, training: bool) -> nn.Module:
        module = clone(self.module, sharing=self._sharing).to(self.device).train(training)
        for layer in module.modules():
            if _is_frozen(layer):
                layer.eval()
        return module

    def part(self, whole: nn.Module, part: nn.Module) -> tuple["Network", Ids]:
        """The network of `part`, which shares tensors with the replica `whole`, and its places in this vector."""
        names = {id(t): name for name, t in (*part.named_parameters(), *part.named_buffers())}
        own, places = copy.copy(self), [np.zeros(0, np.int64)]
        own.module, own.parameters, own.buffers, own.size, own._origins = part, [], [], 0, {}
        for slots, kept, find in (
            (self.parameters, own.parameters, whole.get_parameter),
            (self.buffers, own.buffers, whole.get_buffer),
        ):
            for slot in slots:
                if name := names.get(id(find(slot.name))):
                    kept.append(Slot(name, slot.shape, slice(own.size, own.size + slot.shape.numel())))
                    places.append(np.arange(slot.span.start, slot.span.stop))
                    own.size += slot.shape.numel()
                    if slot.name in self._origins:
                        own._origins[name] = self._origins[slot.name]
        own.trainable = sum(slot.shape.numel() for slot in own.parameters)
        return own, np.concatenate(places)

    def _tensors(self, module: nn.Module) -> list[tuple[Slot, Tensor]]:
        # Looked up afresh, since a forward pass may replace a buffer.
        held = [(slot, module.get_parameter(slot.name).data) for slot in self.parameters]
        return held + [(slot, module.get_buffer(slot.name)) for slot in self.buffers]

    def read(self, module: nn.Module | None = None) -> Floats:
        vector = torch.empty(self.size, dtype=self.dtype)
        for slot, tensor in self._tensors(self.module if module is None else module):
            origin = self._origins.get(slot.name)
            vector[slot.span].view(slot.shape).copy_(tensor if origin is None else tensor.cpu() - origin)
        return vector.numpy()

    def write(self, module: nn.Module, weights: Floats) -> nn.Module:
        vector = torch.from_numpy(weights)
        for slot, tensor in self._tensors(module):
            values, origin = vector[slot.span].view(slot.shape), self._origins.get(slot.name)
            tensor.copy_(values if origin is None else origin + values.round().to(origin.dtype))
        return module

    def holding(self, weights: Floats) -> nn.Module:
        """A new module on the CPU with these weights, ready to predict."""
        return self.write(clone(self.module), weights).eval()

    def split(self, vectors: Floats) -> list[Tensor]:
        """Views of the trainable parameters in a vector, or in each of a stack of vectors."""
        whole = torch.from_numpy(vectors).to(self.device, self.dtype)
        return [whole[..., s.span].view(whole.shape[:-1] + s.shape) for s in self.parameters]

    def tensor(self, values: Array) -> Tensor:
        """Inputs for the model. Floats take its precision."""
        tensor = torch.from_numpy(np.require(values, requirements=["C", "W"]))
        return tensor.to(
            self.device, self.input_dtype if self._floats_only or tensor.is_floating_point() else None
        )

    def labels(self, values: Array) -> Tensor:
        tensor = torch.from_numpy(np.require(values, requirements=["C", "W"]))
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else torch.int64)


def load_state(module: nn.Module, state: Mapping[str, Tensor], source: str) -> nn.Module:
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(
            f"The weights in {source} are for another model. Use the same one. {error}"
        ) from error
    return module
