"""What a scene holds, and what it must not."""

import asyncio
import json
import logging
import math
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from watching.viewer import HOSTILE

from tierfed import InputError
from tierfed.core.job import Job
from tierfed.deploy.net.routes import Served
from tierfed.deploy.watching import logs, lookout
from tierfed.deploy.watching.lookout import shareable
from tierfed.deploy.watching.metrics import Tally
from tierfed.protocol import scene
from tierfed.protocol.field.course import Course
from tierfed.protocol.field.messages import Status
from tierfed.protocol.journal import Journal


@given(st.integers(1, 5000), st.integers(1, 7))
def test_curves_keep_real_points_evenly_with_the_first_and_the_last(rounds, every):
    curves, whole = scene.Curves(), [(number, float(number % 13)) for number in range(1, rounds + 1, every)]
    for number, value in whole:
        curves.add(number, {"loss": value})
    points = curves.drawn()["loss"]
    stride = (points[1][0] - points[0][0]) // every if len(points) > 1 else 1
    assert points == sorted({*whole[::stride], whole[-1]})
    assert min(len(whole), 200) <= len(points) <= 400


@given(st.integers(0, 3_000_000))
def test_a_sample_is_everyone_up_to_the_limit(devices):
    drawn = range(devices)[scene.sample(devices)]
    assert len(drawn) == devices if devices <= 20_000 else 10_000 < len(drawn) <= 20_000


def test_figures_leave_out_names_and_what_json_cannot_hold():
    record = {"round": 1, "loss": math.nan, "devices": 4, "left_out": ["a"], "rows": 7}
    assert scene.figures(record | {"metrics": {"f1": math.inf, "r2": 0.5}}) == {
        "devices": 4,
        "metrics/r2": 0.5,
    }


@pytest.mark.parametrize("rounds, shown", [([5, 3, 5], True), ([5, 1, 5], False), ([5, 5, 1], False)])
def test_a_split_jobs_traffic_is_hidden_once_any_round_has_had_too_few(monkeypatch, rounds, shown):
    *history, last = [{"round": n, "devices": count, "seconds": 1.0} for n, count in enumerate(rounds, 1)]
    course = Course(record=last, journal=Journal(rounds=3), names={n: str(n) for n in range(5)})
    briefing = SimpleNamespace(job=Job(method="splitfed", min_group=3))
    job = SimpleNamespace(course=course, conductor=SimpleNamespace(briefing=briefing))
    status = Status.model_construct(id="a", round=3, declined={}, isolated=[])

    async def status_of(cloud, id, after):
        return SimpleNamespace(history=history[after:])

    monkeypatch.setattr(lookout, "status_of", status_of)
    assert bool(asyncio.run(lookout.Lookout(None)._job(job, status))["traffic"]) == shown


def test_the_scores_of_a_round_of_one_or_two_devices_are_not_shown():
    record = {"round": 1, "seconds": 2.0, "loss": 0.3, "validation_loss": 0.4, "metrics": {"f1": 0.9}}
    assert shareable(record | {"devices": 2}, 3) == {"devices": 2, "seconds": 2.0}
    assert shareable(record | {"devices": 3}, 3) == scene.figures(record | {"devices": 3})


@given(st.lists(st.floats(0, 60), min_size=1))
def test_the_histogram_is_the_client_librarys(times):
    from prometheus_client import Histogram

    tally = Tally(None)
    for seconds in times:
        tally.count(Served("GET", "/x", 200, "", seconds, 0, 0))
    (ours,) = [family.samples for family in tally.collect() if family.type == "histogram"]
    bounds = [float(sample.labels["le"]) for sample in ours if "le" in sample.labels]
    theirs = Histogram("h", "", buckets=bounds, registry=None)
    for seconds in times:
        theirs.observe(seconds)
    assert [s.value for s in ours] == pytest.approx(
        [s.value for s in theirs.collect()[0].samples[: len(ours)]]
    )


@pytest.fixture
def log():
    root, ours = logging.getLogger(), logging.getLogger("tierfed")
    handlers, level = root.handlers[:], ours.level
    yield ours
    root.handlers[:] = handlers
    ours.setLevel(level)
    logging.captureWarnings(False)


@pytest.mark.parametrize("format", logs.FORMATS)
def test_a_log_record_is_one_line_with_no_secret(format, log, capsys):
    logs.configure(format, "info")
    logs.configure(format, "info")
    name = f"{HOSTILE}\n2027-01-01 error forged\x1b[2J\u2028"
    secrets = ["device1_" + "a2" * 50, "metrics1_AbC-d_e", "keys1_eyJ-_", "fl:hunter2"]
    log.info(
        "%s %s %s %s postgresql://%s@db", name, *secrets, extra={"fields": {"who": name, "why": secrets[0]}}
    )
    logging.getLogger("urllib3").info("a library's chatter")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.isprintable() and not any(secret in line for secret in secrets)
    assert json.loads(line)["who"] == name if format == "json" else HOSTILE in line


def test_a_traceback_stays_in_its_json_line_and_a_bad_setting_is_refused(log, capsys, monkeypatch):
    monkeypatch.setenv("TIERFED_LOG_FORMAT", "JSON")
    logs.configure()
    log.error("failed", exc_info=ValueError("two\nlines"))
    assert json.loads(capsys.readouterr().err)["exception"] == "ValueError: two\nlines"
    monkeypatch.setenv("TIERFED_LOG_LEVEL", "loud")
    with pytest.raises(InputError, match="TIERFED_LOG_LEVEL is 'loud'"):
        logs.configure()
