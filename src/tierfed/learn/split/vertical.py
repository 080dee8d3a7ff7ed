"""A model whose first linear layer is divided by columns. Its output is the sum of the parties' products."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.errors import InputError
from tierfed.core.pipeline import Front, Piece
from tierfed.core.seeds import Keys
from tierfed.learn.network import Network
from tierfed.learn.setting import seeded
from tierfed.learn.split.cutting import Cutter, Part


def divided(cutter: Cutter, cut: str, columns: Sequence[Ids]) -> list[Part]:
    """A part for each party, which holds these places in a row of input. The first party adds the bias."""
    first = str(cutter.cuts[0].name)
    front, inputs = cutter.parts(first)[0], sum(map(len, columns))
    network, width = front.network, front.gives
    assert width
    if not _is_linear(network, inputs, width):
        raise InputError(
            "A vertical model must begin with a trainable nn.Linear over all columns, for the parties to "
            "divide. Use mlp or linear, or begin your own model so."
        )
    if cut != first:
        raise InputError(
            f"Cannot cut a vertical model at {cut!r}: after its first layer, each value needs every party's "
            f"columns. Cuts that work: {first}."
        )
    matrix, bias = front.places[: width * inputs].reshape(width, inputs), front.places[width * inputs :]
    parts = []
    for own in columns:
        with seeded(0):
            layer = nn.Linear(len(own), width, bias=bool(len(bias)), dtype=network.input_dtype)
        parts.append(Part(Network(layer, network.device), np.append(matrix[:, own], bias), None, width))
        bias = bias[:0]
    return parts


@torch.no_grad()
def _is_linear(front: Network, inputs: int, width: int) -> bool:
    shapes = [tuple(slot.shape) for slot in front.parameters + front.buffers]
    if shapes not in ([(width, inputs)], [(width, inputs), (width,)]):
        return False
    rng = np.random.default_rng(0)
    weights, x = rng.standard_normal(front.size), front.tensor(rng.standard_normal((4, inputs)))
    with seeded(0, front.device):
        found = front.write(front.replica(training=True), weights)(x.clone())
    expected = nn.functional.linear(x, *(tensor.to(x.dtype) for tensor in front.split(weights)))
    return torch.allclose(found, expected, 1e-2, 1e-2)


class Parties:
    """The fronts of all parties as one piece. Their products lie side by side, as the edge receives them."""

    def __init__(self, fronts: Sequence[Front], columns: Sequence[Ids]) -> None:
        self._parties = list(zip(fronts, columns, strict=True))

    def forward(self, x: Array, key: Keys) -> Floats:
        return np.hstack([front.forward(x[:, own], key) for front, own in self._parties])

    def backward(self, x: Array, gradient: Floats, key: Keys) -> None:
        for (front, own), share in zip(self._parties, np.hsplit(gradient, len(self._parties)), strict=True):
            front.backward(x[:, own], share, key)


class Adding:
    """The edge's piece behind the parties. It adds their products, so each gets the same gradient."""

    def __init__(self, piece: Piece, parties: int) -> None:
        self._piece, self._parties = piece, parties

    def _sum(self, x: Array) -> Floats:
        total: Floats = x.reshape(len(x), self._parties, -1).sum(axis=1)
        return total

    def forward(self, x: Array, key: Keys) -> Floats:
        return self._piece.forward(self._sum(x), key)

    def backward(self, x: Array, gradient: Floats, key: Keys) -> Floats:
        passed = self._piece.backward(self._sum(x), gradient, key)
        assert passed is not None
        return np.tile(passed, self._parties)

    def learn(self, x: Floats, y: Array, key: Keys) -> tuple[float, Floats]:
        loss, gradient = self._piece.learn(self._sum(x), y, key)
        return loss, np.tile(gradient, self._parties)
