"""Publishes predictions to MQTT, and an alarm for each machine when enough of them in a row call for it."""

import json
import math
import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import quote

from tierfed.data.collect.mqtt import KEEPALIVE, client_for
from tierfed.data.collect.settings import Settings

_MOST_QUEUED = 1_000


@dataclass
class Alarm:
    """
    >>> alarm = Alarm(after=2)
    >>> [alarm.changes(calling) for calling in (True, False, True, True, True, False, False)]
    [False, False, False, True, False, False, True]
    """

    after: int
    raised: bool | None = None
    calling: bool = False
    run: int = 0

    def changes(self, calling: bool) -> bool:
        self.calling, self.run = calling, self.run * (calling == self.calling) + 1
        if self.run < self.after or calling == self.raised:
            return False
        self.raised = calling
        return True


class Publisher:
    """Has its own connection, so that a prediction never waits for a commit's acknowledgements."""

    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self._settings, self._say, self._told = settings, say, False
        self._alarms: dict[str, Alarm] = {}
        self._standing: dict[str, str] = {}
        self._lock, self._connected = threading.Lock(), threading.Event()
        self._client = client = client_for(settings, f"tierfed{secrets.token_hex(8)}", lasting=False)
        client.max_queued_messages_set(_MOST_QUEUED)
        client.reconnect_delay_set(1, 5)
        client.on_connect, client.on_publish = self._on_connect, self._on_publish
        client.on_connect_fail = lambda *_: self._warn("there is no connection. Check mqtt and mqtt_ca")

    def __enter__(self) -> Self:
        address = self._settings.address("mqtt")
        self._client.connect_async(address.host, address.port, KEEPALIVE)
        self._client.loop_start()
        self._connected.wait(2)
        return self

    def __exit__(self, *_: object) -> None:
        self._client.disconnect()
        self._client.loop_stop()

    def _warn(self, why: str) -> None:
        if not self._told:
            self._say(f"Warning: cannot publish predictions: {why}.")
        self._told = True

    def _on_connect(self, client: Any, userdata: Any, flags: Any, reason: Any, properties: Any) -> None:
        if reason.is_failure:
            self._warn(f"the broker says {reason}")
            return
        self._told = False
        self._connected.set()
        with self._lock:  # A broker that has restarted may have forgotten them.
            for topic, text in self._standing.items():
                client.publish(topic, text, qos=1, retain=True)

    def _on_publish(self, client: Any, userdata: Any, packet: int, reason: Any, properties: Any) -> None:
        if reason.is_failure:
            self._warn(f"the broker says {reason}. Let this user write under {self._settings.publish}")

    def publish(self, machine: str, message: dict[str, Any], calling: bool | None) -> bool:
        """`calling` is whether this prediction calls for the alarm, if there is one. False if it went unsent."""
        base, own = self._settings.publish, f"/{quote(machine, safe='')}" * bool(machine)
        message = {
            k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in message.items()
        }
        changed = False
        if calling is not None:
            alarm = self._alarms.setdefault(machine, Alarm(self._settings.alarm_after))
            changed, message["alarm"] = alarm.changes(calling), bool(alarm.raised)
        text = json.dumps(message)
        sent = not self._client.publish(f"{base}/prediction{own}", text).rc
        if changed:
            with self._lock:
                self._standing[f"{base}/alarm{own}"] = text
            self._client.publish(f"{base}/alarm{own}", text, qos=1, retain=True)
            self._say(f"{'ALARM' if calling else 'No alarm'}{f' at {machine}' * bool(machine)}: {text}")
        return sent
