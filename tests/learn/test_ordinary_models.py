"""One suite of the models that break aggregation elsewhere, over every method and executor."""

import copy
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from reference import assert_same, fedavg, fleet, mlp
from torch import nn
from torch.utils.data import Dataset, Subset, TensorDataset

import tierfed
from tierfed.core.job import METHODS
from tierfed.core.split_options import SPLIT_METHODS


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 3)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.head(self.second(self.first(x).tanh()).tanh())


class Words(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.words, self.head = nn.Embedding(6, 4, **options), nn.Linear(4, 3)
        self.register_buffer("mask", torch.full((2,), -torch.inf))
        self.register_buffer("salt", torch.tensor(2**60 + 1))

    def forward(self, x):
        return self.head(self.words(x).mean(1))


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell, self.head = cell(2, 6, batch_first=True), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.cell(x)[0][:, -1])


def batch_norm():
    return nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 3))


def frozen():
    net = batch_norm()
    net[:2].requires_grad_(False)
    return net


def words():
    rows = [
        torch.randint(6, (size, 3), generator=torch.Generator().manual_seed(size)) for size in (40, 7, 23)
    ]
    return [(x, x.sum(1) // 6) for x in rows]


def focal(logits, y):
    losses = nn.functional.cross_entropy(logits, y, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


@dataclass
class Case:
    model: object
    data: list = field(default_factory=fleet)
    loss: object = None
    stacks: bool = True
    like_the_loop: bool = True


CASES = {
    "batch norm": Case(batch_norm, fleet((40, 8, 24)), stacks=False),
    "batch norm, last batch of one": Case(batch_norm, fleet((41, 1, 17)), stacks=False, like_the_loop=False),
    "dropout": Case(lambda: nn.Sequential(nn.Dropout(0.1), mlp()), like_the_loop=False),
    "tied": Case(Tied),
    "frozen": Case(frozen, like_the_loop=False),
    "embedding": Case(Words, words()),
    "embedding with padding": Case(lambda: Words(padding_idx=0), words(), stacks=False),
    "gru": Case(lambda: Recurrent(nn.GRU), fleet(shape=(3, 2)), stacks=False),
    "lstm": Case(lambda: Recurrent(nn.LSTM), fleet(shape=(3, 2)), stacks=False),
    "bf16": Case(lambda: mlp().bfloat16(), fleet(dtype=torch.bfloat16), stacks=False, like_the_loop=False),
    "float64 input": Case(mlp, fleet(dtype=torch.float64), like_the_loop=False),
    "float64 model": Case(lambda: mlp().double(), fleet(dtype=torch.float64)),
    "custom loss": Case(mlp, loss=focal),
    "empty and tiny devices": Case(mlp, fleet((40, 0, 3, 23))),
}
RUNS = [
    (name, executor) for name, case in CASES.items() for executor in ("eager", "cohort")[: 1 + case.stacks]
]


def built(case):
    torch.manual_seed(1)
    return case.model()


def mean_loss(model, case):
    x, y = (torch.cat(parts) for parts in zip(*case.data, strict=True))
    x = x.to(next(model.parameters()).dtype) if x.is_floating_point() else x
    return nn.functional.cross_entropy(copy.deepcopy(model).eval()(x).float(), y).item()


# The other split methods need more layers than most of these models have, or several parties.
TRAININGS = [(*run, method) for run in RUNS for method in METHODS if method not in SPLIT_METHODS]
TRAININGS += [(*run, method) for run in RUNS for method in ("split", "splitfed") if run[1] == "eager"]


@pytest.mark.parametrize(("name", "executor", "method"), TRAININGS)
def test_the_model_learns_and_stays_what_it_was(name, executor, method):
    case = CASES[name]
    net, (x, y) = built(case), case.data[0]
    one_class = x[y == y[0]], y[y == y[0]]
    options = {
        "rounds": 6,
        "batch_size": 8,
        "lr": 0.1,
        "loss": case.loss,
        "test": one_class,
        "buffer_size": 2,
    }
    result = tierfed.train(case.data, model=net, method=method, executor=executor, **options)

    assert mean_loss(result.model, case) < mean_loss(net, case)
    assert np.isfinite(list(result.summary["metrics"].values())).all()
    assert result.summary["baseline"]["accuracy"] == 1
    assert type(result.model) is type(net)
    before, after = net.state_dict(), result.model.state_dict()
    assert {k: (v.dtype, v.shape) for k, v in after.items()} == {
        k: (v.dtype, v.shape) for k, v in before.items()
    }
    for key, value in after.items():
        if key.endswith("running_var"):
            assert (value > 0).all()
        if key in ("mask", "salt") or (name == "frozen" and not key.startswith("3.")):
            assert value.numpy().tobytes() == before[key].numpy().tobytes()
    if name == "tied":
        assert result.model.first.weight is result.model.second.weight
    if name.startswith("batch norm"):
        assert after["1.num_batches_tracked"] > 0


@pytest.mark.parametrize(("name", "executor"), [run for run in RUNS if CASES[run[0]].like_the_loop])
def test_fedavg_gives_what_the_loop_gives(name, executor):
    case = CASES[name]
    net, options = built(case), {"rounds": 1, "batch_size": 8, "lr": 0.1, "loss": case.loss}
    found, expected = (
        tierfed.train(case.data, model=net, executor=executor, **options).model,
        fedavg(net, case.data, **options),
    )
    if name.startswith("embedding"):
        expected.salt = net.salt  # The loop's average cannot hold so large a number.
    assert_same(found, expected)


def test_frozen_layers_are_never_sent():
    def round_cost(net):
        one, two = (tierfed.train(fleet(), model=net, rounds=n, lr=0.1).summary["cost"] for n in (1, 2))
        return [two[key] - one[key] for key in ("bytes_up", "bytes_down")]

    head = 6 * 3 + 3
    assert round_cost(frozen()) == [3 * 4 * (head + 1), 3 * 4 * head]  # An upload also tells its loss.


def test_bf16_keeps_steps_too_small_for_it():
    data, options = fleet((400, 400, 400)), {"rounds": 4, "batch_size": 8, "lr": 0.002}
    full, half = (tierfed.train(data, model=net, **options).model for net in (mlp(), mlp().bfloat16()))
    assert_same(half.float(), full, 0.01)


@pytest.mark.parametrize(
    "model",
    [
        lambda: nn.Sequential(nn.LazyLinear(4), nn.ReLU(), nn.LazyLinear(3)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(5, 3)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(5, 3)),
        lambda: nn.Sequential(
            nn.Linear(5, 8),
            nn.Unflatten(1, (2, 4)),
            nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
            nn.Flatten(),
        ),
    ],
)
def test_other_common_layers_learn(model):
    history = tierfed.train(fleet(), model=model(), rounds=8, batch_size=8, lr=0.1).history
    assert history[-1]["loss"] < history[0]["loss"]


def test_a_sparse_embedding_trains_like_a_dense_one():
    dense, sparse = built(Case(Words)), built(Case(lambda: Words(sparse=True)))
    assert_same(*(tierfed.train(words(), model=net, rounds=2, lr=0.1).model for net in (sparse, dense)))


def test_one_logit_and_float_labels_get_the_loss_that_they_need():
    data = fleet((200, 200, 200), classes=2)
    assert tierfed.train(data, model=nn.Linear(5, 1), lr=0.5, holdout=0.2).summary["metrics"]["f1"] > 0.9
    numbers = [(x, x[:, :2] * 3) for x, _ in data]
    assert tierfed.train(numbers, model=nn.Linear(5, 2), lr=0.1, holdout=0.2).summary["metrics"]["r2"] > 0.99


def test_a_loss_on_logits_gets_no_regression_scores():
    def scores(loss):
        data = ((x, (y[:, None] > 0).float()) for x, y in fleet())
        return set(
            tierfed.train(data, model=nn.Linear(5, 1), loss=loss, rounds=1, holdout=0.2).summary["metrics"]
        )

    assert (scores(nn.BCEWithLogitsLoss()), scores(nn.HuberLoss())) == (
        {"loss"},
        {"loss", "rmse", "mae", "r2"},
    )


def test_integer_features_are_numbers_to_a_model_without_embeddings():
    whole, options = [((3 * x).long(), y) for x, y in fleet()], {"model": mlp(), "rounds": 1, "lr": 0.1}
    assert_same(
        tierfed.train(whole, **options).model,
        tierfed.train([(x.float(), y) for x, y in whole], **options).model,
    )


class Rows(Dataset):
    def __init__(self, x, y, jitter=0.0):
        self.x, self.y, self.jitter, self.seen = x, y, jitter, set()

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        x = self.x[row] + self.jitter * torch.randn(5) if self.jitter else self.x[row]
        self.seen.add(tuple(x.tolist()))
        return x, int(self.y[row])


@pytest.mark.parametrize(
    "wrap",
    [
        Rows,
        TensorDataset,
        lambda x, y: (x.numpy(), y.numpy()),
        lambda x, y: Subset(TensorDataset(x, y), range(len(y))),
    ],
)
def test_datasets_and_arrays_train_as_tensors_do(wrap):
    data, options = fleet((40, 0, 23)), {"model": mlp(), "rounds": 2, "lr": 0.1}
    assert_same(
        tierfed.train([wrap(*pair) for pair in data], **options).model,
        tierfed.train(data, **options).model,
        0,
    )


def test_augmentation_is_drawn_afresh_each_epoch_and_repeats_with_the_seed():
    data = [Rows(*pair, jitter=0.1) for pair in fleet()]
    first, second = (tierfed.train(data, model=mlp(), rounds=5, lr=0.1).model for _ in range(2))
    assert len(data[0].seen) > 5 * len(data[0])
    assert_same(first, second, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": nn.Linear(4, 3)}, "cannot take a batch"),
        ({"model": nn.Linear(5, 2)}, "labels run from 0 to 2"),
        ({"model": nn.Linear(5, 3).requires_grad_(False)}, "no trainable"),
        ({"model": lambda: None}, "factory"),
        ({"model": "no.such:thing"}, "Could not load model"),
        ({"data": []}, "no data"),
        ({"data": [3, 4]}, "must be an"),
        ({"data": [(torch.zeros(3, 5), torch.zeros(4))]}, "3|4"),
        ({"edges": 4}, "Lower edges"),
        ({"round": 3}, "Did you mean 'rounds'"),
    ],
)
def test_a_mistake_is_named(change, message):
    with pytest.raises(tierfed.InputError, match=message):
        tierfed.train(**({"data": fleet(), "model": mlp(), "rounds": 1} | change))
