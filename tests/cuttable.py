"""Small models that are awkward to cut, each with the shape of a row. They are float64, so errors stand out."""

import torch
from resnet18 import ResNet18
from torch import nn
from torch.nn import functional


def layers():
    return nn.Sequential(
        nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(0.3), nn.Linear(8, 6),
        nn.Dropout(0.2), nn.Tanh(), nn.Linear(6, 3),
    )  # fmt: skip


class LongSkip(nn.Module):
    """An early result, and the batch's size, are used again at the end. One layer is never used."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(5, 6), nn.Linear(6, 6), nn.Linear(6, 6)
        self.last, self.spare = nn.Linear(12, 3), nn.Linear(2, 2)
        self.gain = nn.Parameter(torch.rand(6))

    def forward(self, x, mask=None):
        rows = x.size(0)
        early = self.first(x if mask is None else x * mask)
        hidden = functional.dropout(self.second(early.tanh()), 0.25, self.training)
        late = self.third(hidden.relu_()) * self.gain.exp()
        return {"logits": self.last(torch.stack([early, late], 2).view(rows, -1))}


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.one, self.two = nn.Linear(5, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.two.weight = self.one.weight
        self.last = nn.Linear(4, 3)

    def forward(self, x):
        return self.last(self.two(self.one(self.stem(x).tanh()).tanh()).tanh())


class Recurrent(nn.Module):
    """Its state crosses the cut with rows on the second axis."""

    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Linear(2, 4), nn.GRU(4, 5, 2, batch_first=True)
        self.mix, self.last = nn.Linear(5, 5), nn.Linear(5, 3)

    def forward(self, x):
        steps, state = self.gru(self.embed(x))
        return self.last(self.mix(steps.mean(1)).tanh() + state[0])


def transformer():
    blocks = [nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Linear(2, 4), *blocks, nn.Flatten(), nn.Linear(12, 3))


class Moody(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > -1e9 else x


def partly_traceable():
    return nn.Sequential(nn.Linear(5, 4), Moody(4, 4), nn.Tanh(), nn.Linear(4, 3))


def frozen_front():
    net = nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 3))
    net[:2].requires_grad_(False)
    return net


def narrow_resnet():
    return ResNet18((2, 8, 8), 3, width=2, small_images=True)


MODELS = {
    layers: (5,),
    LongSkip: (5,),
    Tied: (5,),
    Recurrent: (3, 2),
    transformer: (3, 2),
    partly_traceable: (5,),
    frozen_front: (5,),
    narrow_resnet: (2, 8, 8),
}


def built(factory):
    torch.manual_seed(0)
    return factory().double()
