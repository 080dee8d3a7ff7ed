"""Synthetic milling-machine logs, by the failure rules that Matzka published for AI4I 2020."""

from dataclasses import dataclass

import numpy as np
import polars as pl

LABEL = "failure"


@dataclass(frozen=True)
class Factory:
    """Sites differ, so that each sees some kinds of failure often and others hardly ever."""

    air: float  # Kelvin.
    heat_gap: float  # The process's mean temperature above the air's.
    torque: float  # Newton metres.
    tool_life: float  # Minutes after which a tool is changed, unless it has failed.


FACTORIES = {
    "warm-hall": Factory(air=302, heat_gap=9.2, torque=40, tool_life=150),
    "heavy-cuts": Factory(air=299, heat_gap=11, torque=45, tool_life=205),
    "light-cuts": Factory(air=299, heat_gap=11, torque=33, tool_life=170),
}


def machine_log(factory: Factory, rows: int, rng: np.random.Generator) -> pl.DataFrame:
    quality = rng.choice(3, rows, p=[0.5, 0.3, 0.2])
    air = rng.normal(factory.air, 2, rows)
    process = air + rng.normal(factory.heat_gap, 1, rows)
    torque = rng.normal(factory.torque, 9, rows).clip(min=4)
    # The rules leave the speed's law open. As in the published table, it falls as torque rises.
    speed = 1500 * (40 / torque) ** 0.4 + rng.normal(0, 50, rows)

    wear, worn_out, minutes, limit = np.zeros(rows), np.zeros(rows, bool), 0, rng.uniform(200, 240)
    for row, added in enumerate(np.array([2, 3, 5])[quality]):
        wear[row] = minutes = minutes + added
        if minutes >= min(limit, factory.tool_life):
            worn_out[row] = minutes >= limit and rng.random() < 51 / 120
            minutes, limit = 0, rng.uniform(200, 240)

    power = torque * speed * 2 * np.pi / 60
    failure = (
        worn_out
        | ((process - air < 8.6) & (speed < 1380))
        | (power < 3500)
        | (power > 9000)
        | (wear * torque > np.array([11_000, 12_000, 13_000])[quality])
        | (rng.random(rows) < 0.001)
    )
    return pl.DataFrame(
        {
            "quality": np.array(["L", "M", "H"])[quality],
            "air_temperature": air.round(1),
            "process_temperature": process.round(1),
            "speed": speed.round().astype(int),
            "torque": torque.round(1),
            "tool_wear": wear.astype(int),
            LABEL: np.where(failure, "yes", "no"),
        }
    )
