"""A short cut for a device's batches. For a thin slice, a general HTTP client costs more than the layers do.

It knows only the usual case. After anything else the request, which bears repeats, goes the ordinary way.
"""

import contextlib
import re
import socket
import ssl
from collections import deque

from tierfed.deploy.net.client import Client
from tierfed.deploy.net.dialling import CONNECT_TIMEOUT, MAX_REPLY, Dialler
from tierfed.deploy.trust.keyring import Keyring

_GOOD = re.compile(rb"HTTP/1\.1 200 .*?\r\ncontent-length: ([0-9]{1,9})\r\n(?:.*?\r\n)??\r\n", re.DOTALL)
_SILENCE = 30.0
_RECORD = 2**14  # The most that one read of TLS gives.


class Lane(Dialler):
    """Threads may share one. It signs its requests, and checks the edge, as `client` does."""

    def __init__(self, client: Client, keyring: Keyring) -> None:
        super().__init__(client.address, client.recipient, keyring)
        self.client, self._idle = client, deque[ssl.SSLSocket]()

    def post(self, path: str, body: bytes) -> bytes | None:
        if self._web:
            return None
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_kept:
            line = unless_kept.enter_context(self._connection())
            head = (
                f"POST {path} HTTP/1.1\r\nhost: {self._url.netloc}\r\ncontent-length: {len(body)}\r\n"
                f"authorization: {self.client.headers('POST', path, body)['authorization']}\r\n\r\n"
            )
            line.sendall(head.encode() + body)
            if (found := _GOOD.match(first := line.read(_RECORD))) and (size := int(found[1])) <= MAX_REPLY:
                parts = [first[found.end() :]]
                missing = size - len(parts[0])
                while missing > 0 and (part := line.read(min(missing, _RECORD))):
                    parts.append(part)
                    missing -= len(part)
                if not missing:
                    unless_kept.pop_all()
                    self._idle.append(line)
                    return b"".join(parts)
        return None

    def _connection(self) -> ssl.SSLSocket:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        with socket.create_connection((self._url.hostname, self._url.port or 443), CONNECT_TIMEOUT) as plain:
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            line = self._tls.wrap_socket(plain, server_hostname=self._server_name)
        line.settimeout(_SILENCE)
        return line

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()
