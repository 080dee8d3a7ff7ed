"""Blobs as files, in a folder for each job. An unfinished upload is `NAME.part`."""

import contextlib
import mmap
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO
from weakref import WeakValueDictionary

from tierfed.deploy.net.routes import PIECE
from tierfed.deploy.storage.blobs import Blobs, Item, Vault, checked, is_name, missing
from tierfed.deploy.trust.files import flush_folder
from tierfed.privacy.wire import Buffer

if sys.platform != "win32":
    import fcntl

_MAPPED: WeakValueDictionary[tuple[str, int], mmap.mmap] = WeakValueDictionary()  # Readers share a mapping.


class FolderBlobs(Blobs):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, name: str, suffix: str = "") -> Path:
        return self.folder / (checked(name) + suffix)

    def _make_folder(self) -> None:
        if not self.folder.exists():
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            flush_folder(self.folder.parent)

    @contextlib.contextmanager
    def _part(self, name: str, flags: int = 0) -> Iterator[BinaryIO]:
        """The unfinished upload, locked. A repeated piece must not cut short a file that is sealed, or growing."""
        path = self.path(name, ".part")
        while True:
            with os.fdopen(os.open(path, os.O_RDWR | flags, 0o600), "rb+") as file:
                if sys.platform != "win32":  # There an open file cannot be renamed.
                    fcntl.flock(file, fcntl.LOCK_EX)
                if path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    yield file
                    return

    def size(self, name: str) -> int:
        try:
            return self.path(name).stat().st_size
        except FileNotFoundError:
            raise missing(name) from None

    def read(self, name: str) -> Buffer:
        try:
            with self.path(name).open("rb") as file:
                if (about := os.fstat(file.fileno())).st_size <= 2**20:
                    return file.read()
                if (mapped := _MAPPED.get(key := (file.name, about.st_ino))) is None:
                    mapped = _MAPPED[key] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                return memoryview(mapped)
        except FileNotFoundError:
            raise missing(name) from None

    def piece(self, name: str, offset: int) -> Buffer:
        return self.read(name)[offset : offset + PIECE]

    def write(self, name: str, *parts: Buffer, replace: bool = True) -> str:
        self._make_folder()
        scratch = self.path(name, f".{os.urandom(6).hex()}")  # Its own, as two processes may write one name.
        try:
            with scratch.open("wb") as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            if replace:
                scratch.replace(self.path(name))
            else:
                with contextlib.suppress(FileExistsError):
                    self.path(name).hardlink_to(scratch)
        except FileNotFoundError:
            raise missing(name) from None  # Another process has tidied the job meanwhile.
        finally:
            scratch.unlink(missing_ok=True)
        flush_folder(self.folder)
        return name

    def append(self, name: str, offset: int, parts: Iterable[Buffer]) -> int:
        self._make_folder()
        with contextlib.suppress(FileNotFoundError), self._part(name, os.O_CREAT) as file:
            if offset <= (size := file.seek(0, os.SEEK_END)):
                if offset < size:
                    file.truncate(file.seek(offset))
                file.writelines(parts)
            return file.tell()
        raise missing(name)

    def received(self, name: str) -> int | None:
        try:
            return self.path(name, ".part").stat().st_size
        except FileNotFoundError:
            return None

    def seal(self, name: str, size: int | None = None, *, to: str | None = None) -> str:
        with contextlib.suppress(FileNotFoundError), self._part(name) as file:
            if size in (None, file.seek(0, os.SEEK_END)):
                os.fsync(file.fileno())
                if sys.platform == "win32":
                    file.close()
                self.path(name, ".part").replace(self.path(to or name))
                flush_folder(self.folder)
                return to or name
        return self._sealed_already(to or name, size)

    def copy(self, name: str, source: Blobs) -> None:
        if isinstance(source, FolderBlobs):
            self._make_folder()
            with contextlib.suppress(OSError):  # It is there already, or the file system has no links.
                self.path(name).hardlink_to(source.path(name))
                return flush_folder(self.folder)
        return super().copy(name, source)

    def items(self) -> list[Item]:
        found = []
        for path in self.folder.glob("*"):
            with contextlib.suppress(FileNotFoundError):
                found.append(Item(path.name, path.stat().st_mtime))
        return found

    def discard(self, keys: list[str]) -> None:
        for key in keys:
            with contextlib.suppress(OSError):
                (self.folder / key).unlink()


class Folder(Vault):
    def __init__(self, root: Path) -> None:
        self.name, self._root = str(root), root

    def _at(self, place: str) -> Blobs:
        return FolderBlobs(self._root / place)

    def stock(self) -> dict[str, list[Item]]:
        return {path.name: FolderBlobs(path).items() for path in self._root.glob("*") if is_name(path.name)}

    def drop(self, job: str, items: list[Item]) -> None:
        super().drop(job, items)
        with contextlib.suppress(OSError):
            (self._root / job).rmdir()
