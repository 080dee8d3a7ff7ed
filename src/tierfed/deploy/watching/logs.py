"""A server's log, on standard error: one line for each record, as text or as JSON."""

import json
import logging
import os
import re
import sys
from datetime import UTC, datetime
from typing import Any

from tierfed.core.errors import InputError

FORMATS, LEVELS = ("text", "json"), ("debug", "info", "warning", "error")
# No message is meant to hold an invitation, keys, a token or a URL's password, but one may quote another's error.
_SECRETS = re.compile(r"\b(?:(?:device|edge)1_[a-z2-7]{40,}|(?:metrics|keys)1_[\w-]+)|(?<=://)[^\s/@]+(?=@)")


def redacted(text: str) -> str:
    """
    >>> redacted("Cannot reach postgresql://fl:hunter2@db/fl")
    'Cannot reach postgresql://[hidden]@db/fl'
    """
    return _SECRETS.sub("[hidden]", text)


class _Lines(logging.Formatter):
    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        line = {key: redacted(value) if isinstance(value, str) else value for key, value in line.items()}
        if self._as_json:
            return json.dumps(line)
        # Only a record's first line starts at the margin, so that no name can pass for a record.
        lines = [f"{line['time']} {line['level']} {line['message']}", *line.get("exception", "").splitlines()]
        return "\n  ".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in one) for one in lines)


class _Handler(logging.StreamHandler[Any]):
    """Marks the handler as ours, so that a second `configure` replaces it."""


def configure(format: str | None = None, level: str | None = None) -> None:
    """What is left out comes from TIERFED_LOG_FORMAT and TIERFED_LOG_LEVEL."""
    format = (format or os.environ.get("TIERFED_LOG_FORMAT") or "text").lower()
    level = (
        level or os.environ.get("TIERFED_LOG_LEVEL") or ("info" if format == "json" else "warning")
    ).lower()
    for name, value, known in (("FORMAT", format, FORMATS), ("LEVEL", level, LEVELS)):
        if value not in known:
            raise InputError(f"TIERFED_LOG_{name} is {value[:40]!r}. Choose from {', '.join(known)}.")
    handler, root = _Handler(sys.stderr), logging.getLogger()
    handler.setFormatter(_Lines(as_json=format == "json"))
    handler.setLevel(level.upper())
    root.handlers = [*(other for other in root.handlers if not isinstance(other, _Handler)), handler]
    # Libraries stay at warnings: below that, some print the headers and the parameters that they send.
    logging.getLogger("tierfed").setLevel(level.upper())
    logging.captureWarnings(True)
