"""Paillier aggregation: devices encrypt, edges add, and the cloud opens one total."""

from tierfed.privacy.paillier.cipher import DEFAULT_BITS, MIN_BITS, PrivateKey, PublicKey
from tierfed.privacy.paillier.parties import (
    Certificate,
    Edge,
    EdgeSum,
    Terms,
    Upload,
    encrypt_upload,
    open_total,
)

__all__ = [
    "DEFAULT_BITS",
    "MIN_BITS",
    "Certificate",
    "Edge",
    "EdgeSum",
    "PrivateKey",
    "PublicKey",
    "Terms",
    "Upload",
    "encrypt_upload",
    "open_total",
]
