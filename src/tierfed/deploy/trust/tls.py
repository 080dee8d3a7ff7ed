"""TLS under the federation's root. A certificate names a member, not a host, so servers can move."""

import ssl
from datetime import UTC, datetime
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from tierfed.protocol.credentials import Credential, Papers, Role


def server_name(member: int) -> str:
    return f"member-{member}.tierfed.invalid"


def _draft(subject: str, key: Ed25519PublicKey, until: datetime, *, root: bool) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .issuer_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "tierfed root")]))
        .subject_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]))
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime(1960, 1, 1, tzinfo=UTC))  # A device with no battery wakes up in 1970.
        .not_valid_after(until)
        .add_extension(x509.BasicConstraints(ca=root, path_length=0 if root else None), critical=True)
    )


def issue(root: Ed25519PrivateKey, id: int, role: Role, name: str, key: bytes, now: float) -> Papers:
    credential = Credential.issue(root, id, role, name, key, now)
    certificate = (
        _draft(server_name(id), credential.key, datetime.fromtimestamp(credential.expires, UTC), root=False)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(server_name(id))]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(root, None)
    )
    return Papers(credential.to_bytes(), certificate.public_bytes(Encoding.PEM))


@lru_cache(maxsize=16)
def client_context(root: bytes) -> ssl.SSLContext:
    """Trusts the holder of `root`, and none of the system's authorities.

    A trust anchor is a name and a key (RFC 5280, 6.1.1). OpenSSL wants them wrapped as a certificate, whose
    own signature means nothing. So the 32 bytes in a code are enough to check the very first connection.
    """
    key = Ed25519PublicKey.from_public_bytes(root)
    anchor = _draft("tierfed root", key, datetime(9999, 1, 1, tzinfo=UTC), root=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    wrapped = anchor.sign(Ed25519PrivateKey.generate(), None)
    context.load_verify_locations(cadata=wrapped.public_bytes(Encoding.DER))
    return context
