"""Rebuilds inputs from the activations at a cut, and labels from the gradients that come back across one."""

import math

import numpy as np
import torch

from tierfed.core.arrays import Array, Floats
from tierfed.core.work import Recipe
from tierfed.learn.audit.inversion import roughness
from tierfed.learn.split.cutting import Part
from tierfed.learn.step import Descent, Objective

_RIDGES = 10.0 ** np.arange(-7, 3)
_MOST_TOKENS = 20_000
_RATE, _SMOOTHNESS = 0.3, 0.1


def regressed(known: Floats, answers: Floats, seen: Floats) -> Floats:
    """Answers for `seen`, by ridge regression on `known`, with the ridge that has the least leave-one-out error."""
    centre, mean = known.mean(axis=0), answers.mean(axis=0)
    u, s, vt = np.linalg.svd((known - centre).astype(np.float64), full_matrices=False)
    along, size = u.T @ (answers - mean), np.square(s).mean() + 1e-300

    def error(ridge: float) -> float:
        kept = s**2 / (s**2 + ridge * size)
        leverage = np.square(u) @ kept + 1 / len(known)
        return float(np.square((answers - mean - (u * kept) @ along) / (1.000001 - leverage)[:, None]).mean())

    found: Floats = mean + (seen - centre) @ vt.T * (s / (s**2 + min(_RIDGES, key=error) * size)) @ along
    return found


def looked_up(known: Floats, tokens: Array, seen: Floats) -> Floats:
    """For each place in a row of whole numbers, the token whose known activations there are closest."""
    width = seen.shape[1] // tokens[0].size
    book, names = known.reshape(-1, width)[:_MOST_TOKENS], tokens.ravel()[:_MOST_TOKENS]
    sizes = np.square(book).sum(axis=1)
    return np.array(
        [names[(sizes - 2 * row.reshape(-1, width) @ book.T).argmin(axis=1)] for row in seen], float
    )


@torch.enable_grad()
def searched(front: Part, weights: Floats, seen: Floats, start: Floats, public: Array, steps: int) -> Floats:
    """Inputs near `start` whose activations are `seen` (He et al. 2019). `public` rows give their range."""
    network, axis = front.network, 0 if public.ndim == 2 else None
    module = network.write(network.replica(training=False), weights).requires_grad_(False)
    low, high, spread = (network.tensor(np.array(f(public, axis=axis))) for f in (np.min, np.max, np.std))
    origin, target = network.tensor(start.reshape(-1, *public.shape[1:])), network.tensor(seen)
    z = torch.zeros_like(origin)
    descent = Descent(Recipe(0, len(z), "adam"), _RATE, [z], None)
    for step in range(steps):
        trial = z.detach().requires_grad_()
        x = (origin + spread * trial).clamp(low - spread, high + spread)
        misses = (module(x.clone()) - target).square().mean(1) / (target.var(0).mean() + 1e-30)
        # As the match nears perfection the wish for a smooth picture fades.
        cost = misses.sum() + _SMOOTHNESS * (misses.detach().sqrt() * roughness(x[:, None], len(x))).sum()
        if not cost.requires_grad:
            break
        descent.lr = _RATE * (1 + math.cos(math.pi * step / steps)) / 2
        descent.step([torch.autograd.grad(cost, trial, materialize_grads=True)[0].nan_to_num(0, 0, 0)])
    found: Floats = (origin + spread * z).clamp(low - spread, high + spread).double().flatten(1).numpy()
    return found


@torch.enable_grad()
def head_gradients(head: Part, weights: Floats, objective: Objective, given: Floats, y: Array) -> Floats:
    """What a device that keeps its labels sends back for these outputs of the edge."""
    network = head.network
    x = network.tensor(given).requires_grad_()
    loss = objective.of_batch(network.write(network.replica(training=False), weights)(x), network.labels(y))
    found: Floats = torch.autograd.grad(loss * len(y), x)[0].to(network.dtype).numpy()
    return found
