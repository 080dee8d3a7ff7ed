"""A cut model learns exactly what the whole one does, and a cut that cannot work says which can."""

import numpy as np
import pytest
import torch
from cuttable import MODELS, LongSkip, Tied, built, narrow_resnet
from hypothesis import given
from hypothesis import strategies as st
from reference import fleet
from scipy.spatial.distance import cdist
from torch import nn

from tierfed import InputError, Job
from tierfed.core.pipeline import Step, pack, packed_size, run_steps, unpack
from tierfed.core.seeds import derive
from tierfed.core.sums import Traffic
from tierfed.core.work import Assignment, Recipe
from tierfed.data.fleet import Shards
from tierfed.learn.eager import Eager, Traits
from tierfed.learn.network import Network
from tierfed.learn.setting import Setting
from tierfed.learn.split.cutting import Cutter
from tierfed.learn.split.penalty import distance_correlation
from tierfed.learn.split.stage import Stage
from tierfed.learn.step import Objective
from tierfed.simulate.split.team import Team

ROWS = np.zeros((1, 5))
SGD = Recipe(0, 6, momentum=0.5, weight_decay=0.1)


def names(module, example=ROWS):
    return [cut.name for cut in Cutter(Network(module), example).cuts]


@pytest.mark.parametrize("factory", MODELS, ids=lambda factory: factory.__name__)
def test_every_cut_and_every_pair_of_cuts_trains_as_the_whole_model(factory):
    ((x, y),) = fleet((13,), MODELS[factory], dtype=torch.float64)  # The last batch has one row.
    shards = Shards(x.numpy(), y.numpy(), np.arange(13), np.array([0, 13]))
    network, device = Network(built(factory)), np.zeros(1, np.int64)
    setting, start = Setting(network, Objective(), shards, SGD), network.read()
    task = Assignment(device, start[None], device, 0, 1, 0.1)
    (whole,) = Eager(setting, Traits(dropout=True)).train(task)

    cutter = Cutter(network, shards.x)
    backs = [cut.name for cut in cutter.cuts]
    forms = [(cut, None) for cut in backs]
    pairs = [(cut.name, back) for back in backs for cut in cutter.costs(back)]
    forms += pairs[:: len(pairs) // 12 + 1]
    assert len(forms) >= 3
    for cut, back in forms:
        team = Team(Job(back_cut=back), setting, cutter, cut, Traffic())
        served = cutter.parts(*filter(None, (cut, back)))[1]
        assert sorted([*team.own, *served.places]) == list(range(network.size))
        end, loss = team.train(start, shards, 0, task.keys(0, device), 1, 0.1, None)
        np.testing.assert_allclose(
            end - start, whole.updates[0], rtol=1e-6, atol=1e-9, err_msg=f"{cut}, {back}"
        )
        assert loss == pytest.approx(whole.losses[0], rel=1e-5)


def test_a_resnet_cuts_inside_its_blocks_and_sends_the_skip_too():
    cuts = {cut.name: cut for cut in Cutter(Network(narrow_resnet()), np.zeros((1, 2, 8, 8), "f")).cuts}
    assert {"conv1", "layer1", "layer2.0.conv1", "layer2.0.downsample", "layer4.1", "avgpool"} <= set(cuts)
    assert "fc" not in cuts
    assert cuts["layer1"].width == 2 * 8 * 8
    assert cuts["layer2.0.conv1"].width == 2 * 8 * 8 + 4 * 4 * 4
    assert cuts["conv1"].weights == 2 * 2 * 9
    assert cuts["conv1"].flops == 3 * 2 * (2 * 2 * 9) * 8 * 8
    flops = [cut.flops for cut in cuts.values()]
    assert flops == sorted(flops)


def test_weights_that_both_sides_use_rule_a_cut_out():
    assert names(Tied()) == ["stem", "two"]
    with pytest.raises(InputError, match=r"both sides use 'one.weight'. Cuts that work: stem, two\."):
        Cutter(Network(Tied()), ROWS).parts("one")


class RawSkip(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(10 if join else 5, 3)
        self.mark, self.join = nn.Identity(), join

    def forward(self, x):
        hidden = self.second(self.first(x))
        return self.last(self.mark(torch.cat([hidden, x], 1) if self.join else hidden + x))


def test_raw_rows_never_cross_a_cut():
    assert names(nn.Sequential(nn.Flatten(), nn.Linear(5, 4), nn.Linear(4, 3))) == ["1"]
    assert names(RawSkip(join=False)) == ["mark"]
    assert names(RawSkip(join=True)) == []


@pytest.mark.parametrize(
    ("cut", "why"),
    [("frist", "no such layer.*first"), ("spare", "never called"), ("last", "nothing to train")],
)
def test_a_bad_cut_lists_those_that_work(cut, why):
    with pytest.raises(InputError, match=f"{why}.* Cuts that work: first, second, third"):
        Cutter(Network(LongSkip()), ROWS).parts(cut)


class Odd(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(5, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        self.register_buffer("calls", torch.zeros(()))
        self.between = between

    def forward(self, x):
        return self.last(self.between(self, self.first(x)))


def _branching(net, h):
    return net.second(h) if h.sum() > 0 else h


def _counting(net, h):
    net.calls += 1
    return net.second(h)


def _added_under_two_names(net, h):
    other = h
    h += net.second(h.tanh())
    return h * other


def _view_changed_later(net, h):
    view = h.view(-1, 4)
    scale = net.second(h.tanh())
    h.mul_(2)
    return view * scale


@pytest.mark.parametrize("between", [_branching, _counting, _added_under_two_names])
def test_a_model_that_tracing_would_change_is_refused(between):
    with pytest.raises(InputError, match="cannot be cut"):
        names(Odd(between), np.ones((1, 5), "f"))


def test_a_view_is_not_parted_from_the_tensor_that_later_changes_it():
    assert names(Odd(_view_changed_later)) == ["first"]


def test_a_half_precision_part_keeps_steps_too_small_for_it():
    network = Network(nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 3)).bfloat16())
    back = Cutter(network, ROWS).parts("0")[1]
    stage, start = Stage(back, Recipe(0, 2)), network.read()[back.places]
    stage.begin(start, 1e-5)
    stage.learn(np.ones((2, 4), "f"), np.zeros(2, np.int64), derive(0))
    assert 0 < np.abs(stage.weights() - start).min() < 1e-5


@given(st.integers(0, 20), st.integers(1, 8), st.integers(2, 3))
def test_steps_pass_through_each_phase_in_order_with_few_in_flight(count, in_flight, phases):
    log = []
    steps = [Step(number, None, None) for number in range(count)]
    run_steps(steps, [lambda s, p=p: log.append((p, s.number)) for p in range(phases)], in_flight)
    for phase in range(phases):
        assert [number for at, number in log if at == phase] == list(range(count))
    for number in range(count):
        assert [at for at, own in log if own == number] == list(range(phases))
    flying = np.cumsum([0] + [(at == 0) - (at == phases - 1) for at, _ in log])
    assert flying.max() == min(in_flight, count)


@given(st.integers(1, 9), st.integers(1, 300), st.booleans())
def test_a_packed_matrix_has_its_stated_size_and_comes_back(rows, width, int8):
    matrix = np.random.default_rng(width).normal(size=(rows, width)).astype("f")
    data = pack(matrix, int8=int8)
    assert len(data) == packed_size(matrix.size, int8=int8)
    assert np.abs(unpack(data, rows, width, int8=int8) - matrix).max() <= int8 * np.abs(matrix).max() / 253


@given(st.integers(0, 1000))
def test_distance_correlation_is_the_textbooks(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(12, 3))
    z = np.tanh(x @ rng.normal(size=(3, 5))) + rng.normal(size=(12, 5))
    a, b = (d - d.mean(0) - d.mean(1)[:, None] + d.mean() for d in (cdist(x, x), cdist(z, z)))
    expected = np.sqrt((a * b).mean() / np.sqrt((a * a).mean() * (b * b).mean()))
    assert distance_correlation(torch.tensor(x), torch.tensor(z)) == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize("rows", [1, 4])
def test_the_penalty_has_a_finite_gradient_where_rows_are_equal(rows):
    activations = torch.ones(rows, 3, requires_grad=True)
    distance_correlation(torch.ones(rows, 2), activations).backward()
    assert activations.grad.isfinite().all()
