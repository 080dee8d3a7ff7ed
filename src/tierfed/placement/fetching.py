"""Reads JSON over HTTP, within limits. Redirects are not followed, so a token goes only where it was meant to."""

import json
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import urllib3

from tierfed.core.errors import InputError, TierfedError

_MOST_BYTES = 64 << 20  # Of a reply, or of one event in a stream.


class Source:
    def __init__(self, url: str, token_file: str | None = None, authority: str | None = None) -> None:
        try:
            parsed = urllib3.util.parse_url(url)
        except ValueError:
            parsed = urllib3.util.Url()
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise InputError("Give the server's URL like https://name:port or http://name:port.")
        if token_file and parsed.scheme == "http":
            raise InputError("A token would cross the network in the clear. Give an https URL.")
        self.url = urllib3.util.Url(parsed.scheme, None, parsed.host, parsed.port, parsed.path).url.rstrip(
            "/"
        )
        self._login = urllib3.make_headers(basic_auth=unquote(parsed.auth)) if parsed.auth else {}
        self._token_file = token_file
        try:
            self._headers()
            trust = ssl.create_default_context(cafile=authority) if parsed.scheme == "https" else None
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read the token or the authority for {self.url}: {error}.") from error
        self._http = urllib3.PoolManager(ssl_context=trust, retries=False)

    def _headers(self) -> dict[str, str]:
        # Read each time, since Kubernetes replaces its tokens.
        token = self._token_file and Path(self._token_file).read_text().strip()
        if token and not (token.isascii() and token.isprintable()):
            raise ValueError("the token is not one line of ASCII")
        return {"Authorization": f"Bearer {token}"} if token else self._login

    @contextmanager
    def _opened(
        self, path: str, fields: Mapping[str, str], seconds: float
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        timeout = urllib3.Timeout(connect=3, read=seconds)
        try:
            with self._http.request(
                "GET",
                self.url + path,
                fields=fields,
                headers=self._headers(),
                timeout=timeout,
                preload_content=False,
            ) as reply:
                if reply.status != 200:
                    raise TierfedError(
                        f"{self.url} answered {reply.status}: {reply.read(200).decode(errors='replace')}"
                    )
                reply.auto_close = False  # type: ignore[attr-defined]
                yield reply
        except (urllib3.exceptions.HTTPError, OSError, ValueError, RecursionError) as error:
            raise TierfedError(f"{self.url} cannot be read ({type(error).__name__}: {error})") from error

    def get(self, path: str, fields: Mapping[str, str], seconds: float) -> Any:
        with self._opened(path, fields, seconds) as reply:
            return json.loads(reply.read(_MOST_BYTES))

    def lines(self, path: str, fields: Mapping[str, str], seconds: float) -> Iterator[Any]:
        with self._opened(path, fields, seconds) as reply:
            rest = b""
            for piece in reply.stream(2**16):
                *whole, rest = (rest + piece).split(b"\n")
                yield from map(json.loads, filter(None, whole))
                if len(rest) > _MOST_BYTES:
                    raise ValueError("an event is too large")
