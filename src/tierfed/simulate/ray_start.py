"""Starts a private Ray on loopback, or joins a cluster."""

import logging
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tierfed.core.errors import InputError
from tierfed.core.extras import needed


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


def private_settings(home: Path) -> dict[str, str]:
    """An environment in which Ray listens on loopback, wants a token, and calls nobody."""
    # Without this file Ray asks the clouds' metadata addresses, even when usage statistics are off.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "USERPROFILE": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every system, this is what keeps it on loopback.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or _TOKEN,
    }


_TOKEN = secrets.token_hex(32)  # One for the process, since Ray reads it only once.


@contextmanager
def connected(address: str | None) -> Iterator[dict[str, str]]:
    """Yields what workers must put back in their environment. A Ray that the program started is used as it is."""
    if (known := sys.modules.get("ray")) and known.is_initialized():
        if address not in (None, "auto", known.get_runtime_context().gcs_address):
            raise InputError("This program has already joined another Ray. Leave out ray_address.")
        yield {}
    elif address:
        with _joined(address):
            yield {}
    else:
        own = {name: os.environ[name] for name in ("HOME", "USERPROFILE") if name in os.environ}
        # Ray's sockets lie there, and a socket's path may have only about 100 bytes.
        short = "/tmp" if os.name == "posix" and len(tempfile.gettempdir()) > 20 else None
        with (
            tempfile.TemporaryDirectory(prefix="ray", dir=short, ignore_cleanup_errors=True) as home,
            _local(Path(home)),
        ):
            yield own


@contextmanager
def _local(home: Path) -> Iterator[None]:
    settings = private_settings(home)
    homes = {name: settings.pop(name) for name in ("HOME", "USERPROFILE")}
    with _environment(**settings):
        with needed("ray"):
            import ray
            from ray._private import ray_constants
        # Ray read its environment when it was imported, which the program may have done first.
        ray_constants.ENABLE_RAY_CLUSTER = False
        ray._raylet.Config.initialize("")  # type: ignore[attr-defined]
        try:
            with _environment(**homes):
                ray.init("local", include_dashboard=False, logging_level=logging.ERROR, _temp_dir=str(home))
            yield
        finally:
            ray.shutdown()


@contextmanager
def _joined(address: str) -> Iterator[None]:
    with needed("ray"):
        import ray
    _check_reachable(address)
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(f"Cannot join the Ray at {address}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray itself would try a wrong address for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition("://")[2].rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise InputError(f"Bad ray_address {address!r}: write it as HOST:PORT, or auto.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), 10).close()
    except OSError as error:
        raise InputError(f"No Ray answers at {address}: {error}. Check the address.") from error
