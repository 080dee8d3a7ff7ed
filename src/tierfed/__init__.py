"""Federated learning across devices, edges and a cloud.

Names are imported on first use, so that the command line starts without loading PyTorch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tierfed.api.audit import audit
    from tierfed.api.budget import budget
    from tierfed.api.collecting import collect, label
    from tierfed.api.federation import Federation, device
    from tierfed.api.inspection import inspect
    from tierfed.api.model import Model, evaluate, export, load, predict
    from tierfed.api.training import Result, train
    from tierfed.api.watching import track
    from tierfed.core.errors import InputError, TierfedError
    from tierfed.core.job import Job
    from tierfed.core.methods import Method, Outcome
    from tierfed.data.on_demand import OnDemand

__all__ = [
    "Federation",
    "InputError",
    "Job",
    "Method",
    "Model",
    "OnDemand",
    "Outcome",
    "Result",
    "TierfedError",
    "audit",
    "budget",
    "collect",
    "device",
    "evaluate",
    "export",
    "inspect",
    "label",
    "load",
    "predict",
    "track",
    "train",
]

_HOMES = {
    "api.audit": ("audit",),
    "api.budget": ("budget",),
    "api.collecting": ("collect", "label"),
    "api.federation": ("Federation", "device"),
    "api.inspection": ("inspect",),
    "api.model": ("Model", "evaluate", "export", "load", "predict"),
    "api.training": ("Result", "train"),
    "api.watching": ("track",),
    "core.errors": ("InputError", "TierfedError"),
    "core.job": ("Job",),
    "core.methods": ("Method", "Outcome"),
    "data.on_demand": ("OnDemand",),
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("tierfed.core.extras").installed().version
    if name == "placement":
        return importlib.import_module("tierfed.placement")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"tierfed.{module}"), name)
    raise AttributeError(f"module 'tierfed' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
