from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tierfed.core.combinations import refusals
from tierfed.core.defaults import Census, before_reading, settle
from tierfed.core.job import GIVEN, METHODS, Job
from tierfed.core.skew import logit_shifts

TABLE = Census("table", (10,), [7000.0, 1000.0], 8000.0, 3)
IMAGES = Census("image", (1, 28, 28), [6000.0] * 10, 60_000.0, 15)
CHOSEN = (
    "rounds edge_rounds local_epochs batch_size optimizer lr momentum weight_decay schedule keep validation"
)

OPTIONS = {
    "model": ["linear", "mlp", "cnn", "cnn1d", GIVEN],
    "method": [*METHODS, "own.module:Method"],
    "edges": [2],
    "devices_per_round": [1, 5],
    "rounds": [1, 6, 5000],
    "edge_rounds": [1, 3],
    "local_epochs": [0.01, 4.0],
    "batch_size": [1, 100_000],
    "optimizer": ["sgd", "adam"],
    "lr": [0.3],
    "momentum": [0.0, 0.5],
    "schedule": ["constant", "cosine"],
    "server_momentum": [0.0, 0.5],
    "keep": ["auto", "last", "best"],
    "patience": [3],
    "validation": [0.0, 0.2],
    "aggregation": ["masked", "paillier"],
    "robust": ["median"],
    "clip": [2.0],
}


@st.composite
def cases(draw):
    names = draw(st.sets(st.sampled_from(sorted(OPTIONS)), max_size=4))
    options = {name: draw(st.sampled_from(OPTIONS[name])) for name in sorted(names)}
    if unit := draw(st.sampled_from([None, None, "record", "device"])):
        options |= {"epsilon": draw(st.sampled_from([0.01, 3, 100])), "privacy_unit": unit}
    job = before_reading(Job(**options))
    assume(not refusals(job))
    devices = draw(st.sampled_from([1, 3, 40, 100_000]))
    rows = float(devices * draw(st.sampled_from([1, 70, 3000, 10**7])))
    classes = draw(st.sampled_from([0, 2, 10]))
    kind, shape = draw(
        st.sampled_from(
            [("table", (1,)), ("table", (900,)), ("image", (3, 64, 64)), ("array", (2, 50)), ("tensor", (5,))]
        )
    )
    counts = [rows / classes for _ in range(classes)]
    return job, Census(kind, shape, counts, None if unit == "device" else rows, devices)


def settled(census, **options):
    return settle(before_reading(Job(**options)), census)


@settings(max_examples=500)
@given(cases())
def test_any_allowed_job_settles_once_into_a_whole_valid_and_allowed_job(case):
    job, census = case
    done = settle(job, census)
    assert all(getattr(done, name) is not None for name in CHOSEN.split())
    assert Job.model_validate(done.model_dump()) == done
    assert not refusals(done)
    given_ = {k: v for k, v in job.model_dump(exclude_none=True).items() if (k, v) != ("model", "auto")}
    assert given_.items() <= done.model_dump().items()
    # Validation rows leave fewer to train on, and the job is settled again on those.
    fewer = replace(census, rows=census.rows and max(0.9 * census.rows, census.devices))
    assert settle(before_reading(done), census) == settle(done, fewer) == done
    if job.unit or job.method == "alone":
        assert done.validation == (job.validation or 0)


@given(cases(), st.floats(1, 1e9))
def test_the_model_does_not_depend_on_counts(case, rows):
    job, census = case
    assert settle(job, census).model == settle(job, replace(census, rows=rows, devices=1)).model


@pytest.mark.parametrize("census", [TABLE, replace(TABLE, devices=100), IMAGES])
@pytest.mark.parametrize("privacy", [{}, {"epsilon": 3}, {"epsilon": 3, "privacy_unit": "device"}])
@pytest.mark.parametrize("options", [{"lr": 0.2}, {"optimizer": "sgd"}, {"optimizer": "adam"}])
def test_a_given_optimiser_gets_nothing_unasked(census, privacy, options):
    job = settled(census, edges=2, rounds=20, **privacy, **options)
    assert job.optimizer == options.get("optimizer", "sgd")
    assert (job.momentum, job.weight_decay, job.server_momentum, job.server_lr) == (0, 0, 0, None)
    assert (job.schedule, job.edge_rounds, job.validation) == ("constant", 1, 0)


def test_tensors_with_the_users_model_train_plainly():
    job = settled(replace(IMAGES, kind="tensor"), model=GIVEN, edges=2, rounds=3)
    assert (job.local_epochs, job.edge_rounds, job.validation, job.keep) == (1, 1, 0, "last")
    assert not job.skew_correction


def test_tables_are_validated_unless_tiny_or_huge():
    keeps = [settled(replace(TABLE, rows=rows)).keep for rows in (30.0, 8000.0, 1e6)]
    assert keeps == ["last", "auto", "last"]
    assert settled(TABLE, keep="last").validation == 0


def test_few_rounds_of_images_get_edge_rounds_for_the_same_work():
    often, once = (settled(IMAGES, edges=2, rounds=6, aggregation=a) for a in ("masked", "paillier"))
    assert often.edge_rounds > once.edge_rounds == 1
    assert often.edge_rounds * often.local_epochs == pytest.approx(once.local_epochs, rel=0.1)


def test_more_privacy_noise_means_shorter_steps():
    rates = [settled(IMAGES, epsilon=epsilon).lr for epsilon in (0.3, 1, 3)]
    assert rates[0] < rates[1] < rates[2]
    assert settled(replace(IMAGES, devices=200), epsilon=3).lr < rates[2]


def test_shifts_favour_a_devices_own_classes_and_leave_an_even_device_alone():
    shifts = logit_shifts(np.array([[50.0, 50, 50], [90, 10, 0], [0, 0, 0]]), np.full(3, 1000.0))
    assert np.ptp(shifts[0]) == np.ptp(shifts[2]) == 0
    assert shifts[1, 0] > shifts[1, 1] > shifts[1, 2] > -np.inf
