"""One contract, on SQLite with a folder and on PostgreSQL with S3."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import services
import sqlalchemy as sa
from deploy.probes import eventually
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tierfed.core.errors import InputError
from tierfed.deploy.members import audit
from tierfed.deploy.net.errors import BadRequest, DiskFull, NotFound, Unavailable
from tierfed.deploy.net.routes import PIECE, Extension
from tierfed.deploy.net.store import insert_once, upsert
from tierfed.deploy.storage import postgres, s3
from tierfed.deploy.storage.urls import Space, Stores

T = sa.Table(
    "t",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("count", sa.Integer),
    sa.Column("time", sa.Float),
    sa.Column("data", sa.LargeBinary),
)
FIRST = Extension("test", tables=[T, audit.AUDIT])
COUNTS = sa.select(T.c.id, T.c["count"]).order_by(T.c.id)


class Place(contextlib.ExitStack):
    """Each `store()` is a connection of its own, as another instance would have."""

    def __init__(self, stores):
        super().__init__()
        self.stores, self.space = stores, Space(os.urandom(32), None)

    def store(self, *extensions, space=None):
        store = self.stores.store(space or self.space, extensions or [FIRST])
        self.callback(store.close)
        return store

    def vault(self, space=None):
        return self.stores.vault(space or self.space)


@pytest.fixture(params=["sqlite and a folder", "postgresql and s3"])
def place(request, tmp_path):
    local = Stores(f"sqlite://{tmp_path}", f"file://{tmp_path}")
    with Place(local if request.param.startswith("sqlite") else services.shared()) as place:
        yield place


@pytest.fixture
def remote():
    with Place(services.shared()) as place:
        yield place


def together(count, work):
    barrier = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda number: (barrier.wait(), work(number))[1], range(count)))


def test_a_failed_transaction_leaves_nothing_even_of_those_inside_it(place):
    store = place.store()
    with pytest.raises(sa.exc.IntegrityError), store.write() as db:
        with store.write(lock="inner") as inner:
            inner.execute(T.insert(), {"id": 1})
        assert store.read(COUNTS) == [(1, None)]
        db.execute(T.insert(), {"id": 1})
    with store.write() as db:
        assert [db.execute(insert_once(T), {"id": 1}).rowcount for _ in range(2)] == [1, 0]


def test_values_come_back_whole_and_keys_count_up(place):
    row = {"id": 2**62, "count": -(2**40), "time": 1798904117.550576, "data": bytes(range(256))}
    with (store := place.store()).write() as db:
        db.execute(T.insert(), [{"count": 7}, {"count": 8}])
        db.execute(upsert(T), row)
    assert store.read(COUNTS.limit(2)) == [(1, 7), (2, 8)]
    assert store.read(T.select().where(T.c.id == 2**62))[0]._asdict() == row


def test_an_upsert_replaces_unless_its_column_would_fall(place):
    with (store := place.store()).write() as db:
        rising = [db.execute(upsert(T, rising="count"), {"id": 1, "count": n}).rowcount for n in (5, 4, 5, 6)]
        db.execute(upsert(T), [{"id": 2, "count": 9}, {"id": 2, "count": 3}])
    assert (rising, store.read(COUNTS)) == ([1, 0, 1, 1], [(1, 6), (2, 3)])


@pytest.mark.parametrize("lock", ["", "a key"])
def test_transactions_with_one_lock_lose_no_update(place, lock):
    def count(store):
        for _ in range(15):
            with store.write(lock=lock, flush=False) as db:
                db.execute(upsert(T), {"id": 1, "count": 1 + dict(store.read(COUNTS)).get(1, 0)})

    stores = [place.store() for _ in range(3)]
    together(4, lambda number: count(stores[number % 3]))
    assert stores[0].read(COUNTS) == [(1, 60)]


def test_of_racing_instances_one_wins_a_swap_an_insert_a_lease_and_a_turn(place):
    stores = [place.store() for _ in range(4)]

    def changed(statement, number):
        with stores[number].write(lock=None) as db:
            return db.execute(statement).rowcount

    assert sum(together(4, partial(changed, insert_once(T).values(id=1, count=0)))) == 1
    assert sum(together(4, partial(changed, T.update().where(T.c["count"] == 0).values(count=1)))) == 1
    assert sum(together(4, lambda number: bool(stores[number].lease("work", 600)))) == 1
    assert sum(together(4, lambda number: stores[number].due("chore", 600))) == 1
    assert [store.due("burst", 600, 3) for store in stores] == [True, True, True, False]


def test_a_lease_lapses_and_its_old_holder_can_commit_nothing(place):
    one, other = place.store(), place.store()
    frozen = one.lease("work", 0.01)
    with eventually(lambda: other.lease("work", 600)) as heir:
        with pytest.raises(Unavailable, match="taken over"), one.write() as db:
            db.execute(T.insert(), {"id": 1})
            frozen.hold()
        frozen.release()
        heir.hold()
        assert one.lease("work", 600) is None
    assert one.lease("work", 600) and not one.read(COUNTS)


def test_replicas_that_start_together_migrate_once_and_an_older_release_is_refused(place):
    with together(4, lambda _: place.store())[0].write() as db:
        db.execute(T.insert(), {"id": 1})

    def fails(db):
        db.execute(sa.text("ALTER TABLE t ADD more INTEGER DEFAULT 6"))
        raise ZeroDivisionError

    def adds(db):
        db.execute(sa.text("ALTER TABLE t ADD more INTEGER DEFAULT 7"))

    with pytest.raises(ZeroDivisionError):
        place.store(Extension("test", migrations=[fails]))
    for newer in together(4, lambda _: place.store(Extension("test", migrations=[adds]))):
        assert newer.read(sa.select(T.c.id, sa.column("more"))) == [(1, 7)]
    with pytest.raises(InputError, match="newer release"):
        place.store()


def test_servers_and_federations_do_not_mix(place):
    root = place.space.root
    spaces = [place.space, Space(root, 0), Space(root, 1), Space(root, 10), Space(os.urandom(32), None)]
    for number, space in enumerate(spaces):
        place.store(space=space).set_fact("whose", bytes([number]))
        place.vault(space).blobs(f"job-{number}").write("model", b"")
    assert [place.store(space=space).fact("whose")[0] for space in spaces] == [0, 1, 2, 3, 4]
    assert [list(place.vault(space).stock()) for space in spaces] == [[f"job-{n}"] for n in range(5)]


def test_the_audit_log_is_bounded_and_refusals_push_out_only_refusals(place, monkeypatch):
    monkeypatch.setattr(audit, "KEPT", 5)
    log, joined = audit.Audit(place.store()), audit.entry("joined", "mill", "a\0b")
    log.add([joined, joined], "cloud")
    for number in range(30):
        log.add([audit.entry("refused", str(number))], "cloud", flush=False)
    assert [entry["who"] for entry in log.newest(100)] == ["mill", "25", "26", "27", "28", "29"]
    assert [entry["detail"] for entry in log.newest(100, "joined")] == ["a\ufffdb"]


def test_a_full_store_says_so_and_goes_on_afterwards(tmp_path):
    with Place(Stores(f"sqlite://{tmp_path}")) as place:
        (store := place.store()).read(sa.text("PRAGMA max_page_count = 20"))
        with pytest.raises(DiskFull), store.write() as db:
            db.execute(T.insert(), {"id": 1, "data": b""})
            db.execute(T.insert(), {"id": 2, "data": bytes(2**20)})
        store.read(sa.text("PRAGMA max_page_count = 2000"))
        with store.write() as db:
            db.execute(T.insert(), {"id": 3, "data": bytes(2**20)})
        assert store.read(sa.select(T.c.id)) == [(3,)]


_HOLDER = """
import os, signal, sys
from tierfed.deploy.storage import postgres, urls
postgres.FROZEN = 0.5
store = urls.Stores.given().store(urls.Space(bytes.fromhex(sys.argv[1]), None), [])
with store.write(lock="work"):
    store.set_fact("by", b"the frozen")
    os.kill(os.getpid(), signal.SIGSTOP)
"""


def test_a_frozen_instance_loses_its_lock_and_its_transaction(remote):
    store, command = remote.store(), [sys.executable, "-c", _HOLDER, remote.space.root.hex()]
    environment = os.environ | services.environment(remote.stores)
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as holder:
        try:
            os.waitpid(holder.pid, os.WUNTRACED)
            with store.write(lock="work"):
                store.set_fact("by", b"the living")
        finally:
            holder.send_signal(signal.SIGCONT)
        assert "Unavailable" in holder.stderr.read()
    assert store.fact("by") == b"the living"


def test_lost_stores_give_errors_to_retry_and_come_back_with_all_they_had(remote, monkeypatch, caplog):
    monkeypatch.setattr(postgres, "_PAUSE", 0)
    store, idle, blobs = remote.store(), remote.store(), remote.vault().blobs("job")
    store.set_fact("kept", b"yes")
    blobs.write("kept", b"yes")
    with services.postgres().outage(), services.s3().outage():
        for call in (
            partial(store.fact, "kept"),
            partial(store.set_fact, "kept", b"no"),
            partial(store.lease, "work", 1),
            *(partial(method, "kept") for method in (blobs.read, blobs.has, blobs.received, blobs.seal)),
            partial(blobs.piece, "kept", 0),
            partial(blobs.write, "kept", b"no"),
            blobs.items,
        ):
            with pytest.raises(Unavailable, match="Work goes on"):
                call()
    assert store.fact("kept") == idle.fact("kept") == blobs.read("kept") == b"yes"
    assert "postgresql://127.0.0.1" in caplog.text and "s3://tierfed" in caplog.text
    assert not any(secret in caplog.text for secret in (services.PASSWORD, services.SECRET, services.KEY))


def test_missing_tables_are_an_outage_and_a_missing_right_is_named(remote):
    store, name = remote.store(), remote.space.name
    with store.write() as db:
        db.exec_driver_sql(f"DROP SCHEMA {name} CASCADE; CREATE USER {name} PASSWORD '{services.PASSWORD}'")
    with pytest.raises(Unavailable, match="Restore"):
        store.fact("kept")
    humble = Stores(remote.stores.database.replace("tierfed:", f"{name}:"))
    with pytest.raises(Unavailable, match="permission denied"):
        humble.store(remote.space, [FIRST])
    with store.write() as db:
        db.exec_driver_sql(f"CREATE SCHEMA {name} AUTHORIZATION {name}")
    humble.store(remote.space, [FIRST]).close()


def test_credentials_come_from_the_url_alone_or_else_from_the_environment(remote, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-another-account")
    remote.vault().own.write("mark", b"here")
    monkeypatch.delenv("AWS_SESSION_TOKEN")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", services.KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", services.SECRET)
    monkeypatch.setenv("AWS_ENDPOINT_URL", services.s3().endpoint)
    assert Stores(blobs="s3://tierfed").vault(remote.space).own.read("mark") == b"here"


def test_text_that_postgresql_cannot_hold_is_a_bad_request(remote):
    with pytest.raises(BadRequest):
        remote.store().fact("a\0b")


def test_blobs_are_written_read_copied_and_removed(place):
    vault = place.vault()
    blobs, other = vault.blobs("job"), place.vault(Space(place.space.root, 0)).blobs("job")
    assert blobs.write("a", b"fir", memoryview(b"st")) == "a"
    blobs.write("a", b"second", replace=False)
    assert (blobs.read("a"), blobs.size("a"), blobs.read(blobs.write("empty"))) == (b"first", 5, b"")
    assert [blobs.piece("a", offset) for offset in (0, 4, 5, 9)] == [b"first", b"t", b"", b""]
    assert blobs.piece("empty", 0) == b""
    other.copy("a", blobs)
    blobs.write("a", b"third")
    assert (blobs.read("a"), other.read("a")) == (b"third", b"first")
    blobs.remove("a")
    blobs.remove("a")
    assert not blobs.has("a")
    for absent in (
        blobs.read,
        blobs.size,
        blobs.seal,
        partial(blobs.piece, offset=0),
        partial(other.copy, source=vault.blobs("none")),
    ):
        with pytest.raises(NotFound):
            absent("b")
    for name in ("../a", "A", "", "a.part", "_own", "a" * 81):
        for call in (vault.blobs, blobs.read, blobs.write, blobs.received, blobs.remove):
            with pytest.raises(BadRequest):
                call(name)


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(pieces=st.lists(st.tuples(st.integers(0, 8), st.binary(max_size=5)), min_size=1, max_size=6))
def test_pieces_in_any_order_at_any_instance_add_up_as_in_a_byte_array(place, pieces):
    job, model = os.urandom(8).hex(), bytearray()
    instances = [place.vault().blobs(job) for _ in range(2)]
    for number, (offset, data) in enumerate([(0, b"abc"), *pieces]):
        if offset <= len(model):
            model[offset:] = data
        assert instances[number % 2].append("up", offset, [data]) == len(model)
    assert instances[0].received("up") == len(model) and not instances[0].has("up")
    with pytest.raises(NotFound):
        instances[0].seal("up", len(model) + 1)
    assert [blobs.read(blobs.seal("up", len(model), to="whole")) for blobs in instances] == [model] * 2
    assert [item.key for item in instances[0].items()] == ["whole"]


def test_a_long_upload_that_three_instances_seal_at_once_is_whole(place, monkeypatch):
    monkeypatch.setattr(s3, "_IN_MEMORY", PIECE)
    blobs, data = place.vault().blobs("job"), os.urandom(2 * PIECE + 5)
    for offset in range(0, len(data), PIECE):
        blobs.append("up", offset, [data[offset : offset + PIECE]])
    together(3, lambda _: blobs.seal("up", len(data)))
    assert bytes(blobs.read("up")) == data == b"".join(blobs.piece("up", n * PIECE) for n in range(3))


def test_a_repeated_piece_that_was_held_up_changes_no_sealed_blob_and_leaves_no_hole(place):
    blobs, reached, go = place.vault().blobs("job"), threading.Event(), threading.Event()

    def held():
        reached.set()
        go.wait(0.5)  # A store with locks keeps the others out until this gives up.
        yield b"cd"

    def seal():
        with contextlib.suppress(NotFound):
            return bytes(blobs.read(blobs.seal("up", 4, to="whole")))

    for meanwhile in (partial(blobs.append, "up", 0, [b"a"]), seal):
        blobs.append("up", 0, [b"ab"])
        with ThreadPoolExecutor(1) as pool:
            late = pool.submit(blobs.append, "up", 2, held())
            reached.wait()
            sealed = meanwhile()
            go.set()
            late.result()
        assert sealed in (None, 1, b"abcd") and seal() in (None, b"abcd")
        reached.clear()
        go.clear()


def test_of_racing_writers_the_first_wins_for_all(place):
    blobs = place.vault().blobs("job")
    seen = together(4, lambda n: blobs.read(blobs.write("key", bytes([n]) * 1000, replace=False)))
    assert len(set(seen)) == 1


def test_old_uploads_and_unknown_jobs_are_swept_away(place):
    vault = place.vault()

    def names(job):
        return {(item.name, item.whole) for item in vault.blobs(job).items()}

    vault.own.write("mark", b"stays")
    for job in ("known", "never-submitted"):
        vault.blobs(job).write("model", b"1")
        vault.blobs(job).append("up", 0, [b"1"])
    vault.blobs("known").write("secret", b"1")
    vault.sweep({"known": ("sec",)}, time.time() - 3600)
    assert names("known") == names("never-submitted") == {("model", True), ("up", False)}
    vault.sweep({"known": ()}, time.time() + 3600)
    assert (names("known"), names("never-submitted")) == ({("model", True)}, set())
    listed = vault.stock()["known"]
    vault.blobs("known").write("later", b"1")
    vault.drop("known", listed)
    assert names("known") == {("later", True)} and vault.own.read("mark") == b"stays"
