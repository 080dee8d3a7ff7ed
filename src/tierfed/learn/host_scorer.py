"""The model that places tasks, and its loss. `placement/scorer.py` runs the same weights in NumPy.

FLOM (Wu and Li 2022, since retracted) convolves across neighbouring hosts, so its answer depends on their order
and number. Here each kernel spans one host's features and slides along the hosts, so neither matters.
"""

import torch
from torch import Tensor, nn

_WIDTHS = (32, 64)
_DROPOUT = 0.1  # At the deepest layer. Shallower ones drop less.
_CATEGORIES = 4
_LOAD_ABOVE_POOL, _OF_THE_TASK = 22, slice(8, 16)
# Disk and network requests. A history may have none, and a weight that is never trained must not be noise.
_OFTEN_ABSENT = [10, 11, 14, 15]
_TEMPERATURE = 0.0003
_CATEGORY_GAIN = 4  # Lets the small category branch become sure of itself in the few steps that it gets.


class HostScorer(nn.Module):
    """From [row, feature, host] to a score for each host, followed by the logits of the task's category."""

    def __init__(self, features: int) -> None:
        super().__init__()
        sizes = (features, *_WIDTHS)
        self.hidden = nn.ModuleList(nn.Conv1d(sizes[n], sizes[n + 1], 1) for n in range(len(_WIDTHS)))
        self.dropouts = nn.ModuleList(
            nn.Dropout(_DROPOUT * (n + 1) / len(_WIDTHS)) for n in range(len(_WIDTHS))
        )
        self.head = nn.Conv1d(_WIDTHS[-1], 1, 1)
        # A branch of its own, since the regret's far larger gradients would drown it in shared layers.
        self.category = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, _CATEGORIES))
        with torch.no_grad():
            self.get_parameter("hidden.0.weight")[:, _OFTEN_ABSENT] = 0
            self.get_parameter("category.0.weight")[:, [at - _OF_THE_TASK.start for at in _OFTEN_ABSENT]] = 0
            self.head.weight.zero_()

    def forward(self, x: Tensor) -> Tensor:
        values = x
        for layer, dropout in zip(self.hidden, self.dropouts, strict=True):
            # One mask for all of a row's hosts, or the noise would differ between the hosts being compared.
            values = layer(values).relu()
            values = values * dropout(torch.ones_like(values[:, :, :1]))
        # The untrained model is therefore the rule that picks the least loaded host.
        scores = self.head(values)[:, 0] - x[:, _LOAD_ABOVE_POOL]
        return torch.cat([scores, _CATEGORY_GAIN * self.category(x[:, _OF_THE_TASK].mean(2))], 1)


def scorer(shape: tuple[int, ...], outputs: int) -> nn.Module:
    """Stored runs name this factory, so what it builds must never change."""
    return HostScorer(shape[0])


def loss(outputs: Tensor, y: Tensor) -> Tensor:
    """The regret to expect from choosing by the scores, with a bonus for doubt; and the category's error."""
    chances = outputs[:, :-_CATEGORIES].log_softmax(1)
    regret = (chances.exp() * (y[:, :-_CATEGORIES] / _TEMPERATURE + chances)).sum(1)
    category = -(outputs[:, -_CATEGORIES:].log_softmax(1) * y[:, -_CATEGORIES:]).sum(1)
    return (regret + category).mean()
