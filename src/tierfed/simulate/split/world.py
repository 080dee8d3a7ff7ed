"""Which cut each simulated device takes, and how long its turn then lasts."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tierfed.core.arrays import Floats, Ids
from tierfed.core.cuts import Cut, Load, Means, choose_cut, turn_seconds
from tierfed.core.job import Job
from tierfed.simulate.conditions import SECONDS_A_ROW, Conditions


def load_of(job: Job, rows: float) -> Load:
    assert job.batch_size
    copies = 2 if job.optimizer == "adam" else int(bool(job.momentum))
    return Load(rows, job.batch_size, job.in_flight or 1, job.compress == "int8", copies)


def simulated_cuts(
    job: Job, offered: Sequence[Cut], uncut: Cut, rows_a_turn: Floats, eligible: Ids
) -> tuple[list[Cut], Floats]:
    """An edge runs each device's layers as fast as an ordinary device would. No clock is read, so this repeats."""
    usual = uncut.flops / SECONDS_A_ROW
    means = Means(
        usual,
        usual,
        bandwidth=(job.link_speed or math.inf) * 1e6 / 8,
        round_trip=(job.link_delay or 0) / 1000,
        memory=(job.device_memory or math.inf) * 1e6,
    )
    speeds = uncut.flops / Conditions(job, np.ones(len(rows_a_turn))).seconds
    devices = [
        (load_of(job, rows), replace(means, flops=speed))
        for rows, speed in zip(rows_a_turn, speeds, strict=True)
    ]
    heaviest = uncut if job.cut == "auto" else offered[0]
    choices = {device: choose_cut(offered, heaviest, *device) for device in dict.fromkeys(devices)}
    cuts = [choices[device] for device in devices]
    if job.protection != "plain":
        cuts = _shared(cuts, eligible, job.min_group)
    return cuts, np.array([turn_seconds(cut, uncut, *own) for cut, own in zip(cuts, devices, strict=True)])


def _shared(cuts: list[Cut], eligible: Ids, fewest: int) -> list[Cut]:
    """Only devices with one cut can mask together. So where too few chose a cut, some take a lighter one."""
    order = sorted(eligible.tolist(), key=lambda device: (-cuts[device].weights, -cuts[device].flops))
    runs: list[list[int]] = []
    for place, device in enumerate(order):
        full = runs and len(runs[-1]) >= fewest and len(order) - place >= fewest
        if not runs or (full and cuts[device] != cuts[runs[-1][-1]]):
            runs.append([])
        runs[-1].append(device)
    lightest = {device: cuts[run[-1]] for run in runs for device in run}
    return [lightest.get(device, cut) for device, cut in enumerate(cuts)]
