"""Long byte strings travel in pieces, and a transfer goes on from where it broke."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from tierfed.deploy.net.errors import TooLarge
from tierfed.deploy.net.routes import PIECE
from tierfed.deploy.storage.blobs import MAX_BLOB
from tierfed.privacy.wire import Buffer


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
