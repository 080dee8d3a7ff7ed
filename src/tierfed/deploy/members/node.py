"""What the cloud and an edge have in common. Handlers get one of them as their first argument."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

from tierfed.deploy.members.audit import Audit, entry
from tierfed.deploy.net.errors import Revoked, Unavailable
from tierfed.deploy.net.limits import Buckets
from tierfed.deploy.net.routes import Caller
from tierfed.deploy.net.store import Store
from tierfed.deploy.storage import settling
from tierfed.deploy.storage.blobs import ABANDONED, Vault
from tierfed.deploy.trust.keyring import Keyring

T = TypeVar("T")
SWEEP = 3600.0  # Seconds between two clean-ups of the blobs.
_REFUSALS = 50  # That are logged at once, and then one a second.


class Node:
    def __init__(self, keyring: Keyring, store: Store, vault: Vault, address: str) -> None:
        self.keyring, self.store, self.vault, self.address = keyring, store, vault, address
        self.id, self.name = keyring.id, keyring.name
        self.identity, self.root = keyring.key, keyring.root
        self.log = Audit(store)
        self._swept = 0.0
        self._kept: dict[Any, Any] = {}
        self._refusals = Buckets(rate=1, burst=_REFUSALS)

    @property
    def revoked(self) -> frozenset[int]:
        raise NotImplementedError

    async def refresh(self) -> None:
        raise NotImplementedError

    def keep(self, factory: Callable[[Self], T]) -> T:
        """This server's one `factory(self)`: a place for caches and waiters, which a crash may lose."""
        if factory not in self._kept:
            self._kept[factory] = factory(self)
        kept: T = self._kept[factory]
        return kept

    def audit(self, event: str, who: str, detail: str = "") -> None:
        """Add to the audit log, as part of the open transaction if there is one."""
        self.log.add([entry(event, who, detail)], self.name)
        self.noted()

    def noted(self) -> None:
        """Called when the audit log has grown."""

    def refused(self, who: str, reason: str) -> None:
        if self._refusals.take(None, time.monotonic()):  # Strangers must not be able to keep the disk busy.
            with contextlib.suppress(Unavailable):
                if self.store.alone or self.store.due("refused", 1, _REFUSALS):
                    self.log.add([entry("refused", who, reason)], self.name, flush=False)
                    self.noted()

    def check_stores(self) -> None:
        """Raise `Unavailable` unless the database and the blobs answer."""
        settling.check(self.store, self.vault)

    async def sweep(self, jobs: Callable[[], Mapping[str, tuple[str, ...]]]) -> None:
        """Now and then, drop abandoned blobs. `jobs` is as in `Vault.sweep`."""
        if abs((now := time.time()) - self._swept) >= SWEEP / 10:
            self._swept = now
            with contextlib.suppress(Unavailable):
                if self.store.due("sweep", SWEEP):
                    await asyncio.to_thread(self.vault.sweep, jobs(), now - ABANDONED)

    def check_revoked(self, caller: Caller) -> None:
        revoked = self.revoked
        if caller.id in revoked:
            raise Revoked(f"{caller.name!r} has been revoked. Ask an operator for a new invitation.")
        if caller.via in revoked:
            raise Revoked(f"Edge {caller.via} has been revoked.")

    def check_caller(self, caller: Caller) -> None:
        self.check_revoked(caller)
