"""A device's place in a federation. It enrols, joins, renews, moves and fails over by itself."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from tierfed.core.errors import InputError, TierfedError
from tierfed.deploy.members.enrolment import enrol, home_of, renew
from tierfed.deploy.members.messages import Remembered
from tierfed.deploy.net import errors
from tierfed.deploy.net.client import Client
from tierfed.deploy.net.dialling import Retries
from tierfed.deploy.net.listening import LOOPBACK, address_of, listen
from tierfed.deploy.net.routes import to_bytes
from tierfed.deploy.trust.files import write_private
from tierfed.privacy.wire import Refused, require
from tierfed.protocol.admission import MAX_MESSAGE, Details, Joining, Verdict
from tierfed.protocol.clusters import Directory, Representative, Site, https, rough
from tierfed.protocol.credentials import CLOUD, Credential, Role

if TYPE_CHECKING:
    from tierfed.deploy.members.relay import Relay

FAIL_OVER = 3.0  # Seconds for which an edge may be silent. That is enough for it to restart.
_DETOUR = 3.0  # The longest that a representative can delay a join.
_SHUN = 60.0  # Seconds for which an edge that failed is tried last.
_TIMEOUT = 10.0
_MEMORY = "directory.json"


class Session(NamedTuple):
    edge: Site
    cluster: int
    representative: int | None  # The device that carried the join, if the edge did not.
    client: Client
    renew_at: float


class Membership:
    """Threads may share one. It enrols when it is made, and joins an edge at its first request."""

    def __init__(
        self,
        home: str | os.PathLike[str] | None,
        code: str | None = None,
        position: str | Sequence[float] | None = None,
        *,
        edge: int | str | None = None,
        represent: str | None = None,
        patience: float = 60,
    ) -> None:
        """`edge` is the id or name of one to try first. `represent` offers a relay, listening on HOST:PORT."""
        self.position = None if position is None else rough(position)
        self.home = home_of(home, code)
        self.keyring = keyring = enrol(self.home, code, Role.DEVICE, patience)
        self.id, self.name, self.identity, self.root = keyring.id, keyring.name, keyring.key, keyring.root
        self.session: Session | None = None
        self._preferred, self._patience = edge, patience
        self._cloud = Client(keyring.cloud, CLOUD, keyring)
        self._clients = {(CLOUD, keyring.cloud): self._cloud}
        self._failed: dict[int, float] = {}
        self._lock, self._closed = threading.RLock(), False
        try:
            self._memory = Remembered.model_validate_json((self.home / _MEMORY).read_bytes())
        except (OSError, ValueError):
            self._memory = Remembered()
        self._relay: Relay | None = None
        self._offer = None if represent is None else self._start_relay(represent)

    def _start_relay(self, where: str) -> str:
        from tierfed.deploy.members.relay import Relay

        host, _, port = where.rpartition(":")
        if not port.isdecimal():
            raise InputError(f"{where!r} is not where a relay can listen. Write it as HOST:PORT.")
        listener = listen(host := host.strip("[]") or LOOPBACK, int(port))
        self._relay = Relay(listener, self.keyring, self._current_client)
        return https(address_of(host, listener))

    def _current_client(self) -> Client:
        if (session := self.session) is None:
            raise errors.Unavailable("The representative has no edge.")
        return session.client

    @property
    def credential(self) -> bytes:
        return self.keyring.credential_bytes

    @property
    def edge(self) -> int | None:
        """The id of the edge that the device is at."""
        return session.edge.id if (session := self.session) else None

    def verify(self, credential: bytes, role: Role | None = None, *, lapsed: bool = False) -> Credential:
        """Check another member's credential, offline. Revocations count as of this device's last join."""
        member = Credential.verified(credential, self.root)
        if not lapsed:
            member.check_current(self._cloud.now())
        require(role in (None, member.role), f"{member.name!r} is no {role}.")
        require(member.id not in self._memory.directory.revoked, f"{member.name!r} has been revoked.")
        return member

    def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        timeout: float = 30,
        *,
        patience: float | None = None,
        not_cloud: bool = False,
    ) -> bytes:
        """A signed request to the device's edge, as `Client.request`. It may end up at another edge.

        With `not_cloud` it is `Refused` before it would go to the cloud's own.
        """
        data, retries = to_bytes(body), Retries(self._patience if patience is None else patience)
        silent: tuple[Session, float] | None = None
        rejoined = False
        while True:
            session = None
            try:
                session = self._session()
                require(
                    not (not_cloud and session.edge.id == CLOUD), "This must not go to the cloud's own edge."
                )
                return session.client.request(method, path, data, timeout, patience=0)
            except (errors.NoSession, errors.Lapsed) as error:
                self._drop(session)
                if rejoined:
                    time.sleep(retries.pause(error))
                rejoined = True
            except (errors.Unavailable, errors.OutOfStep) as error:
                if session and isinstance(error, errors.Unreachable | errors.CutOff):
                    silent = silent if silent and silent[0] is session else (session, time.monotonic())
                    if isinstance(error, errors.CutOff) or time.monotonic() - silent[1] >= FAIL_OVER:
                        self._failed[session.edge.id] = time.monotonic()
                        self._drop(session)
                else:
                    silent = None
                time.sleep(min(retries.pause(error), 1.0 if silent else 3.0))

    def join(self) -> Session:
        """Join now, if the device has no session, and retry for as long as its patience lasts."""
        retries = Retries(self._patience)
        while True:
            try:
                return self._session()
            except errors.Unavailable as error:
                time.sleep(retries.pause(error))

    def move(self, position: str | Sequence[float] | None, *, edge: int | str | None = None) -> Session:
        """Join again from a new position, which may lead to another edge."""
        with self._lock:
            self.position, self._preferred = None if position is None else rough(position), edge
            self.session = self.session and self.session._replace(renew_at=0)
            return self.join()

    def leave(self) -> None:
        """End the session. The device stays enrolled, and a later request joins again."""
        with self._lock:
            session, self.session = self.session, None
            if session:
                _say_goodbye(session)

    def close(self) -> None:
        """Leave, and release the relay and every connection."""
        self._closed = True
        self.leave()
        if self._relay:
            self._relay.close()
        for client in self._clients.values():
            client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _drop(self, session: Session | None) -> None:
        with self._lock:
            if self.session is session:
                self.session = None

    def _session(self) -> Session:
        if (session := self.session) and time.monotonic() < session.renew_at:
            return session
        if session is None:
            self._lock.acquire()
        elif not self._lock.acquire(blocking=False):
            return session  # It is still good, so a heartbeat need not wait while another thread renews it.
        try:
            if self._closed:
                raise TierfedError("The device has left the federation.")
            if (old := self.session) and time.monotonic() < old.renew_at:
                return old
            self.session = session = self._join()
            if old and old.edge.id != session.edge.id:
                _say_goodbye(old)
            return session
        finally:
            self._lock.release()

    def _look_up(self) -> None:
        """Ask the cloud for the directory, or make do with the last one."""
        directory = self._memory.directory
        try:
            reply = self._cloud.request(
                "GET", "/v1/directory", None, 3 if directory.edges else 30, patience=0
            )
            directory = Directory.model_validate_json(reply)
            if self.keyring.credential.due(self._cloud.now()):
                renew(self.keyring, self._cloud)
        except (errors.Unavailable, errors.OutOfStep, OSError) as error:
            if not directory.edges:
                raise (
                    error if isinstance(error, errors.Unavailable) else errors.Unavailable(str(error))
                ) from None
        serial = max(self._memory.serial + 1, int(self._cloud.now() * 1000))
        self._memory = Remembered(directory=directory, serial=serial)
        with contextlib.suppress(OSError):
            write_private(self.home / _MEMORY, self._memory.model_dump_json().encode())

    def _join(self) -> Session:
        self._look_up()
        sites = self._memory.directory.route(self.id, self.position)
        recent = {id for id, when in list(self._failed.items()) if time.monotonic() - when < _SHUN}
        sites.sort(key=lambda site: (site.id in recent, self._preferred not in (site.id, site.name)))
        failure: Exception | None = None
        for site in sites:
            try:
                return self._join_at(site)
            except errors.Revoked:
                raise
            except (errors.HttpError, Refused) as error:
                self._failed[site.id] = time.monotonic()
                failure = failure or error
                # The edge may have seated the device before its answer was lost, so the next must outrank it.
                self._memory = self._memory.model_copy(update={"serial": self._memory.serial + 1})
        raise errors.Unavailable(f"No edge admitted the device. {failure}")

    def _join_at(self, site: Site) -> Session:
        # The cloud's own edge is dialled as the cloud is.
        key = (site.id, self.keyring.cloud if site.id == CLOUD else site.address)
        client = self._clients[key] = self._clients.get(key) or Client(key[1], site.id, self.keyring)
        details = Details(serial=self._memory.serial, position=self.position, offer=self._offer)
        carrier = self._memory.directory.representative(self.position, site.id)
        relayed = self._through(carrier, site, details) if carrier and carrier.id != self.id else None
        verdict = relayed or self._admit(client, site, details, _TIMEOUT, patience=1)
        if verdict.outcome == "revoked":
            raise errors.Revoked(f"{self.name!r} has been revoked. Ask an operator for a new invitation.")
        require(
            verdict.outcome == "admitted", "The device's credential has expired, and the cloud must renew it."
        )
        client.set_clock(verdict.epoch, verdict.time)
        via = carrier.id if carrier and relayed else None
        return Session(site, verdict.cluster, via, client, time.monotonic() + 0.8 * verdict.seconds)

    def _admit(
        self, carrier: Client, site: Site, details: Details, timeout: float, patience: float
    ) -> Verdict:
        retries = Retries(patience)
        while True:  # A plea counts once, so a retry starts from the hello.
            joining = Joining(self.identity, self.credential, self.root, site.id, details)
            try:
                challenge = carrier.request("POST", "/v1/admission/hello", joining.hello, timeout, patience=0)
                plea = joining.plea(challenge, self._cloud.now())
                return joining.verdict(
                    carrier.request("POST", "/v1/admission/plea", plea, timeout, patience=0)
                )
            except (errors.CutOff, errors.WrongRoot):
                raise
            except errors.Unavailable as error:  # One lost connection is no reason to go to a farther edge.
                time.sleep(retries.pause(error))

    def _through(self, carrier: Representative, site: Site, details: Details) -> Verdict | None:
        """The verdict by way of a representative, or nothing if it fails, lies or stalls."""

        def attempt() -> Verdict:
            # Unsigned, so that the representative does not learn who is joining.
            client = Client(carrier.address, carrier.id, self.root.public_bytes_raw(), max_reply=MAX_MESSAGE)
            with contextlib.closing(client):
                return self._admit(client, site, details, _DETOUR, patience=0)

        return _within(_DETOUR, attempt)


def _within(seconds: float, attempt: Callable[[], Verdict]) -> Verdict | None:
    """A socket's timeout bounds only one silence, which a peer that sends a byte at a time never reaches."""
    results: queue.SimpleQueue[Verdict | None] = queue.SimpleQueue()

    def run() -> None:
        try:
            results.put(attempt())
        except (TierfedError, ValueError):
            results.put(None)

    threading.Thread(target=run, daemon=True).start()
    try:
        return results.get(timeout=seconds)
    except queue.Empty:
        return None


def _say_goodbye(session: Session) -> None:
    with contextlib.suppress(TierfedError):
        session.client.request("DELETE", "/v1/admission/session", None, 3, patience=0)
