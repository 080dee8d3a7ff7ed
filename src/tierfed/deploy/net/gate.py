"""Decides from its headers alone who sent a request, before any of its body is read."""

import time
from functools import lru_cache, partial
from typing import Protocol

from tierfed.deploy.net import errors
from tierfed.deploy.net.limits import Buckets
from tierfed.deploy.net.routes import Caller, Route
from tierfed.deploy.trust.keyring import Keyring
from tierfed.privacy.wire import Refused, require
from tierfed.protocol.credentials import Credential, Expired, Role
from tierfed.protocol.signing import Replayed, Replays, Stale, Stamp


class Host(Protocol):
    """What routes are served for: the cloud, or an edge."""

    async def refresh(self) -> None:
        """Bring the list of revoked members up to date."""

    def check_revoked(self, caller: Caller) -> None:
        """Raise if the caller, or the edge that vouches for it, is revoked."""

    def check_caller(self, caller: Caller) -> None:
        """Raise if the caller may not use this server now."""

    def refused(self, who: str, reason: str) -> None:
        """Note a refusal in the audit log."""


def check_role(route: Route, caller: Caller) -> None:
    if caller.role not in route.roles or (caller.via is not None and not route.forwarded):
        raise errors.Forbidden(f"{route.method} {route.path} is not open to this {caller.role}.")


class Gate:
    def __init__(self, keyring: Keyring, replays: Replays) -> None:
        self._id, self.keyring, self.replays = keyring.id, keyring, replays
        self._credential = lru_cache(maxsize=20_000)(partial(Credential.verified, root=keyring.root))
        # Members are counted by key, so those behind one address do not share a limit.
        self._members = Buckets(rate=1000, burst=2000)
        self._strangers = Buckets(rate=500, burst=5000)

    def admit_stranger(self, address: str) -> None:
        if not self._strangers.take(address, time.monotonic()):
            raise errors.Busy("Too many requests have come from this address. Try again shortly.")

    async def admit(
        self, host: Host, route: Route, header: bytes, target: bytes, *, relayed: bool
    ) -> tuple[Caller, Stamp]:
        """A platform may deliver a `relayed` request twice, and then its sender is told to sign again."""
        now = time.time()
        try:
            stamp = Stamp.parse(header)
            signer = sender = self._credential(stamp.credential)
            stamp.verify(signer, self._id, route.method, target)
            if not route.lapsed:
                signer.check_current(now)
            if stamp.on_behalf:
                sender = self._credential(stamp.on_behalf)
                vouches = signer.role in (Role.EDGE, Role.CLOUD) and sender.role is Role.DEVICE
                require(vouches, "Only an edge may forward, and only for a device.")
            self.replays.accept(stamp.epoch, stamp.time, stamp.nonce, now)
        except Stale as error:
            raise errors.OutOfStep(str(error)) from None
        except Replayed as error:
            raise (errors.OutOfStep if relayed else errors.Unauthenticated)(str(error)) from None
        except Expired as error:
            raise errors.Lapsed(str(error)) from None
        except Refused as error:
            raise errors.Unauthenticated(str(error)) from None
        if signer.role is Role.DEVICE and not self._members.take(signer.id, time.monotonic()):
            raise errors.Busy("This device has sent too many requests. Try again shortly.")
        # The cloud dials out only as the edge that it also is.
        role = Role.EDGE if sender.role is Role.CLOUD else sender.role
        via = signer.id if stamp.on_behalf else None
        caller = Caller(role, sender.id, sender.name, stamp.on_behalf or stamp.credential, via)
        check_role(route, caller)
        await host.refresh()
        host.check_caller(caller)
        return caller, stamp
