"""Long byte strings in a job's folder. They travel in pieces, and a transfer goes on from where it broke."""

import contextlib
import mmap
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

from tierfed.deploy.net.errors import BadRequest, NotFound, TooLarge
from tierfed.deploy.net.routes import PIECE, Call
from tierfed.deploy.trust.files import flush_folder
from tierfed.privacy.wire import Buffer

MAX_BLOB = 2**33
_MAPPED: WeakValueDictionary[tuple[str, int], mmap.mmap] = WeakValueDictionary()  # Readers share a mapping.
_NAME = re.compile(r"[0-9a-z][0-9a-z-]{0,79}")


def number(call: Call, name: str) -> int:
    text = call.query.get(name, "0")
    if not (text.isascii() and text.isdecimal() and len(text) < 16):
        raise BadRequest(f"`{name}` must be a whole number.")
    return int(text)


def _checked(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise BadRequest("That is not the name of a job or a blob.")
    return name


class Blobs:
    """A blob is whole and on disk once it has its name. Until then it is `NAME.part`."""

    def __init__(self, root: Path, job: str) -> None:
        self.folder = root / _checked(job)

    def path(self, name: str) -> Path:
        return self.folder / _checked(name)

    def has(self, name: str) -> bool:
        return self.path(name).exists()

    def read(self, name: str) -> Buffer:
        """A view of the file, which the system pages in and out: it takes no memory of its own."""
        try:
            with self.path(name).open("rb") as file:
                if (about := os.fstat(file.fileno())).st_size <= 2**20:
                    return file.read()
                if (mapped := _MAPPED.get(key := (file.name, about.st_ino))) is None:
                    mapped = _MAPPED[key] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                return memoryview(mapped)
        except FileNotFoundError:
            raise NotFound(f"There is no blob {name!r}. The job may have moved on.") from None

    def piece(self, name: str, offset: int) -> Buffer:
        """A piece shorter than `PIECE` is the last."""
        return self.read(name)[offset : offset + PIECE]

    def write(self, name: str, *parts: Buffer) -> str:
        self.append(name, 0, parts)
        return self.seal(name)

    def append(self, name: str, offset: int, parts: Iterable[Buffer]) -> int:
        """Write at `offset` if all before it is there, and return the size so far. Offset 0 starts afresh."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self.path(name).with_suffix(".part").open("ab") as file:
            if offset <= file.tell():
                if offset < file.tell():
                    file.truncate(offset)
                    file.seek(offset)
                file.writelines(parts)
            return file.tell()

    def receive(self, name: str, call: Call, most: int = MAX_BLOB) -> int:
        if (offset := number(call, "offset")) + len(call.body) > most:
            raise TooLarge(f"This upload takes at most {most:,} bytes.")
        return self.append(name, offset, [call.body])

    def received(self, name: str) -> int | None:
        part = self.path(name).with_suffix(".part")
        return part.stat().st_size if part.exists() else None

    def seal(self, name: str) -> str:
        part = self.path(name).with_suffix(".part")
        with part.open("rb+") as file:
            os.fsync(file.fileno())
        part.replace(self.path(name))
        flush_folder(self.folder)
        return name

    def link(self, name: str, source: Path) -> None:
        """Take a blob from another folder on this disk, without copying it where the file system allows."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            self.path(name).hardlink_to(source)
        except FileExistsError:
            return
        except FileNotFoundError:
            raise NotFound(f"There is no blob {name!r}. The job may have moved on.") from None
        except OSError:
            self.write(name, source.read_bytes())

    def keep_only(self, wanted: Callable[[str], bool]) -> None:
        for path in self.folder.glob("*"):
            if not wanted(path.stem):
                with contextlib.suppress(OSError):
                    path.unlink()

    def remove(self, name: str) -> None:
        self.path(name).unlink(missing_ok=True)


def pieces_of(parts: Iterable[Buffer], offset: int) -> Iterator[bytes]:
    """`parts`, end to end from `offset`, cut into pieces."""
    held: list[memoryview] = []
    room = PIECE
    for part in parts:
        rest, offset = memoryview(part)[offset:], max(offset - len(part), 0)
        while len(rest) >= room:
            yield b"".join([*held, rest[:room]])
            held, rest, room = [], rest[room:], PIECE
        held, room = [*held, rest], room - len(rest)
    if room < PIECE:
        yield b"".join(held)


Request = Callable[[str, str, bytes | None], bytes]


@dataclass
class Transfer:
    """An upload in pieces. Sent again after a failure, it goes on from the last piece that the server has."""

    parts: list[Buffer]
    offset: int = 0

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))

    def send(self, request: Request, path: str) -> None:
        while self.offset < (size := self.size):
            piece = next(pieces_of(self.parts, self.offset))
            self.offset = int(request("PUT", f"{path}?offset={self.offset}&size={size}", piece))


def download(request: Request, path: str, most: int = MAX_BLOB) -> bytearray:
    data = bytearray()
    while len(data) <= most:
        data += (piece := request("GET", f"{path}?offset={len(data)}", None))
        if len(piece) < PIECE:
            return data
    raise TooLarge(f"The server sent more than the {most:,} bytes that this can take.")
