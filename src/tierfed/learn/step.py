"""The training step: a loss for a batch, and what an optimiser does with its gradient.

Both work on one device's tensors or on a cohort's, stacked, so every executor runs this same code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tierfed.core.work import Recipe

Loss = Callable[[Any, Tensor], Tensor]


def scores_of(outputs: Any) -> Tensor:
    """The tensor to score, from a model that may return a tuple, or a dict or object with `logits`."""
    first: Any = outputs[0] if isinstance(outputs, tuple | list) else outputs
    scores: Tensor = outputs.get("logits") if isinstance(outputs, dict) else getattr(outputs, "logits", first)  # type: ignore[assignment]
    return scores if scores.dtype in (torch.float32, torch.float64) else scores.float()


@dataclass(frozen=True)
class Objective:
    """Cross-entropy for whole-number labels and squared error for others, or the user's own loss."""

    custom: Loss | None = None

    def of_rows(self, outputs: Any, y: Tensor, shift: Tensor | None = None) -> Tensor:
        """One loss a row. `shift` is added to the logits."""
        if self.custom is not None:
            custom = self.custom
            return torch.vmap(lambda row, label: custom(row[None], label[None]).mean())(outputs, y)
        scores = scores_of(outputs)
        if y.is_floating_point():
            errors = (scores.reshape(y.shape) - y).square()
            return errors if y.dim() == 1 else errors.flatten(1).mean(1)
        if y.dim() > 1:
            return functional.cross_entropy(scores, y, reduction="none").flatten(1).mean(1)
        if scores.dim() == 1 or scores.shape[1] == 1:
            return functional.binary_cross_entropy_with_logits(
                scores.reshape(y.shape), y.to(scores.dtype), reduction="none"
            )
        scores = scores if shift is None else scores + shift
        return -scores.log_softmax(1).gather(1, y[:, None])[:, 0]

    def of_batch(self, outputs: Any, y: Tensor, shift: Tensor | None = None) -> Tensor:
        if self.custom is not None:
            return self.custom(outputs, y).mean()
        scores = scores_of(outputs)
        if not y.is_floating_point() and scores.dim() > 1 and scores.shape[1] > 1:
            return functional.cross_entropy(scores if shift is None or y.dim() > 1 else scores + shift, y)
        return self.of_rows(outputs, y, shift).mean()


class Descent:
    """One turn of an optimiser over `weights`, in place. Its state starts afresh with each turn."""

    def __init__(self, recipe: Recipe, lr: float, weights: list[Tensor], drift: list[Tensor] | None) -> None:
        self.recipe, self.lr, self.weights = recipe, lr, weights
        self._drift = drift or []
        self._start = [w.clone() for w in weights] if recipe.pull else []
        adam = recipe.optimizer == "adam"
        self._first = [torch.zeros_like(w) for w in weights] if adam or recipe.momentum else []
        self._second = [torch.zeros_like(w) for w in weights] if adam else []
        self._count = torch.zeros((), device=weights[0].device)

    def narrow(self, devices: int) -> None:
        """Go on with only the first `devices` of a stack. The others have run out of rows."""
        self.weights, self._drift, self._start, self._first, self._second = (
            [tensor[:devices] for tensor in tensors]
            for tensors in (self.weights, self._drift, self._start, self._first, self._second)
        )

    def step(self, gradients: Sequence[Tensor]) -> None:
        recipe, weights, change = self.recipe, self.weights, list(gradients)
        if self._drift:
            change = list(torch._foreach_add(change, self._drift))
        if recipe.pull:
            change = list(
                torch._foreach_add(change, torch._foreach_sub(weights, self._start), alpha=recipe.pull)
            )
        if recipe.optimizer == "adam":
            self._adam(change)
            return
        if recipe.weight_decay:
            change = list(torch._foreach_add(change, weights, alpha=recipe.weight_decay))
        if recipe.momentum:
            torch._foreach_mul_(self._first, recipe.momentum)
            torch._foreach_add_(self._first, change)
            change = self._first
        torch._foreach_add_(weights, change, alpha=-self.lr)

    def _adam(self, gradients: list[Tensor]) -> None:
        # The fused kernel walks raw memory, so each gradient must be laid out as its weight is.
        laid_out = [
            g if g.stride() == w.stride() else torch.empty_like(w).copy_(g)
            for g, w in zip(gradients, self.weights, strict=True)
        ]
        self._count += 1
        torch._fused_adamw_(
            self.weights,
            laid_out,
            self._first,
            self._second,
            [],
            [self._count] * len(laid_out),
            lr=self.lr,
            beta1=0.9,
            beta2=0.999,
            weight_decay=self.recipe.weight_decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )
