"""A server's keys as one line of text, for a secret or a read-only mount. They are then held in memory."""

import base64
import json
import os
import ssl
import tempfile
from collections.abc import Callable
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tierfed.core.errors import InputError
from tierfed.deploy.trust.keyring import CERTIFICATE, Keyring
from tierfed.privacy.wire import Refused
from tierfed.protocol.credentials import Credential, Papers, Role

_PREFIX = "keys1_"
_MAX = 2**14


def pack(folder: Path) -> str:
    """All that the cloud or an edge needs from its folder. The cloud's includes the root key."""
    keyring = Keyring(folder)
    fields = {
        **keyring.identity,
        "key": keyring.key.private_bytes_raw().hex(),
        "certificate": (folder / CERTIFICATE).read_text(),
    }
    if keyring.role is Role.CLOUD:
        fields["root_key"] = keyring.root_key().private_bytes_raw().hex()
    return _PREFIX + base64.urlsafe_b64encode(json.dumps(fields).encode()).decode().rstrip("=")


class SecretKeyring(Keyring):
    """It writes no file. Its `folder` is where its file lay, if it came from one."""

    def __init__(self, text: str, folder: Path = Path(os.devnull), origin: str = "TIERFED_KEYS") -> None:
        self.folder, self.home = folder, None
        self._keep: Callable[[bytes], None] = lambda _: None
        try:
            before, _, word = text.strip().partition(_PREFIX)
            fields = json.loads(base64.urlsafe_b64decode(word + "==") if not before else "")
            self._load(Ed25519PrivateKey.from_private_bytes(bytes.fromhex(fields["key"])), fields)
            self._certificate: bytes = fields["certificate"].encode()
            self._root_key = bytes.fromhex(fields["root_key"]) if self.role is Role.CLOUD else b""
        except (KeyError, ValueError, TypeError, AttributeError, RecursionError, Refused):
            raise InputError(
                f"{origin} does not hold whole keys. Give all that `tierfed keys` printed."
            ) from None

    def root_key(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(self._root_key)

    def attach(self, kept: bytes | None, keep: Callable[[bytes], None]) -> None:
        """The secret never changes, so renewed papers are kept elsewhere. Take them, and `keep` later ones."""
        papers = Papers.from_bytes(kept) if kept else None
        if papers and Credential.from_bytes(papers.credential).expires > self.credential.expires:
            self.renew(papers)
        self._keep = keep

    def renew(self, papers: Papers) -> None:
        self._adopt(papers.credential)
        self._certificate, self._tls = papers.certificate, None
        self._keep(papers.to_bytes())

    def _save(self) -> None:
        pass

    def _load_certificate(self, context: ssl.SSLContext) -> None:
        # OpenSSL takes a key only from a file, so it goes there under a password that is then forgotten.
        password = os.urandom(32).hex().encode()
        key = self.key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(password),
        )
        with tempfile.TemporaryDirectory() as private:
            (path := Path(private, CERTIFICATE)).write_bytes(self._certificate + key)
            context.load_cert_chain(path, password=password)


def read_keys(file: str | os.PathLike[str]) -> SecretKeyring:
    if str(file).startswith(_PREFIX):
        raise InputError("--keys takes the name of a file. Put the keys themselves in TIERFED_KEYS.")
    try:
        with Path(file).open("rb") as opened:
            return SecretKeyring(opened.read(_MAX).decode("latin-1"), Path(file).parent, str(file))
    except OSError as error:
        raise InputError(f"Cannot read the keys in {file}: {error.strerror}.") from None


def keys_if_given(file: str | os.PathLike[str] | None = None) -> SecretKeyring | None:
    """The keys in `file`, in TIERFED_KEYS, or in the file that TIERFED_KEYS_FILE names."""
    if not file and (text := os.environ.get("TIERFED_KEYS")):
        return SecretKeyring(text)
    file = file or os.environ.get("TIERFED_KEYS_FILE")
    return read_keys(file) if file else None


def keyring_from_environment() -> SecretKeyring:
    if (keyring := keys_if_given()) is None:
        raise InputError(
            "Set TIERFED_KEYS to what `tierfed keys` prints, or TIERFED_KEYS_FILE to a file with it."
        )
    return keyring
