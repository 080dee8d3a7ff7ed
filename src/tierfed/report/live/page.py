"""The page's files and its scenes as HTTP replies, the same from the cloud and from loopback."""

import gzip
import json
from functools import cache
from importlib import resources
from typing import NamedTuple

from tierfed.protocol.scene import Scene
from tierfed.report.wording import METRICS

PATH = "/live"
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "cache-control": "no-store",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}


class Reply(NamedTuple):
    content: bytes
    status: int
    headers: dict[str, str]


def _reply(content: bytes, kind: str, status: int = 200) -> Reply:
    return Reply(content, status, HEADERS | {"content-type": f"{kind}; charset=utf-8"})


def message(status: int, text: str) -> Reply:
    return _reply(json.dumps({"message": text}).encode(), "application/json", status)


@cache
def _files() -> dict[str, bytes]:
    folder = resources.files(__package__) / "static"
    return {
        file.name: file.read_bytes() for file in folder.iterdir() if file.name.rpartition(".")[2] in _TYPES
    }


def file(name: str) -> Reply:
    """The files hold nothing of any federation, so they need no login."""
    if (name := name or "index.html") not in _files():
        return message(404, f"There is no such file. The page is at {PATH}.")
    return _reply(_files()[name], _TYPES[name.rpartition(".")[2]])


def shown(scene: Scene, roster: str | None, accepted: str) -> Reply:
    """`roster` is the version of the names that the page has, and `accepted` its Accept-Encoding."""
    if scene["roster"]["version"] == roster:
        scene = scene | {"roster": {"version": roster}}
    text = json.dumps(scene | {"words": METRICS}, separators=(",", ":")).encode()
    if "gzip" not in accepted:
        return _reply(text, "application/json")
    reply = _reply(gzip.compress(text, 4), "application/json")
    reply.headers["content-encoding"] = "gzip"
    return reply
