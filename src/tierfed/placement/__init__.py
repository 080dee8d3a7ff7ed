"""Places tasks on hosts, with a model that centres train together in private.

Names are imported on first use. Those that train live in `api`, since they run the ordinary engine.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tierfed.api.placement import join, replay, train
    from tierfed.placement.comparison import Replay
    from tierfed.placement.features import FEATURES
    from tierfed.placement.meter import measure
    from tierfed.placement.model import Model
    from tierfed.placement.placer import Assignment, Placer, assign
    from tierfed.placement.serving import serve
    from tierfed.placement.traces import Trace, read_trace

__all__ = [
    "FEATURES",
    "Assignment",
    "Model",
    "Placer",
    "Replay",
    "Trace",
    "assign",
    "join",
    "measure",
    "read_trace",
    "replay",
    "serve",
    "train",
]

_HOMES = {
    **dict.fromkeys(("join", "replay", "train"), "api.placement"),
    **dict.fromkeys(("Assignment", "Placer", "assign"), "placement.placer"),
    **dict.fromkeys(("Trace", "read_trace"), "placement.traces"),
    "FEATURES": "placement.features",
    "Model": "placement.model",
    "Replay": "placement.comparison",
    "measure": "placement.meter",
    "serve": "placement.serving",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tierfed.placement' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tierfed.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
