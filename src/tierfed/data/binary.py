"""Files that hold whole arrays: NumPy's .npz, and MNIST's IDX."""

import math
import re
import struct
import zipfile
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tierfed.core.arrays import Array, Flags
from tierfed.core.errors import InputError
from tierfed.data import fingerprint
from tierfed.data.sources import IDX_IMAGES, MAX_BYTES, check_archive, open_bytes, reading
from tierfed.data.words import listing

_SMALLEST_SIDE = 8  # A row with a shorter side is channels by time, not a picture.


@dataclass(frozen=True)
class Stored:
    name: str
    x: Array
    y: Array | None

    def __len__(self) -> int:
        return len(self.x)

    def shaped(self) -> Array:
        """`x` with features or channels on its second axis."""
        x = self.x
        if x.ndim == 1 or (x.ndim == 3 and min(x.shape[1:]) >= _SMALLEST_SIDE):
            return x[:, None]
        if x.ndim == 4 and x.shape[3] <= 4 < x.shape[1]:
            return x.transpose(0, 3, 1, 2)
        return x

    @property
    def pixels(self) -> bool:
        x = self.shaped()
        return bool(x.dtype == np.uint8 and x.ndim == 4 and x.shape[1] in (1, 3))

    def select(self, keep: Flags) -> "Stored":
        return replace(self, x=self.x[keep], y=None if self.y is None else self.y[keep])

    def with_labels(self, notices: list[str]) -> "Stored":
        if self.y is None:
            raise InputError(f"{self.name} has no labels. Add an array y to an .npz, or the IDX label file.")
        return self

    def fingerprint(self) -> str:
        return fingerprint.ordered(
            [*fingerprint.blocks(self.x, 0, len(self)), *([] if self.y is None else [self.y])]
        )


def _checked(name: str, x: Array, y: Array | None) -> Stored:
    if x.dtype.kind not in "biuf" or x.ndim == 0 or x.size == 0:
        raise InputError(f"x in {name} has shape {x.shape} and type {x.dtype}. Save rows of real numbers.")
    if y is not None:
        if y.ndim == 2 and y.shape[1] == 1:
            y = y[:, 0]
        elif (
            y.ndim == 2 and y.dtype.kind in "biuf" and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all()
        ):
            y = y.argmax(axis=1)
        if y.shape != (len(x),) or y.dtype.kind not in "biufSU":
            raise InputError(
                f"{name} has {len(x):,} rows, but labels of shape {y.shape} and type {y.dtype}. "
                "Save one number or name for each row."
            )
        y = np.char.decode(y, "utf-8", "replace") if y.dtype.kind == "S" else y
    return Stored(name, x, y)


def named_arrays(path: Path, names: Collection[str]) -> dict[str, Array]:
    """Those of `names` that an .npz file has. It must have x or x_train."""
    with reading(path, ValueError, RuntimeError, MemoryError), zipfile.ZipFile(path) as archive:
        check_archive(path, archive)
        members = {name.lower().removesuffix(".npy"): name for name in archive.namelist()}
        if not members.keys() & {"x", "x_train"}:
            raise InputError(
                f"{path} has the arrays {listing(members)}. Save it with np.savez(path, x=x, y=y)."
            )

        def array(name: str) -> Array:
            with archive.open(members[name]) as file:
                try:
                    return np.lib.format.read_array(file, allow_pickle=False)
                except ValueError as error:
                    if "allow_pickle" not in str(error):
                        raise
                    raise InputError(
                        f"{name} in {path} holds Python objects, which could run code when read. "
                        "Save it as numbers or as strings, with .astype(float) or .astype(str)."
                    ) from error

        return {name: array(name) for name in names if name in members}


def read_npz(path: Path) -> tuple[Stored, Stored | None]:
    """The arrays x and y, or x_train and y_train; and x_test and y_test if they are there."""

    def part(suffix: str) -> Stored | None:
        x = named_arrays(path, [f"x{suffix}"]).get(f"x{suffix}")
        return (
            None
            if x is None
            else _checked(str(path), x, named_arrays(path, [f"y{suffix}"]).get(f"y{suffix}"))
        )

    train = part("") or part("_train")
    assert train
    return train, part("_test")


def identity(path: Path) -> str:
    """The fingerprint of an .npz file, also of a signal whose labels do not run along its first axis."""
    try:
        return read_npz(path)[0].fingerprint()
    except InputError:
        if (x := named_arrays(path, ["x"]).get("x")) is None:
            raise
        return _checked(str(path), x, None).fingerprint()


def read_idx(path: Path) -> tuple[Stored, Stored | None] | None:
    """The training and test pairs of a folder of IDX files, or one file's pair. None if there are none."""
    with reading(path):
        files = sorted(path.iterdir()) if path.is_dir() else [path]
    found = [(file, match) for file in files if (match := IDX_IMAGES.fullmatch(file.name))]
    if len({match[1] for _, match in found}) > 1:
        raise InputError(f"{path} holds several sets of IDX files. Put each set in its own folder.")
    parts = []
    for images in {match[2].lower() == "train": file for file, match in found}.values():
        stem = re.sub(r"images([-.])idx3", r"labels\1idx1", images.name.removesuffix(".gz"))
        labels = next((file for file in map(images.with_name, (stem, f"{stem}.gz")) if file.exists()), None)
        parts.append(_checked(str(images), _idx(images, 3), _idx(labels, 1) if labels else None))
    # "t10k" and "test" sort before "train".
    return (parts[-1], parts[0] if len(parts) > 1 else None) if parts else None


def _idx(path: Path, axes: int) -> Array:
    with reading(path, struct.error), open_bytes(path) as file:
        magic, *shape = struct.unpack(f">{axes + 1}I", file.read(4 * (axes + 1)))
        size = math.prod(shape)
        if magic != 0x800 + axes or size > MAX_BYTES:
            raise InputError(f"{path} is not an IDX file of bytes with {axes} axes. Download it again.")
        data = file.read(size)
        if len(data) < size:
            raise InputError(f"{path} ends after {len(data):,} of {size:,} bytes. Download it again.")
    return np.frombuffer(data, np.uint8).reshape(shape)
