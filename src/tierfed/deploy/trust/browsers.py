"""The certificate that the cloud shows to browsers, which cannot use the Ed25519 ones that members do."""

import logging
import ssl
import tempfile
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

OWN = "browser.pem"  # In the cloud's folder, if the operator has one: a certificate chain and its key.


def _self_signed(secret: bytes) -> bytes:
    """It follows from the cloud's key, so every replica and every restart shows the same one."""
    seed = int.from_bytes(HKDF(hashes.SHA256(), 48, None, b"tierfed browser certificate").derive(secret))
    curve = ec.SECP256R1()
    key = ec.derive_private_key(seed % (curve.group_order - 1) + 1, curve)
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "tierfed cloud")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key())
        .serial_number(key.public_key().public_numbers().x % 2**120 + 1)
        .not_valid_before(datetime(2020, 1, 1, tzinfo=UTC))
        .not_valid_after(datetime(2120, 1, 1, tzinfo=UTC))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("cloud.invalid")]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256(), ecdsa_deterministic=True)
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem) + private


def _context(path: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.load_cert_chain(path, password="")  # With no password, OpenSSL would ask the terminal for one.
    return context


@lru_cache(maxsize=8)
def _shown(own: Path, changed: int | None, secret: bytes) -> tuple[ssl.SSLContext, str | None]:
    if changed is not None:
        try:
            return _context(own), None
        except OSError:
            logging.getLogger("tierfed.cloud").warning(
                "%s must hold a certificate and its unencrypted key. Browsers get a self-signed one.", own
            )
    pem = _self_signed(secret)
    with tempfile.TemporaryDirectory() as private:  # OpenSSL takes a key only from a file.
        (path := Path(private, OWN)).write_bytes(pem)
        return _context(path), x509.load_pem_x509_certificate(pem).fingerprint(hashes.SHA256()).hex()


def _current(folder: Path, key: Ed25519PrivateKey) -> tuple[ssl.SSLContext, str | None]:
    own = folder / OWN
    return _shown(own, own.stat().st_mtime_ns if own.exists() else None, key.private_bytes_raw())


def browser_context(folder: Path, key: Ed25519PrivateKey) -> ssl.SSLContext:
    return _current(folder, key)[0]


def fingerprint(folder: Path, key: Ed25519PrivateKey) -> str | None:
    """The SHA-256 of the self-signed certificate, if that is the one in use."""
    return _current(folder, key)[1]
