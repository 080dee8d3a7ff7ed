"""From messages to a store, and from a store to rows, with no network."""

import json
import math
import sqlite3
import statistics
from collections import Counter

import numpy as np
import polars as pl
import pytest
from collect.plant_kit import START, counts
from hypothesis import given
from hypothesis import strategies as st

import tierfed
from tierfed.api.collecting import label
from tierfed.core.data_options import DataOptions
from tierfed.data.collect import store as store_module
from tierfed.data.collect.intake import Intake
from tierfed.data.collect.messages import Decoder
from tierfed.data.collect.readings import Haul
from tierfed.data.collect.settings import SECOND, Layout, Settings, settings_from
from tierfed.data.collect.store import Store
from tierfed.data.collect.table import collected
from tierfed.data.load import load

T = START * SECOND
ALL = ("last", "mean", "min", "max", "std", "rms", "count")


def decoded(pattern, topic, payload, **options):
    haul, text = Haul(), payload if isinstance(payload, bytes) else json.dumps(payload).encode()
    Decoder(Settings(topics=pattern, **options)).decode(topic, text, haul)
    return haul


def fill(path, readings, labels=(), most=math.inf, batch=500, **layout):
    with Store(path, Layout(**layout)) as store:
        intake = Intake(store, most)
        for start in range(0, len(readings), batch):
            intake.commit(Haul(readings[start : start + batch]))
        intake.commit(Haul(labels=list(labels)))
    return intake.counts


@pytest.mark.parametrize(
    ("pattern", "topic", "payload", "expected"),
    [
        ("a/heat", "a/heat", {"value": "21.5", "unit": "C"}, [("", "heat", 21.5)]),
        ("t=a/heat", "a/heat", {"value": True}, [("", "t", 1.0)]),
        ("a/heat,b/heat", "b/heat", {"value": 1}, [("", "b.heat", 1.0)]),
        ("a/#", "a/x/heat", {"value": 1}, [("", "x.heat", 1.0)]),
        ("a/{machine}/{column}", "a/press/heat", {"value": 1}, [("press", "heat", 1.0)]),
        ("a/+", "a/x", {"heat": 1, "gone": None}, [("", "x.heat", 1.0)]),
        ("a", "a", {"machine": 7, "m": {"rpm": 3}, "s": "run"}, [("7", "m.rpm", 3.0), ("7", "s", "run")]),
    ],
)
def test_a_message_names_its_readings(pattern, topic, payload, expected):
    haul = decoded(pattern, topic, payload | {"time": START})
    assert (haul.readings, haul.faults) == ([(m, name, T, value) for m, name, value in expected], [])


@pytest.mark.parametrize(
    "time",
    [
        START,
        START * 1e3,
        START * 10**6,
        START * 10**9,
        str(START),
        "2023-11-14T22:13:20Z",
        "2023-11-14 23:13:20",
    ],
)
def test_a_time_is_understood_in_any_unit(time):
    assert decoded("a", "a", {"ts": time, "x": 1}, timezone="Europe/Berlin").readings == [("", "x", T, 1.0)]


@pytest.mark.parametrize(
    "payload",
    [
        b"",
        b"\xff",
        b'{"x": 1',
        b"NaN",
        b"1e999",
        b"[" * 10**5,
        b"1" * 10**4,
        b" " * 2**21,
        b'"\\ud800"',
        b"\x7f",
    ]
    + [{"x": 1, "time": time} for time in (12, "noon", 4e9, [1], True)]
    + [{"x": [1]}, {"": 1}, {"Time": 1}, {"x": 10**400}, json.loads('{"x":' * 50 + "1" + "}" * 50)],
    ids=lambda payload: repr(payload)[:30],
)
def test_a_bad_message_is_one_fault_and_no_reading(payload):
    haul = decoded("a", "a", payload)
    assert (haul.readings, len(haul.faults)) == ([], 1)


_KEYS = st.sampled_from(["time", "machine", "until", "value", "failed"]) | st.text(max_size=3)
_JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=5) | st.just(START),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=4),
)


@given(payloads=st.lists(_JSON | st.binary(), max_size=8))
def test_no_payload_stops_collection(payloads, tmp_path_factory):
    with Store(tmp_path_factory.mktemp("any") / "s.db", Layout(label="failed")) as store:
        intake, hauls = Intake(store), [decoded("a", "a", payload, label="failed") for payload in payloads]
        for haul in hauls:
            intake.commit(haul)
    assert intake.counts["malformed"] == sum(len(haul.faults) for haul in hauls)


def slow_rows(readings, every, hold):
    """Each row from a scan of all readings. The first for a time and column stands."""
    step, known = every * SECOND or 1, {}
    for machine, name, time, value in readings:
        known.setdefault((machine, name, time), value)
    for machine, start in sorted({(machine, time // step * step) for machine, _, time in known}):
        row = {}
        for name in "ab":
            own = sorted(
                (t, v) for (m, n, t), v in known.items() if (m, n) == (machine, name) and t < start + step
            )
            inside = [v for t, v in own if t >= start]
            if used := inside or [v for t, v in own[-1:] if t >= start - hold * SECOND]:
                row[name] = used[-1]
            if used and every:
                row |= {
                    f"{name}_min": min(used),
                    f"{name}_max": max(used),
                    f"{name}_std": statistics.pstdev(used),
                }
                row |= {f"{name}_mean": statistics.fmean(used), f"{name}_count": len(inside)}
                row[f"{name}_rms"] = math.sqrt(statistics.fmean(v * v for v in used))
        yield {name: value for name, value in row.items() if value or not name.endswith("count")}


def cells_of(frame):
    for row in frame.drop("time", "machine", strict=False).iter_rows(named=True):
        yield {k: v for k, v in row.items() if v is not None and (v or not k.endswith("count"))}


_READINGS = st.tuples(
    st.sampled_from("pq"),
    st.sampled_from("ab"),
    st.integers(0, 60).map(lambda n: T + n * SECOND // 2),
    st.integers(-9, 9).map(float),
)


@given(
    readings=st.lists(_READINGS, min_size=1, max_size=50),
    every=st.sampled_from([0, 1, 4]),
    size=st.integers(1, 9),
)
def test_rows_are_those_of_a_slow_scan_in_any_order_of_arrival(readings, every, size, tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "s.db"
    found = fill(path, readings, batch=20, hold=3, **({"every": every, "summaries": ALL} if every else {}))
    assert (found["stored"], found.total() >= len(readings)) == (len({r[:3] for r in readings}), True)
    assert found["repeated"] == len(readings) - found["stored"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tierfed.data.collect.table._CELLS_AT_ONCE", 3 * size)
        rows = list(cells_of(collected(path).frame))
    assert rows == [pytest.approx(row) for row in slow_rows(readings, every, 3)]


def test_odd_readings_are_counted_and_still_kept(tmp_path):
    times = [0, 100, 99, 100, 10]
    readings = [("", "a", T + time * SECOND, 1.0 + time) for time in times] + [("", "A", T + 1, "ERR")]
    expected = {"stored": 5, "repeated": 1, "out_of_order": 3, "late": 2, "malformed": 1}
    assert fill(tmp_path / "s.db", readings) == Counter(expected) == counts(tmp_path / "s.db")
    assert collected(tmp_path / "s.db").frame["a"].to_list() == [1, 11, 100, 101]
    assert "5 stored, 1 repeated" in tierfed.inspect(tmp_path / "s.db")["read_as"][0]


@pytest.mark.parametrize(
    "layout", [{}, {"every": 1, "summaries": ALL}, {"every": 0.01, "summaries": ALL}], ids=str
)
def test_a_full_store_keeps_its_bound_and_its_newest_rows_unchanged(layout, tmp_path):
    values = np.random.default_rng(0).normal(size=20_000).tolist()
    readings = [("", "mode", T, "run"), *(("", "a", T + n * 10_000, v) for n, v in enumerate(values))]
    fill(tmp_path / "all.db", readings, hold=999, **layout)
    assert fill(tmp_path / "small.db", readings, most=200_000, hold=999, **layout)["evicted"] > 10_000
    whole, kept = (collected(tmp_path / name).frame for name in ("all.db", "small.db"))
    assert kept.equals(whole.tail(kept.height)) and kept.height > 100
    assert (kept.height == whole.height) == (layout.get("every") == 1)
    assert (tmp_path / "small.db").stat().st_size < 250_000
    assert fill(tmp_path / "small.db", readings[:1], hold=999, **layout) == {"expired": 1}


def test_labels_come_later_and_the_last_word_stands(tmp_path):
    store, log = tmp_path / "s.db", tmp_path / "log.csv"
    readings = [(machine, "a", T + n * SECOND, 1.0) for machine in "pq" for n in range(4)]
    fill(store, readings, label="failed", unlabelled="no")
    log.write_text(
        "Time;until;machine;failed\n14.11.2023 22:13:21;14.11.2023 22:13:23;p;yes\n14.11.2023 22:13:20;;q;\n"
    )
    assert (label(store, log), label(store, log)) == (1, 0)
    label(store, "unsure", at=START + 2.5)
    assert collected(store).frame["failed"].to_list() == [
        "no",
        "yes",
        "unsure",
        "yes",
        "no",
        "no",
        "unsure",
        "no",
    ]
    with pytest.raises(tierfed.InputError, match="no readings of the machine 'r'"):
        label(store, "yes", at=START, machine="r")
    with pytest.raises(tierfed.InputError, match="row 1: the time"):
        label(store, pl.DataFrame({"time": [None], "failed": ["yes"]}))


def test_a_growing_store_stays_one_data_set_and_never_trains_on_what_it_holds_out(tmp_path):
    store, roles = tmp_path / "s.db", {}
    for turn in range(3):
        span = range(2000 * turn, 2000 * turn + 2000)
        readings = [("", name, T + n * SECOND, float(n)) for n in span for name in ("x", "y")]
        fill(store, readings, most=200_000)
        if not turn:
            tierfed.budget(store, epsilon=2)
        loaded = load([store], DataOptions(label="y", devices=1, seed=turn, validation=0.1 * turn))
        assert loaded.schema.features == ["x"]
        held = set(loaded.fleet.train.x[loaded.fleet.holdout.rows, 0])
        assert len(held) / len(loaded.fleet.train.y) == pytest.approx(0.2, abs=0.02)
        assert all(roles.setdefault(n, n in held) == (n in held) for n in loaded.fleet.train.x[:, 0])
        assert tierfed.budget(store)["record"]["budget"] == 2
    assert counts(store)["evicted"]


def test_a_store_refuses_other_files_formats_and_layouts(tmp_path):
    (other := tmp_path / "rows.csv").write_text("a,b\n1,2\n")
    with pytest.raises(tierfed.InputError, match="not a store"):
        Store(other, Layout())
    fill(store := tmp_path / "s.db", [("", "a", T, 1.0)], every=1)
    assert (other.read_text(), store.stat().st_mode & 0o77) == ("a,b\n1,2\n", 0)
    with pytest.raises(tierfed.InputError, match="made with every 1"):
        Store(store, Layout(every=2))
    Store(store, Layout(every=1, label="failed")).close()
    with pytest.raises(tierfed.InputError, match="made with label failed"):
        Store(store, Layout(every=1))
    with pytest.raises(tierfed.InputError, match="not a store"):
        label(absent := tmp_path / "absent.db", "yes", at=START)
    assert not absent.exists()
    db = sqlite3.connect(store)
    db.execute(f"PRAGMA user_version = {store_module.FORMAT + 1}")
    db.close()
    with pytest.raises(tierfed.InputError, match="Upgrade"):
        tierfed.inspect(store)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to read"),
        ({"mqtt": "mqtt://broker.invalid", "topics": "a"}, "not encrypted"),
        ({"mqtt": "mqtt://localhost", "topics": "a", "mqtt_ca": "ca.pem"}, "ignore the certificates"),
        ({"mqtt": "mqtts://ada:secret@localhost", "topics": "a"}, "Keep credentials out"),
        ({"mqtt": {"password": "secret"}}, "one URL"),
        ({"mqtt": "ada:secret", "topics": "a"}, "as mqtts://HOST:PORT"),
        ({"mqtt_password": "secret"}, "mqtt_password_file"),
        ({"opcua": "opc.tcp://localhost", "nodes": "a=i=1"}, "opcua_server_cert"),
    ],
)
def test_unsafe_settings_are_refused_without_quoting_a_secret(options, message):
    with pytest.raises(tierfed.InputError, match=message) as refusal:
        settings_from(None, options)
    assert "secret" not in str(refusal.value)
