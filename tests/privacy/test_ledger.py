import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tierfed.core.errors import InputError, TierfedError
from tierfed.privacy import accounting
from tierfed.privacy.accounting import Charge, epsilon
from tierfed.privacy.ledger import BudgetSpent, Ledger, default_path

DELTA = 1e-5


def cost(rounds):
    return epsilon([Charge(10.0, count=rounds)], DELTA)


def approve(ledger, job, rounds, limit=99.0, datasets=("data",)):
    ledger.approve(job, "record", datasets, [Charge(10.0, count=rounds)], limit, DELTA)


def spend(ledger, job, rounds=1, holders=(("data", 0),), limit=99.0):
    ledger.spend(job, "record", holders, [Charge(10.0, count=rounds)], limit=limit, delta=DELTA)


def counts(path):
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchone() == ("ok",)
        return [count for (count,) in db.execute("SELECT count FROM spent")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "home" / "ledger.sqlite"


@pytest.fixture
def ledger(path):
    with Ledger(path) as opened:
        yield opened


@pytest.fixture
def spender(path):
    """Starts a process that approves a job, then spends round after round and prints a line for each."""
    script = """
import pathlib, sys
from tierfed.privacy.accounting import Charge
from tierfed.privacy.ledger import Ledger
ledger, job, rounds = Ledger(pathlib.Path(sys.argv[1])), sys.argv[2], int(sys.argv[3])
ledger.approve(job, "record", ["data"], [Charge(10.0, count=rounds)], 1e3, 1e-5)
print("approved", flush=True)
sys.stdin.readline()
for _ in range(rounds):
    ledger.spend(job, "record", [("data", i) for i in range(200)], [Charge(10.0)], limit=1e3, delta=1e-5)
    print("spent", flush=True)
"""
    started = []

    def start(job, rounds):
        command = [sys.executable, "-c", script, path, job, str(rounds)]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def test_a_job_costs_its_worst_device_and_jobs_compose(ledger, path):
    spend(ledger, "a", 2, [("data", device) for device in np.arange(5)])
    spend(ledger, "a", 1, [("data", 3), ("other", 3)])
    spend(ledger, "b", 4, [("data", 1)])
    with Ledger(path) as reopened:
        assert [reopened.spent(job, DELTA) for job in "abc"] == [cost(3), cost(4), 0]
        assert reopened.lifetime("data", "record", DELTA) == cost(7)
        assert reopened.lifetime("other", "record", DELTA) == cost(1)
        assert reopened.lifetime("data", "device", DELTA) == 0


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 2), st.sampled_from([3.0, 5.0, 9.0]))))
@settings(max_examples=20)
def test_no_record_pays_more_than_is_reported_however_it_was_dealt(entries):
    paid = {(job, device): [] for job in "ab" for device in range(3)}
    with Ledger(None) as ledger:
        for job, device, noise in entries:
            ledger.spend(job, "record", [("data", device)], [Charge(noise)], limit=99, delta=DELTA)
            paid[job, device].append(Charge(noise))
        assert ledger.spent("a", DELTA) == max(epsilon(paid["a", device], DELTA) for device in range(3))
        worst = max(epsilon(paid["a", i] + paid["b", j], DELTA) for i in range(3) for j in range(3))
        assert ledger.lifetime("data", "record", DELTA) >= worst


@pytest.mark.parametrize("approved", [False, True])
def test_one_device_past_the_limit_stops_all_and_records_nothing(ledger, path, approved):
    if approved:
        approve(ledger, "job", 3, cost(3))
    spend(ledger, "job", 3, [("data", 1)], cost(3))
    with pytest.raises(BudgetSpent, match="past its limit"):
        spend(ledger, "job", 1, [("data", 0), ("data", 1), ("data", 2)], cost(3))
    assert counts(path) == [3]
    spend(ledger, "job", 1, [("data", 0)], cost(3))
    assert counts(path) == [1, 3]


def test_a_budget_binds_later_jobs_without_being_told(ledger, path):
    ledger.set_budget("data", "record", cost(5), DELTA)
    spend(ledger, "first", 3)
    with Ledger(path) as later:
        assert later.budget("data", "record") == (cost(5), DELTA) and later.budget("data", "device") is None
        with pytest.raises(InputError, match="raise the budget"):
            approve(later, "second", 3, datasets=["other", "data"])
        with pytest.raises(BudgetSpent, match="lifetime budget"):
            spend(later, "second", 3)
        approve(later, "second", 2)


def test_two_approved_jobs_spend_without_the_accountant(ledger, path, monkeypatch):
    ledger.set_budget("data", "record", cost(10), DELTA)
    with Ledger(path) as other:
        approve(ledger, "a", 5)
        approve(other, "b", 5)
        monkeypatch.setattr(accounting, "epsilon", None)
        for _ in range(5):
            spend(ledger, "a", holders=[("data", device) for device in range(1000)])
            spend(other, "b")
    assert counts(path) == [5] * 1001


@pytest.mark.parametrize("end", [lambda other: other.release("a"), Ledger.close])
def test_an_approved_plan_holds_its_budget_until_it_ends(ledger, path, end):
    ledger.set_budget("data", "record", cost(10), DELTA)
    with Ledger(path) as other:
        approve(other, "a", 8)
        spend(other, "a", 2)
        with pytest.raises(InputError):
            approve(ledger, "b", 8)
        with pytest.raises(BudgetSpent):
            spend(ledger, "b", 3)
        end(other)
        approve(ledger, "b", 8)


def test_spending_outside_the_plan_leaves_less_for_the_plan(ledger):
    approve(ledger, "job", 4, cost(4))
    ledger.spend("job", "record", [("data", 0)], [Charge(9.0)], limit=cost(4), delta=DELTA)
    spend(ledger, "job", 2, limit=cost(4))
    with pytest.raises(BudgetSpent):
        spend(ledger, "job", 1, limit=cost(4))


def test_an_approval_covers_neither_a_lower_limit_nor_a_lowered_budget(ledger, path):
    approve(ledger, "job", 10)
    with pytest.raises(BudgetSpent):
        spend(ledger, "job", 3, limit=cost(2))
    with Ledger(path) as owner:
        owner.set_budget("data", "record", cost(2), DELTA)
    spend(ledger, "job", 2)
    with pytest.raises(BudgetSpent):
        spend(ledger, "job")


def test_a_resumed_job_is_not_charged_its_plan_twice(path):
    for _ in range(2):
        with Ledger(path) as ledger:
            ledger.set_budget("data", "record", cost(6), DELTA)
            approve(ledger, "job", 6, cost(6))
            spend(ledger, "job", 3, limit=cost(6))
    assert counts(path) == [6]


def test_racing_jobs_never_pass_the_budget(ledger, path):
    ledger.set_budget("data", "record", cost(10), DELTA)

    def attempt(number):
        with Ledger(path) as own:
            try:
                spend(own if number % 2 else ledger, str(number))
            except BudgetSpent:
                return False
        return True

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(attempt, range(24))) == 10


def test_processes_create_and_share_one_file(path, spender):
    processes = [spender("job", 15) for _ in range(2)]
    for process in processes:
        assert process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0, 0]
    assert counts(path) == [30] * 200


def test_a_killed_process_forgets_nothing_and_holds_nothing(ledger, path, spender):
    ledger.set_budget("data", "record", cost(5000), DELTA)
    process = spender("killed", 5000)
    assert process.stdout.readline()
    with pytest.raises(InputError):
        approve(ledger, "next", 1, 1e3)
    process.stdin.close()
    for _ in range(7):
        assert process.stdout.readline()
    process.kill()
    process.wait()
    acknowledged = 7 + len(process.stdout.readlines())
    assert counts(path) in ([acknowledged] * 200, [acknowledged + 1] * 200)
    approve(ledger, "next", 1, 1e3)


def test_a_full_disk_is_explained_and_records_nothing(ledger, path):
    spend(ledger, "job")
    ledger._db.execute("PRAGMA max_page_count = 1")
    with pytest.raises(TierfedError, match="full"):
        spend(ledger, "job", holders=[("data", device) for device in range(5000)])
    spend(ledger, "job")
    assert counts(path) == [2]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_the_default_ledger_is_private(monkeypatch, tmp_path):
    monkeypatch.setenv("TIERFED_HOME", str(tmp_path / "new"))
    with Ledger(default_path()) as ledger:
        approve(ledger, "job", 1)
        assert ledger.path.parent == tmp_path / "new"
        assert not any(file.stat().st_mode & 0o077 for file in (tmp_path / "new", *tmp_path.glob("new/*")))


@pytest.mark.parametrize(
    ("change", "advice"), [("user_version = 2", "Upgrade"), ("application_id = 1", "not a privacy ledger")]
)
def test_an_unknown_format_is_refused(ledger, path, change, advice):
    with closing(sqlite3.connect(path)) as db:
        db.execute(f"PRAGMA {change}")
    with pytest.raises(InputError, match=advice):
        Ledger(path)


def test_a_damaged_ledger_is_never_replaced(tmp_path):
    (path := tmp_path / "ledger").write_bytes(b"damaged" * 100)
    with pytest.raises(TierfedError, match="nothing may be released"):
        Ledger(path)
    assert path.read_bytes() == b"damaged" * 100


def test_bad_arguments_are_refused(ledger):
    with pytest.raises(InputError, match="unit"):
        ledger.set_budget("data", "row", 1, DELTA)
    with pytest.raises(InputError, match="Epsilon"):
        spend(ledger, "job", limit=float("nan"))
    with pytest.raises(InputError, match="past its limit"):
        approve(ledger, "job", 4, cost(3))
