"""What each cut of a model costs a device, and which suits it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tierfed.core.errors import InputError
from tierfed.core.job import Job
from tierfed.core.pipeline import packed_size


@dataclass(frozen=True)
class Cut:
    """The device's side. Counts are of values, and all but the weights are for one row."""

    name: str | None  # None for no cut: the device trains the whole model.
    flops: int  # Forward and backward.
    weights: int  # Trained, and sent once a turn each way.
    frozen: int
    held: int  # Kept from the forward pass for the backward one.
    width: int  # Sent up, and returned as a gradient.
    back_width: int = 0  # The same at the second cut of u-split.


@dataclass(frozen=True)
class Load:
    """A device's turn."""

    rows: float  # Counting each pass.
    batch_size: int
    in_flight: int = 1
    int8: bool = False
    optimizer_copies: int = 2  # Of the weights: 2 for adam, 1 for momentum.

    def memory(self, cut: Cut) -> int:
        """Bytes of tensors at the peak, without the program that runs them."""
        weights = (3 + self.optimizer_copies) * cut.weights + cut.frozen  # With the start and the gradient.
        crossing = self.in_flight * (cut.width + cut.back_width)
        return 4 * (weights + self.batch_size * 2 * (cut.held + crossing))

    def bytes_a_row(self, cut: Cut) -> float:
        """Each way."""
        return packed_size(self.batch_size * (cut.width + cut.back_width), int8=self.int8) / self.batch_size


def load_of(job: Job, rows: float) -> Load:
    assert job.batch_size
    copies = 2 if job.optimizer == "adam" else int(bool(job.momentum))
    return Load(rows, job.batch_size, job.in_flight or 1, job.compress == "int8", copies)


@dataclass(frozen=True)
class Means:
    """What a device has to work with. Rates are for a second."""

    flops: float
    edge_flops: float  # Its share of the edge.
    bandwidth: float = math.inf  # Bytes, each way.
    round_trip: float = 0.0  # Seconds.
    memory: float = math.inf  # Bytes.
    message_flops: float = 0.0  # What sending a batch costs the device, and what each byte of it adds.
    byte_flops: float = 0.0


def turn_seconds(cut: Cut, uncut: Cut, load: Load, means: Means) -> float:
    own, weights = load.rows * cut.flops / means.flops, 2 * 4 * cut.weights / means.bandwidth
    if cut.name is None:
        return own + weights
    own *= 4 / 3 if load.in_flight > 1 else 1  # A late gradient needs a second forward pass.
    edge = load.rows * (uncut.flops - cut.flops) / means.edge_flops
    one_way = load.rows * load.bytes_a_row(cut) / means.bandwidth
    messages = math.ceil(load.rows / load.batch_size) * (2 if cut.back_width else 1)
    sending = messages * means.message_flops + 2 * load.rows * load.bytes_a_row(cut) * means.byte_flops
    own, waits = own + sending / means.flops, messages * means.round_trip
    # Batches in flight overlap, until the slowest of the device, the edge and the link is always busy.
    return max((own + edge + 2 * one_way + waits) / load.in_flight, own, edge, one_way) + weights


def choose_cut(cuts: Sequence[Cut], uncut: Cut, load: Load, means: Means, *, whole: bool = True) -> Cut:
    """The quickest that fits. Among those within a tenth of it, the deepest, which reveals least."""
    choices = [*cuts, uncut] if whole else cuts
    fitting = [cut for cut in choices if load.memory(cut) <= means.memory]
    if not fitting:
        least = min(choices, key=load.memory)
        raise InputError(
            f"No cut fits in {means.memory / 1e6:.3g} MB: the smallest, {least.name!r}, needs "
            f"{load.memory(least) / 1e6:.3g} MB. Lower batch_size or in_flight, or allow more memory."
        )
    seconds = [turn_seconds(cut, uncut, load, means) for cut in fitting]
    return [cut for cut, own in zip(fitting, seconds, strict=True) if own <= 1.1 * min(seconds)][-1]


def shortlist(cuts: Sequence[Cut], uncut: Cut) -> list[Cut]:
    """A few of `cuts` for devices to choose from, since each needs its own plans.

    A deeper cut is worth its work only if it sends less, or if it costs next to nothing more.
    """
    kept = [cuts[0]]
    for cut in cuts[1:]:
        if (
            cut.width <= kept[-1].width
            and cut.flops <= 1.1 * kept[-1].flops
            and cut.weights <= 1.1 * kept[-1].weights
        ):
            kept[-1] = cut
        elif cut.width < kept[-1].width and cut.flops <= uncut.flops / 2:
            kept.append(cut)
    return [kept[place] for place in sorted({0, len(kept) // 2, len(kept) - 1})]


def default_cut(cuts: Sequence[Cut], uncut: Cut) -> Cut:
    """The narrowest of the cuts that leave the device little to do, and the deepest of equals."""

    def share(cut: Cut) -> float:
        return max(cut.flops / uncut.flops, cut.weights / uncut.weights)

    light = max(0.05, 1.1 * min(map(share, cuts)))
    return min(reversed([cut for cut in cuts if share(cut) <= light]), key=lambda cut: cut.width)
