"""Tells what kind of data a source is, opens its bytes, and names devices after their files."""

import gzip
import io
import os
import re
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from tierfed.core.errors import InputError, nearest
from tierfed.data.arrays import Pair
from tierfed.data.schema import Kind

if TYPE_CHECKING:
    import polars as pl

# A pandas frame is accepted too, but pandas is no dependency, so it cannot be named here.
Source: TypeAlias = "str | os.PathLike[str] | Pair | pl.DataFrame | pl.LazyFrame"

IMAGE_SUFFIXES = frozenset(
    {
        ".png",
        ".jpg",
        ".jpeg",
        ".jfif",
        ".bmp",
        ".gif",
        ".tif",
        ".tiff",
        ".webp",
        ".pgm",
        ".ppm",
        ".dcm",
        ".dicom",
    }
)
IDX_IMAGES = re.compile(r"(.*?)(train|t10k|test)-images[-.]idx3-ubyte(\.gz)?", re.IGNORECASE)
KIND_NAMES = {
    "table": "a table",
    "image": "images",
    "array": "an .npz file",
    "tensor": "tensors",
    "signal": "signals",
}
MAX_BYTES = 16 << 30  # Of the arrays that one source unpacks to.
_PEEKED_FILES = 20_000
_MAX_RATIO = 2000  # Just above what deflate can reach; only a crafted archive packs tighter.


def path_of(source: Any) -> Path | None:
    return Path(os.path.expanduser(source)) if isinstance(source, str | os.PathLike) else None  # noqa: PTH111


def kind_of(source: Any) -> Kind:
    if isinstance(source, Pair):
        return "tensor"
    path = path_of(source)
    if path is None:
        if hasattr(source, "collect_schema") or hasattr(source, "iloc"):
            return "table"
        raise InputError(
            f"Cannot read data of type {type(source).__name__}. Give a path, a data frame or an (x, y) pair."
        )
    with reading(path):
        if header_of(path) or _holds_records(path):
            return "signal"
        if not path.exists():
            siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
            raise InputError(f"{source} does not exist.{nearest(path.name, siblings) or ' Check the path.'}")
        suffix = path.suffix.lower()
        if path.is_dir() or suffix == ".zip" or suffix in IMAGE_SUFFIXES or IDX_IMAGES.fullmatch(path.name):
            return "image"
        if not path.is_file():
            raise InputError(f"{source} is not a regular file, and data is read twice. Save it to a file.")
    return "array" if suffix == ".npz" else "table"


def header_of(path: Path) -> Path | None:
    """The header of the WFDB record that `path` names, with or without one of its usual suffixes."""
    if path.suffix in (".hea", ".dat", ".atr"):
        header = path.with_suffix(".hea")
    elif path.exists():
        return None
    else:
        header = path.with_name(f"{path.name}.hea")
    return header if header.is_file() else None


def _holds_records(path: Path) -> bool:
    """Whether a folder or archive has a WFDB header among its first files."""

    def any_header(names: Iterable[str]) -> bool:
        return any(name.endswith(".hea") for name in islice(names, _PEEKED_FILES))

    if path.is_dir():
        return any_header(name for _, _, names in os.walk(path) for name in names)
    with suppress(tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error):  # Its reader will say so.
        if path.is_file() and path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                return any_header(archive.namelist())
        if path.is_file() and path.name.lower().endswith((".tar", ".tgz", ".tar.gz")):
            with tarfile.open(path) as tar:
                return any_header(
                    entry.name for entry in tar if check_unpacked(path, entry.offset + entry.size)
                )
    return False


@contextmanager
def reading(what: object, *errors: type[BaseException]) -> Iterator[None]:
    """Reports a failure to read `what` as the input's fault. `errors` are those of the library in use."""
    expected: tuple[type[BaseException], ...] = (OSError, EOFError, zlib.error, zipfile.BadZipFile, *errors)
    try:
        yield
    except InputError:
        raise
    except expected as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0] or type(error).__name__
        raise InputError(
            f"Cannot read {what}: {reason.rstrip('.')}. Check that it is readable, complete and what its name "
            "says; replace or remove it if not."
        ) from error


def open_bytes(path: Path) -> io.BufferedReader | gzip.GzipFile:
    return gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb")


def check_archive(path: Path, archive: zipfile.ZipFile, limit: float = MAX_BYTES) -> None:
    check_unpacked(path, sum(entry.file_size for entry in archive.infolist()), limit)


def check_unpacked(path: Path, size: int, limit: float = MAX_BYTES) -> bool:
    if size > min(limit, _MAX_RATIO * path.stat().st_size):
        raise InputError(
            f"{path} would unpack to {size / 2**30:,.1f} GiB, over the limit for a file of its kind and size. "
            "If it is genuine, split it into several files."
        )
    return True


def numbered(devices: int) -> list[str]:
    return [f"device{number}" for number in range(1, devices + 1)]


def device_names(sources: Sequence[Any]) -> list[str]:
    """A unique name for each source: its file's name, after its folder's where files share a name."""
    if all(type(source) is Pair for source in sources):
        return numbered(len(sources))
    paths = [path_of(source) for source in sources]
    names = [
        Path(path.absolute().name.removesuffix(".gz")).stem if path else f"device{number}"
        for number, path in enumerate(paths, 1)
    ]
    uses = Counter(names)
    names = [
        f"{path.absolute().parent.name}/{name}" if path and uses[name] > 1 else name
        for name, path in zip(names, paths, strict=True)
    ]
    return unique(names)


def unique(names: Sequence[str], key: Any = str) -> list[str]:
    """`names`, with " (2)" and so on after any whose `key` came before."""
    taken: set[str] = set()
    repeats: Counter[str] = Counter()
    result = []
    for name in names:
        candidate = name
        while key(candidate) in taken:
            repeats[name] += 1
            candidate = f"{name} ({repeats[name] + 1})"
        taken.add(key(candidate))
        result.append(candidate)
    return result
