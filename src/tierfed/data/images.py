"""Images in a folder or a zip, with a folder for each class."""

import hashlib
import math
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path, PurePosixPath

import numpy as np

from tierfed.core.arrays import Array, Flags
from tierfed.core.errors import InputError
from tierfed.data.sources import IMAGE_SUFFIXES, MAX_BYTES, check_archive, reading
from tierfed.data.words import counted, listing, natural

MAX_FILE_BYTES = 256 << 20
_OWN_SIDE, _DEFAULT_SIDE = 96, 64
_SAMPLED = 500
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation"), "val")


@dataclass(frozen=True)
class Folder:
    """Image files by their paths within a source. `depth` folders lie above the class folders."""

    name: str
    files: list[str]
    read: Callable[[str], bytes]
    depth: int = 0

    @classmethod
    def scan(cls, path: Path, notices: list[str]) -> "Folder":
        with reading(path):
            names, read = _contents(path)
        names = [name for name in names if not any(p.startswith((".", "__MACOSX")) for p in name.split("/"))]
        files = sorted(
            (name for name in names if PurePosixPath(name).suffix.lower() in IMAGE_SUFFIXES), key=natural
        )
        if not files:
            raise InputError(
                f"{path} holds no images or IDX files{f', only {listing(sorted(names), 3)}' if names else ''}. "
                "Put images in a folder for each class. To read tables, unpack them and name each file."
            )
        if stray := sorted(set(names) - set(files)):
            notices.append(f"Skipped {counted(len(stray), 'file')} in {path} that are not images.")
        # Folders that wrap everything are no classes, except the last when nothing lies below it.
        folders = {tuple(file.split("/")[:-1]) for file in files}
        shared = len(list(takewhile(lambda level: len(set(level)) == 1, zip(*folders, strict=False))))
        return cls(str(path), files, read, max(0, shared - (len(folders) == 1)))

    def __len__(self) -> int:
        return len(self.files)

    @cached_property
    def y(self) -> Array | None:
        """Each image's class folder, or "" for one outside them. None if all are outside."""
        names = ["".join(file.split("/")[:-1][self.depth : self.depth + 1]) for file in self.files]
        return np.array(names, str) if any(names) or not names else None

    def select(self, keep: Flags) -> "Folder":
        return replace(self, files=[file for file, kept in zip(self.files, keep, strict=True) if kept])

    def split(self, notices: list[str]) -> "tuple[Folder, Folder | None]":
        """The training and the test images, where the top folders are named for such splits."""
        tops = np.array([] if self.y is None else [_SPLITS.get(top.lower(), top) for top in self.y])
        if "train" not in tops or not set(tops) <= {"train", "val", "test", ""}:
            return self, None
        inner = replace(self, depth=self.depth + 1)
        held = next(
            (top for top in ("test", "val") if top in tops and inner.select(tops == top).y is not None), None
        )
        if held == "test" and "val" in tops:
            notices.append(f"The validation folder of {self.name} joins its training images.")
        return inner.select((tops != "test") & (tops != held)), inner.select(tops == held) if held else None

    def with_labels(self, notices: list[str]) -> "Folder":
        if self.y is None:
            raise InputError(
                f"The images in {self.name} have no labels. Put them in a folder for each class."
            )
        if (self.y == "").any():
            notices.append(f"Warning: left out images that lie outside the class folders of {self.name}.")
        return self.select(self.y != "")

    def contents(self, rows: slice) -> Iterator[tuple[str, bytes]]:
        """A name for messages, and the bytes, of each of `rows`."""
        for file in self.files[rows]:
            where = f"the image {file} in {self.name}"
            with reading(where, RuntimeError):
                data = self.read(file)
            if len(data) > MAX_FILE_BYTES:
                raise InputError(
                    f"Cannot read {where}: it is over {MAX_FILE_BYTES >> 20} MiB. Shrink or remove it."
                )
            yield where, data

    def fingerprint(self) -> str:
        hashes = sorted(hashlib.sha256(data).digest() for _, data in self.contents(slice(None)))
        return hashlib.sha256(b"".join(hashes)).hexdigest()[:32]


def _contents(path: Path) -> tuple[list[str], Callable[[str], bytes]]:
    if path.suffix.lower() == ".zip" and path.is_file():
        archive = zipfile.ZipFile(path)
        check_archive(path, archive, math.inf)
        entries = {
            entry.filename.replace("\\", "/").removeprefix("./"): entry for entry in archive.infolist()
        }
        names = [name for name in entries if not name.endswith("/")]

        def read(name: str) -> bytes:
            with archive.open(entries[name]) as file:
                return file.read(min(entries[name].file_size, MAX_FILE_BYTES + 1))

        return names, read

    root = path if path.is_dir() else path.parent

    def read_file(name: str) -> bytes:
        with (root / name).open("rb") as file:
            return file.read(min((root / name).stat().st_size, MAX_FILE_BYTES + 1))

    return list(_walk(path, "", frozenset())) if path.is_dir() else [path.name], read_file


def _walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
    """Follows links, since class folders often are links, but never in a circle."""
    if (real := folder.resolve()) not in above:
        for entry in folder.iterdir():
            if not entry.is_dir():
                yield prefix + entry.name
            elif not entry.name.startswith("."):
                yield from _walk(entry, f"{prefix}{entry.name}/", above | {real})


def draft_shape(
    folders: Sequence[Folder], side: int | None, notices: list[str], *, private: bool
) -> tuple[int, int, int]:
    """Channels, height and width. Under privacy these follow the majority, so that no one image shows."""
    from tierfed.data import pixels

    step = max(1, sum(map(len, folders)) // _SAMPLED)
    seen = [pixels.peek(*file) for folder in folders for file in folder.contents(slice(None, None, step))]
    if not seen:
        raise InputError("No images are left. Ignore fewer classes.")
    (height, width), count = Counter(size for size, _ in seen).most_common(1)[0]
    if side or 2 * count <= len(seen) or max(height, width) > _OWN_SIDE:
        height = width = side or _DEFAULT_SIDE
        if not side:
            notices.append(f"Images are resized to {width} x {height}. --image-size changes that.")
    colour = not private or 2 * sum(coloured for _, coloured in seen) > len(seen)
    return 3 if colour else 1, height, width


def decode(folder: Folder, rows: slice, shape: tuple[int, ...]) -> Array:
    from tierfed.data import pixels

    out = _allocate(len(folder.files[rows]), shape)
    for row, (where, data) in enumerate(folder.contents(rows)):
        out[row] = pixels.decode(where, data, shape)
    return out


def resized(x: Array, shape: tuple[int, ...]) -> Array:
    """Images that are arrays already, in another shape."""
    if x.shape[1:] == shape:
        return np.ascontiguousarray(x)
    from tierfed.data import pixels

    out = _allocate(len(x), shape)
    for row, image in enumerate(x):
        out[row] = pixels.reshape(image, shape)
    return out


def _allocate(count: int, shape: tuple[int, ...]) -> Array:
    if count * math.prod(shape) > MAX_BYTES:
        raise InputError(
            f"{count:,} images of {shape[2]} x {shape[1]} need more than {MAX_BYTES >> 30} GiB. Lower --image-size."
        )
    return np.empty((count, *shape), np.uint8)
