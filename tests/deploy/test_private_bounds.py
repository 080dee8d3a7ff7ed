"""A device releases no more than its policy allows and its ledger records, whatever a job or an order says."""

import contextlib

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tierfed
from tierfed.core.anomalies import Anomalies
from tierfed.core.data_options import ReadOptions
from tierfed.core.job import GIVEN, Job
from tierfed.core.marking import Marking
from tierfed.core.metrics import Classes, Numbers
from tierfed.core.policy import Policy
from tierfed.data.fleet import Shards
from tierfed.deploy.device.bounding import bounded_tally
from tierfed.deploy.device.holdings import OwnData
from tierfed.deploy.device.participant import Participant
from tierfed.deploy.jobs.declaring import declare
from tierfed.learn.plans.plan import Plan
from tierfed.learn.plans.stage import PlanStage
from tierfed.learn.sources import as_source
from tierfed.privacy.ledger import BudgetSpent
from tierfed.privacy.wire import Refused
from tierfed.protocol.field import contest, exams
from tierfed.protocol.field.briefing import offered_job
from tierfed.protocol.field.messages import Ask, Contest, Exam, Seat, Work

TOKENS = torch.arange(40).reshape(20, 2) % 5, torch.arange(20) % 2
BRIEFS = {"early": b"{}", "final": b'{"counts": [20], "devices": 1}'}


def offer_for(sample, model=None, **options):
    chosen = {"engine": "field", "rounds": 1} | ({"model": GIVEN} if model else {}) | options
    offer, blobs, _ = declare(Job(**chosen), sample, None, model, None)
    return offer, blobs | BRIEFS


def embedding():
    return nn.Sequential(nn.Embedding(5, 3), nn.Flatten(), nn.Linear(6, 4), nn.Linear(4, 2))


def with_job(offer, **changes):
    return offer.model_copy(update={"job": offered_job(offer).model_copy(update=changes).to_toml()})


def joined(offered, data, folder, device=1, **policy):
    (offer, blobs), holdings = offered, OwnData(as_source(data), ReadOptions())
    return contextlib.closing(
        Participant(offer, device, holdings, Policy(**policy), folder / "jobs" / "a", blobs.__getitem__)
    )


def answer(device, kind, length, brief="final", **more):
    offer = device.briefing.offer
    ask = Ask(job=offer.id, step=1, kind=kind, length=length, brief=brief, **more)
    work = Work(ask=ask, turn=0, stage=0, seat=Seat(device=1, edge=0, slot=0), model=None, request_size=0)
    return device.release(work, np.ones(offer.size, np.float32), 1)[0]


@pytest.fixture(scope="module")
def split():
    return offer_for(TOKENS, embedding(), method="splitfed", cut="2")


def test_an_offer_must_cut_its_model_as_its_method_says(split):
    offer = split[0]
    bare = offer.split.model_copy(update={"cuts": (offer.split.cuts[0].model_copy(update={"front": None}),)})
    for wrong in (
        with_job(offer, method="fedavg", cut=None),
        with_job(offer, method="u-split"),
        with_job(offer, method="vertical"),
        with_job(offer, epsilon=1.0, delta=1e-5),
        with_job(offer, epsilon=1.0, delta=1e-5).model_copy(update={"split": None}),
        offer.model_copy(update={"split": bare}),
    ):
        with pytest.raises(Refused, match="otherwise than its method"):
            offered_job(wrong)


def test_a_row_that_fails_changes_no_other_row_of_the_noised_table(split):
    offer, blobs = split
    front, rows = offer.split.cuts[0].front, TOKENS[0].numpy().copy()
    with Plan(bytes(blobs[offer.plan][slice(*front.place)])) as plan:
        stage = PlanStage(plan).load(np.linspace(-1, 1, front.size))
        expected = stage.infer_singly(rows)
        rows[3], expected[3] = 99, np.nan
        np.testing.assert_array_equal(stage.infer_singly(rows), expected)
    assert np.isfinite(expected[4:]).all()


@pytest.mark.parametrize("unit", ["record", "device"])
def test_a_device_answers_and_pays_alike_when_the_model_fails_on_one_row(unit, tmp_path, caplog):
    offer, blobs = offer_for(
        TOKENS, embedding(), aggregation="plain", epsilon=1.0, privacy_unit=unit, holdout=0.5
    )
    offer = offer.model_copy(update={"contest": Contest(name="a", version=2, holder=1)})
    odd = TOKENS[0].clone()
    odd[::5] = 99
    with joined((offer, blobs), (odd, TOKENS[1]), tmp_path) as device:
        assert np.isfinite(answer(device, "round", offer.size)).all()
        asked = (Exam(rows="train", scores="detailed"),)
        length = exams.answer_length(device.briefing, asked)
        assert np.isfinite(answer(device, "scores", length, exams=asked)).all()
        assert np.isfinite(answer(device, "comparison", contest.LENGTH)).all()
    assert "could not be scored" in caplog.text and ("training failed" in caplog.text) == (unit == "device")


def test_a_private_regression_gives_no_tally_of_unclipped_labels(tmp_path):
    pair = torch.ones(20, 2), torch.full((20,), 1e6)
    offered = offer_for(pair, nn.Linear(2, 1), aggregation="plain", epsilon=1.0)
    with joined(offered, pair, tmp_path) as device, pytest.raises(Refused, match="one kind of score"):
        answer(device, "scores", 9, exams=(Exam(rows="train", scores="plain"),))


@given(
    st.sampled_from(
        [Anomalies(bins=24), Anomalies(1.0, bins=24), Classes(2, bins=24), Numbers(bins=60, bound=3)]
    ),
    st.sampled_from([1, 2, 50]),
    st.floats(),
    st.sampled_from(["record", "device"]),
)
def test_no_model_makes_one_row_count_for_more_than_the_sensitivity(rule, width, value, unit):
    class Model:
        def outputs_and_loss(self, x, y):
            return np.full((len(x), width), value), value, len(x)

    marking, rows = Marking(rule, with_loss=False), np.arange(1)
    shards = Shards(np.ones((1, 2)), np.ones(1, np.int64), rows, np.arange(2))
    with np.errstate(all="ignore"):
        found = bounded_tally(Model(), marking, shards, unit, rule.sensitivity, rows)
        change = contest.tally(*np.array([[value], [-np.inf], [1.0]]), private=True)
    assert found.shape == marking.nothing.shape and np.linalg.norm(found) <= rule.sensitivity
    assert np.linalg.norm(change) <= contest.SENSITIVITY


def grow(file, rows):
    heat = np.sin(np.arange(rows) / 10)
    pl.DataFrame({"heat": heat, "load": np.cos(np.arange(rows)), "failed": heat > 0}).write_csv(file)
    return file


def test_a_file_that_grows_keeps_its_budget(tmp_path):
    file = grow(tmp_path / "mill.csv", 100)
    options = {"label": "failed", "model": "linear", "rounds": 1}
    tierfed.budget(file, epsilon=1.2)
    tierfed.train(grow(file, 101), epsilon=1, **options)
    account = tierfed.budget(grow(file, 102))["record"]
    assert account["budget"] == 1.2 and 0.9 < account["spent"] <= 1
    for epsilon in (None, 1.0):
        with pytest.raises(tierfed.InputError, match="lifetime budget"):
            tierfed.train(file, epsilon=epsilon, **options)
        with pytest.raises((tierfed.InputError, BudgetSpent), match="lifetime budget"):
            joined(offer_for(file, epsilon=epsilon, **options), file, tmp_path)
    with pytest.raises(tierfed.TierfedError, match="lifetime budget"):
        tierfed.train(file, epsilon=1, engine="processes", devices=1, aggregation="plain", **options)
    tierfed.budget(file, epsilon=5)
    assert tierfed.train(file, epsilon=1, **options).summary["privacy"]["lifetime_epsilon"] > 1.3


def test_one_job_has_one_epsilon_though_the_file_changes_or_a_second_device_has_it(tmp_path):
    file = grow(tmp_path / "mill.csv", 100)
    schema = tierfed.train(file, label="failed", rounds=1, model="linear", out=tmp_path / "run").summary[
        "run"
    ]
    offered = offer_for(None, init_from=schema, aggregation="plain", epsilon=1.0)

    def answers(device):
        count = 0
        with contextlib.suppress(BudgetSpent), joined(offered, file, tmp_path, device) as participant:
            while True:
                count += len(answer(participant, "census", 2, "early")) // 2
        return count

    assert answers(1) in (99, 100)  # A census takes a hundredth of the budget.
    with pytest.raises(tierfed.InputError, match="Another device has used this data"):
        answers(2)
    grow(file, 101)
    assert answers(1) == 0


def test_device_privacy_for_a_few_devices_warns_before_it_trains(tmp_path):
    told, file = [], grow(tmp_path / "mill.csv", 100)
    tierfed.train(file, label="failed", rounds=1, epsilon=3, privacy_unit="device", on_event=told.append)
    assert "hundreds of devices. With 3" in getattr(told[0], "text", "")


def test_a_job_cannot_multiply_a_cap_by_overlapping_its_windows(tmp_path):
    file, options = grow(tmp_path / "mill.csv", 400), {"label": "failed", "window": "8", "epsilon": 1.0}
    overlapping = offer_for(file, stride="2", **options)
    with pytest.raises(tierfed.InputError, match="a reading in 4 records"):
        joined(overlapping, file, tmp_path, max_epsilon=1)
    tierfed.budget(file, epsilon=9)
    with pytest.raises(tierfed.InputError, match="a reading in 4 records"):
        tierfed.train(file, stride="2", **options)
    assert tierfed.train(file, rounds=1, **options).summary["privacy"]["epsilon"] <= 1
