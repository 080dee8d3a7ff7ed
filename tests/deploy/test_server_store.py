import contextlib

import pytest
import sqlalchemy as sa

from tierfed.core.errors import InputError
from tierfed.deploy.members import audit
from tierfed.deploy.net.errors import DiskFull
from tierfed.deploy.net.routes import Extension
from tierfed.deploy.net.store import Store, insert_once

T = sa.Table(
    "t", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True), sa.Column("data", sa.LargeBinary)
)
FIRST = Extension("test", tables=[T, audit.AUDIT])


@pytest.fixture
def store(tmp_path):
    with contextlib.closing(Store(tmp_path / "store", [FIRST])) as store:
        yield store


def test_a_failed_transaction_leaves_nothing_even_of_those_inside_it(store):
    with pytest.raises(sa.exc.IntegrityError), store.write() as db:
        with store.write() as inner:
            inner.execute(T.insert(), {"id": 1})
        db.execute(T.insert(), {"id": 1})
    with store.write() as db:
        assert [db.execute(insert_once(T), {"id": 1}).rowcount for _ in range(2)] == [1, 0]


def test_a_full_store_says_so_and_goes_on_afterwards(store):
    store.read(sa.text("PRAGMA max_page_count = 20"))
    with pytest.raises(DiskFull), store.write() as db:
        db.execute(T.insert(), {"id": 1, "data": b""})
        db.execute(T.insert(), {"id": 2, "data": bytes(2**20)})
    store.read(sa.text("PRAGMA max_page_count = 2000"))
    with store.write() as db:
        db.execute(T.insert(), {"id": 3, "data": bytes(2**20)})
    assert store.read(sa.select(T.c.id)) == [(3,)]


def test_a_migration_runs_once_and_an_older_release_is_refused(store):
    with store.write() as db:
        db.execute(T.insert(), {"id": 1})
    second = Extension(
        "test", migrations=[lambda db: db.execute(sa.text("ALTER TABLE t ADD more DEFAULT 7"))]
    )
    for _ in range(2):
        with contextlib.closing(Store(store.path, [second])) as newer:
            assert newer.read(sa.text("SELECT id, more FROM t")) == [(1, 7)]
    with pytest.raises(InputError, match="newer release"):
        Store(store.path, [FIRST])


def test_the_audit_log_is_bounded_and_refusals_push_out_only_refusals(store, monkeypatch):
    monkeypatch.setattr(audit, "KEPT", 5)
    log, joined = audit.Audit(store), audit.entry("joined", "mill")
    log.add([joined, joined], "cloud")
    for number in range(30):
        log.add([audit.entry("refused", str(number))], "cloud", flush=False)
    assert [entry["who"] for entry in log.newest(100)] == ["mill", "25", "26", "27", "28", "29"]
