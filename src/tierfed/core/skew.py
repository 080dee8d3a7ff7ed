"""Lets a device train without forgetting the classes that it lacks."""

import numpy as np

from tierfed.core.arrays import Floats

_FLOOR = 0.1


def logit_shifts(own: Floats, everyone: Floats) -> Floats:
    """log(a device's share of each class / everyone's share), as in logit adjustment (Menon et al. 2021).

    `own` has a row of class counts for each device. Added to the logits in training, the shift accounts for
    the device's own mix of classes, so the model need not learn that mix, and devices with different
    classes stop undoing each other's work. It never leaves the device.
    """
    shares = own / np.maximum(own.sum(axis=1, keepdims=True), 1)
    shifts: Floats = np.log(shares / ((everyone + 1) / (everyone + 1).sum()) + _FLOOR)
    return shifts
