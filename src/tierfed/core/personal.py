"""Finds a device's personal model: in a run's folder by name, or in the folder of a device in the field."""

from pathlib import Path

from tierfed.core import runs
from tierfed.core.arrays import Floats
from tierfed.core.errors import InputError, nearest
from tierfed.core.stored import restore


def personal_file(home: Path, job: str) -> Path:
    return home / "personal" / f"{job}.safetensors"


def place_of(device: str, names: list[str]) -> int:
    """Where `device` is among those with a personal model."""
    if not names:
        raise InputError(
            "This run has no personal models. Leave out device, or train with personalize_epochs. In the field "
            "they stay with their devices: give the device's folder in place of its name."
        )
    if device not in names:
        raise InputError(
            f"This run has no device {device!r}; the first is {names[0]!r}.{nearest(device, names)}"
        )
    return names.index(device)


def personal_change(run: Path, device: str) -> Floats:
    """What to add to the run's weights. `device` is a name, or the folder of a device that took part."""
    job = runs.RunFolder(run).summary().get("job")
    if job and (own := personal_file(Path(device), job)).is_file():
        arrays, place = restore(own)[0], 0
    else:
        arrays, header = restore(path) if (path := run / runs.PERSONAL).exists() else ({}, {"devices": []})
        place = place_of(device, header["devices"])
    change: Floats = arrays["changes"][place]
    return change
