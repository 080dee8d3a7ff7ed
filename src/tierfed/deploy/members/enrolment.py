"""Turning a code into a keyring, and keeping its papers current."""

import contextlib
import os
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from tierfed.core.errors import InputError
from tierfed.deploy.net.client import Client
from tierfed.deploy.trust.files import own_key
from tierfed.deploy.trust.keyring import IDENTITY, KEY, Keyring
from tierfed.privacy.wire import digest
from tierfed.protocol.admission import seal_application
from tierfed.protocol.clusters import https
from tierfed.protocol.credentials import CLOUD, Application, Code, Papers, Role


def _fingerprint(code: Code) -> str:
    return digest(b"folder", code.root, code.secret).hex()[:16]


def home_of(home: str | os.PathLike[str] | None, code: str | None) -> Path:
    """By default a folder named after the code, so that the same command finds the same identity."""
    if home is not None:
        return Path(home)
    if code is None:
        raise InputError("Give an invitation code, or the folder of a member that has redeemed one.")
    parsed = Code.parse(code)
    base = os.environ.get("TIERFED_HOME") or platformdirs.user_data_dir("tierfed", appauthor=False)
    return Path(base).expanduser() / f"{parsed.role}-{_fingerprint(parsed)}"


def occupy(folder: Path) -> FileLock:
    """Hold a member's folder until the lock is released or the process dies."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = FileLock(folder / "lock", mode=0o600, thread_local=False)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        raise InputError(f"Another process is using {folder}. Stop it first.") from None
    return lock


def enrol(folder: Path, text: str | None, role: Role, patience: float = 30) -> Keyring:
    """The keyring in `folder`. The code is redeemed only if there is none yet."""
    code = None if text is None else Code.parse(text)
    if code and code.role is not role:
        raise InputError(f"This code is for `tierfed {code.role}`, and not for `tierfed {role}`.")
    if (folder / IDENTITY).exists():
        keyring = Keyring(folder)
        if keyring.role is not role or (code and keyring.invitation != _fingerprint(code)):
            raise InputError(f"{folder} belongs to {keyring.name!r}. Give this {role} a folder of its own.")
        return keyring
    if code is None:
        raise InputError(f"{folder} holds no {role}. Give a code from `tierfed invite`.")
    key = own_key(folder / KEY)  # Stored first: the cloud lets the same key redeem the code again.
    application = Application(code.secret, key.public_key().public_bytes_raw()).signed(key)
    with contextlib.closing(Client(https(code.address), CLOUD, code.root)) as client:
        path, body = "/v1/members", application.to_bytes()
        if client.address.startswith("web+"):
            path += "/sealed"
            body = seal_application(application, client.request("GET", path, patience=patience))
        reply = client.request("POST", path, body, patience=patience)
    return Keyring.create(folder, code.root, client.address, Papers.from_bytes(reply), _fingerprint(code))


def renew(keyring: Keyring, cloud: Client, patience: float = 0) -> None:
    keyring.renew(Papers.from_bytes(cloud.request("POST", "/v1/members/renewal", patience=patience)))
