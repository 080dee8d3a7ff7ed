"""What the blocking client and the asynchronous one share: signing, the server's clock and back-off."""

import contextlib
import functools
import random
import ssl
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit

from tierfed.deploy.net import errors, proofs
from tierfed.deploy.trust.keyring import Keyring
from tierfed.deploy.trust.tls import client_context, server_name
from tierfed.privacy.wire import Refused
from tierfed.protocol.signing import EPOCH_SIZE, stamp

CLOCK_HEADER = "tierfed-clock"
CONNECT_TIMEOUT = 4.0  # Outlasts two lost SYNs.
MAX_REPLY = 64 * 2**20
WEB_TIMEOUT = 30.0  # The least silence borne from a platform, which may have to start a function first.

_JITTER = random.SystemRandom()  # Devices that were seeded alike must not retry in step.


_web_context = functools.cache(ssl.create_default_context)


class Retries:
    """Pauses that double, with jitter, for `patience` seconds after the first failure."""

    def __init__(self, patience: float) -> None:
        self._patience, self._pause = patience, 0.05
        self._deadline: float | None = None

    def pause(self, error: Exception) -> float:
        """How long to wait before the next try. Raises `error` if there is to be none."""
        now = time.monotonic()
        self._deadline = self._deadline or now + self._patience
        if now >= self._deadline:
            raise error
        self._pause = min(2 * self._pause, 3.0)
        return min(_JITTER.uniform(self._pause / 2, self._pause), self._deadline - now)


class Dialler:
    """Requests to one member. With only the root's public key they are unsigned, and reach only open routes.

    At a `web+https` address a platform ends TLS, with an ordinary certificate for the host's name. The member
    then signs each reply, so the root is still all that says who answers.
    """

    def __init__(self, address: str, recipient: int, keys: Keyring | bytes) -> None:
        self.address, self.recipient = address, recipient
        self._keyring = None if isinstance(keys, bytes) else keys
        self._root = keys if isinstance(keys, bytes) else keys.root.public_bytes_raw()
        self._url, self._web = urlsplit(address.removeprefix("web+")), address.startswith("web+")
        self._server_name = self._url.hostname if self._web else server_name(recipient)
        self._epoch, self._offset = bytes(EPOCH_SIZE), 0.0

    def now(self) -> float:
        """The time by the server's clock."""
        return time.time() + self._offset

    def set_clock(self, epoch: bytes, now: float) -> None:
        self._epoch, self._offset = epoch, now - time.time()

    @staticmethod
    def target(path: str) -> str:
        """The query is sorted, since API Gateway forgets its order and the signature covers it."""
        path, mark, query = quote(path, safe="/?&=%+,:").removesuffix("?").partition("?")
        return path + mark + "&".join(sorted(query.split("&")))

    @property
    def _tls(self) -> ssl.SSLContext:
        return _web_context() if self._web else client_context(self._root)

    def _timeout(self, wanted: float) -> float:
        return max(wanted, WEB_TIMEOUT) if self._web else wanted

    def headers(self, method: str, target: str, body: bytes, on_behalf: bytes = b"") -> dict[str, str]:
        headers = {}
        if keys := self._keyring:
            where: dict[str, Any] = {"recipient": self.recipient, "epoch": self._epoch, "now": self.now()}
            made = stamp(keys.key, keys.credential_bytes, method, target, body, **where, on_behalf=on_behalf)
            headers["authorization"] = made.header()
        if self._web:
            signed = headers.get("authorization", "")
            headers[proofs.CHALLENGE_HEADER] = proofs.challenge(method, target.encode(), body, signed)
            # Without this type, a platform may take the body for text and alter it.
            headers |= dict.fromkeys(("content-type", "accept"), "application/octet-stream")
        return headers

    def _check_proof(self, asked: str, status: int, headers: Mapping[str, str], body: bytes) -> None:
        if (proof := headers.get(proofs.PROOF_HEADER)) is None:
            raise errors.Unreachable(
                f"The platform at {self.address} answered with status {status}, and the server behind it did "
                "not. Check that it is deployed and open to all callers, and read its log."
            )
        try:
            answer = status, headers.get(CLOCK_HEADER, ""), body
            proofs.check(proof, self._root, self.recipient, time.time(), asked.encode(), *answer)
        except Refused as error:
            raise errors.WrongRoot(f"The reply from {self.address} cannot be trusted. {error}") from None

    def _result(self, sent: Mapping[str, str], status: int, headers: Mapping[str, str], body: bytes) -> bytes:
        if self._web:
            self._check_proof(sent[proofs.CHALLENGE_HEADER], status, headers, body)
        if 200 <= status < 300:
            return body
        with contextlib.suppress(ValueError):
            epoch, now = headers.get(CLOCK_HEADER, "").split()
            if 0 <= int(now) < 2**40:
                self.set_clock(bytes.fromhex(epoch), int(now))
        error = errors.decode(status, body)
        error.received = True
        raise error

    def _unreachable(self, cause: BaseException) -> errors.Unreachable:
        if isinstance(cause, ssl.SSLCertVerificationError):
            issuer = "an authority that this machine trusts" if self._web else "this federation's root"
            return errors.WrongRoot(
                f"The server at {self.address} has no valid certificate from {issuer} "
                f"({cause.verify_message}). Check the address, and this machine's date."
            )
        reason = getattr(cause, "strerror", None) or type(cause).__name__
        return errors.Unreachable(f"No answer from {self.address} ({reason}). Check that it is running.")
