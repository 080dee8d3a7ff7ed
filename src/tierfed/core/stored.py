"""Arrays and a JSON header in one versioned safetensors file. Nothing is ever pickled."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from tierfed.core.arrays import Array
from tierfed.core.errors import InputError
from tierfed.core.runs import FORMAT, check_format, replacing


def metadata(header: Mapping[str, Any]) -> dict[str, str]:
    return {"tierfed": json.dumps({"format": FORMAT, **header})}


def store(path: Path, arrays: Mapping[str, Array], header: Mapping[str, Any]) -> None:
    with replacing(path) as scratch:
        save_file(
            {name: np.ascontiguousarray(array) for name, array in arrays.items()}, scratch, metadata(header)
        )


def restore(path: Path, framework: str = "numpy") -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        with safe_open(path, framework) as file:
            header = json.loads((file.metadata() or {})["tierfed"])
            check_format(header.get("format"), path)
            return {name: file.get_tensor(name) for name in file.keys()}, header  # noqa: SIM118 (not a dict)
    except (SafetensorError, OSError, KeyError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Restore it from a copy.") from error
