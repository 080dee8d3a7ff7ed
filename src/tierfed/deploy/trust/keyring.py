"""A member's folder: its private key, its papers, the root that it pinned and the cloud's address."""

import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from tierfed.deploy.trust.files import damaged, read_json, read_key, write_json, write_private
from tierfed.privacy.wire import Buffer, Refused, require
from tierfed.protocol.credentials import Credential, Papers, Role, sign

KEY, CERTIFICATE, IDENTITY, ROOT_KEY = "key.pem", "certificate.pem", "identity.json", "root.pem"


class Keyring:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.home: Path | None = folder  # Where it may write.
        key, stored = read_key(folder / KEY), read_json(folder / IDENTITY)
        try:
            self._load(key, stored)
        except (KeyError, ValueError, TypeError, Refused):
            raise damaged(folder / IDENTITY) from None

    def _load(self, key: Ed25519PrivateKey, stored: dict[str, Any]) -> None:
        self.key, self.root = key, Ed25519PublicKey.from_public_bytes(bytes.fromhex(stored["root"]))
        self.cloud: str = stored["cloud"]
        self.invitation: str = stored["invitation"]  # A hash of the code that was redeemed.
        self._adopt(bytes.fromhex(stored["credential"]))
        self._tls: ssl.SSLContext | None = None

    @classmethod
    def create(cls, folder: Path, root: bytes, cloud: str, papers: Papers, invitation: str = "") -> "Keyring":
        """Store the first papers for the key that is already in `folder`."""
        write_private(folder / CERTIFICATE, papers.certificate)
        write_json(folder / IDENTITY, **_identity(root, cloud, papers.credential, invitation))
        return cls(folder)

    def _adopt(self, data: bytes) -> None:
        credential = Credential.verified(data, self.root)
        require(credential.raw_key == self.key.public_key().public_bytes_raw(), "These are another's papers.")
        self.credential, self.credential_bytes = credential, data
        self.id, self.name, self.role = credential.id, credential.name, credential.role

    def root_key(self) -> Ed25519PrivateKey:
        """Only the cloud has it."""
        return read_key(self.folder / ROOT_KEY)

    @property
    def identity(self) -> dict[str, str]:
        return _identity(self.root.public_bytes_raw(), self.cloud, self.credential_bytes, self.invitation)

    def _save(self) -> None:
        write_json(self.folder / IDENTITY, **self.identity)

    def renew(self, papers: Papers) -> None:
        write_private(self.folder / CERTIFICATE, papers.certificate)
        self._adopt(papers.credential)
        self._tls = None
        self._save()

    def redirect(self, cloud: str) -> None:
        if cloud != self.cloud:
            self.cloud = cloud
            self._save()

    def sign(self, purpose: str, data: Buffer) -> bytes:
        """A signature that `Credential.vouches` checks."""
        return sign(self.key, purpose, data)

    def _load_certificate(self, context: ssl.SSLContext) -> None:
        context.load_cert_chain(self.folder / CERTIFICATE, self.folder / KEY)

    def _context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.num_tickets = 0
        try:
            self._load_certificate(context)
        except (ssl.SSLError, FileNotFoundError):
            raise damaged(self.folder / CERTIFICATE) from None
        return context

    def server_context(self, on_handshake: Callable[[], None] = lambda: None) -> ssl.SSLContext:
        """Always shows the newest certificate. `on_handshake` may renew it, so an idle server needs no timer."""

        def choose(connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, _context: object) -> None:
            on_handshake()
            if self.role is Role.CLOUD and not (name or "").endswith(".tierfed.invalid"):
                from tierfed.deploy.trust.browsers import browser_context

                connection.context = browser_context(self.folder, self.key)
            else:
                connection.context = self._tls = self._tls or self._context()

        context = self._context()
        context.sni_callback = choose
        return context


def _identity(root: bytes, cloud: str, credential: bytes, invitation: str) -> dict[str, str]:
    return {"root": root.hex(), "cloud": cloud, "credential": credential.hex(), "invitation": invitation}
