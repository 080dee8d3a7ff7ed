"""Which cut each simulated device takes, and how long its turn then lasts."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tierfed.core.arrays import Floats, Ids
from tierfed.core.cuts import Cut, Means, choose_cut, load_of, turn_seconds
from tierfed.core.job import Job
from tierfed.protocol.field.cuts import granted
from tierfed.simulate.conditions import SECONDS_A_ROW, Conditions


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
    auto = job.cut == "auto"
    depths = [*offered, uncut]
    choices = {
        own: depths.index(choose_cut(offered, uncut, *own, whole=auto)) for own in dict.fromkeys(devices)
    }
    wishes = {device: choices[own] for device, own in enumerate(devices)}
    if job.protection != "plain":
        wishes |= granted({device: wishes[device] for device in eligible.tolist()}, job.min_group)
    cuts = [depths[wish] for wish in wishes.values()]
    return cuts, np.array([turn_seconds(cut, uncut, *own) for cut, own in zip(cuts, devices, strict=True)])
