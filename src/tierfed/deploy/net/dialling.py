"""What the blocking client and the asynchronous one share: signing, the server's clock and back-off."""

import contextlib
import random
import ssl
import time
from collections.abc import Mapping
from urllib.parse import quote

from tierfed.deploy.net import errors
from tierfed.deploy.trust.keyring import Keyring
from tierfed.protocol.signing import EPOCH_SIZE, stamp

CLOCK_HEADER = "tierfed-clock"
CONNECT_TIMEOUT = 4.0  # Outlasts two lost SYNs.
MAX_REPLY = 64 * 2**20

_JITTER = random.SystemRandom()  # Devices that were seeded alike must not retry in step.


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
    """Requests to one member. Without a keyring they are unsigned, and reach only open routes."""

    def __init__(self, address: str, recipient: int, keyring: Keyring | None) -> None:
        self.address, self.recipient, self._keyring = address, recipient, keyring
        self._epoch, self._offset = bytes(EPOCH_SIZE), 0.0

    def now(self) -> float:
        """The time by the server's clock."""
        return time.time() + self._offset

    def set_clock(self, epoch: bytes, now: float) -> None:
        self._epoch, self._offset = epoch, now - time.time()

    @staticmethod
    def target(path: str) -> str:
        return quote(path, safe="/?&=%+,:").removesuffix("?")

    def headers(self, method: str, target: str, body: bytes, on_behalf: bytes = b"") -> dict[str, str]:
        if (keys := self._keyring) is None:
            return {}
        made = stamp(
            keys.key,
            keys.credential_bytes,
            method,
            target,
            body,
            recipient=self.recipient,
            epoch=self._epoch,
            now=self.now(),
            on_behalf=on_behalf,
        )
        return {"authorization": made.header()}

    def _result(self, status: int, headers: Mapping[str, str], body: bytes) -> bytes:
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
            return errors.WrongRoot(
                f"The server at {self.address} has no valid certificate from this federation's root "
                f"({cause.verify_message}). Check the address, and this machine's date."
            )
        reason = getattr(cause, "strerror", None) or type(cause).__name__
        return errors.Unreachable(f"No answer from {self.address} ({reason}). Check that it is running.")
