"""Readings from an OPC UA server: a subscription, and the server's history for the time that was missed."""

import asyncio
import contextlib
import logging
import socket
import time
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID

from tierfed.core.errors import InputError, TierfedError
from tierfed.core.extras import needed
from tierfed.data.collect.readings import (
    Haul,
    Malformed,
    as_datetime,
    moment_of,
    name_of,
    now,
    text_of,
    value_of,
)
from tierfed.data.collect.settings import SECOND, Settings
from tierfed.data.collect.source import Refused, Source
from tierfed.data.words import name_key, quoted

with needed("opcua"):
    from asyncua import ua
    from asyncua.client.client import Client
    from asyncua.common.node import Node
    from asyncua.common.subscription import Subscription
    from asyncua.crypto import cert_gen, security_policies, uacrypto
    from asyncua.ua.object_ids import ObjectIds
    from asyncua.ua.uaerrors._base import UaError, UaStatusCodeError

_TIMEOUT = 10
_QUEUE = 1_000  # Samples of one variable that the server keeps between two deliveries.
_HISTORY_AT_ONCE = 2_000
_UNTRUSTED = "Check opcua_server_cert and opcua_policy, and have the server trust {}"
_ADVICE = {
    **dict.fromkeys(("Certificate", "Security"), _UNTRUSTED),
    **dict.fromkeys(("Identity", "UserAccess"), "Check opcua_user and its password, and that it trusts {}"),
}


def _own_certificate(settings: Settings) -> tuple[Path, Path]:
    """Made once, since a server's operator must trust it by hand."""
    if settings.opcua_cert and settings.opcua_key:
        return Path(settings.opcua_cert), Path(settings.opcua_key)
    certificate, key_file = Path(f"{settings.store}.opcua.der"), Path(f"{settings.store}.opcua-key.pem")
    if not certificate.exists():
        key, host = cert_gen.generate_private_key(), socket.gethostname()
        names = [x509.UniformResourceIdentifier(f"urn:{host}:tierfed"), x509.DNSName(host)]
        made = cert_gen.generate_self_signed_app_certificate(
            key, "tierfed", {}, names, [ExtendedKeyUsageOID.CLIENT_AUTH], days=3650
        )
        key_file.touch(mode=0o600)
        key_file.write_bytes(cert_gen.dump_private_key_as_pem(key))
        certificate.write_bytes(made.public_bytes(Encoding.DER))
    return certificate, key_file


def _loaded(path: Path) -> uacrypto.CertProperties:
    content = path.read_bytes()
    return uacrypto.CertProperties(content, "pem" if b"-----BEGIN" in content else "der")


def _older(sample: ua.DataValue, moment: int) -> bool:
    stamp = sample.SourceTimestamp or sample.ServerTimestamp
    return stamp is None or stamp < as_datetime(moment)


class _Committing(Subscription):
    """The library acknowledges a delivery once this callback has returned."""

    source: "OpcUa"

    async def publish_callback(self, publish_result: ua.PublishResult) -> None:
        await super().publish_callback(publish_result)
        self.source.settle()


class OpcUa(Source):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        settings = self.settings
        self.name, self._password = str(settings.opcua), settings.password("opcua")
        self._wanted: list[tuple[str, str, ua.NodeId]] = []
        for text in settings.nodes:
            place, _, node = text.partition("=")
            machine, _, name = place.rpartition("/")
            try:
                self._wanted.append(
                    (machine and name_of(machine), name_of(name), ua.NodeId.from_string(node))
                )
            except (Malformed, UaError) as error:
                raise InputError(f"Write the node {quoted(text)} like heat=ns=2;s=Press.Heat.") from error
        if len({(machine, name_key(name)) for machine, name, _ in self._wanted}) < len(self._wanted):
            raise InputError("Two nodes have the same name. Give each its own, or a MACHINE/ in front.")
        self._certificate = _own_certificate(settings) if settings.opcua_server_cert else None
        # Its messages repeat ours, and at lower levels they quote whole requests, passwords and all.
        logging.getLogger("asyncua").setLevel(logging.CRITICAL)

    def session(self) -> None:
        try:
            asyncio.run(self._session())
        except UaError as error:
            name, own = type(error).__name__, self._certificate[0] if self._certificate else "this client"
            advice = next((text.format(own) for word, text in _ADVICE.items() if word in name), None)
            if advice or "endpoints" in str(error) or "certificate" in str(error):
                raise Refused(
                    f"{self.name} refused the connection: {error}. {advice or _UNTRUSTED.format(own)}."
                ) from None
            raise TierfedError(str(error) or name) from error

    async def _client(self) -> Client:
        settings, client = self.settings, Client(self.name, _TIMEOUT, watchdog_intervall=_TIMEOUT / 2)
        client.name = client.description = "tierfed"
        client.session_timeout = 60_000  # A small server has few sessions, and a killed collector leaves one.
        if self._certificate and settings.opcua_server_cert:
            try:
                own, key, server = map(_loaded, (*self._certificate, Path(settings.opcua_server_cert)))
                extensions = (await uacrypto.load_certificate(own.path_or_content, own.extension)).extensions
                names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
                client.application_uri = names.get_values_for_type(x509.UniformResourceIdentifier)[0]
                policy = getattr(security_policies, f"SecurityPolicy{settings.opcua_policy}")
                await client.set_security(
                    policy, own, key, None, server, ua.MessageSecurityMode.SignAndEncrypt
                )
            except (OSError, ValueError, TypeError, IndexError, x509.ExtensionNotFound) as error:
                raise Refused(
                    f"Cannot use opcua_server_cert, opcua_cert or opcua_key: {error}. Give PEM or DER files: a "
                    "certificate that names an application's URI, and an RSA key that has no password."
                ) from error
        if settings.opcua_user:
            client.set_user(settings.opcua_user)
            client.set_password(self._password or "")
        return client

    async def _session(self) -> None:
        client = await self._client()
        self._haul, self._failure = Haul(), list[Exception]()
        try:
            await client.connect()
        except (TimeoutError, ConnectionResetError) as error:
            trust = f". {_UNTRUSTED.format(self._certificate[0])}" if self._certificate else ""
            raise TierfedError(f"the server did not complete the handshake{trust}") from error
        try:
            await self._subscribe(client)
            while not (self.stop.is_set() or self._failure):
                await asyncio.sleep(0.1)
                await client.check_connection()
                await self._refresh(client)
            if self._failure:
                raise self._failure[0]
        finally:
            with contextlib.suppress(Exception):
                await asyncio.wait_for(client.disconnect(), 2)

    async def _subscribe(self, client: Client) -> None:
        self._places: dict[Node, list[tuple[str, str]]] = {}
        for machine, name, id in self._wanted:
            if uri := getattr(id, "NamespaceUri", None):
                if uri not in (spaces := await client.get_namespace_array()):
                    raise Refused(f"{self.name} has no namespace {uri!r}. It has {', '.join(spaces)}.")
                id = ua.NodeId(id.Identifier, ua.Int16(spaces.index(uri)))
            self._places.setdefault(client.get_node(id), []).append((machine, name))
        self._heard = dict.fromkeys(self._places, time.monotonic())
        self._new, self._began = set(self._places), await self._clock(client)
        # The history comes first: a live reading would hide the gap from the next attempt, if this one is cut short.
        for node in self._places:
            await self._catch_up(node)
        since = {node: self.intake.newest(*places[0]) for node, places in self._places.items()}
        period = self.settings.opcua_interval * 1000
        asked = ua.CreateSubscriptionParameters()
        asked.RequestedPublishingInterval, asked.PublishingEnabled = period, True
        asked.RequestedMaxKeepAliveCount = ua.UInt32(max(round(2000 / period), 1))
        asked.RequestedLifetimeCount = ua.UInt32(30 * asked.RequestedMaxKeepAliveCount)
        subscription = _Committing(client.uaclient.session, asked, self)
        subscription.source = self
        await subscription.init()
        results = await subscription.subscribe_data_change(
            list(self._places), queuesize=_QUEUE, sampling_interval=ua.Double(period)
        )
        for node, result in zip(self._places, results, strict=True):
            if isinstance(result, ua.StatusCode):
                raise Refused(f"{self.name} cannot give the node {node.nodeid.to_string()}: {result.name}.")
        for node in self._places:
            await self._catch_up(node, since[node])
        self.connected("signed and encrypted" if self._certificate else "without encryption")

    async def _clock(self, client: Client) -> int:
        """Readings bear the server's time, so values that are repeated here must too."""
        try:
            return moment_of(await client.get_node(ObjectIds.Server_ServerStatus_CurrentTime).read_value())
        except (Malformed, UaStatusCodeError):
            return now()

    async def _catch_up(self, node: Node, since: int | None = None) -> None:
        since = self.intake.newest(*self._places[node][0]) if since is None else since
        with contextlib.suppress(UaStatusCodeError):  # Many servers keep no history.
            while since and not self.stop.is_set():
                span = as_datetime(since + 1), as_datetime(now() + 3600 * SECOND)
                found = await node.read_raw_history(*span, _HISTORY_AT_ONCE, return_bounds=False)
                reached = max([self._take(node, value) for value in found], default=0)
                self.settle()
                since = reached if reached > since and len(found) > 1 else 0

    async def _refresh(self, client: Client) -> None:
        """A server reports only changes. Without this, a steady value would look like a dead sensor."""
        due = time.monotonic() - max(self.settings.hold / 3, 1.0)
        if quiet := [node for node, heard in self._heard.items() if heard < due]:
            moment = await self._clock(client)
            for node, value in zip(quiet, await client.read_attributes(quiet), strict=True):
                self._take(node, value, moment if _older(value, moment) else None)
            self.settle()

    def datachange_notification(self, node: Node, value: Any, data: Any) -> None:
        sample = data.monitored_item.Value
        # The first notice is the standing value, which may bear a time from long ago.
        old = node in self._new and _older(sample, self._began - round(self.settings.hold * SECOND / 2))
        self._take(node, sample, self._began if old else None)
        self._new.discard(node)

    def status_change_notification(self, status: ua.StatusChangeNotification) -> None:
        self._failure.append(TierfedError(f"the connection was lost ({status.Status.name})"))

    def _take(self, node: Node, sample: ua.DataValue, moment: int | None = None) -> int:
        self._heard[node], label = time.monotonic(), name_key(self.settings.label or "")
        try:
            if sample.StatusCode is not None and not sample.StatusCode.is_good():
                raise Malformed(f"its quality is {sample.StatusCode.name}")
            moment = moment or moment_of(sample.SourceTimestamp or sample.ServerTimestamp or now())
            given = sample.Value.Value if sample.Value else None
            value = value_of(given.Text if isinstance(given, ua.LocalizedText) else given)
            for machine, name in self._places[node]:
                if name_key(name) == label:
                    text = text_of(value)
                    self._haul.labels.append(
                        (machine, moment, moment + round(self.settings.hold * SECOND), text)
                    )
                else:
                    self._haul.readings.append((machine, name, moment, value))
        except Malformed as fault:
            self._haul.faults.append(f"{node.nodeid.to_string()}: {fault}")
        return moment or 0

    def settle(self) -> None:
        """If the commit fails, the haul is kept for the next, and the session ends."""
        haul = self._haul
        if haul.readings or haul.labels or haul.faults:
            self.watch(haul.readings)
            try:
                self.commit(haul)
                self._haul = Haul()
            except TierfedError as error:
                self._failure.append(error)
