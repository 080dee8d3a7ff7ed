"""How code above adds routes and tables to a server.

    EDGE: Extension[Edge] = Extension("jobs", tables=[uploads])

    @EDGE.route("PUT", "/v1/jobs/{job}/rounds/{round:int}", Role.DEVICE)
    async def upload(edge: Edge, call: Call) -> None:
        "The first line of the docstring goes into the OpenAPI document."

A handler runs on the event loop. It returns bytes, nothing, a response, a pydantic model or anything that JSON
can hold.
"""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from tierfed.core.errors import InputError
from tierfed.protocol.credentials import Role

if TYPE_CHECKING:
    from sqlalchemy import Connection, Table

PIECE = 4 * 2**20
MAX_BODY = PIECE + 2**16  # A piece, and room for what wraps it.

N = TypeVar("N")
M = TypeVar("M", bound=BaseModel)
H = TypeVar("H", bound=Callable[..., Awaitable[Any]])


class Caller(NamedTuple):
    role: Role
    id: int
    name: str
    credential: bytes = b""
    via: int | None = None  # The edge that forwarded the request, and vouches for its sender.


@dataclass(frozen=True, slots=True)
class Call:
    """A request whose signature, freshness, body and sender have been checked."""

    sender: Caller | None
    method: str
    target: str  # The path and query as they were sent, fit for forwarding.
    params: dict[str, Any]
    query: dict[str, str]
    body: bytes
    address: str = ""  # The peer's IP address.
    headers: Mapping[bytes, bytes] = field(default_factory=dict)
    lasting: bool = True  # False in a function, which is billed for a wait and may be frozen once it answers.

    @property
    def caller(self) -> Caller:
        assert self.sender, "An open route has no caller."
        return self.sender

    def parse(self, model: type[M]) -> M:
        try:
            return model.model_validate_json(self.body)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))[:100] or "body"
            raise InputError(f"The request's {where} is wrong: {first['msg'][:300]}") from None


class Served(NamedTuple):
    """A request from the network that has been answered."""

    method: str  # This and the path's template are empty if no route matched.
    path: str
    status: int
    error: str
    seconds: float
    received: int
    sent: int


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    roles: frozenset[Role]  # With none, the route is open to anyone.
    handler: Callable[[Any, Call], Awaitable[Any]]
    limit: int
    forwarded: bool
    lapsed: bool
    body: type[BaseModel] | None


@dataclass
class Extension(Generic[N]):
    """Routes, and the tables behind them. Each migration takes the stored tables up one version."""

    name: str
    tables: Sequence["Table"] = ()
    migrations: Sequence[Callable[["Connection"], None]] = ()
    routes: list[Route] = field(default_factory=list)
    observer: Callable[[N, Served], None] | None = None

    def route(
        self,
        method: str,
        path: str,
        *roles: Role,
        anyone: bool = False,
        limit: int = MAX_BODY,
        forwarded: bool = False,
        lapsed: bool = False,
        body: type[BaseModel] | None = None,
    ) -> Callable[[H], H]:
        """`forwarded` lets an edge call for a device, and `lapsed` accepts an expired credential.

        `body` describes a JSON body in the OpenAPI document.
        """
        if bool(roles) == anyone:
            raise TypeError("A route names the roles that may call it, or else is for anyone.")

        def add(handler: H) -> H:
            self.routes.append(Route(method, path, frozenset(roles), handler, limit, forwarded, lapsed, body))
            return handler

        return add


def to_bytes(value: Any) -> bytes:
    """A body: bytes as they are, and other values as JSON."""
    if value is None or isinstance(value, bytes | bytearray | memoryview):
        return bytes(value or b"")
    return (value.model_dump_json() if isinstance(value, BaseModel) else json.dumps(value)).encode()
