"""Private files, replaced whole."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tierfed.core.errors import InputError

FORMAT = 1


def write_private(path: Path, data: bytes) -> None:
    """No other user can read the file at any moment, and a crash leaves the old one or the new."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, scratch = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        Path(scratch).replace(path)
    finally:
        Path(scratch).unlink(missing_ok=True)
    flush_folder(path.parent)


def flush_folder(path: Path) -> None:
    """Make the names in a folder survive a power cut."""
    if os.name == "posix":
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def damaged(path: Path) -> InputError:
    return InputError(f"{path} is missing or damaged. Restore it from a copy.")


def write_json(path: Path, **fields: Any) -> None:
    write_private(path, json.dumps({"format": FORMAT, **fields}, indent=1).encode())


def read_json(path: Path) -> dict[str, Any]:
    """The file's fields, or none if there is no file."""
    try:
        fields: dict[str, Any] = json.loads(path.read_bytes())
        version = fields["format"]
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError, KeyError):
        raise damaged(path) from None
    if version != FORMAT:
        raise InputError(f"{path} has format {version}, and this release reads {FORMAT}. Upgrade tierfed.")
    return fields


def read_key(path: Path) -> Ed25519PrivateKey:
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (FileNotFoundError, ValueError, TypeError):
        raise damaged(path) from None
    if not isinstance(key, Ed25519PrivateKey):
        raise damaged(path)
    return key


def own_key(path: Path) -> Ed25519PrivateKey:
    """The key at `path`, which is made if there is none."""
    if not path.exists():
        pem = Ed25519PrivateKey.generate().private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        write_private(path, pem)
    return read_key(path)
