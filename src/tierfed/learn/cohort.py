"""The executor for small models: a whole cohort takes each step at once, as stacked tensors.

Devices are stacked longest first. Those that have run out of rows are then a tail that later steps leave
alone, so no step is wasted on them and no optimiser moves them. A short batch is padded with rows that
weigh nothing.
"""

import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call

from tierfed.core.arrays import Ids
from tierfed.core.batches import plan_batches, step_counts
from tierfed.core.seeds import derive
from tierfed.core.work import Assignment, Trained
from tierfed.learn.dropout import GivenDropout, Site
from tierfed.learn.setting import Setting, threads
from tierfed.learn.step import Descent
from tierfed.learn.tracing import trace

# Values of weights and activations in one stack: about what a CPU's cache, or a GPU's memory, holds with ease.
_STACKED = {"cpu": 2**21, "cuda": 2**28}
_GATHERED = 2**22  # Input values fetched ahead of the steps that use them.
# Multiply-adds in a step, below which waking other cores costs more than it saves.
_WORTH_THREADS = 3_000_000


class Cohort:
    name = "cohort"

    def __init__(self, setting: Setting, sites: list[Site], activations: int) -> None:
        """`sites` and `activations` are the dropout calls and the values computed for one full batch."""
        self.setting, self._sites, self._width = setting, sites, setting.width
        network, shards = setting.network, setting.shards
        self._stack = max(_STACKED[network.device.type] // (network.trainable + activations), 4)
        self._per_batch = self._width * int(np.prod(shards.x.shape[1:])) + sum(
            np.prod(s.shape) for s in sites
        )
        module = network.replica(training=True)
        names = [slot.name for slot in network.parameters]
        count = len(names)

        def loss(*inputs: Tensor) -> Tensor:
            x, y, shares, *rest = inputs[count:]
            shift = None if setting.shifts is None else rest.pop()
            with GivenDropout(lambda site: rest[site.number]):
                outputs = functional_call(module, dict(zip(names, inputs, strict=False)), (x,))
            return (setting.objective.of_rows(outputs, y, shift) * shares).sum()

        def gradients(*inputs: Tensor) -> list[Tensor]:
            losses = torch.vmap(loss)(*inputs)
            # Given a gradient for each loss in place of their sum, autograd would import SymPy to check it.
            return [*torch.autograd.grad(losses.sum(), inputs[:count], materialize_grads=True), losses]

        def examples(size: int) -> list[Tensor]:
            weights = [w.clone().requires_grad_() for w in network.split(np.tile(network.read(), (size, 1)))]
            devices, rows = np.zeros(size, np.int64), np.resize(shards.rows[:2], (size, self._width))
            return weights + self._inputs(devices, rows, np.full(size, self._width), derive(0, devices))

        with (
            torch.enable_grad(),
            warnings.catch_warnings(action="ignore"),
        ):  # They would be about our batching.
            self._gradients = trace(gradients, examples)

    def _inputs(self, devices: Ids, rows: Ids, sizes: Ids, keys: np.ndarray) -> list[Tensor]:
        """What a step needs besides weights, with an entry for each batch."""
        setting, network, shards = self.setting, self.setting.network, self.setting.shards
        flat = rows.ravel()
        # `take` is several times quicker than indexing for short rows.
        x = shards.x.take(flat, axis=0) if isinstance(shards.x, np.ndarray) else shards.x[flat]
        y = shards.y.take(flat, axis=0)
        shares = (np.arange(self._width) < sizes[:, None]) / sizes[:, None]
        return [
            network.tensor(x).unflatten(0, rows.shape),
            network.labels(y).unflatten(0, rows.shape),
            network.labels(shares),
            *(site.masks(keys).to(network.device) for site in self._sites),
            *([] if setting.shifts is None else [network.labels(setting.shifts[devices])]),
        ]

    def train(self, assignment: Assignment) -> Iterator[Trained]:
        steps = step_counts(self.setting.shards.sizes[assignment.devices], self._width, assignment.epochs)
        order = np.argsort(-steps, kind="stable")
        cores = torch.get_num_threads()
        for members in np.array_split(order, -(-len(order) // self._stack)) if len(order) else []:
            with torch.inference_mode(), threads(cores):
                trained = self._train_stack(assignment, members, steps[members], cores)
            yield trained

    def _train_stack(self, assignment: Assignment, members: Ids, steps: Ids, cores: int) -> Trained:
        network, recipe, shards = self.setting.network, self.setting.recipe, self.setting.shards
        devices, size = assignment.devices[members], len(members)
        models = (
            assignment.models
            if len(assignment.models) == 1
            else assignment.models[assignment.starts[members]]
        )
        starts = network.split(models)
        weights = [s.expand(size, *s.shape[1:]).clone(memory_format=torch.contiguous_format) for s in starts]
        drift = network.split(assignment.drift(devices)) if assignment.drift else None
        descent = Descent(recipe, assignment.lr, weights, drift)

        keys = assignment.keys(recipe.seed, devices)
        batches = plan_batches(keys, shards.sizes[devices], self._width, assignment.epochs)
        by_step = np.argsort(batches.step, kind="stable")
        active = np.bincount(batches.step)
        losses = np.zeros(size)
        done, stacked = 0, 0
        for block in np.split(
            active, np.flatnonzero(np.diff(active.cumsum() * self._per_batch // _GATHERED)) + 1
        ):
            if not len(block):
                break
            entries = by_step[done : (done := done + block.sum())]
            member = batches.member[entries]
            rows = shards.rows[shards.offsets[devices[member], None] + batches.positions[entries]]
            step_keys = derive(keys[member], batches.step[entries]) if self._sites else keys
            inputs = self._inputs(devices[member], rows, batches.sizes[entries], step_keys)
            counts, block_losses = block.tolist(), []
            for count, *batch in zip(counts, *(tensor.split(counts) for tensor in inputs), strict=True):
                if count != stacked:
                    if count < size:
                        descent.narrow(count)
                    busy = count * self._width * network.trainable > _WORTH_THREADS
                    torch.set_num_threads(cores if busy else 1)
                    stacked = count
                *gradients, loss = self._gradients(count, *descent.weights, *batch)
                descent.step(gradients)
                block_losses.append(loss)
            losses += np.bincount(member, torch.cat(block_losses).cpu().numpy(), size)

        updates = torch.empty(size, network.size, dtype=network.dtype, device=network.device)
        updates[:, network.trainable :] = 0
        for slot, end, start in zip(network.parameters, weights, starts, strict=True):
            torch.sub(end, start, out=updates[:, slot.span].view(end.shape))
        return Trained(devices, updates.cpu().numpy(), losses / np.maximum(steps, 1), steps)
