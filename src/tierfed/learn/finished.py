"""A finished job's results, free of the data that made them."""

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tierfed.core import runs
from tierfed.core.arrays import Floats
from tierfed.core.job import Job
from tierfed.core.personal import place_of
from tierfed.data.schema import Schema
from tierfed.learn.network import Network
from tierfed.learn.saved import Card, save_model, save_personal

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Finished:
    job: Job
    schema: Schema
    card: Card
    network: Network
    weights: Floats
    summary: dict[str, Any]
    history: list[dict[str, Any]]
    names: list[str] = field(default_factory=list)
    personal: Floats | None = None  # A row for each of `names`.

    def module(self, device: str | None = None) -> "nn.Module":
        if device is None:
            return self.network.holding(self.weights)
        place = place_of(device, [] if self.personal is None else self.names)
        assert self.personal is not None
        return self.network.holding(self.personal[place])

    def save(self, folder: runs.RunFolder, report: str) -> None:
        save_model(folder.path, self.module(), self.card)
        if self.personal is not None:
            save_personal(folder.path, self.names, self.weights, self.personal)
        folder.write(runs.JOB, self.job.to_toml())
        folder.write(runs.SCHEMA, self.schema.model_dump_json(indent=1))
        folder.write_history(self.history)
        folder.write(runs.REPORT, report)
        folder.write(runs.SUMMARY, json.dumps(self.summary, indent=1) + "\n")
        folder.drop_checkpoint()
