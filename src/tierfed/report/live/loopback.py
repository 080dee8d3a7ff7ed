"""Serves the live page on loopback, to whoever has its link.

The link's token goes in a header and not in a cookie, since a browser sends a cookie to every port of a host.
Requests that name another host are refused, so a web site cannot reach the page by pointing its own name here.
"""

import json
import re
import secrets
import sys
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import parse_qsl

from tierfed.core.errors import TierfedError
from tierfed.deploy.members.operator import Operator
from tierfed.deploy.net.errors import HttpError
from tierfed.deploy.net.listening import LOOPBACK, listen
from tierfed.protocol.scene import Scene
from tierfed.report.live import page

Source = Callable[[str | None], Scene]  # From a job's id, or None for the current job.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?")  # Any port, for a tunnel's sake.


def asking(operator: Operator) -> Source:
    """A cloud's scenes, fetched with the operator's key over the connection that members trust."""

    def source(job: str | None) -> Scene:
        target = f"/v1/live?job={job}" if job and job.isascii() and job.isalnum() else "/v1/live"
        found: Scene = json.loads(operator.request("GET", target, timeout=10, patience=0))
        return found

    return source


class _Handler(BaseHTTPRequestHandler):
    server: "LoopbackPage"
    timeout = 30

    def do_GET(self) -> None:
        content, status, headers = self._answer()
        self.send_response_only(status)
        for name, value in (headers | {"content-length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def _answer(self) -> page.Reply:
        if not _OWN_HOST.fullmatch(self.headers.get("host", "")):
            return page.message(403, "This page answers only as 127.0.0.1 or localhost.")
        path, _, query = self.path.partition("?")
        if path != f"{page.PATH}/scene":
            return page.file("" if path in ("/", page.PATH) else path.removeprefix(f"{page.PATH}/static/"))
        given = self.headers.get("authorization", "").encode()
        if not secrets.compare_digest(given, f"Bearer {self.server.token}".encode()):
            return page.message(401, "Open the whole link that the command printed.")
        asked = dict(parse_qsl(query))
        try:
            scene = self.server.source(asked.get("job"))
        except TierfedError as error:
            return page.message(error.status if isinstance(error, HttpError) else 503, str(error))
        return page.shown(scene, asked.get("roster"), self.headers.get("accept-encoding", ""))

    def log_message(self, format: str, *args: Any) -> None:
        """Standard error belongs to the progress bar."""


class LoopbackPage(ThreadingHTTPServer):
    def __init__(self, source: Source, port: int | None = None) -> None:
        listener = listen(LOOPBACK, port or 0)
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.source, self.token = listener, source, secrets.token_urlsafe(24)
        self.port: int = listener.getsockname()[1]
        self.link = f"http://{LOOPBACK}:{self.port}{page.PATH}#token={self.token}"
        threading.Thread(target=self.serve_forever, name="live page", daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # A browser that goes away is no fault.
            super().handle_error(request, client_address)

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
