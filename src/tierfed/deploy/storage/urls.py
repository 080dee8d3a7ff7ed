"""Chooses a server's stores by URL."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

from tierfed.core.errors import InputError
from tierfed.core.extras import needed
from tierfed.deploy.net.routes import Extension
from tierfed.deploy.net.store import Store
from tierfed.deploy.storage.blobs import Vault
from tierfed.deploy.storage.folder import Folder


@dataclass(frozen=True)
class Space:
    """One server's share of the stores. The cloud has two: its own, and that of the edge that it also is."""

    root: bytes  # The federation's public key.
    edge: int | None  # None for the cloud.
    home: Path | None = None  # Where its state goes without a URL.

    @property
    def name(self) -> str:
        return f"tierfed_{self.root.hex()[:16]}_{'cloud' if self.edge is None else f'edge{self.edge}'}"

    @property
    def file(self) -> str:
        return "cloud.sqlite" if self.edge is None else "edge.sqlite"

    @property
    def subfolder(self) -> str:
        return "jobs" if self.edge is None else "work"

    def folder(self, url: str | None, flag: str) -> Path:
        """`url` names a folder on this machine, which several servers may share."""
        if url is None:
            if self.home is None:
                raise InputError(f"A server whose keys come from a secret has no folder, so give {flag}.")
            return self.home
        if not (path := Path(unquote(url.partition("://")[2]))).is_absolute():
            raise InputError(f"The folder in {flag} must be absolute, so its URL has three slashes.")
        try:
            (path / self.name).mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot use {path} for {flag}: {error.strerror}.") from None
        return path / self.name


@dataclass(frozen=True)
class Stores:
    """Without a URL, that store is in the server's own folder."""

    database: str | None = field(default=None, repr=False)
    blobs: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.database is not None and not self.database.startswith(
            ("postgresql://", "postgres://", "sqlite://")
        ):
            raise InputError(
                "--database must be postgresql://USER:PASSWORD@HOST:PORT/NAME or sqlite:///FOLDER."
            )
        if self.blobs is not None and not self.blobs.startswith(("s3://", "file://")):
            raise InputError("--blobs must be s3://BUCKET/PREFIX or file:///FOLDER.")

    @classmethod
    def given(cls, database: str | None = None, blobs: str | None = None) -> Self:
        """These URLs, or else those in TIERFED_DATABASE and TIERFED_BLOBS."""
        database = (database or os.environ.get("TIERFED_DATABASE", "")).strip()
        blobs = (blobs or os.environ.get("TIERFED_BLOBS", "")).strip()
        return cls(database or None, blobs or None)

    def store(self, space: Space, extensions: Iterable[Extension[Any]], *, alone: bool = False) -> Store:
        if self.database and self.database.startswith("postgres"):
            with needed("postgres"):
                from tierfed.deploy.storage.postgres import Postgres
            return Store(Postgres(self.database, space.name), extensions, alone=alone)
        from tierfed.deploy.storage.sqlite import Sqlite

        return Store(Sqlite(space.folder(self.database, "--database") / space.file), extensions, alone=alone)

    def vault(self, space: Space) -> Vault:
        if self.blobs and self.blobs.startswith("s3"):
            with needed("s3"):
                from tierfed.deploy.storage.s3 import Bucket
            return Bucket(self.blobs, space.name)
        return Folder(space.folder(self.blobs, "--blobs") / space.subfolder)
