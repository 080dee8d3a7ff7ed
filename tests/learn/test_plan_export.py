"""Which models export. Each is then trained as a plan and in PyTorch, with a short last batch."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tierfed.core.work import Assignment, Recipe
from tierfed.data.fleet import Shards
from tierfed.learn.eager import Eager, Traits
from tierfed.learn.inference import TorchPredictor
from tierfed.learn.models import ARCHITECTURES
from tierfed.learn.network import Network
from tierfed.learn.plans.errors import UnexportableError
from tierfed.learn.plans.executor import PlanExecutor
from tierfed.learn.plans.export import export_plan
from tierfed.learn.plans.plan import Plan
from tierfed.learn.plans.predictor import PlanPredictor
from tierfed.learn.setting import Setting, seeded
from tierfed.learn.step import Objective

ROWS = 19
CLASSES = np.arange(ROWS) % 3


def floats(*shape):
    return np.random.default_rng(len(shape)).standard_normal((ROWS, *shape), np.float32)


TOKENS = np.random.default_rng(0).integers(0, 9, (ROWS, 5))


class Net(nn.Module):
    """`forward(self, x)` with named layers, and then a head if `outputs` is given."""

    def __init__(self, forward, outputs=3, **layers):
        super().__init__()
        self.function, self.head = forward, nn.LazyLinear(outputs) if outputs else None
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        x = self.function(self, x)
        return self.head(x.flatten(1)) if self.head else x


def stack(*layers):
    return Net(lambda m, x: m.body(x), body=nn.Sequential(*layers))


def branches(first, *layers):
    return Net(
        lambda m, x: torch.cat([layer(m.first(x)).flatten(1) for layer in m.layers], 1),
        first=first,
        layers=nn.ModuleList(layers),
    )


def residual(m, x):
    x = m.stem(x)
    out = m.body(x)
    out += m.skip(x)
    return F.adaptive_avg_pool2d(F.relu(out, inplace=True), 1)


def resnet():
    def unit(*args, **kwargs):
        return nn.Sequential(
            conv := nn.Conv2d(*args, **kwargs, bias=False), nn.BatchNorm2d(conv.out_channels)
        )

    return Net(
        residual,
        stem=nn.Sequential(unit(3, 4, 7, 2, 3), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)),
        body=nn.Sequential(
            unit(4, 8, 3, 2, 1), nn.ReLU6(), unit(8, 8, 3, padding=1, groups=8), nn.Dropout2d(0.2)
        ),
        skip=unit(4, 8, 1, 2),
    )


def tied():
    model = Net(lambda m, x: m.out(m.words(x).mean(1)), words=nn.Embedding(9, 4, 0), out=nn.Linear(4, 9))
    model.out.weight = model.words.weight
    return model


def frozen():
    model = stack(nn.Linear(6, 300), nn.BatchNorm1d(300), nn.ReLU(), nn.Linear(300, 300), nn.Tanh())
    model.body.requires_grad_(False)
    return model


def transformer():
    return Net(
        lambda m, x: m.block(
            m.words(x) + m.places(torch.arange(x.shape[1])), src_mask=torch.ones(5, 5).triu(1).bool()
        )[:, -1],
        words=nn.Embedding(9, 8),
        places=nn.Embedding(5, 8),
        block=nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True),
    )


def tensor_play(m, x):
    h = m.layer(x)
    h[:, 0] = 0
    h[:, 1::2] *= 2
    a, b = h.chunk(2, 1)
    parts = [a.max(1).values, b.std(1), h[:, [1, -1]].sum(1), a.norm(dim=1), (a + 2).abs().sqrt().amin(1)]
    parts += [torch.einsum("bi,bi->b", a, b), h.logsumexp(1), h.cumsum(1)[:, 3], h.clamp(-0.2, 0.3).mean(1)]
    return torch.cat([torch.stack(parts, 1), F.normalize(b).flip(1).repeat(1, 2), h.softmax(1).roll(1, 1)], 1)


def focal(outputs, y):
    losses = F.cross_entropy(outputs, y, reduction="none")
    weighed = F.cross_entropy(outputs, y, torch.tensor([1.0, 2.0, 3.0]), label_smoothing=0.1)
    return (
        ((1 - torch.exp(-losses)) ** 2 * losses).mean()
        + weighed
        + F.mse_loss(outputs, F.one_hot(y, 3).float())
    )


def robust(outputs, y):
    chance = F.binary_cross_entropy(outputs.sigmoid(), (y > 0).float())
    return F.huber_loss(outputs, y) + F.l1_loss(outputs, y) + F.smooth_l1_loss(outputs, y) + chance


def activations():
    kinds = nn.ELU, nn.SELU, nn.GELU, nn.Hardswish, nn.Hardsigmoid, nn.LeakyReLU, nn.Mish, nn.PReLU
    more = nn.Sigmoid(), nn.Softplus(), nn.GELU("tanh"), nn.GLU(), nn.LogSigmoid(), nn.LogSoftmax(1)
    return branches(nn.Linear(6, 6), *(kind() for kind in kinds), *more, nn.LayerNorm(6), nn.RMSNorm(6))


def image_layers():
    return branches(
        nn.Conv2d(3, 4, (3, 2), (1, 2), (2, 0), (2, 1)),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.MaxPool2d(2, 2, 1, ceil_mode=True),
        nn.MaxPool2d(2, 1, dilation=2),
        nn.Sequential(nn.Hardtanh(-0.1, 0.1), nn.MaxPool2d((3, 2), ceil_mode=True)),
        nn.Sequential(nn.Upsample(scale_factor=1.5), nn.MaxPool2d(3)),
        nn.AdaptiveAvgPool2d((3, 2)),
        nn.AdaptiveMaxPool2d(1),
        nn.Upsample(scale_factor=2),
        nn.Upsample(scale_factor=1.5, mode="bilinear"),
        nn.Conv2d(4, 6, 3, 2, 1, groups=2, padding_mode="reflect"),
        nn.Conv2d(4, 2, 2, padding="same"),
        nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
        nn.InstanceNorm2d(4, affine=True),
        nn.PixelShuffle(2),
    )


def signal_layers():
    return branches(
        nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 5, 2)),
        nn.AvgPool1d(4, 3, 1, ceil_mode=True),
        nn.MaxPool1d(3, ceil_mode=True),
        nn.Sequential(nn.AdaptiveAvgPool1d(7), nn.AvgPool1d(2), nn.BatchNorm1d(3), nn.Dropout1d(0.3)),
    )


def recurrent(kind, **options):
    return lambda: Net(lambda m, x: m.rnn(x)[0][:, -1], rnn=kind(3, 4, batch_first=True, **options))


def dense(outputs):
    return lambda: Net(lambda m, x: m.layer(x).tanh(), outputs, layer=nn.Linear(6, 4))


CASES = {
    "resnet": (resnet, floats(3, 24, 24), CLASSES, None),
    "image layers": (image_layers, floats(3, 7, 9), CLASSES, None),
    "signal layers": (signal_layers, floats(2, 600), CLASSES, None),
    "volumes": (
        lambda: stack(nn.Conv3d(1, 2, 2), nn.MaxPool3d(2), nn.AvgPool3d(2)),
        floats(1, 5, 6, 5),
        CLASSES,
        None,
    ),
    "activations": (activations, floats(6), CLASSES, None),
    "tied embedding": (tied, TOKENS, CLASSES, None),
    "frozen": (frozen, floats(6), CLASSES, None),
    "transformer": (transformer, TOKENS, CLASSES, None),
    "lstm": (recurrent(nn.LSTM, bidirectional=True), floats(4, 3), CLASSES, None),
    "gru": (recurrent(nn.GRU, num_layers=2), floats(4, 3), CLASSES, None),
    "writes and picks": (lambda: Net(tensor_play, layer=nn.Linear(6, 6)), floats(6), CLASSES, None),
    "in place on a view": (
        lambda: stack(nn.Linear(3, 4), nn.ReLU(inplace=True)),
        floats(4, 3),
        CLASSES,
        None,
    ),
    "spectral norm": (
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)),
        floats(6),
        CLASSES,
        None,
    ),
    "bilinear": (lambda: Net(lambda m, x: m.pair(x, x), pair=nn.Bilinear(6, 6, 2)), floats(6), CLASSES, None),
    "sparse embedding": (lambda: stack(nn.Embedding(9, 4, sparse=True)), TOKENS, CLASSES, None),
    "one logit": (dense(1), floats(6), CLASSES % 2, None),
    "regression": (dense(1), floats(6), floats(), None),
    "segmentation": (lambda: nn.Conv2d(2, 3, 3, padding=1), floats(2, 4, 4), (floats(4, 4) > 0) * 2, None),
    "custom classes": (dense(3), floats(6), CLASSES, focal),
    "custom numbers": (dense(2), floats(6), floats(2), robust),
    "float64": (
        lambda: nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 3)).double(),
        floats(6),
        CLASSES,
        None,
    ),
}
for name, factory in ARCHITECTURES.items():
    shape = (2, 11, 13) if name.endswith("cnn") else (7,)
    CASES[name] = (lambda factory=factory, shape=shape: factory(shape, 3), floats(*shape), CLASSES, None)


def network_of(factory, x):
    with seeded(0):
        module = factory()
        if any(map(nn.parameter.is_lazy, module.parameters())):
            module.eval()(torch.from_numpy(x))
    return Network(module)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_a_model_trains_and_predicts_as_in_pytorch(name):
    factory, x, y, loss = CASES[name]
    network, objective = network_of(factory, x), Objective(loss)
    shards = Shards(x, y, np.arange(ROWS), np.array([0, 13, ROWS]))
    recipe, shifts = Recipe(1, 4), np.array([[0.5, -1, 0]] * 2, np.float32)
    work = Assignment(np.arange(2), network.read()[None], np.zeros(2, np.int64), 0, 1, 0.01)
    eager = Eager(Setting(network, objective, shards, recipe, shifts), Traits(dropout=True))
    with Plan(export_plan(network, objective, x[:4], y[:4], shift=True)) as plan:
        for expected, found in zip(
            eager.train(work), PlanExecutor(plan, shards, recipe, shifts).train(work), strict=True
        ):
            assert np.abs(expected.updates).max() > 1e-4
            np.testing.assert_allclose(found.updates, expected.updates, atol=2e-6, rtol=1e-3)
            np.testing.assert_allclose(found.losses, expected.losses, rtol=1e-4)
        weights = network.read() + expected.updates[0]
        for rows in (1, ROWS):
            expected = TorchPredictor(network, objective).load(weights).outputs_and_loss(x[:rows], y[:rows])
            found = PlanPredictor(plan).load(weights).outputs_and_loss(x[:rows], y[:rows])
            np.testing.assert_allclose(found[0], expected[0], atol=1e-4)
            assert found[1:] == pytest.approx(expected[1:], rel=1e-4)


def test_dropout_within_attention_is_seeded_and_has_an_effect():
    network = network_of(transformer, TOKENS)
    shards, only = Shards(TOKENS, CLASSES, np.zeros(1, np.int64), np.arange(2)), np.zeros(1, np.int64)
    network.module.block.self_attn.dropout = 0.5
    with Plan(export_plan(network, Objective(), TOKENS[:4], CLASSES[:4], shift=False)) as plan:
        executor = PlanExecutor(plan, shards, Recipe(0, 4))
        first, again, other = (
            next(executor.train(Assignment(only, network.read()[None], only, turn, 1, 0.1))).updates
            for turn in (0, 0, 1)
        )
    assert np.array_equal(first, again) and not np.allclose(first, other)


def bundle_of(factory, x, y=CLASSES):
    return export_plan(network_of(factory, x), Objective(), x[:4], y[:4], shift=False)


def test_a_plan_holds_frozen_weights_once_and_no_others():
    assert 300 * 300 * 4 < len(bundle_of(frozen, floats(6))) < 1.2 * 300 * 300 * 4
    assert len(bundle_of(lambda: stack(nn.Linear(6, 100_000)), floats(6))) < 20_000


def test_a_plan_is_the_same_whatever_the_rows_and_weights_and_names_no_path():
    first = bundle_of(lambda: nn.Linear(6, 3), floats(6))
    second = bundle_of(lambda: [nn.Linear(6, 3), nn.Linear(6, 3)][1], floats(6) + 1, CLASSES[::-1].copy())
    assert first == second
    assert b".py" not in first


def layered(forward):
    return lambda: Net(forward, layer=nn.Linear(6, 4))


@pytest.mark.parametrize(
    ("factory", "reason"),
    [
        (layered(lambda m, x: m.layer(x) if x.sum() > 0 else -m.layer(x)), "reads a tensor's value"),
        (layered(lambda m, x: m.layer(x) + torch.randn(len(x), 4)), "random numbers"),
        (layered(lambda m, x: torch.stack([m.layer(row) for row in x])), "number of rows"),
        (layered(lambda m, x: m.layer(x) * (2 if len(x) > 8 else 1)), "otherwise than in PyTorch"),
        (layered(lambda m, x: m.layer(x).lgamma()), "no operator for lgamma"),
        (layered(lambda m, x: m.layer(torch.from_numpy(np.sin(x.numpy())))), "cannot train without PyTorch"),
        (lambda: nn.Linear(6, 3).bfloat16(), "bfloat16"),
    ],
)
def test_a_model_that_cannot_be_followed_is_refused_with_the_reason(factory, reason):
    with pytest.raises(UnexportableError, match=reason):
        bundle_of(factory, floats(6))
