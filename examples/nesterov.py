"""A method from outside the package: Nesterov momentum on the cloud.

cd examples
tierfed train DATA --label COLUMN --method nesterov:Nesterov
"""

import numpy as np

import tierfed


class Nesterov(tierfed.Method):
    def __init__(self, job: tierfed.Job, size: int, devices: int) -> None:
        super().__init__(job, size, devices)
        self.state["velocity"] = np.zeros(size)  # What is in `state` survives a resume.

    def step(self, outcome: tierfed.Outcome) -> np.ndarray:
        self.state["velocity"] = 0.5 * self.state["velocity"] + outcome.update
        return outcome.update + 0.5 * self.state["velocity"]
