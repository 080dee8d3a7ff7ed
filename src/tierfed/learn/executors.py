"""Chooses an executor from what a model does to a trial batch. No clock is read, so the choice repeats."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from tierfed.core.arrays import Floats, Ids
from tierfed.core.errors import InputError
from tierfed.core.seeds import derive
from tierfed.core.work import Assignment, Executor, Recipe
from tierfed.data.fleet import Shards
from tierfed.learn.cohort import Cohort
from tierfed.learn.dropout import Site, seeded_dropout
from tierfed.learn.eager import Eager, Traits
from tierfed.learn.setting import Setting, keep_freed_memory, seeded
from tierfed.learn.step import scores_of

# Multiply-adds in one device's forward pass. Past the first, stacking on a CPU saves too little overhead to
# pay for its padding. Past the second, threads spend more time computing than queueing for the interpreter.
_TOO_BIG_TO_STACK = 20_000_000
_HEAVY = 4_000_000
_TRIAL_ROWS = 8


@dataclass(frozen=True)
class _Trial:
    sites: list[Site]
    shared_randomness: bool
    changes_buffers: bool
    work: int  # Multiply-adds for a row, roughly.
    activations: int  # Values computed for a row.


def _varied_rows(shards: Shards) -> Ids:
    """Rows with finite labels, of as many kinds as possible, so that a loss that weighs classes shows it."""
    rows = shards.rows[:: len(shards.rows) // 10_000 + 1]
    labels = shards.y[rows].reshape(len(rows), -1)[:, 0]
    _, firsts = np.unique(np.nan_to_num(labels), return_index=True)
    chosen = rows[np.concatenate([firsts[:32], np.linspace(0, len(rows) - 1, 32, dtype=np.int64)])]
    finite = [
        np.isfinite(values[chosen]).reshape(len(chosen), -1).all(axis=1) for values in (shards.x, shards.y)
    ]
    usable: Ids = chosen[finite[0] & finite[1]]
    return usable if len(usable) else chosen


def _generator_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state() if device.type == "cuda" else torch.get_rng_state()


def _try(setting: Setting, rows: Ids) -> _Trial:
    network, shards = setting.network, setting.shards
    module = network.replica(training=True)
    work = activations = 0

    def count(layer: nn.Module, _: Any, output: Any) -> None:
        nonlocal work, activations
        if isinstance(output, Tensor):
            activations += output.numel()
            if isinstance(layer, nn.Linear | _ConvNd):
                work += output.numel() * layer.weight[0].numel()

    for layer in module.modules():
        if next(layer.children(), None) is None:
            layer.register_forward_hook(count)
    with seeded(0, network.device), torch.enable_grad(), seeded_dropout(derive(0)) as dropout:
        before = _generator_state(network.device), torch.get_rng_state()
        x, y = network.tensor(shards.x[rows]), network.labels(shards.y[rows])
        try:
            outputs = module(x)
            if setting.objective.custom is None:
                _check_labels(scores_of(outputs), shards)
            setting.objective.of_batch(outputs, y).backward()
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The model and its loss cannot take a batch of inputs {list(x.shape)} ({x.dtype}) with labels "
                f"{list(y.shape)} ({y.dtype}). Change the model or the data to fit. PyTorch said: {error}"
            ) from error
        after = _generator_state(network.device), torch.get_rng_state()
    buffers = zip(module.buffers(), network.module.buffers(), strict=False)
    return _Trial(
        dropout.sites,
        shared_randomness=not all(map(torch.equal, before, after)),
        changes_buffers=not all(torch.equal(new.cpu(), old) for new, old in buffers),
        work=max(work // len(rows), network.trainable),
        activations=activations // len(rows),
    )


def _check_labels(scores: Tensor, shards: Shards) -> None:
    if shards.y.dtype.kind == "f" or shards.y.ndim > 1:
        return
    classes = max(scores.shape[1], 2) if scores.dim() > 1 else 2
    labels = shards.y if len(shards.rows) == len(shards.y) else shards.y[shards.rows]
    if labels.min() < 0 or labels.max() >= classes:
        raise InputError(
            f"The labels run from {labels.min()} to {labels.max()}, but the model scores classes 0 to "
            f"{classes - 1}. Give the model an output for each class, and number the classes from 0."
        )


def _practice(setting: Setting, rows: Ids, sizes: list[int]) -> Setting:
    """A few unequal devices made of `rows`, trained by plain SGD."""
    shards = replace(setting.shards, rows=np.resize(rows, sum(sizes)), offsets=np.cumsum([0, *sizes]))
    shifts = (
        None if setting.shifts is None else np.resize(setting.shifts, (len(sizes), setting.shifts.shape[1]))
    )
    return replace(setting, shards=shards, shifts=shifts, recipe=Recipe(0, max(sizes)))


def _agree(setting: Setting, first: Executor, second: Executor) -> bool:
    devices = np.arange(len(setting.shards))
    assignment = Assignment(devices, setting.network.read()[None], devices * 0, turn=0, epochs=2, lr=1e-3)

    def updates(executor: Executor) -> Floats:
        rows = {
            int(d): row
            for part in executor.train(assignment)
            for d, row in zip(part.devices, part.updates, strict=True)
        }
        return np.stack([rows[device] for device in devices.tolist()])

    expected, found = updates(first), updates(second)
    # Updates are differences of weights, so they carry the weights' rounding too.
    rounding = 4 * np.finfo(expected.dtype).eps * np.linalg.norm(assignment.models)
    return bool(
        (np.linalg.norm(found - expected, axis=1) <= 1e-2 * np.linalg.norm(expected, axis=1) + rounding).all()
    )


def _stacked(setting: Setting, trial: _Trial, traits: Traits, rows: Ids) -> Cohort | str:
    """The cohort executor, or why this model cannot use it."""
    network = setting.network
    if trial.changes_buffers or network.has_batch_norm:
        return "it keeps running statistics, as batch norm does"
    if trial.shared_randomness:
        return "it draws random numbers other than by dropout"
    if any(network.module.get_parameter(slot.name).dtype != network.dtype for slot in network.parameters):
        return "it has half-precision or mixed parameters"
    width = setting.width
    try:
        sites = _try(setting, np.resize(rows, width)).sites if trial.sites else []
        cohort = Cohort(setting, sites, trial.activations * width)
        cohort.setting = practice = _practice(setting, rows, [width, min(width, 5), min(width, 2), 1])
        same = _agree(practice, Eager(practice, traits), cohort)
    except Exception as error:  # Whatever vmap or the tracer cannot follow, eager PyTorch still can.
        return f"PyTorch cannot batch it ({str(error).partition(chr(10))[0][:200]})"
    cohort.setting = setting
    return cohort if same else "it or its loss mixes the rows of a batch"


def choose_executor(setting: Setting, wanted: str = "auto", *, private: bool = False) -> Executor:
    """A faster arrangement is used only after it has given the plain one's result on practice devices."""
    keep_freed_memory()
    network, rows = setting.network, _varied_rows(setting.shards)
    trial = _try(setting, np.resize(rows, _TRIAL_ROWS))
    if private and trial.changes_buffers:
        raise InputError(
            "The model stores facts about its inputs in buffers, which noise would not cover. Remove those layers."
        )
    work = trial.work * setting.width
    traits = Traits(bool(trial.sites), trial.shared_randomness, heavy=work > _HEAVY)
    convolves = any(isinstance(layer, _ConvNd) for layer in network.module.modules())

    small = work < _TOO_BIG_TO_STACK and not convolves
    suits = small if network.device.type == "cpu" else len(setting.shards) > 1
    if wanted == "cohort" or (wanted == "auto" and suits and not setting.recipe.private):
        stacked = _stacked(setting, trial, traits, rows)
        if isinstance(stacked, Cohort):
            return stacked
        if wanted == "cohort":
            raise InputError(f"This model cannot train as a cohort: {stacked}. Leave out executor.")

    if convolves and network.device.type == "cpu":
        practice, tuned = _practice(setting, rows, [_TRIAL_ROWS]), replace(traits, tunable=True)
        try:
            traits = tuned if _agree(practice, Eager(practice, traits), Eager(practice, tuned)) else traits
        except RuntimeError:  # A model that calls `view` on a convolution's output needs the usual layout.
            return Eager(setting, traits)
    return Eager(setting, traits)
