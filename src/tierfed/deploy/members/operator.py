"""An operator's handle on a federation. It needs only the `operator` folder that `tierfed init` made."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any, Self

from tierfed.core.errors import InputError
from tierfed.deploy.members.enrolment import renew
from tierfed.deploy.members.messages import Invitation, Revocation
from tierfed.deploy.net.client import Client
from tierfed.deploy.net.errors import Lapsed, Unavailable, Unreachable
from tierfed.deploy.trust.keyring import IDENTITY, Keyring
from tierfed.privacy.wire import Buffer
from tierfed.protocol.credentials import CLOUD, Role, checked_name


class Operator:
    def __init__(self, federation: str | os.PathLike[str]) -> None:
        """`federation` is the federation's folder, or a copy of the `operator` folder in it."""
        folder = Path(federation)
        found = next((one for one in (folder / "operator", folder) if (one / IDENTITY).exists()), None)
        if found is None or (keyring := Keyring(found)).role is not Role.OPERATOR:
            raise InputError(f"{folder} holds no operator's keys. Run `tierfed init`, or give --federation.")
        self.keyring, self.id, self.name, self.root = keyring, keyring.id, keyring.name, keyring.root
        self._cloud = Client(keyring.cloud, CLOUD, keyring)
        self._local = folder / "cloud" if (folder / "cloud/cloud.sqlite").exists() else None

    def _renew_if_due(self) -> None:
        if self.keyring.credential.due(self._cloud.now()):
            with contextlib.suppress(Unavailable, OSError):
                renew(self.keyring, self._cloud)

    @property
    def credential(self) -> bytes:
        self._renew_if_due()
        return self.keyring.credential_bytes

    def sign(self, purpose: str, data: Buffer) -> bytes:
        return self.keyring.sign(purpose, data)

    def request(
        self, method: str, path: str, body: Any = None, timeout: float = 30, *, patience: float = 5
    ) -> bytes:
        """A signed request to the cloud, as `Client.request`."""
        self._renew_if_due()
        try:
            return self._cloud.request(method, path, body, timeout, patience=patience)
        except Lapsed:
            renew(self.keyring, self._cloud, patience)
            return self._cloud.request(method, path, body, timeout, patience=patience)

    def invite(
        self, *, edge: bool = False, name: str | None = None, count: int = 1, expires: float = 86400
    ) -> list[str]:
        """Single-use codes. Ids rise in their order. On the cloud's machine, the cloud need not be running."""
        name = None if name is None else checked_name(name)
        wish = Invitation(role="edge" if edge else "device", name=name, count=count, expires=expires)
        if self._local is None:
            codes: list[str] = json.loads(self.request("POST", "/v1/members/invitations", wish))
            return codes
        from tierfed.deploy.members.founding import registry_at

        with registry_at(self._local) as (registry, _):
            return registry.invite(wish, Keyring(self._local).cloud, self.name, time.time())

    def revoke(self, name: str) -> None:
        checked_name(name)
        try:
            patience = 0 if self._local else 5
            self.request("POST", "/v1/members/revocations", Revocation(name=name), patience=patience)
        except Unreachable:
            if self._local is None:
                raise
            from tierfed.deploy.members.founding import registry_at

            with registry_at(self._local) as (registry, _):
                registry.revoke(name, self.name, time.time())

    def overview(self, entries: int = 100) -> dict[str, Any]:
        """`members`, `edges`, `clusters`, `representatives`, and the newest entries of the `audit` log."""
        overview: dict[str, Any] = json.loads(self.request("GET", f"/v1/members?entries={entries}"))
        return overview

    def close(self) -> None:
        self._cloud.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
