"""The asynchronous client, by which one server calls another. A long poll holds no thread."""

import asyncio
from typing import TYPE_CHECKING, Any, Protocol

from tierfed.deploy.net.dialling import CONNECT_TIMEOUT, MAX_REPLY, Dialler, Retries
from tierfed.deploy.net.errors import OutOfStep, TooLarge, Unavailable
from tierfed.deploy.net.routes import PIECE, Caller, to_bytes
from tierfed.deploy.trust.keyring import Keyring

if TYPE_CHECKING:
    import aiohttp


class Link(Protocol):
    async def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        timeout: float = 30,
        *,
        patience: float = 0,
        on_behalf: Caller | None = None,
    ) -> bytes:
        """As `Client.request`. By default it does not retry, since the device that is waiting will."""


class RemoteLink(Dialler):
    def __init__(self, address: str, recipient: int, keyring: Keyring) -> None:
        super().__init__(address, recipient, keyring)
        self._session: aiohttp.ClientSession | None = None

    async def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        timeout: float = 30,
        *,
        patience: float = 0,
        on_behalf: Caller | None = None,
    ) -> bytes:
        request = (
            method,
            self.target(path),
            to_bytes(body),
            self._timeout(timeout),
            on_behalf.credential if on_behalf else b"",
        )
        retries = Retries(patience)
        while True:
            try:
                try:
                    return await self._send(*request)
                except OutOfStep:
                    return await self._send(*request)
            except (Unavailable, OutOfStep) as error:
                await asyncio.sleep(retries.pause(error))

    async def _send(self, method: str, target: str, body: bytes, timeout: float, on_behalf: bytes) -> bytes:
        import aiohttp  # A cloud with no separate edges never needs it.
        from yarl import URL

        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self._tls, limit=0, keepalive_timeout=60),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
        )
        try:
            async with self._session.request(
                method,
                URL(self._url.geturl() + target, encoded=True),
                data=aiohttp.BytesPayload(body) if body else None,
                headers=(sent := self.headers(method, target, body, on_behalf)),
                allow_redirects=False,
                server_hostname=self._server_name,
                timeout=aiohttp.ClientTimeout(
                    total=timeout + (len(body) + PIECE) / 2**14,
                    sock_connect=self._timeout(CONNECT_TIMEOUT),
                    sock_read=timeout,
                ),
            ) as reply:
                chunks, size = [], 0
                async for chunk in reply.content.iter_any():
                    chunks.append(chunk)
                    if (size := size + len(chunk)) > MAX_REPLY:
                        raise TooLarge(f"The reply from {self.address} is not within {MAX_REPLY:,} bytes.")
        except (aiohttp.ClientError, OSError) as error:
            raise self._unreachable(error.__cause__ or error) from error
        return self._result(sent, reply.status, reply.headers, b"".join(chunks))

    async def close(self) -> None:
        if session := self._session:
            self._session = None
            await session.close()
