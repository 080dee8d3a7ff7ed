"""Writes made-up ECG records in WFDB format. They show the workflow, and say nothing of real hearts."""

from pathlib import Path

import numpy as np
import wfdb

# Each wave of a beat: seconds from the peak, width in seconds, and millivolts.
NORMAL = [
    (-0.18, 0.025, 0.15),
    (-0.025, 0.01, -0.15),
    (0, 0.012, 1.1),
    (0.03, 0.012, -0.25),
    (0.26, 0.05, 0.3),
]
WAVES = {"N": NORMAL, "A": NORMAL[1:], "V": [(0, 0.04, 1.4), (0.09, 0.04, -0.5), (0.3, 0.07, -0.45)]}
EARLINESS = {"N": 1.0, "A": 0.65, "V": 0.7}


def write_record(folder: Path, name: str, seed: int, *, beats: int = 300, rate: int = 360) -> None:
    """One person, with a pulse, a gain and shares of early atrial (A) and ventricular (V) beats of their own."""
    rng = np.random.default_rng(seed)
    atrial, ventricular = rng.uniform(0.04, 0.15, 2)
    symbols = rng.choice(["N", "A", "V"], beats, p=[1 - atrial - ventricular, atrial, ventricular]).tolist()
    gaps = (
        rng.uniform(0.7, 1) * np.array([EARLINESS[symbol] for symbol in symbols]) * rng.normal(1, 0.03, beats)
    )
    peaks = np.round(gaps.cumsum() * rate).astype(np.int64)
    times = np.arange(peaks[-1] + rate) / rate
    lead = 0.2 * np.sin(1.5 * times) + rng.normal(0, 0.02, len(times))
    gain, width = rng.uniform(0.7, 1.4), rng.uniform(0.85, 1.2)
    for peak, symbol in zip(peaks, symbols, strict=True):
        near = slice(max(peak - rate // 2, 0), peak + rate // 2)
        for delay, spread, height in WAVES[symbol]:
            lead[near] += (
                gain * height * np.exp(-(((times[near] - peak / rate - delay) / (spread * width)) ** 2) / 2)
            )
    folder.mkdir(parents=True, exist_ok=True)
    wfdb.wrsamp(name, rate, ["mV"], ["MLII"], lead[:, None], fmt=["16"], write_dir=str(folder))
    wfdb.wrann(name, "atr", peaks, symbols, write_dir=str(folder))
