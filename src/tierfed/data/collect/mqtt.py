"""Readings from an MQTT broker. A message is acknowledged only once what it held is on disk."""

import hashlib
import select
import socket
import ssl
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tierfed.core.errors import InputError, TierfedError
from tierfed.core.extras import needed
from tierfed.data.collect.messages import Decoder
from tierfed.data.collect.readings import Haul
from tierfed.data.collect.settings import Settings
from tierfed.data.collect.source import Refused, Source

with needed("mqtt"):
    from paho.mqtt import client as paho
    from paho.mqtt.enums import CallbackAPIVersion
    from paho.mqtt.packettypes import PacketTypes
    from paho.mqtt.properties import Properties

KEEPALIVE = 15
_IN_FLIGHT = 4_000
_SESSION_SECONDS = 7 * 86_400
_LARGEST_PACKET = 2**24  # The broker drops any larger, which would otherwise be held in memory whole.
# A commit follows a short lull, since the broker may be waiting for it, and otherwise serves many messages.
_LULL, _OLDEST, _MOST_MESSAGES, _MOST_READINGS = 0.002, 0.05, 500, 5_000
_ADVICE = {
    132: "Give --mqtt-version 3.1.1",
    **dict.fromkeys((134, 135, 140), "Check mqtt_user, its password and mqtt_cert"),
}


def client_for(settings: Settings, name: str, *, lasting: bool) -> paho.Client:
    """With TLS and credentials set, and not yet connected. A `lasting` one acknowledges nothing by itself."""
    old = settings.mqtt_version == "3.1.1"
    client = paho.Client(
        CallbackAPIVersion.VERSION2,
        name,
        clean_session=not lasting if old else None,
        protocol=paho.MQTTv311 if old else paho.MQTTv5,
        reconnect_on_failure=not lasting,
        manual_ack=lasting,
    )
    if settings.address("mqtt").scheme == "mqtts":
        try:
            context = ssl.create_default_context(cafile=settings.mqtt_ca)
            if settings.mqtt_cert:
                context.load_cert_chain(settings.mqtt_cert, settings.mqtt_key, password="")
        except OSError as error:
            raise InputError(
                f"Cannot use mqtt_ca, mqtt_cert or mqtt_key: {error.strerror}. Give PEM files, and a key that has "
                "no password."
            ) from error
        client.tls_set_context(context)
    if settings.mqtt_user:
        client.username_pw_set(settings.mqtt_user, settings.password("mqtt"))

    def without_delay(client: Any, userdata: Any, opened: Any) -> None:
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    client.on_socket_open = without_delay
    return client


class Mqtt(Source):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._address, self._decoder = self.settings.address("mqtt"), Decoder(self.settings)
        self.name = "{}://{}:{}".format(*self._address)
        # The broker keeps messages for this name while the collector is away.
        self._id = "tierfed" + hashlib.sha256(self.intake.store.identity.encode()).hexdigest()[:16]
        self._own = f"{self.settings.publish}/prediction", f"{self.settings.publish}/alarm"
        client_for(self.settings, self._id, lasting=True)  # Finds bad files before any thread starts.

    def session(self) -> None:
        self._haul, self._unacknowledged, self._messages = Haul(), list[int](), 0
        self._receipts: dict[int, bytes] = {}
        self._failure: TierfedError | None = None
        self._writing: Future[list[int]] | None = None
        self._admitted = False
        client = client_for(self.settings, self._id, lasting=True)
        client.on_connect, client.on_subscribe = self._on_connect, self._on_subscribe
        client.on_message = self._on_message
        client.on_socket_register_write = lambda *_: None  # `_pump` does the writing.
        try:
            self._connect(client)
            with ThreadPoolExecutor(1) as disk:
                self._pump(client, disk)
            client.disconnect()
            client.loop_write()
        finally:
            if opened := client.socket():
                opened.close()

    def _connect(self, client: paho.Client) -> None:
        options: dict[str, Any] = {}
        if self.settings.mqtt_version == "5":
            asked: Any = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
            asked.SessionExpiryInterval, asked.ReceiveMaximum = _SESSION_SECONDS, _IN_FLIGHT
            asked.MaximumPacketSize = _LARGEST_PACKET
            options = {"clean_start": False, "properties": asked}
        try:
            client.connect(self._address.host, self._address.port, KEEPALIVE, **options)
        except ssl.SSLCertVerificationError as error:
            raise Refused(
                f"The certificate of {self.name} is not trusted: {error.verify_message.rstrip('.')}. Give its "
                "authority as mqtt_ca, and the host name that it was made for."
            ) from error
        except (ssl.SSLError, ConnectionResetError) as error:
            raise TierfedError(f"TLS failed ({error}). Check that this port speaks TLS") from error

    def _pump(self, client: paho.Client, disk: ThreadPoolExecutor) -> None:
        """Reading goes on during a commit, so that a slow disk does not hold up predictions."""
        connection: Any = client.socket()
        oldest = 0.0
        while not self.stop.is_set():
            buffered = isinstance(connection, ssl.SSLSocket) and connection.pending()
            wait = 0 if buffered else _LULL if self._messages or self._writing else 0.2
            ready = select.select([connection], [connection] * client.want_write(), [], wait)[0] or buffered
            oldest = oldest if self._messages else time.monotonic()
            seen, before = len(self._haul.readings), -1
            while ready and before < (before := self._messages) and not self._full:
                client.loop_read()
            if len(self._haul.readings) > seen:
                self.watch(self._haul.readings[seen:])
            if self._full or (self._writing and self._writing.done()):
                self._acknowledge(client)
            if not self._writing and (not ready or self._full or time.monotonic() - oldest > _OLDEST):
                self._write(disk)
            if self._failure or client.socket() is None or client.loop_write() or client.loop_misc():
                break
        self._acknowledge(client)
        self._write(disk)
        self._acknowledge(client)
        if not self.stop.is_set():
            hint = " at once. Check the port, and whether it needs TLS or mqtt_cert" * (not self._admitted)
            raise self._failure or TierfedError(f"the connection was lost{hint}")

    @property
    def _full(self) -> bool:
        haul = self._haul
        return self._messages >= _MOST_MESSAGES or len(haul.readings) + len(haul.faults) >= _MOST_READINGS

    def _write(self, disk: ThreadPoolExecutor) -> None:
        def write(haul: Haul, packets: list[int]) -> list[int]:
            self.commit(haul)
            return packets

        if self._messages:
            self._writing = disk.submit(write, self._haul, self._unacknowledged)
            self._haul, self._unacknowledged, self._messages = Haul(), [], 0

    def _acknowledge(self, client: paho.Client) -> None:
        """Waits for the commit under way. If that failed the session ends, and the broker sends it all again."""
        for packet in self._writing.result() if self._writing else ():
            client.ack(packet, 1)
        self._writing = None

    def _on_connect(
        self, client: paho.Client, userdata: Any, flags: Any, reason: Any, properties: Any
    ) -> None:
        if reason.is_failure:
            advice = _ADVICE.get(reason.value)
            text = f"{self.name} refused the connection: {reason}. {advice or 'Its log says why'}."
            self._failure = Refused(text) if advice else TierfedError(text)
            return
        self._admitted = True
        self._receipts = self.intake.receipts(self.name, resumed=flags.session_present)
        client.subscribe([(pattern.filter, 1) for pattern in self._decoder.patterns])

    def _on_subscribe(self, client: Any, userdata: Any, packet: int, reasons: Any, properties: Any) -> None:
        for pattern, reason in zip(self._decoder.patterns, reasons, strict=False):
            if reason.is_failure:
                self._failure = Refused(f"{self.name} refused the topic {pattern.filter!r}: {reason}.")
                return
            if not reason.value:
                self.say(
                    f"Warning: {self.name} sends {pattern.filter!r} at QoS 0, so a restart loses readings."
                )
        self.connected("over TLS" if self._address.scheme == "mqtts" else "without encryption")

    def _on_message(self, client: Any, userdata: Any, message: paho.MQTTMessage) -> None:
        haul = self._haul
        self._messages += 1
        if message.qos:
            self._unacknowledged.append(message.mid)
        try:
            topic = message.topic
        except UnicodeError:
            haul.faults.append("a topic is not UTF-8")
            return
        if self.settings.predict and topic.startswith(self._own):
            return
        readings, labels = len(haul.readings), len(haul.labels)
        if not self._decoder.decode(topic, bytes(message.payload), haul):
            return
        # Without a time of its own, a repeat is known by its packet's number. Repeats come first in a session.
        digest = hashlib.blake2b(topic.encode() + b"\0" + message.payload, digest_size=8).digest()
        if message.retain or self._receipts.pop(message.mid, None) == digest:
            haul.repeats += len(haul.readings) - readings + len(haul.labels) - labels
            del haul.readings[readings:], haul.labels[labels:]
        elif message.qos:
            self._receipts.clear()
            haul.receipts.append((self.name, message.mid, digest))
