"""An edge's stored step. Whatever a device is told or thanked for is stored first.

The post says which step and turn it is, and changes by compare-and-swap. Each group has a log, and only one
instance can write its next line. Memory holds a copy of both, which those two checks keep honest.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import sqlalchemy as sa
from pydantic import TypeAdapter

from tierfed.deploy.jobs.waking import Overtaken
from tierfed.deploy.net.store import Store, insert_once
from tierfed.deploy.storage.blobs import Blobs
from tierfed.privacy.wire import Buffer
from tierfed.protocol.field.edge_step import EdgeStep, Event, Group, StepRecord
from tierfed.protocol.field.messages import Offer, Task

_META = sa.MetaData()
POST = sa.Table(
    "post",
    _META,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("version", sa.Integer, nullable=False),
    sa.Column("state", sa.LargeBinary, nullable=False),
)
LOG = sa.Table(
    "log",
    _META,
    sa.Column("log", sa.Integer, primary_key=True),  # The version of the post that began the turn.
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("line", sa.Integer, primary_key=True),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("at", sa.Float, nullable=False),
    *(sa.Column(name, sa.Integer, nullable=False) for name in ("device", "up", "down")),
    sa.Column("blob", sa.Text),  # Where a long upload is.
    sa.Column("message", sa.LargeBinary),
    sa.Column("upload", sa.LargeBinary),  # A short one.
)
_L, _IN_LOG = LOG.c, LOG.c.log == sa.bindparam("log")
_IN_GROUP = sa.select().where(_IN_LOG, _L.number == sa.bindparam("number")).order_by(_L.line)
_FROM = _IN_GROUP.where(_L.line >= sa.bindparam("line"))
_EVENTS, _MESSAGES = _FROM.add_columns(*(_L[name] for name in Event._fields)), _FROM.add_columns(_L.message)
_UPLOAD = _IN_GROUP.where(_L.line == sa.bindparam("line")).add_columns(_L.blob, _L.upload)
_LENGTHS = sa.select(_L.number, sa.func.count()).where(_IN_LOG).group_by(_L.number)
_APPEND, _CLEAR = insert_once(LOG), LOG.delete().where(_L.log < sa.bindparam("log"))
_VERSION, _READ, _FIRST = sa.select(POST.c.version), POST.select(), insert_once(POST)
_SWAP = POST.update().where(POST.c.version == sa.bindparam("old"))


@dataclass(frozen=True)
class Post:
    position: tuple[int, int] = (0, 0)  # Until the cloud has been heard.
    job: str | None = None
    past: str | None = None  # The job before.
    task: Task | None = None
    adopted: float = 0.0
    record: StepRecord | None = None  # If this edge sums anyone in the task.
    log: int = 0


@cache
def _format() -> TypeAdapter[Post]:
    return TypeAdapter(Post)


def first_row(post: Post) -> dict[str, object]:
    return {"id": 0, "version": 1, "state": _format().dump_json(post, exclude_defaults=True)}


class Workbench:
    """One version of the post, and as much of its logs as has been read."""

    def __init__(self, store: Store, version: int, post: Post) -> None:
        self._store, self.version, self.post = store, version, post
        self.owners = {seat.device: seat.edge for seat in post.task.seats} if post.task else {}
        self.step: EdgeStep | None = None
        self.on_stage: Callable[[Group], None] = lambda _: None
        self._mirrored: set[int] = set()  # Groups whose every line was written by this process, or read.

    @classmethod
    def read(cls, store: Store) -> "Workbench":
        rows = store.read(_READ)
        return (
            cls(store, rows[0].version, _format().validate_json(rows[0].state))
            if rows
            else cls(store, 0, Post())
        )

    @property
    def summing(self) -> bool:
        return bool(self.post.position[0] and self.post.record and not self.post.record.result)

    def set_up(self, edge: int, offer: Offer) -> None:
        assert self.post.task and self.post.record
        self.step = EdgeStep(edge, offer, self.post.task, self.post.record)

    def current(self) -> bool:
        rows = self._store.read(_VERSION)
        return (rows[0].version if rows else 0) == self.version

    def swap(self, post: Post) -> "Workbench":
        """Store the next post and drop the logs before its own, unless another instance has done so."""
        row = first_row(post) | {"version": self.version + 1}
        with self._store.write(lock=None) as db:
            done = db.execute(_SWAP, row | {"old": self.version}) if self.version else db.execute(_FIRST, row)
            if not done.rowcount:
                raise Overtaken
            db.execute(_CLEAR, {"log": post.log})
        return Workbench(self._store, self.version + 1, post)

    def _place(self, group: Group, line: int) -> dict[str, object]:
        return {"log": self.post.log, "number": group.number, "line": line}

    def _apply(self, group: Group, event: Event) -> None:
        assert self.step
        stage = group.stage
        group.apply(event, self.step.patience(group))
        if group.stage != stage:
            self.on_stage(group)

    def catch_up(self, group: Group) -> Group:
        if not (group.ended or group.number in self._mirrored):
            for row in self._store.read(_EVENTS, self._place(group, len(group.events))):
                self._apply(group, Event(*row))
            if self._store.alone:
                self._mirrored.add(group.number)
        return group

    def catch_up_all(self) -> None:
        assert self.step
        lengths = None if self._store.alone else dict(self._store.read(_LENGTHS, {"log": self.post.log}))
        for group in self.step.groups:
            if lengths is None or lengths.get(group.number, 0) > len(group.events):
                self.catch_up(group)

    def fed(self, group: Group) -> Group:
        """The group, with its sum brought up to date."""
        if group.sum.stages > 1 and (wanted := len(group.events) - group.fed):
            if len(rows := self._store.read(_MESSAGES, self._place(group, group.fed))) < wanted:
                raise Overtaken
            for row in rows[:wanted]:
                group.feed(row.message)
        return group

    def append(
        self,
        group: Group,
        event: Event,
        message: bytes = b"",
        *,
        blob: str | None = None,
        upload: bytes | None = None,
    ) -> bool:
        """Write the group's next line. If another instance has, this reads that line and returns False."""
        line = len(group.events)
        row = (
            self._place(group, line) | event._asdict() | {"blob": blob, "message": message, "upload": upload}
        )
        mirrored = group.number in self._mirrored
        self._mirrored.discard(group.number)  # A commit that fails may still have happened.
        with self._store.write(lock=None) as db:
            # Checked second: if the line was free only because its log is gone, the new post shows by now.
            if (written := db.execute(_APPEND, row).rowcount) and not self.current():
                raise Overtaken
        if not written:
            self.catch_up(group)
            return False
        if mirrored:
            self._mirrored.add(group.number)
        self._apply(group, event)
        if group.fed == line:
            group.feed(message)
        return True

    def upload(self, blobs: Blobs, group: Group, device: int) -> Buffer:
        if not (rows := self._store.read(_UPLOAD, self._place(group, group.uploads[device]))):
            raise Overtaken
        return blobs.read(rows[0].blob) if rows[0].blob else bytes(rows[0].upload)
