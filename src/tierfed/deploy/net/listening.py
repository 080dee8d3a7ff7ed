"""Listening sockets, and the address at which others reach them."""

import socket

from tierfed.core.errors import InputError
from tierfed.protocol.clusters import https

LOOPBACK = "127.0.0.1"


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=4096)
    except (OSError, OverflowError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise InputError(f"Cannot listen on {host}, port {port}: {reason}. Choose another.") from None


def address_of(host: str, listener: socket.socket) -> str:
    host = socket.gethostname() if host in ("", "0.0.0.0", "::") else host
    return https(f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
