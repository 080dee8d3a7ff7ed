"""Long byte strings, by job and name, which behave the same in a folder and in a bucket."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tierfed.deploy.net.errors import BadRequest, NotFound, TooLarge
from tierfed.deploy.net.routes import Call
from tierfed.privacy.wire import Buffer

MAX_BLOB = 2**33
ABANDONED = 86400.0  # Seconds after which an upload that nothing has added to is dropped.
_NAME = re.compile(r"[0-9a-z][0-9a-z-]{0,79}")


def checked(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise BadRequest("That is not the name of a job or a blob.")
    return name


def is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def missing(name: str) -> NotFound:
    return NotFound(f"There is no blob {name!r}. The job may have moved on.")


def number(call: Call, name: str) -> int:
    text = call.query.get(name, "0")
    if not (text.isascii() and text.isdecimal() and len(text) < 16):
        raise BadRequest(f"`{name}` must be a whole number.")
    return int(text)


class Item(NamedTuple):
    """A file or an object of a job: a blob, or a piece of one that is not whole yet."""

    key: str
    modified: float

    @property
    def name(self) -> str:
        return self.key.partition(".")[0]

    @property
    def whole(self) -> bool:
        return "." not in self.key


class Blobs(ABC):
    """One job's blobs. A blob is whole and safely stored once it has its name. Any thread may call."""

    @abstractmethod
    def size(self, name: str) -> int:
        """This, `read` and `piece` raise `NotFound` for a blob that is not there."""

    @abstractmethod
    def read(self, name: str) -> Buffer:
        """A long one is a view of a file, which the system pages in and out."""

    @abstractmethod
    def piece(self, name: str, offset: int) -> Buffer:
        """A piece shorter than `PIECE` is the last."""

    @abstractmethod
    def write(self, name: str, *parts: Buffer, replace: bool = True) -> str:
        """Readers see the old blob or the new. Without `replace` the first writer wins, so read it back."""

    @abstractmethod
    def append(self, name: str, offset: int, parts: Iterable[Buffer]) -> int:
        """Write at `offset` if all before it is there, and return the size so far. Offset 0 starts afresh."""

    @abstractmethod
    def received(self, name: str) -> int | None:
        """The size of what has been appended and not sealed."""

    @abstractmethod
    def seal(self, name: str, size: int | None = None, *, to: str | None = None) -> str:
        """Make a blob, called `to` if given, of what was appended, if that is `size` bytes.

        Else it raises `NotFound`, unless another process has sealed the blob meanwhile.
        """

    @abstractmethod
    def items(self) -> list[Item]: ...

    @abstractmethod
    def discard(self, keys: list[str]) -> None:
        """Delete these items, where they exist."""

    def has(self, name: str) -> bool:
        try:
            return self.size(name) >= 0
        except NotFound:
            return False

    def _sealed_already(self, name: str, size: int | None) -> str:
        if (found := self.size(name)) != (found if size is None else size):
            raise missing(name)
        return name

    def receive(self, name: str, call: Call, most: int = MAX_BLOB) -> int:
        if (offset := number(call, "offset")) + len(call.body) > most:
            raise TooLarge(f"This upload takes at most {most:,} bytes.")
        return self.append(name, offset, [call.body])

    def copy(self, name: str, source: "Blobs") -> None:
        """Take a blob from other blobs, without moving its bytes where the store allows."""
        self.write(name, source.read(name))

    def remove(self, name: str) -> None:
        self.discard([checked(name)])


class Vault(ABC):
    """All of one server's blobs."""

    name: str  # For messages, so it holds no credentials.
    trouble = ""  # Why it last failed.

    @abstractmethod
    def _at(self, place: str) -> Blobs: ...

    def blobs(self, job: str) -> Blobs:
        return self._at(checked(job))

    @property
    def own(self) -> Blobs:
        """Those that belong to no job."""
        return self._at("_own")

    @abstractmethod
    def stock(self) -> dict[str, list[Item]]:
        """Every job's items, in one listing. It may name a job that has none left."""

    def drop(self, job: str, items: list[Item]) -> None:
        """Only what was listed goes, so an instance that is frozen here deletes nobody's later work."""
        self.blobs(job).discard([item.key for item in items])

    def sweep(self, jobs: Mapping[str, tuple[str, ...]], before: float) -> None:
        """Drop unfinished uploads, and other jobs than `jobs`, to which nothing was added since `before`.

        Each job comes with the starts of names that it has no more use for.
        """
        for job, items in self.stock().items():
            live = {item.name for item in items if item.modified >= before}
            if job not in jobs and not live:
                self.drop(job, items)
                continue
            spent = (item for item in items if item.name.startswith(jobs.get(job, ())))
            unfinished = (item for item in items if not item.whole and item.name not in live)
            self.blobs(job).discard([item.key for item in {*spent, *unfinished}])
