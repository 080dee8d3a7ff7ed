"""The split methods against stock PyTorch, and as ordinary runs."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch
from reference import batches, flat, fleet, local, with_weights
from torch import nn
from torch.nn.functional import cross_entropy

import tierfed
from tierfed.core.events import Notice, RoundEnded
from tierfed.learn.split.penalty import distance_correlation
from tierfed.privacy.accounting import Charge, epsilon
from tierfed.privacy.ledger import default_path

SGD = {"batch_size": 8, "lr": 0.1, "weight_decay": 0.05, "momentum": 0.5}
ADAM = {"batch_size": 8, "lr": 0.01, "weight_decay": 0.05, "optimizer": "adam"}


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 3)).double()


def devices(sizes=(40, 7, 23)):
    return fleet(sizes, dtype=torch.float64)


def train(data=None, model=None, **options):
    options = {"rounds": 2, "local_epochs": 1, **options}
    return tierfed.train(data or devices(), model=model or net(), **options)


def assert_same(model, other, tolerance=1e-12):
    np.testing.assert_allclose(flat(model), flat(other), rtol=0, atol=tolerance)


@pytest.mark.parametrize("options", [SGD, ADAM], ids=["sgd", "adam"])
@pytest.mark.parametrize("cut", "0123")
def test_split_is_each_device_training_on_from_the_last(cut, options):
    model, data = net(), devices()
    for turn in range(2):
        for device, pair in enumerate(data):
            model, _ = local(model, pair, device, turn, **options)
    assert_same(train(method="split", cut=cut, **options).model, model, 1e-9)


def test_the_cloud_averages_the_edges_chains_by_their_rows():
    data, chains = devices((40, 7, 23, 10)), [net(), net()]
    for turn in range(2):
        for device, pair in enumerate(data):
            chains[device // 2], _ = local(chains[device // 2], pair, device, turn, **SGD)
    expected = with_weights(net(), np.average([flat(chain) for chain in chains], 0, [47, 33]))
    assert_same(train(data, method="split", edges=2, edge_rounds=2, rounds=1, **SGD).model, expected)


@pytest.mark.parametrize(
    "form",
    [{"method": "splitfed", "cut": cut} for cut in "0123"]
    + [{"method": "u-split", "cut": cut, "back_cut": back} for cut in "01" for back in "23"],
    ids=str,
)
def test_splitfed_and_u_split_are_fedavg(form):
    data, world = devices((40, 7, 23, 10)), {"edges": 2, "edge_rounds": 2, "drop_rate": 0.2, **SGD}
    assert_same(train(data, **form, **world).model, train(data, executor="eager", **world).model)


def test_masks_change_only_the_rounding_and_what_is_sent():
    plain, masked = (train(method="splitfed", aggregation=kind, **SGD) for kind in ("plain", "masked"))
    assert_same(masked.model, plain.model, 1e-5)
    assert masked.summary["cost"]["bytes_up"] > plain.summary["cost"]["bytes_up"]


@pytest.mark.parametrize("back_cut", [None, "3"])
@pytest.mark.parametrize("options", [SGD, ADAM], ids=["sgd", "adam"])
def test_vertical_is_training_on_the_joined_rows(options, back_cut):
    ((x, y),), model = devices((50,)), net()
    for turn in range(2):
        model, _ = local(model, (x, y), 0, turn, **options)
    parties = [(x[:, :2], y), (x[:, 2:3], y), (x[:, 3:], y)]
    result = train(parties, method="vertical", back_cut=back_cut, **options)
    assert_same(result.model, model, 1e-9)
    assert result.summary["devices"] == 3
    assert result.summary["split"]["sends_labels"] == (back_cut is None)


def test_batches_in_flight_get_late_gradients():
    ((x, y),), model, waiting = devices((40,)), net(), []
    front, back = model[:2], model[2:]
    steppers = [torch.optim.SGD(part.parameters(), 0.1) for part in (front, back)]
    order = batches(40, 0, 0, 8, 1)
    for rows in [*order, None, None]:
        if rows is not None:
            sent = front(x[rows]).detach().requires_grad_()
            steppers[1].zero_grad()
            cross_entropy(back(sent), y[rows]).backward()
            steppers[1].step()
            waiting.append((rows, sent.grad))
        if rows is None or len(waiting) == 3:
            late, gradient = waiting.pop(0)
            steppers[0].zero_grad()
            front(x[late]).backward(gradient)
            steppers[0].step()
    result = train([(x, y)], method="split", cut="1", in_flight=3, rounds=1, batch_size=8, lr=0.1)
    assert_same(result.model, model)


def test_batches_in_flight_count_once_in_a_norms_statistics():
    model = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)).double()
    result = train(devices((40,)), model, method="split", cut="1", in_flight=3, rounds=1, **SGD)
    assert result.model[1].num_batches_tracked == 5


def test_the_cost_is_what_crosses_the_cut():
    rows, front, head = 70, 4 * 48 * 3, 4 * 21 * 3
    cost = train(method="split", cut="1", rounds=1, **SGD).summary["cost"]
    census = cost["bytes_up"] - rows * (4 * 8 + 4) - front
    assert 0 < census < 100
    assert cost["bytes_down"] == rows * 4 * 8 + front
    assert cost["device_seconds"] > 0 and cost["edge_seconds"] > 0
    kept = train(method="u-split", cut="1", rounds=1, **SGD).summary["cost"]
    assert kept["bytes_down"] == rows * 4 * (8 + 6) + front + head
    assert kept["bytes_up"] == kept["bytes_down"] + census + 3 * 4  # No label, but each device's loss.


def test_int8_sends_a_quarter_and_changes_little():
    data = devices((400,))
    exact, rounded = (
        train(data, method="split", compress=kind, batch_size=32, lr=0.1) for kind in ("none", "int8")
    )
    assert 0 < np.abs(flat(exact.model) - flat(rounded.model)).max() < 0.01
    assert rounded.summary["cost"]["bytes_down"] < 0.3 * exact.summary["cost"]["bytes_down"]


def test_the_penalty_makes_activations_less_like_their_inputs():
    data = devices((256,))
    options = {"method": "split", "cut": "1", "batch_size": 64, "optimizer": "adam", "lr": 0.03, "rounds": 15}
    x = data[0][0]
    plain, penalised = (
        distance_correlation(x, train(data, decorrelation=w, **options).model[:2](x)) for w in (0, 2)
    )
    assert penalised < plain - 0.1


def wide():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 200), nn.Tanh(), nn.Linear(200, 3)).double()


def test_auto_gives_slow_devices_a_slice_and_others_the_whole_model():
    data, world = devices((20,) * 8), {"slow_share": 0.25, "link_delay": 2, **SGD}
    auto, whole = (
        train(data, wide(), method="splitfed", cut="auto", **world),
        train(data, wide(), slow_share=0.25, **SGD),
    )
    assert auto.summary["split"]["devices_by_cut"] == {"1": 2}
    assert auto.summary["split"]["devices_uncut"] == 6
    assert auto.summary["cost"]["simulated_seconds"] < whole.summary["cost"]["simulated_seconds"] / 2
    assert_same(auto.model, whole.model)

    masked = train(data, wide(), method="splitfed", cut="auto", aggregation="masked", **world)
    assert masked.summary["split"]["devices_by_cut"] == {"1": 3}  # Two could not hide each other.
    assert [record["devices"] for record in masked.history] == [8, 8]


def test_auto_heeds_memory_and_the_link():
    def uncut(**means):
        return train(None, wide(), method="splitfed", cut="auto", **SGD, **means).summary["split"][
            "devices_uncut"
        ]

    assert uncut(slow_share=1) == 0
    assert uncut(slow_share=1, link_delay=500) == 3
    assert uncut(link_delay=500, device_memory=0.01) == 0
    with pytest.raises(tierfed.InputError, match="No cut fits"):
        uncut(device_memory=1e-4)


@pytest.mark.parametrize("method", ["split", "splitfed"])
def test_a_device_with_broken_rows_costs_only_its_own_turn(method):
    data = devices()
    sound = train([data[0], data[1]], method=method, **SGD)
    data[2][0][3] = float("nan")
    result = train(data, method=method, **SGD)
    assert result.summary["left_out"] == ["device3"]
    assert_same(result.model, sound.model)


class PowerCut(Exception):
    pass


def cut_after(number):
    def listen(event):
        if isinstance(event, RoundEnded) and event.record["round"] == number:
            raise PowerCut

    return listen


@pytest.mark.parametrize(
    "form",
    [
        {"method": "split", "in_flight": 2, "compress": "int8", "edges": 2, "drop_rate": 0.2},
        {"method": "splitfed", "cut": "auto", "slow_share": 0.4, "server_momentum": 0.5},
        {"method": "u-split", "decorrelation": 0.1},
        {"method": "vertical"},
    ],
    ids=lambda form: form["method"],
)
def test_a_resumed_split_run_equals_an_unbroken_one(tmp_path, form):
    data, options = devices(), {"rounds": 4, **form, **SGD}
    x, y = data[0]
    data = [(x[:, :2], y), (x[:, 2:], y)] if form["method"] == "vertical" else data
    with pytest.raises(PowerCut):
        train(data, out=tmp_path, on_event=cut_after(2), **options)
    resumed, unbroken = tierfed.train(data, model=net(), resume=tmp_path), train(data, **options)
    assert_same(resumed.model, unbroken.model, 0)
    assert resumed.summary["split"] == unbroken.summary["split"]
    assert resumed.summary["cost"]["bytes_down"] == unbroken.summary["cost"]["bytes_down"]


def test_a_private_run_pays_once_for_any_number_of_passes_and_never_trains_the_front(tmp_path):
    data, told = devices((300, 200, 100)), []
    with pytest.raises(PowerCut):
        train(data, method="split", epsilon=4, rounds=6, local_epochs=3, out=tmp_path, on_event=cut_after(2))
    result = tierfed.train(data, model=net(), resume=tmp_path, on_event=told.append)
    spent = result.summary["privacy"]
    assert 3.5 < spent["epsilon"] <= 4
    assert 0 < spent["labels_epsilon"] < spent["activations_epsilon"] < spent["epsilon"]
    with closing(sqlite3.connect(default_path())) as ledger:
        rows = ledger.execute("SELECT noise, rate, count FROM spent WHERE device = 0").fetchall()
    assert epsilon([Charge(*row) for row in rows], 1e-5) == pytest.approx(spent["epsilon"])
    assert (spent["noise_multiplier"], 1, 1) in rows
    assert_same(result.model[:4], net()[:4], 0)
    assert not np.allclose(flat(result.model[4]), flat(net()[4]))
    assert all("loss" not in record and record["devices"] == 3 for record in result.history)
    assert any("expect a poor model" in event.text for event in told if isinstance(event, Notice))


def test_a_private_run_learns_when_the_noise_is_slight():
    *data, test = devices((600, 600, 600, 300))
    result = tierfed.train(data, model=net(), test=test, method="splitfed", cut="0", epsilon=1000)
    assert result.summary["metrics"]["accuracy"] > 0.8


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"cut": "1"}, "without a split method"),
        ({"method": "split", "cut": "9"}, "Cuts that work: 0, 1, 2, 3"),
        ({"method": "u-split", "cut": "2"}, "Cuts that work with back_cut '3': 0, 1"),
        ({"method": "u-split", "model": nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 3))}, "at least three"),
        ({"method": "split", "model": nn.Linear(5, 3)}, "No cut works"),
        ({"method": "split", "aggregation": "masked"}, "no sum to hide"),
        ({"method": "u-split", "epsilon": 3}, "gradients give labels away"),
        ({"method": "split", "epsilon": 3, "privacy_unit": "device"}, "privacy_unit record"),
        ({"method": "vertical"}, "same rows in the same order"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_split_is_refused(options, said):
    with pytest.raises(tierfed.InputError, match=said):
        train(**options)


def test_vertical_needs_a_first_layer_that_parties_can_divide():
    x, y = devices()[0]
    parties = [(x[:, :2], y), (x[:, 2:], y)]
    with pytest.raises(tierfed.InputError, match=r"must begin with a trainable nn\.Linear"):
        train(parties, nn.Sequential(nn.Tanh(), net()), method="vertical")
    with pytest.raises(tierfed.InputError, match=r"Cuts that work: 0\."):
        train(parties, method="vertical", cut="2")
