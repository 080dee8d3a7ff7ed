"""Settles where a job cuts its model."""

import numpy as np
import torch

from tierfed.core.arrays import Array, Floats
from tierfed.core.cuts import Cut, default_cut
from tierfed.core.errors import InputError
from tierfed.core.job import Job
from tierfed.data.fleet import Shards
from tierfed.data.schema import Schema
from tierfed.learn.network import Network
from tierfed.learn.split.cutting import NO_CUT, Cutter, Part
from tierfed.learn.stateless import writes_undone
from tierfed.privacy.activations import Forward, check_labels, made_up_rows, usual_activations


def example_rows(schema: Schema, train: Shards) -> Array:
    """Made-up input to trace with, so that no record has a say in where the model is cut."""
    dtype = train.x[train.rows[:1]].dtype if schema.kind == "tensor" else np.dtype(np.float32)
    return made_up_rows(schema, dtype, 3)


def cutter_for(job: Job, network: Network, example: Array, *, training: bool = True) -> Cutter:
    # A vertical party cannot finish a row by itself, so there the edge is of use even if it only adds.
    return Cutter(network, example, training=training, edge_may_idle=job.method == "vertical")


def settle_split(job: Job, network: Network, schema: Schema, x: Array, y: Array) -> tuple[Job, Cutter]:
    """The job with its cuts and, under privacy, its clip. Only the shapes and types of `x` and `y` matter."""
    job = settle_cuts(job, cutter := cutter_for(job, network, x))
    if job.unit:
        check_labels(schema, y)
        job = job if job.clip else settle_clip(job, private_front(job, network, x), schema, x.dtype)
    return job, cutter


def settle_cuts(job: Job, cutter: Cutter) -> Job:
    """The job with `cut` and, for u-split, `back_cut` filled in and checked."""
    if job.cut not in (None, "auto"):
        cutter.check(job.cut)
    if not cutter.cuts:
        raise InputError(f"The model cannot be cut: it needs a layer with weights on each side. {NO_CUT}")
    if job.method == "u-split":
        job = job.filled(back_cut=last_cut(cutter))
    if not (cuts := cutter.costs(job.back_cut)):
        raise InputError(
            f"No cut before {job.back_cut!r} leaves the edge anything to train. Name a later back_cut, use a "
            "model with at least three layers with weights, or use splitfed."
        )
    # Layers after the cut would train on heavy noise and then meet none, which only a short back survives.
    chosen = (
        cuts[0] if job.method == "vertical" else cuts[-1] if job.unit else default_cut(cuts, cutter.uncut)
    )
    job = job.filled(cut=chosen.name)
    if job.cut not in (None, "auto"):
        cutter.check(job.cut, job.back_cut)
    return job


def last_cut(cutter: Cutter) -> str | None:
    """The deepest that has weights after it."""
    return [cut.name for cut in cutter.cuts if cut.weights < cutter.uncut.weights or cut is cutter.cuts[0]][
        -1
    ]


def menu(job: Job, cutter: Cutter) -> list[Cut]:
    """The cuts that a device of a settled job may take. Under `auto` it may also take none."""
    return [cut for cut in cutter.costs(job.back_cut) if job.cut in ("auto", cut.name)]


def fixed_forward(part: Part, weights: Floats, *, singly: bool = False) -> Forward:
    """A part as it predicts, which must come from a `Cutter` that is not training. `weights` are its own."""
    network = part.network
    module = network.write(network.replica(training=False), weights)

    @torch.no_grad()
    def forward(x: Array) -> Floats:
        with writes_undone(module):
            found: Floats = module(network.tensor(x).clone()).to("cpu", network.dtype).numpy()
        return found

    return (lambda x: np.concatenate([forward(row[None]) for row in x])) if singly else forward


def private_front(job: Job, network: Network, example: Array) -> Forward:
    """The starting model up to the cut. A user's own model might mix rows, so it takes them one by one."""
    assert job.cut
    front = Cutter(network, example, training=False).parts(job.cut)[0]
    return fixed_forward(front, network.read()[front.places], singly=":" in job.model)


def settle_clip(job: Job, front: Forward, schema: Schema, dtype: np.dtype) -> Job:
    """Under privacy, the bound on a row's distance from the usual activations."""
    centre, radius = usual_activations(front, schema, dtype)
    if job.clip is None and not radius > 1e-4 * np.linalg.norm(centre):
        raise InputError(
            f"Made-up rows show nothing of how large activations are at {job.cut!r}. Give clip: a bound on the "
            "L2 norm of one row's activations."
        )
    return job.filled(clip=float(f"{radius:.2g}"))
