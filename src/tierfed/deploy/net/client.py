"""The blocking client, for devices and operators. Threads may share one. It never uses a proxy."""

import time
from http.client import HTTPException
from typing import Any

from urllib3 import HTTPSConnectionPool
from urllib3.connection import HTTPSConnection
from urllib3.exceptions import HTTPError

from tierfed.deploy.net.dialling import CONNECT_TIMEOUT, MAX_REPLY, Dialler, Retries
from tierfed.deploy.net.errors import OutOfStep, TooLarge, Unavailable, WrongRoot
from tierfed.deploy.net.routes import to_bytes
from tierfed.deploy.trust.keyring import Keyring


class _Connection(HTTPSConnection):
    def __init__(self, *where: Any, longest: float, **options: Any) -> None:
        super().__init__(*where, **options)
        self.longest = longest

    def connect(self) -> None:
        # urllib3 would also send the body under its connect timeout, which is too short for a slow link.
        wanted = self.timeout
        self.timeout = min(wanted, self.longest) if isinstance(wanted, int | float) else self.longest
        try:
            super().connect()
        finally:
            self.timeout = wanted


class _Pool(HTTPSConnectionPool):
    ConnectionCls = _Connection


class Client(Dialler):
    def __init__(
        self, address: str, recipient: int, keys: Keyring | bytes, *, max_reply: int = MAX_REPLY
    ) -> None:
        """`keys` is the caller's keyring, or just the root's public key for unsigned requests."""
        super().__init__(address, recipient, keys)
        self._max_reply = max_reply
        self._pool = _Pool(
            self._url.hostname or "",
            self._url.port,
            maxsize=72,  # A split turn has many batches in flight.
            retries=False,
            longest=self._timeout(CONNECT_TIMEOUT),
            ssl_context=self._tls,
            server_hostname=self._server_name,
        )

    def request(
        self, method: str, path: str, body: Any = None, timeout: float = 30, *, patience: float = 30
    ) -> bytes:
        """The reply's body. `timeout` bounds a silence, and `patience` the retries after a first failure.

        A request whose reply was lost is sent again, so its handler must bear repeats.
        """
        target, data, retries = self.target(path), to_bytes(body), Retries(patience)
        while True:
            try:
                try:
                    return self._send(method, target, data, timeout)
                except OutOfStep:
                    return self._send(method, target, data, timeout)
            except WrongRoot:
                raise
            except (Unavailable, OutOfStep) as error:
                time.sleep(retries.pause(error))

    def _send(self, method: str, target: str, body: bytes, timeout: float) -> bytes:
        try:
            reply = self._pool.urlopen(
                method,
                self._url.path + target,
                body or None,
                sent := self.headers(method, target, body),
                redirect=False,
                assert_same_host=False,
                timeout=self._timeout(timeout),
                preload_content=False,
                decode_content=False,
            )
            stated = reply.length_remaining  # A platform may send a reply in chunks.
            data = reply.read(self._max_reply + 1) if stated is None else b""
            if max(stated or 0, len(data)) > self._max_reply:
                reply.close()
                raise TooLarge(f"The reply from {self.address} is not within {self._max_reply:,} bytes.")
            data = data or reply.read()
            reply.release_conn()
        except (HTTPError, HTTPException, OSError) as error:
            inner = (cause for cause in (*error.args, error.__cause__) if isinstance(cause, OSError))
            raise self._unreachable(next(inner, error)) from error
        return self._result(sent, reply.status, reply.headers, data)

    def close(self) -> None:
        self._pool.close()
