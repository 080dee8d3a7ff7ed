"""The executor for any model: ordinary PyTorch, one device at a time on each core."""

import itertools
import queue
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from threading import Event

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from tierfed.core.arrays import Floats, Ids
from tierfed.core.batches import plan_batches
from tierfed.core.seeds import Keys, derive
from tierfed.core.work import Assignment, PrivateSteps, Trained
from tierfed.learn.clipping import ClippedGradient
from tierfed.learn.dropout import seeded_dropout
from tierfed.learn.plans.private import private_gradients
from tierfed.learn.setting import Setting, seeded, threads
from tierfed.learn.step import Descent


@dataclass(frozen=True)
class Traits:
    """What a trial batch showed about a model."""

    dropout: bool = False
    shared_randomness: bool = False  # It draws on PyTorch's one generator, so devices must take turns.
    heavy: bool = False  # Its steps are long enough for threads to overlap despite the interpreter's lock.
    tunable: bool = False  # `tune` leaves its results as they are.


def tune(module: nn.Module) -> nn.Module:
    """The same function, arranged as the CPU likes: channels last, and pooling before ReLU."""
    for layer in module.modules():
        if type(layer) is nn.Sequential:
            for i in range(len(layer) - 1):
                if type(layer[i]) is nn.ReLU and type(layer[i + 1]) in (nn.MaxPool1d, nn.MaxPool2d):
                    layer[i], layer[i + 1] = layer[i + 1], nn.ReLU()
        elif isinstance(layer, nn.Conv2d):
            layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)
    return module


class Worker:
    """Trains devices, one after another, on its own copy of the model."""

    def __init__(self, setting: Setting, traits: Traits) -> None:
        self._setting, self._traits = setting, traits
        network = self._network = setting.network
        module = network.replica(training=True)
        self._module = tune(module) if traits.tunable else module
        self._parameters = [module.get_parameter(slot.name) for slot in network.parameters]
        self._norms = [m for m in module.modules() if isinstance(m, _BatchNorm) and m.training]
        if setting.recipe.private:
            shards, rows = setting.shards, setting.shards.rows[:2]
            example = network.tensor(shards.x[rows]), network.labels(shards.y[rows])
            self._clipped = ClippedGradient(module, self._parameters, setting.objective.of_rows, example)

    def train(self, assignment: Assignment, member: int, stop: Event) -> Trained:
        network, recipe = self._network, self._setting.recipe
        devices = assignment.devices[member : member + 1]
        start = assignment.models[assignment.starts[member]]
        network.write(self._module, start)
        # Half-precision parameters would round small steps away, so the optimiser moves a full copy.
        end = start.copy()
        copies = {
            i: full for i, full in enumerate(network.split(end)) if self._parameters[i].dtype != network.dtype
        }
        weights = [copies.get(i, parameter.data) for i, parameter in enumerate(self._parameters)]
        drift = network.split(assignment.drift(devices)[0]) if assignment.drift else None
        descent = Descent(recipe, assignment.lr, weights, drift)

        self._loss, steps = torch.zeros((), device=network.device), 0
        if recipe.private:
            gradients = self._private_gradients(int(devices[0]), recipe.private)
        else:
            gradients = self._gradients(devices, assignment.keys(recipe.seed, devices), assignment.epochs)
        for gradient in gradients:
            if stop.is_set():
                break
            descent.step(gradient)
            for i, full in copies.items():
                self._parameters[i].data.copy_(full)
            steps += 1

        end = network.read(self._module)
        for i, full in copies.items():
            end[network.parameters[i].span] = full.cpu().numpy().ravel()
        end -= start
        return Trained(devices, end[None], np.array([float(self._loss) / max(steps, 1)]), np.array([steps]))

    def _gradients(self, devices: Ids, keys: Keys, epochs: float) -> Iterator[list[Tensor]]:
        setting, network, shards = self._setting, self._network, self._setting.shards
        batches = plan_batches(keys, shards.sizes[devices], setting.width, epochs)
        rows = shards.of(int(devices[0]))[batches.positions]
        shift = None if setting.shifts is None else network.labels(setting.shifts[devices[0]])
        for batch, size, key in zip(
            rows, batches.sizes.tolist(), derive(keys, batches.step)[:, None], strict=True
        ):
            with self._randomness(key), torch.enable_grad():
                x, y = network.tensor(shards.x[batch[:size]]), network.labels(shards.y[batch[:size]])
                for norm in self._norms:
                    norm.training = size > 1  # One row has no variance, so it uses the running statistics.
                loss = setting.objective.of_batch(self._module(x), y, shift)
                loss.backward()
            self._loss += loss.detach()
            yield [taken_gradient(parameter).to(network.dtype) for parameter in self._parameters]

    def _private_gradients(self, device: int, private: PrivateSteps) -> Iterator[list[Tensor]]:
        network, shards = self._network, self._setting.shards

        def clipped_sum(rows: Ids) -> Floats:
            with torch.enable_grad():
                sums = self._clipped(
                    network.tensor(shards.x[rows]), network.labels(shards.y[rows]), private.clip
                )
            return torch.cat([part.reshape(-1).to(network.dtype) for part in sums]).cpu().numpy()

        return map(network.split, private_gradients(shards.of(device), private, clipped_sum))

    def _randomness(self, key: Keys) -> AbstractContextManager[object]:
        stack = ExitStack()
        if self._traits.shared_randomness:
            stack.enter_context(seeded(int(key[0]), self._network.device))
        if self._traits.dropout:
            stack.enter_context(seeded_dropout(key))
        return stack


def taken_gradient(parameter: Tensor) -> Tensor:
    gradient, parameter.grad = parameter.grad, None
    return torch.zeros_like(parameter) if gradient is None else gradient.to_dense()


class Eager:
    """PyTorch lets go of the interpreter's lock while it computes, so workers are threads and share the data."""

    name = "eager"

    def __init__(self, setting: Setting, traits: Traits) -> None:
        self._setting, self._traits = setting, traits
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self._pool: ThreadPoolExecutor | None = None

    def train(self, assignment: Assignment) -> Iterator[Trained]:
        traits, cores, members = self._traits, torch.get_num_threads(), len(assignment.devices)
        overlap = traits.heavy and not traits.shared_randomness and self._setting.network.device.type == "cpu"
        workers = min(cores, members) if overlap else 1
        for _ in range(workers - self._idle.qsize()):
            self._idle.put(Worker(self._setting, traits))
        stop = Event()

        def train_one(member: int) -> Trained:
            worker = self._idle.get()
            try:
                return worker.train(assignment, member, stop)
            finally:
                self._idle.put(worker)

        if workers <= 1:
            for member in range(members):
                with threads(cores if traits.heavy else 1):
                    trained = train_one(member)
                yield trained
            return

        def on_own_cores(member: int) -> Trained:
            torch.get_num_threads()  # Settles this thread's lazy default, which would undo the next line.
            torch.set_num_threads(cores // workers)
            return train_one(member)

        pool = self._pool = self._pool or ThreadPoolExecutor(cores)
        # Results are handed over in order, and few wait at a time, so memory does not grow with the cohort.
        submitted = (pool.submit(on_own_cores, member) for member in range(members))
        waiting = deque(itertools.islice(submitted, 2 * workers))
        try:
            while waiting:
                trained = waiting[0].result()
                waiting.popleft()
                waiting.extend(itertools.islice(submitted, 1))
                yield trained
        finally:
            stop.set()
            for future in waiting:
                future.exception()
            torch.set_num_threads(cores)
