"""A member's folder: its private key, its papers, the root that it pinned and the cloud's address."""

import ssl
from collections.abc import Callable
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from tierfed.deploy.trust.files import damaged, read_json, read_key, write_json, write_private
from tierfed.privacy.wire import Buffer, Refused, require
from tierfed.protocol.credentials import Credential, Papers, sign

KEY, CERTIFICATE, IDENTITY = "key.pem", "certificate.pem", "identity.json"


class Keyring:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.key = read_key(folder / KEY)
        stored = read_json(folder / IDENTITY)
        try:
            self.root = Ed25519PublicKey.from_public_bytes(bytes.fromhex(stored["root"]))
            self.cloud: str = stored["cloud"]
            self.invitation: str = stored["invitation"]  # A hash of the code that was redeemed.
            self._adopt(bytes.fromhex(stored["credential"]))
        except (KeyError, ValueError, TypeError, Refused):
            raise damaged(folder / IDENTITY) from None
        self._tls: ssl.SSLContext | None = None

    @classmethod
    def create(cls, folder: Path, root: bytes, cloud: str, papers: Papers, invitation: str = "") -> "Keyring":
        """Store the first papers for the key that is already in `folder`."""
        write_private(folder / CERTIFICATE, papers.certificate)
        _write_identity(folder, root, cloud, papers.credential, invitation)
        return cls(folder)

    def _adopt(self, data: bytes) -> None:
        credential = Credential.verified(data, self.root)
        require(credential.raw_key == self.key.public_key().public_bytes_raw(), "These are another's papers.")
        self.credential, self.credential_bytes = credential, data
        self.id, self.name, self.role = credential.id, credential.name, credential.role

    def _save(self) -> None:
        root = self.root.public_bytes_raw()
        _write_identity(self.folder, root, self.cloud, self.credential_bytes, self.invitation)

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

    def _context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.num_tickets = 0
        try:
            context.load_cert_chain(self.folder / CERTIFICATE, self.folder / KEY)
        except (ssl.SSLError, FileNotFoundError):
            raise damaged(self.folder / CERTIFICATE) from None
        return context

    def server_context(self, on_handshake: Callable[[], None] = lambda: None) -> ssl.SSLContext:
        """Always shows the newest certificate. `on_handshake` may renew it, so an idle server needs no timer."""

        def choose(connection: ssl.SSLSocket | ssl.SSLObject, _name: str | None, _context: object) -> None:
            on_handshake()
            connection.context = self._tls = self._tls or self._context()

        context = self._context()
        context.sni_callback = choose
        return context


def _write_identity(folder: Path, root: bytes, cloud: str, credential: bytes, invitation: str) -> None:
    write_json(
        folder / IDENTITY, root=root.hex(), cloud=cloud, credential=credential.hex(), invitation=invitation
    )
