"""The options of `tierfed collect`: one validated model behind flags, TOML keys and keywords."""

import ipaddress
import os
import zoneinfo
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import urlsplit

from pydantic import BeforeValidator, field_validator

from tierfed.core.data_options import Names, Options, listed, option
from tierfed.core.errors import InputError
from tierfed.core.job import read_toml, validated
from tierfed.core.watch_options import Location

SECOND = 1_000_000  # Times are whole microseconds since 1970.
_YEAR = 366 * 86_400
_PORTS = {"mqtt": {"mqtts": 8883, "mqtt": 1883}, "opcua": {"opc.tcp": 4840}}

Summary = Literal["last", "mean", "min", "max", "std", "rms", "count"]
Named = Annotated[
    tuple[str, ...],
    BeforeValidator(
        lambda v: [f"{name}={at}" for name, at in v.items()] if isinstance(v, dict) else listed(v)
    ),
]


class Layout(Options):
    """How readings become rows. A store remembers it."""

    every: float | None = option(
        None, "Seconds in a row's window: none, for a row at each reading's time.", ge=1e-4, le=_YEAR
    )
    summaries: Annotated[tuple[Summary, ...], BeforeValidator(listed)] = option(
        (), "What a row says of each number in its window: last, mean, min, max, std, rms, count; last."
    )
    hold: float = option(60, "Seconds for which a value stands until the next reading.", ge=0, le=_YEAR)
    block: float | None = option(
        None, "Seconds of rows that are held out together: 20 windows, or 10.", ge=1e-4, le=_YEAR
    )
    label: str | None = option(None, "The column whose readings are labels for a time or a span.")
    unlabelled: str | None = option(None, "The label of rows that get none within label_wait.")
    label_wait: float = option(3600, "Seconds that a label may take to arrive.", ge=0, le=_YEAR)

    @property
    def step(self) -> int:
        return round(self.every * SECOND) if self.every else 1

    @property
    def block_length(self) -> int:
        return round(self.block * SECOND) if self.block else 20 * self.step if self.every else 10 * SECOND


class Address(NamedTuple):
    scheme: str
    host: str
    port: int

    @property
    def local(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


class Settings(Layout):
    store: Location = option("readings.db", "The file that keeps the readings.")
    max_size: float = option(1024, "The store's bound in MiB. The oldest readings go first.", ge=1, le=2**20)
    late: float = option(60, "Seconds behind the newest from which a reading is late.", gt=0, le=_YEAR)
    unencrypted: Annotated[tuple[Literal["mqtt", "opcua"], ...], BeforeValidator(listed)] = option(
        (), "Connections that may go without encryption: mqtt, opcua."
    )

    mqtt: str | None = option(None, "The broker, as mqtts://HOST:PORT.")
    topics: Named = option((), "Topics to read, such as plant/{machine}/{column} or NAME=TOPIC.")
    time_keys: Names = option((), "The keys that hold a message's time: time, timestamp, ts.")
    timezone: str = option("UTC", "The zone of messages' times that state none.")
    mqtt_user: str | None = option(None, "The user's name at the broker.")
    mqtt_password_file: Location | None = option(None, "Or set TIERFED_MQTT_PASSWORD.")
    mqtt_ca: Location | None = option(None, "The authority that signed the broker: the system's.")
    mqtt_cert: Location | None = option(None, "This client's certificate.")
    mqtt_key: Location | None = option(None, "Its private key.")
    mqtt_version: Literal["5", "3.1.1"] = option("5", "The protocol's version.")

    opcua: str | None = option(None, "The server, as opc.tcp://HOST:PORT/PATH.")
    nodes: Named = option((), "Variables to read, as COLUMN=NODE or MACHINE/COLUMN=NODE.")
    opcua_interval: float = option(0.1, "Seconds between the server's samples.", ge=0.001, le=3600)
    opcua_user: str | None = option(None, "The user's name at the server.")
    opcua_password_file: Location | None = option(None, "Or set TIERFED_OPCUA_PASSWORD.")
    opcua_server_cert: Location | None = option(None, "The server's certificate. No other is trusted.")
    opcua_cert: Location | None = option(None, "This client's certificate: one made beside the store.")
    opcua_key: Location | None = option(None, "Its private key.")
    opcua_policy: Literal["Basic256Sha256", "Aes128Sha256RsaOaep", "Aes256Sha256RsaPss"] = option(
        "Basic256Sha256", "The security policy. Messages are signed and encrypted."
    )

    predict: Location | None = option(None, "A device's --home. Its model scores each new reading.")
    standing: str | None = option(None, "The standing job whose model to use: the one that began last.")
    publish: str = option(
        "tierfed", "The topic under which predictions and alarms go.", pattern=r"^[^+#\x00]+$"
    )
    alarm: Names = option((), "Predictions that raise the alarm: an anomaly, or the rarer of two classes.")
    alarm_above: float | None = option(None, "A predicted number above this raises the alarm.")
    alarm_below: float | None = option(None, "So does one below this.")
    alarm_after: int = option(3, "Predictions in a row that raise or clear the alarm.", ge=1)

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        if name != "UTC" and name not in zoneinfo.available_timezones():
            raise ValueError("give a zone such as Europe/Berlin")
        return name

    @field_validator("mqtt_version", mode="before")
    @classmethod
    def _as_text(cls, version: Any) -> str:
        return str(version)

    @property
    def layout(self) -> Layout:
        return Layout(**{name: getattr(self, name) for name in Layout.model_fields})

    def address(self, of: str) -> Address:
        """Messages never quote the URL, in case a password was written into it."""
        url, ports = getattr(self, of), _PORTS[of]
        if "@" in url:
            raise InputError(f"Keep credentials out of the {of} URL. Give {of}_user and {of}_password_file.")
        try:
            parts = urlsplit(url)
            if parts.hostname and parts.hostname.encode("idna"):
                return Address(parts.scheme, parts.hostname, parts.port or ports[parts.scheme])
        except (ValueError, KeyError):
            pass
        raise InputError(f"Give {of} as {next(iter(ports))}://HOST:PORT.")

    def password(self, of: str) -> str | None:
        variable, file = f"TIERFED_{of.upper()}_PASSWORD", getattr(self, f"{of}_password_file")
        if not getattr(self, f"{of}_user"):
            return None
        if file is None:
            return os.environ.get(variable)
        try:
            return Path(file).read_text(encoding="utf-8-sig").rstrip("\r\n")
        except (OSError, UnicodeError):
            raise InputError(f"{of}_password_file must name a readable file of UTF-8 text.") from None


_PATHS = [
    name
    for name in Settings.model_fields
    if name in ("store", "predict") or name.endswith(("_file", "_ca", "_cert", "_key"))
]


def settings_from(file: str | os.PathLike[str] | None, options: dict[str, Any]) -> Settings:
    """`options` override the file, whose paths are relative to it."""
    stated = {} if file is None else read_toml(Path(file))
    if file is not None:
        for name, path in ({"store": Settings.model_fields["store"].default} | stated).items():
            if name in _PATHS and isinstance(path, str):
                stated[name] = str(Path(file).parent / Path(path).expanduser())
    stated |= {name: value for name, value in options.items() if value is not None}
    if not all(isinstance(stated.get(name, ""), str) for name in _PORTS):  # A table might hold a password.
        raise InputError("mqtt and opcua are each one URL. Their other options are keys such as mqtt_user.")
    settings = validated(Settings, stated)
    for of in _PORTS:
        if getattr(settings, of):
            settings.address(of)
    if problems := _problems(settings):
        raise InputError("\n".join(problems))
    return settings


def _problems(s: Settings) -> list[str]:
    broker = s.address("mqtt") if s.mqtt else None
    plain = broker is not None and broker.scheme == "mqtt"
    alarms = s.alarm or s.alarm_above is not None or s.alarm_below is not None
    rules: dict[str, object] = {
        "There is nothing to read. Give mqtt and topics, or opcua and nodes.": not (s.topics or s.nodes),
        "topics and predict need a broker. Give mqtt.": (s.topics or s.predict) and not s.mqtt,
        "opcua and nodes go together. Give both.": bool(s.opcua) != bool(s.nodes),
        "summaries need a window. Give every, in seconds.": s.summaries and not s.every,
        "unlabelled needs the label's name. Give label.": s.unlabelled and not s.label,
        "An alarm needs a model. Give predict.": alarms and not s.predict,
        "mqtt:// is not encrypted. Use mqtts://, or accept that with --unencrypted mqtt.": (
            broker and plain and not broker.local and "mqtt" not in s.unencrypted
        ),
        "mqtt:// would ignore the certificates. Use mqtts://.": plain and (s.mqtt_ca or s.mqtt_cert),
        "mqtt_key needs its certificate. Give mqtt_cert.": s.mqtt_key and not s.mqtt_cert,
        "opcua_cert and opcua_key go together. Give both.": bool(s.opcua_cert) != bool(s.opcua_key),
        "Give the server's certificate as opcua_server_cert, or go without with --unencrypted opcua.": (
            s.opcua and not s.opcua_server_cert and "opcua" not in s.unencrypted
        ),
        "opcua_cert is used only with opcua_server_cert. Give that.": s.opcua_cert
        and not s.opcua_server_cert,
    }
    for of in _PORTS:
        lone = getattr(s, f"{of}_password_file") and not getattr(s, f"{of}_user")
        rules[f"A password needs its user. Give {of}_user."] = lone
    return [problem for problem, applies in rules.items() if applies]
