"""Blobs as objects in an S3 bucket. An object cannot grow, so each piece of an upload is `NAME.part/OFFSET`."""

import contextlib
import logging
import mmap
import os
import re
import tempfile
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import IO, Any
from urllib.parse import parse_qsl, unquote, urlsplit

from obstore import exceptions
from obstore.store import S3Store

from tierfed.core.errors import InputError
from tierfed.deploy.net.errors import NotFound, Unavailable
from tierfed.deploy.net.limits import Buckets
from tierfed.deploy.net.routes import PIECE
from tierfed.deploy.storage.blobs import Blobs, Item, Vault, checked, is_name, missing
from tierfed.privacy.wire import Buffer

_IN_MEMORY = 8 * PIECE  # A longer blob is sent in parts, and read by way of a temporary file.
_FORM = (
    "Write it as s3://BUCKET/PREFIX, with ?endpoint=URL for a store other than Amazon's, and &region=NAME."
)
_ROLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_LOG = logging.getLogger("tierfed.server")


def _settings(url: str) -> tuple[str, str, dict[str, Any]]:
    """The bucket, the prefix and the client's settings. No message quotes the URL, which may hold a secret."""
    try:
        parts = urlsplit(url)
        settings: dict[str, Any] = dict(parse_qsl(parts.query, strict_parsing=True))
        endpoint = settings.get("endpoint") or os.environ.get("AWS_ENDPOINT_URL")
        bucket, prefix = parts.netloc.rpartition("@")[2], parts.path.strip("/")
        sound = (
            re.fullmatch(r"[\w.-]{3,255}", bucket, re.ASCII)
            and re.fullmatch(r"(/\w[\w.=-]*)*", prefix and f"/{prefix}", re.ASCII)
            and settings.keys() <= {"endpoint", "region"}
            and re.fullmatch(r"[\w-]*", settings.get("region", ""), re.ASCII)
            and (not endpoint or re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", endpoint, re.ASCII))
            and (not endpoint or urlsplit(endpoint).port != 0)
            and not parts.fragment
        )
    except ValueError:
        sound = False
    if not sound:
        raise InputError(f"The URL for blobs is malformed. {_FORM}")
    if endpoint:
        settings["endpoint"] = endpoint.rstrip("/")
    if parts.username:
        # As plain settings, they would be sent along with any AWS_SESSION_TOKEN of another account.
        pair = {"access_key_id": unquote(parts.username), "secret_access_key": unquote(parts.password or "")}
        settings["credential_provider"] = lambda: pair | {"token": None, "expires_at": None}
    elif not any(map(os.environ.get, ("AWS_ACCESS_KEY_ID", *_ROLES))) and (
        # The client would go on to ask the machine's metadata service, which only Amazon's own store honours.
        endpoint or os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    ):
        raise InputError("The bucket needs credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
    return bucket, prefix, settings


def _reason(error: Exception) -> str:
    """Never the client's own text: a store's reply may repeat a key or a signature."""
    text = str(error)
    if code := re.search(r"<Code>(\w{1,60})</Code>", text):
        return f"it answers {code[1]}"
    if status := re.search(r"status code: (\d{3})", text):
        return f"it answers with status {status[1]}"
    return "it gives no answer"


class Bucket(Vault):
    def __init__(self, url: str, space: str) -> None:
        bucket, prefix, settings = _settings(url)
        where = f" at {settings['endpoint']}" if "endpoint" in settings else ""
        self.name, self.url = f"s3://{bucket}/{prefix}".rstrip("/") + where, url
        self._root = f"{prefix}/{space}".lstrip("/")
        self._warnings = Buckets(rate=1 / 60, burst=1)
        pause = timedelta(seconds=0.05)
        try:
            self.client = S3Store(
                bucket,
                client_options={
                    "allow_http": settings.get("endpoint", "").startswith("http:"),
                    "connect_timeout": timedelta(seconds=3),
                    "timeout": timedelta(seconds=30),
                },
                retry_config={
                    "max_retries": 2,
                    "retry_timeout": timedelta(seconds=3),
                    "backoff": {"init_backoff": pause, "max_backoff": 4 * pause, "base": 2},
                },
                **settings,
            )
        except exceptions.BaseError:
            raise InputError(
                f"The settings for {self.name} are incomplete. Check the AWS_ variables."
            ) from None

    @contextlib.contextmanager
    def translated(self, name: str = "") -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, FileNotFoundError) as error:
            absent = isinstance(error, FileNotFoundError | exceptions.NotFoundError)
            if name and absent and "NoSuchBucket" not in str(error):
                raise missing(name) from None
            self.trouble = _reason(error)
            if self._warnings.take(None, time.monotonic()):
                _LOG.warning("Cannot use %s: %s.", self.name, self.trouble)
            raise Unavailable("The server cannot reach its bucket. Work goes on when it can.") from None

    def _at(self, place: str) -> Blobs:
        return _Objects(self, f"{self._root}/{place}/")

    def under(self, prefix: str) -> list[Item]:
        """The objects whose keys start so, each by the rest of its key."""
        with self.translated():
            listed = self.client.list(prefix.rstrip("/")).collect()
        return [Item(one["path"].removeprefix(prefix), one["last_modified"].timestamp()) for one in listed]

    def stock(self) -> dict[str, list[Item]]:
        found: dict[str, list[Item]] = {}
        for item in self.under(f"{self._root}/"):
            job, _, key = item.key.partition("/")
            if is_name(job):
                found.setdefault(job, []).append(item._replace(key=key))
        return found


class _Objects(Blobs):
    def __init__(self, bucket: Bucket, prefix: str) -> None:
        self._bucket, self._client, self._prefix = bucket, bucket.client, prefix

    def _key(self, name: str) -> str:
        return self._prefix + checked(name)

    def size(self, name: str) -> int:
        with self._bucket.translated(name):
            return self._client.head(self._key(name))["size"]

    def read(self, name: str) -> Buffer:
        with self._bucket.translated(name):
            found = self._client.get(self._key(name))
            if found.meta["size"] <= _IN_MEMORY:
                return bytes(found.bytes())
            with tempfile.TemporaryFile() as file:
                file.writelines(found.stream(PIECE))
                file.flush()
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def piece(self, name: str, offset: int) -> Buffer:
        with self._bucket.translated(name):
            try:
                return bytes(self._client.get_range(self._key(name), start=offset, length=PIECE))
            except exceptions.GenericError:  # So S3 answers a range that starts at the end.
                if offset < self.size(name):
                    raise
                return b""

    def _put(self, key: str, parts: Iterable[Buffer], size: int, *, replace: bool = True) -> None:
        if size > _IN_MEMORY and replace:
            views = (memoryview(part) for part in parts)
            pieces = (bytes(view[at : at + PIECE]) for view in views for at in range(0, len(view), PIECE))
            self._client.put(key, pieces, use_multipart=True, chunk_size=2 * PIECE, max_concurrency=2)
        else:
            with contextlib.suppress(exceptions.AlreadyExistsError):
                mode: Any = "overwrite" if replace else "create"
                self._client.put(key, b"".join(parts), mode=mode, use_multipart=False)

    def write(self, name: str, *parts: Buffer, replace: bool = True) -> str:
        with self._bucket.translated():
            self._put(self._key(name), parts, sum(map(len, parts)), replace=replace)
        return name

    def _pieces(self, name: str) -> tuple[list[tuple[str, int, int]], list[str]]:
        """The pieces that follow on from offset 0, each with its key, start and end; and the keys of all."""
        with self._bucket.translated():
            listed = self._client.list(f"{self._key(name)}.part").collect()
        chain, end = [], 0
        for key, size in sorted((one["path"], one["size"]) for one in listed):
            if key == self._piece_key(name, end):
                chain.append((key, end, end := end + size))
        return chain, [one["path"] for one in listed]

    def _piece_key(self, name: str, offset: int) -> str:
        return f"{self._key(name)}.part/{offset:015}"

    def append(self, name: str, offset: int, parts: Iterable[Buffer]) -> int:
        chain, keys = self._pieces(name)
        if offset > (size := chain[-1][2] if chain else 0):
            return size
        data, start = b"".join(parts), offset
        with self._bucket.translated(name):
            for key, first, end in chain:
                if first < offset < end:
                    data, start = (
                        bytes(self._client.get_range(key, start=0, end=offset - first)) + data,
                        first,
                    )
            own = self._piece_key(name, start)
            self._delete([key for key in keys if key > own])
            self._put(own, [data], len(data))
        return start + len(data)

    def received(self, name: str) -> int | None:
        chain, _ = self._pieces(name)
        return chain[-1][2] if chain else None

    def _gathered(self, chain: list[tuple[str, int, int]], file: IO[bytes]) -> bool:
        """False if another process took or replaced a piece meanwhile."""
        with contextlib.suppress(NotFound), self._bucket.translated("piece"):
            return all(file.write(self._client.get(key).bytes()) == end - start for key, start, end in chain)
        return False

    def seal(self, name: str, size: int | None = None, *, to: str | None = None) -> str:
        chain, keys = self._pieces(name)
        with tempfile.SpooledTemporaryFile(_IN_MEMORY) as file:
            if not (chain and size in (None, chain[-1][2]) and self._gathered(chain, file)):
                return self._sealed_already(to or name, size)
            file.seek(0)
            with self._bucket.translated():
                self._put(self._key(to or name), iter(lambda: file.read(PIECE), b""), chain[-1][2])
        self._delete(keys[:1])  # First, so that nobody takes the rest of them for a shorter upload.
        self._delete(keys[1:])
        return to or name

    def copy(self, name: str, source: Blobs) -> None:
        # S3 copies at most 5 GiB in one request.
        if (
            isinstance(source, _Objects)
            and source._bucket.url == self._bucket.url
            and source.size(name) < 2**32
        ):
            with self._bucket.translated(name):
                return self._client.copy(source._key(name), self._key(name))
        return super().copy(name, source)

    def items(self) -> list[Item]:
        return self._bucket.under(self._prefix)

    def _delete(self, keys: list[str]) -> None:
        if keys:
            with self._bucket.translated(), contextlib.suppress(FileNotFoundError):
                self._client.delete(keys)

    def discard(self, keys: list[str]) -> None:
        self._delete([self._prefix + key for key in keys])
