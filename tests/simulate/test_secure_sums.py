"""One suite for both secure aggregators, and what their edges get to see."""

import math
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from tierfed.core.errors import InputError
from tierfed.core.sums import Traffic, merge
from tierfed.privacy import paillier
from tierfed.privacy.masks import Stage, messages
from tierfed.protocol.groups import form_groups
from tierfed.simulate.encrypted import PaillierAggregator
from tierfed.simulate.masked import MaskedAggregator


class Watched:
    def __init__(self, kind, **options):
        self.traffic, self.seen = Traffic(), []
        self.open = kind(self.traffic, tap=lambda *seen: self.seen.append(seen), **options).open

    def sum(self, groups, devices, vectors, weights, **options):
        self.seen.clear()
        collector = self.open([np.array(group) for group in groups], vectors.shape[1], **options)
        self.withheld = collector.add(np.array(devices, np.int64), vectors, np.array(weights, float)).tolist()
        return collector.close()

    def uploads(self):
        kinds = {messages.Upload: "words", paillier.Upload: "ciphertexts"}
        return {sender: bytes(getattr(m, kinds[type(m)])) for sender, m in self.seen if type(m) in kinds}


@pytest.fixture(scope="module", params=["masked", "paillier"])
def secure(request):
    return (
        Watched(MaskedAggregator) if request.param == "masked" else Watched(PaillierAggregator, key_bits=2048)
    )


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    ("count", "rows"),
    [(3, (1, 1)), (3, (1, 60_000)), (10, (10**6, 10**7)), (33, (1, 1)), (100, (1, 60_000))],
)
def test_the_mean_is_within_1e_7_of_plain_despite_dropouts(secure, random, count, rows):
    ids = np.arange(count) * 7
    groups = [group.devices for group in form_groups(ids, ids % 2, min_group=3, max_group=32)]
    present = ids[np.arange(count) % 9 != 8]
    vectors = (random.normal(size=(len(present), 40)) * np.geomspace(1e-6, 1e5, 40)).astype(np.float32)
    weights = random.integers(*rows, size=len(present), endpoint=True)
    partial = merge(secure.sum(groups, present, vectors, weights))
    assert (sorted(partial.devices), partial.weight) == (list(present), weights.sum())
    plain = np.average(vectors.astype(float), axis=0, weights=weights)
    np.testing.assert_allclose(partial.mean, plain, rtol=0, atol=1e-7)


def test_statistics_keep_their_precision(secure, random):
    vectors = random.normal(size=(4, 75)) * 10.0 ** np.arange(-25, 50)
    (partial,) = secure.sum([range(4)], range(4), vectors, [1] * 4, statistics=True)
    np.testing.assert_allclose(partial.total, [math.fsum(column) for column in vectors.T], rtol=1e-15)


@pytest.mark.parametrize("length", [0, 1])
@pytest.mark.parametrize("weights", [[0, 0, 0], [0, 5, 0]])
def test_weights_and_lengths_of_zero_are_legal(secure, weights, length):
    (partial,) = secure.sum([range(3)], range(3), np.full((3, length), 2.0), weights)
    assert (partial.total.tolist(), partial.weight) == ([2 * sum(weights)] * length, sum(weights))


def test_rows_out_of_range_are_withheld_and_nothing_of_them_is_sent(secure):
    vectors, weights = np.ones((10, 2)), np.ones(10)
    vectors[1, 0], vectors[4, 1], weights[6] = 1e13, np.nan, 2**31
    (partial,) = secure.sum([range(10)], range(10), vectors, weights)
    assert secure.withheld == [1, 4, 6]
    assert sorted(secure.uploads()) == partial.devices.tolist() == [0, 2, 3, 5, 7, 8, 9]
    assert partial.total.tolist() == [7, 7]


def test_a_group_with_too_few_survivors_gives_nothing(secure):
    groups = [[0, 1, 2], [3, 4, 5], [6, 7]]
    (partial,) = secure.sum(groups, [0, 1, 3, 4, 5, 6, 7], np.ones((7, 1)), [1] * 7)
    assert partial.devices.tolist() == [3, 4, 5]
    assert secure.sum(groups, [], np.ones((0, 1)), []) == []
    assert secure.sum([], [], np.ones((0, 1)), []) == []


def test_the_order_of_arrival_does_not_change_a_bit_and_rows_may_be_reused(secure, random):
    groups, vectors, weights = [np.arange(3), np.arange(3, 7)], random.normal(size=(7, 9)), np.arange(7.0)
    expected = secure.sum(groups, range(7), vectors, weights)
    collector, buffer = secure.open(groups, 9), np.empty((1, 9))
    for device in random.permutation(7):
        buffer[0] = vectors[device]
        collector.add(np.array([device]), buffer, weights[[device]])
    for partial, first in zip(collector.close(), expected, strict=True):
        assert partial.total.tobytes() == first.total.tobytes()
        assert partial.devices.tolist() == first.devices.tolist()


def test_strangers_repeats_late_rows_and_overlapping_groups_are_mistakes(secure):
    def add(*devices):
        collector.add(np.array(devices), np.ones((len(devices), 1)), np.ones(len(devices)))

    collector = secure.open([np.arange(4)], 1)
    add(0)
    for devices in ([0], [1, 9], [1, 1]):
        with pytest.raises(ValueError, match="only once"):
            add(*devices)
    add(1, 2)
    assert collector.close()[0].total == 3
    with pytest.raises(ValueError, match="open sum"):
        add(3)
    with pytest.raises(ValueError, match="only one group"):
        secure.open([np.arange(3), np.arange(2, 5)], 1)


def test_traffic_is_the_bytes_that_were_sent(secure):
    up, down, seconds = secure.traffic.device_up, secure.traffic.device_down, secure.traffic.device_seconds
    secure.sum([range(3)], range(3), np.ones((3, 10)), [1] * 3)
    assert secure.traffic.device_up - up == sum(len(message.to_bytes()) for _, message in secure.seen)
    assert secure.traffic.device_down > down
    assert secure.traffic.device_seconds > seconds


def test_nothing_that_an_edge_receives_correlates_with_its_senders_update(secure, random):
    vectors, rows = random.normal(size=(3, 2000)), 0x1234567
    secure.sum([range(3)], range(3), vectors, [rows] * 3)
    for sender, message in secure.seen:
        data = message.to_bytes()
        assert rows.to_bytes(4, "little") not in data[-64:]
        for start in range(8):
            words = np.frombuffer(data, np.int64, min(2000, (len(data) - start) // 8), start).astype(float)
            assert abs(np.corrcoef(words, vectors[sender, : len(words)])[0, 1]) < 6 / len(words) ** 0.5
    for sender, data in secure.uploads().items():
        words = np.frombuffer(data, np.int64)
        assert abs(np.corrcoef(words[:2000].astype(float), vectors[sender])[0, 1]) < 6 / 2000**0.5
        assert abs(np.unpackbits(words.view(np.uint8)).mean() - 0.5) < 0.01
        assert rows not in words


def test_the_same_update_looks_unrelated_in_the_next_sum(secure):
    def words():
        secure.sum([range(3)], range(3), np.zeros((3, 100)), [1] * 3)
        return np.frombuffer(secure.uploads()[0], np.int64)

    assert (words() != words()).all()


@pytest.mark.parametrize("kind", [MaskedAggregator, PaillierAggregator])
def test_a_group_of_one_is_refused(kind):
    with pytest.raises(InputError, match="min_group"):
        kind(Traffic(), min_group=1)


def test_masks_give_a_sum_for_each_group_in_order_and_paillier_only_one():
    arguments = [[5, 3, 4], [0, 1, 2]], range(6), np.ones((6, 1)), [1] * 6
    masked, encrypted = Watched(MaskedAggregator), Watched(PaillierAggregator, key_bits=2048)
    assert [partial.devices.tolist() for partial in masked.sum(*arguments)] == [[3, 4, 5], [0, 1, 2]]
    assert [partial.devices.tolist() for partial in encrypted.sum(*arguments)] == [[0, 1, 2, 3, 4, 5]]
    assert encrypted.traffic.edge_up > 2 * 512


@pytest.mark.parametrize("stage", list(Stage)[:5])
@pytest.mark.parametrize("silent", [2, 3])
def test_masked_devices_may_drop_at_any_stage(stage, silent):
    masked = Watched(MaskedAggregator, drops=lambda device, now: device < silent and now == stage)
    partials = masked.sum([range(7)], range(7), np.ones((7, 1)), [1] * 7)
    expected = [] if silent > 2 else [7 if stage > Stage.UPLOAD else 5]
    assert [partial.total.item() for partial in partials] == expected


def test_a_masked_sum_holds_few_vectors_at_once(random, monkeypatch):
    monkeypatch.setattr("tierfed.simulate.masked.cores", lambda: 2)
    ids, vectors = np.arange(20), random.normal(size=(20, 300_000))
    collector = MaskedAggregator(Traffic()).open([ids], 300_000)
    tracemalloc.start()
    collector.add(ids, vectors, np.ones(20))
    (partial,) = collector.close()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 7 * vectors[0].nbytes
    np.testing.assert_allclose(partial.mean, vectors.mean(axis=0), rtol=0, atol=1e-7)


def test_secure_sums_need_no_pytorch():
    code = "import sys, tierfed.simulate.masked, tierfed.simulate.encrypted; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
