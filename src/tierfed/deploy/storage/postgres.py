"""PostgreSQL, with a schema for each server. Nothing is set for a whole session, so a pooler may stand between."""

import contextlib
import hashlib
import ipaddress
import logging
import math
import os
import ssl
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import psycopg
import sqlalchemy as sa
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy.dialects import registry
from sqlalchemy.dialects.postgresql.base import PGDDLCompiler, PGTypeCompiler
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

from tierfed.core.errors import InputError
from tierfed.deploy.net.errors import BadRequest, DiskFull, Unavailable

T = TypeVar("T")
FROZEN = 10.0  # Seconds of silence inside a transaction, after which the server ends it and frees its locks.
_PAUSE = 1.0  # After a connection fails, so long before the next try: each try holds up the event loop.
_DEFAULTS = {
    "connect_timeout": 3,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 10,
    "keepalives_interval": 3,
    "application_name": "tierfed",
}
_NO_TLS = (
    "A database on another machine must show a certificate for its name. Add ?sslrootcert=FILE to name its "
    "authority, or ?sslmode=disable if nobody else can reach the network between."
)
_LOG = logging.getLogger("tierfed.server")


class _Integer(sa.BigInteger):
    render_bind_cast = True


class _Types(PGTypeCompiler):
    def visit_integer(self, type_: Any, **kw: Any) -> str:
        return "BIGINT"


class _Tables(PGDDLCompiler):
    def visit_create_table(self, create: Any, **kw: Any) -> str:
        text: str = super().visit_create_table(create, **kw)  # type: ignore[no-untyped-call]
        return text.replace("CREATE", "CREATE UNLOGGED", 1) if create.element.info.get("volatile") else text


class Dialect(PGDialect_psycopg):
    """Integers have 64 bits, as in SQLite. A crash empties the tables whose `info` says `volatile`."""

    supports_statement_cache = True
    type_compiler_cls, ddl_compiler = _Types, _Tables
    colspecs = {**PGDialect_psycopg.colspecs, sa.Integer: _Integer}  # noqa: RUF012


registry.register("postgresql.tierfed", __name__, "Dialect")


def _is_local(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host in ("", "localhost") or host.startswith(("/", "@"))


def _tls(settings: dict[str, Any]) -> dict[str, str]:
    """By itself libpq checks no certificate, and goes on without TLS if anyone on the path says to."""

    def given(name: str) -> str:
        return str(settings.get(name) or os.environ.get(f"PG{name.upper()}", ""))

    if given("sslmode") or all(map(_is_local, f"{given('host')},{given('hostaddr')}".split(","))):
        return {}
    own = given("sslrootcert") or os.path.exists(os.path.expanduser("~/.postgresql/root.crt"))  # noqa: PTH110, PTH111 (a container may have no home)
    usual = ssl.get_default_verify_paths().cafile or "system"
    return {"sslmode": "verify-full"} | ({} if own else {"sslrootcert": usual})


def _settings(url: str) -> dict[str, Any]:
    # The driver's own messages quote the URL, or take a part of a password with a bare @ or / for the host.
    with contextlib.suppress(psycopg.Error, ValueError):
        settings = conninfo_to_dict(url)
        ports = str(settings.get("port", "")).split(",")
        bare = any("@" in str(settings.get(part, "")) for part in ("host", "dbname"))
        if not bare and all(port.isdecimal() for port in ports if port):
            return _DEFAULTS | settings
    raise InputError(
        "The database's URL is malformed. Write it as postgresql://USER:PASSWORD@HOST:PORT/NAME, "
        "with %40 for @, %2F for / and %25 for % in the password."
    )


class Postgres:
    def __init__(self, url: str, schema: str) -> None:
        self._settings, self._schema = _settings(url), schema
        self._settings |= (tls := _tls(self._settings))
        host, port, name = (self._settings.get(part, "") for part in ("host", "port", "dbname"))
        self.name = f"postgresql://{host}{f':{port}' if port else ''}/{name}"
        self._engine = sa.create_engine(
            "postgresql+tierfed://",
            creator=lambda: psycopg.connect(autocommit=True, prepare_threshold=None, **self._settings),
            poolclass=sa.NullPool,
            hide_parameters=True,
            isolation_level="AUTOCOMMIT",
            use_native_hstore=False,
            execution_options={"schema_translate_map": {None: schema}, "preserve_rowcount": True},
        )
        self._failed = -math.inf
        try:
            self._connect()
        except sa.exc.DBAPIError as error:
            reason = self._reason(error)
            advice = _NO_TLS if tls and ("SSL" in reason or "certificate" in reason) else "Check --database."
            raise InputError(f"Cannot open {self.name}: {reason} {advice}") from None

    def _connect(self) -> None:
        self.db = self._engine.connect()
        self._driver: Any = self.db.connection.driver_connection

    def _reason(self, error: Exception) -> str:
        text = str(getattr(error, "orig", error)).partition("\n")[0].rpartition("failed: ")[2]
        return " ".join(text.split()).rstrip(".") + "."

    def _afresh(self, work: Callable[[], T]) -> T:
        """A connection that died while it was idle, or while this process was frozen, costs no request."""
        if not self._driver.closed:
            try:
                return work()
            except (sa.exc.DBAPIError, psycopg.Error):
                if not self._driver.closed:
                    raise
        if time.monotonic() - self._failed < _PAUSE:
            raise Unavailable("The server cannot reach its database. Work goes on when it can.")
        self.close()
        try:
            self._connect()
        except sa.exc.DBAPIError as error:
            if self._failed == -math.inf:
                _LOG.warning("Cannot reach %s: %s", self.name, self._reason(error))
            self._failed = time.monotonic()
            raise
        self._failed = -math.inf
        return work()

    @contextlib.contextmanager
    def translated(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.DBAPIError, sa.exc.PendingRollbackError, psycopg.Error) as error:
            cause = getattr(error, "orig", error)
            if isinstance(cause, psycopg.errors.DiskFull):
                raise DiskFull("The database's disk is full. Free some space, and work goes on.") from None
            if isinstance(cause, psycopg.errors.LockNotAvailable | psycopg.errors.DeadlockDetected):
                raise Unavailable("Another process holds the server's database.") from None
            if isinstance(cause, psycopg.errors.ReadOnlySqlTransaction):
                self.close()  # After a failover, a new connection finds the new primary.
            if isinstance(cause, psycopg.OperationalError) or self._driver.closed:
                raise Unavailable("The server cannot reach its database. Work goes on when it can.") from None
            if isinstance(cause, psycopg.errors.InsufficientPrivilege):
                raise Unavailable(f"The database refuses the server: {self._reason(error)}") from None
            if isinstance(cause, psycopg.errors.UndefinedTable):  # As while a backup is being restored.
                raise Unavailable("The database has lost the server's tables. Restore it.") from None
            if isinstance(cause, psycopg.DataError):
                raise BadRequest("The request holds a value that cannot be stored, such as NUL.") from None
            raise

    def query(self, query: sa.Executable, parameters: dict[str, Any] | None) -> list[Any]:
        return self._afresh(lambda: list(self.db.execute(query, parameters)))

    def prepare(self) -> None:
        # Making a schema needs a right that using it does not.
        if not sa.inspect(self.db).has_schema(self._schema):
            self._driver.execute(f'CREATE SCHEMA "{self._schema}"')
        self._driver.execute(f'SET LOCAL search_path = "{self._schema}"')  # For migrations in plain SQL.

    def _locking(self, key: str) -> str:
        number = int.from_bytes(hashlib.sha256(f"{self._schema} {key}".encode()).digest()[:8], signed=True)
        return f"SELECT pg_advisory_xact_lock('{number}'::bigint)"

    def begin(self, *, flush: bool, lock: str | None) -> None:
        steps = [
            "BEGIN ISOLATION LEVEL READ COMMITTED",
            f"SET LOCAL idle_in_transaction_session_timeout = {FROZEN * 1000:.0f}",
            "SET LOCAL lock_timeout = 5000",
            "" if flush else "SET LOCAL synchronous_commit = off",
            "" if lock is None else self._locking(lock),
        ]
        self._afresh(lambda: self._driver.execute(";".join(steps)))

    def lock(self, key: str) -> None:
        self._driver.execute(self._locking(key))

    def commit(self) -> None:
        # PostgreSQL answers the commit of a transaction in which a statement failed by rolling it back.
        if self._driver.execute("COMMIT").statusmessage != "COMMIT":
            raise Unavailable("The database gave up a transaction.")

    def rollback(self) -> None:
        with contextlib.suppress(psycopg.Error):
            self._driver.rollback()

    def close(self) -> None:
        self.db.invalidate()
