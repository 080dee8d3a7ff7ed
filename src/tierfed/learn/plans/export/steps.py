"""What a plan's graphs compute, as functions of tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _BatchNorm

from tierfed.learn.network import Network
from tierfed.learn.step import Objective, scores_of

Step = Callable[..., dict[str, Tensor]]


def _onward(outputs: Any, y: Tensor) -> Tensor:
    values, penalty = outputs if isinstance(outputs, tuple) else (outputs, 0)
    loss: Tensor = (values * y).sum() + penalty
    return loss


# For layers that others follow. With the gradient of their outputs as `y`, this has the whole loss's gradient.
ONWARD = Objective(_onward)


def replica(network: Network, *, training: bool, one_row: bool = False) -> nn.Module:
    module = network.replica(training=training).cpu()
    for layer in module.modules():
        if one_row and isinstance(layer, _BatchNorm):
            layer.training = False  # One row has no variance, so it uses the running statistics.
    return module


def _state(network: Network, weights: Tensor) -> dict[str, Tensor]:
    slots, state = network.parameters + network.buffers, {}
    parts = weights.split([slot.span.stop - slot.span.start for slot in slots]) if slots else ()
    for slot, part in zip(slots, parts, strict=True):
        values = part.view(slot.shape).clone()
        if slot.span.start < network.trainable:
            state[slot.name] = values
        elif (origin := network.module.get_buffer(slot.name)).is_floating_point():
            state[slot.name] = values.to(origin.dtype)
        else:
            state[slot.name] = values.round().to(origin.dtype) + origin
    return state


def _flat(tensors: Any, dtype: torch.dtype) -> Tensor:
    return torch.cat([tensor.reshape(-1).to(dtype) for tensor in tensors])


def _new_buffers(network: Network, state: dict[str, Tensor]) -> dict[str, Tensor]:
    if network.size == network.trainable:
        return {}
    pairs = ((state[slot.name], network.module.get_buffer(slot.name)) for slot in network.buffers)
    changed = (new if origin.is_floating_point() else new - origin for new, origin in pairs)
    return {"buffers": _flat(changed, network.dtype)}


def gradients_of(loss: Tensor, leaves: list[Tensor]) -> list[Tensor]:
    return list(torch.autograd.grad(loss, leaves, materialize_grads=True)) if leaves else []


def training(network: Network, objective: Objective, module: nn.Module, *, inward: bool = False) -> Step:
    def step(weights: Tensor, x: Tensor, y: Tensor, shift: Tensor | None = None) -> dict[str, Tensor]:
        state, x = _state(network, weights), x.clone().requires_grad_() if inward else x
        parameters = [state[slot.name].requires_grad_() for slot in network.parameters]
        loss = objective.of_batch(functional_call(module, state, (x,)), y, shift)
        gradients = gradients_of(loss, parameters + [x] * inward)
        results = {"loss": loss.to(network.dtype)} | ({"inward": gradients.pop()} if inward else {})
        results |= {"gradient": _flat(gradients, network.dtype)} if gradients else {}
        return results | _new_buffers(network, state)

    return step


def forward(network: Network, module: nn.Module) -> Step:
    @torch.no_grad()
    def step(weights: Tensor, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        return {"outputs": scores_of(functional_call(module, _state(network, weights), (x,)))}

    return step


def row_gradients(network: Network, objective: Objective, module: nn.Module) -> Step:
    def loss(state: dict[str, Tensor], row: Tensor, label: Tensor) -> Tensor:
        return objective.of_batch(functional_call(module, state, (row[None],)), label[None])

    def step(weights: Tensor, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        state = _state(network, weights)
        copies = {name: value.expand(len(x), *value.shape).requires_grad_() for name, value in state.items()}
        total = torch.vmap(loss)(copies, x, y).sum()
        gradients = torch.autograd.grad(total, list(copies.values()), materialize_grads=True)
        return {"gradient": torch.cat([gradient.reshape(len(x), -1) for gradient in gradients], 1)}

    return step


def scores_by_row(outputs: Any, rows: int) -> Tensor | None:
    try:
        scores = scores_of(outputs)
    except AttributeError:
        return None
    return scores if scores.shape[:1] == (rows,) else None


def prediction(network: Network, objective: Objective, module: nn.Module) -> Step:
    @torch.no_grad()
    def step(weights: Tensor, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        outputs = functional_call(module, _state(network, weights), (x,))
        results = {"loss": objective.of_batch(outputs, y).to(network.dtype)}
        scores = scores_by_row(outputs, len(x))
        return results if scores is None else results | {"outputs": scores.to(network.dtype)}

    return step
