"""Turns an MQTT message into readings, by its topic's pattern and its payload's keys."""

import json
import re
import zoneinfo
from collections import Counter
from collections.abc import Iterator
from datetime import UTC
from functools import lru_cache
from typing import Any

from tierfed.core.errors import InputError
from tierfed.data.collect.readings import (
    MACHINE,
    UNTIL,
    Haul,
    Malformed,
    key_of,
    moment_of,
    name_of,
    now,
    text_of,
    value_of,
)
from tierfed.data.collect.settings import Settings
from tierfed.data.words import quoted

MAX_PAYLOAD = 2**20
_DEEPEST = 8
_FILTERS = {"{machine}": "+", "{column}": "+", "+": "+", "#": "#"}


class Pattern:
    """A topic to read. Levels that a wildcard matches become part of the column's name, so none are mixed up.

    >>> Pattern("plant/{machine}/#").match("plant/press/motor/heat")
    ('press', 'motor.heat')
    """

    def __init__(self, text: str) -> None:
        named = re.fullmatch(r"([^/=]+)=(.+)", text)
        self.name, topic = named.groups() if named else ("", text)
        self.levels = topic.split("/")
        odd = any(level not in _FILTERS and re.search(r"[+#{}\x00]", level) for level in self.levels)
        if odd or not topic or "#" in self.levels[:-1]:
            raise InputError(
                f"{quoted(topic)} is no topic. A whole level may be +, {{machine}} or {{column}}, and the last #."
            )
        self.filter = "/".join(_FILTERS.get(level, level) for level in self.levels)

    def match(self, topic: str) -> tuple[str, str] | None:
        """The machine, and what columns' names start with."""
        own, levels = topic.split("/"), self.levels
        if levels[-1] == "#":
            levels = levels[:-1] + ["+"] * (len(own) - len(levels) + 1)
        pairs = list(zip(levels, own, strict=False))
        if len(levels) != len(own) or any(want != got and want not in _FILTERS for want, got in pairs):
            return None
        stem = [self.name, *(got for want, got in pairs if want in ("+", "{column}"))]
        return "/".join(got for want, got in pairs if want == "{machine}"), ".".join(filter(None, stem))


class Decoder:
    def __init__(self, settings: Settings) -> None:
        self.patterns = [Pattern(text) for text in settings.topics]
        self._time_keys = settings.time_keys or ("time", "timestamp", "ts")
        self._zone = UTC if settings.timezone == "UTC" else zoneinfo.ZoneInfo(settings.timezone)
        self._label = settings.label and key_of(settings.label)
        self._arrival = 0
        self._place = lru_cache(maxsize=2**16)(self._find)

    def _find(self, topic: str) -> tuple[str, str, str]:
        """The machine, what columns' names start with, and the name of a lone value."""
        endings = Counter(pattern.levels[-1] for pattern in self.patterns)
        for pattern in self.patterns:
            if found := pattern.match(topic):
                fixed = [level for level in pattern.levels if level not in _FILTERS] or ["value"]
                own = ".".join(fixed) if endings[pattern.levels[-1]] > 1 else fixed[-1]
                return *found, found[1] or own
        raise Malformed("the topic is not among those asked for")

    def decode(self, topic: str, payload: bytes, haul: Haul) -> bool:
        """Add what the message holds to `haul`. True if some of it had to take its time of arrival."""
        before = self._arrival
        try:
            place, parsed = self._place(topic), _parsed(payload)
        except Malformed as fault:
            haul.faults.append(f"{quoted(topic)}: {fault}")
            return False
        for record in parsed if isinstance(parsed, list) else [parsed]:
            try:
                for why in self._record(
                    record if isinstance(record, dict) else {"value": record}, place, haul
                ):
                    haul.faults.append(f"{quoted(topic)}: {why}")
            except (Malformed, RecursionError) as fault:
                haul.faults.append(f"{quoted(topic)}: {fault}")
        return self._arrival != before

    def _record(self, record: dict[str, Any], place: tuple[str, str, str], haul: Haul) -> Iterator[Malformed]:
        """One bad value does not spoil the others."""
        machine, stem, own = place
        stated = [given for key in self._time_keys if (given := record.pop(key, None)) is not None]
        if stated:
            moment = moment_of(stated[0], self._zone)
        else:
            moment = self._arrival = max(now(), self._arrival + 1)
        if (named := record.pop(MACHINE, None)) is not None and not machine:
            machine = text_of(value_of(named))
        machine, until = machine and name_of(machine), record.pop(UNTIL, None)
        if self._label:  # It keeps its name under any topic.
            marks = {key: record.pop(key) for key in list(record) if key_of(key[:300]) == self._label}
        for name, given in [*_fields(record, stem, own), *(marks.items() if self._label else ())]:
            try:
                if given is None or (value := value_of(given)) == "":
                    continue
                name = name_of(name)
                if not self._label or key_of(name) != self._label:
                    haul.readings.append((machine, name, moment, value))
                    continue
                if (last := moment if until is None else moment_of(until, self._zone)) < moment:
                    raise Malformed("a label ends before it starts")
                haul.labels.append((machine, moment, last, text_of(value)))
            except Malformed as fault:
                yield fault


def _fields(record: dict[str, Any], stem: str, own: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Beside a `value`, other keys only describe it."""
    if "value" in record and not isinstance(record["value"], dict):
        yield own, record["value"]
        return
    for key, given in record.items():
        name = f"{stem}.{key}" if stem else key
        if isinstance(given, dict) and depth < _DEEPEST:
            yield from _fields(given, name, name, depth + 1)
        else:
            yield name, given


def _parsed(payload: bytes) -> Any:
    if not 0 < len(payload) <= MAX_PAYLOAD:
        raise Malformed(f"the message is empty, or over {MAX_PAYLOAD:,} bytes")
    try:
        text = payload.decode().strip("\ufeff\x00 \t\r\n")
    except UnicodeError:
        raise Malformed("the message is not UTF-8") from None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        if text.startswith(("{", "[", '"')):
            raise Malformed(f"{quoted(text)} is not valid JSON") from None
        return text
