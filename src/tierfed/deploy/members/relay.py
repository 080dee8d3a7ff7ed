"""A representative: a small TLS server, in threads of a device, that carries others' joins to its edge."""

import contextlib
import json
import socket
import socketserver
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any

from tierfed.core.errors import TierfedError
from tierfed.deploy.net.client import Client
from tierfed.deploy.net.limits import Buckets
from tierfed.deploy.trust.keyring import Keyring
from tierfed.privacy.wire import require
from tierfed.protocol.admission import MAX_MESSAGE, Hello, Plea
from tierfed.protocol.signing import WINDOW

HELLO, PLEA = "/v1/admission/hello", "/v1/admission/plea"
_AT_ONCE = 16  # Devices that find it busy go straight to the edge.
_TIMEOUT = 3


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1
    server: "Relay"

    def handle(self) -> None:
        for _ in (HELLO, PLEA):  # A connection is good for one join.
            self.handle_one_request()

    def do_POST(self) -> None:
        size = int(self.headers.get("content-length", 0))
        require(0 <= size <= MAX_MESSAGE, "The message is too long.")
        reply = self.server.carry(self.path, self.rfile.read(size))
        self.send_response_only(200)
        self.send_header("content-length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_: Any) -> None:
        pass


class Relay(socketserver.TCPServer):
    def __init__(self, listener: socket.socket, keyring: Keyring, edge: Callable[[], Client]) -> None:
        socketserver.BaseServer.__init__(self, listener.getsockname(), _Handler)
        self.socket, self._edge = listener, edge
        self._tls = keyring.server_context()
        self._places = threading.BoundedSemaphore(_AT_ONCE)
        self._rate = Buckets(rate=50, burst=200)
        self._lock = threading.Lock()
        self._stock: list[str] = []
        self._stocked: tuple[Client | None, float] = (None, 0)
        threading.Thread(target=self.serve_forever, args=(0.2,), daemon=True).start()

    def process_request(self, request: Any, client_address: Any) -> None:
        if self._rate.take(None, time.monotonic()) and self._places.acquire(blocking=False):
            threading.Thread(target=self._attend, args=(request, client_address), daemon=True).start()
        else:
            request.close()

    def _attend(self, request: socket.socket, client_address: Any) -> None:
        try:
            # Whatever goes wrong, hanging up is the answer: the device then goes to the edge itself.
            with contextlib.suppress(OSError, ValueError, TierfedError), request:
                request.settimeout(_TIMEOUT)
                with self._tls.wrap_socket(request, server_side=True) as connection:
                    self.finish_request(connection, client_address)
        finally:
            self._places.release()

    def carry(self, path: str, message: bytes) -> bytes:
        edge = self._edge()
        if path == PLEA:
            Plea.from_bytes(message)
            return edge.request("POST", PLEA, message, _TIMEOUT, patience=0)
        require(path == HELLO, "There is no such route.")
        Hello.from_bytes(message)
        with self._lock:
            source, when = self._stocked
            if not self._stock or source is not edge or time.monotonic() - when > WINDOW / 2:
                self._stock = json.loads(
                    edge.request("GET", "/v1/admission/challenges", None, _TIMEOUT, patience=0)
                )
                self._stocked = (edge, time.monotonic())
            return bytes.fromhex(self._stock.pop())

    def close(self) -> None:
        self.shutdown()
        self.server_close()
