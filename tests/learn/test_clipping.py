import copy
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tierfed.core.errors import InputError
from tierfed.learn import clipping, row_gradients
from tierfed.learn.clipping import ClippedGradient


def losses(outputs, y):
    return F.cross_entropy(outputs, y, reduction="none")


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def one_by_one(model, x, y, clip):
    totals = [torch.zeros(p.shape, dtype=torch.float64) for p in trainable(model)]
    for row, label in zip(x, y, strict=True):
        loss = losses(model(row[None].clone()), label[None]).sum()
        gradients = torch.autograd.grad(loss, trainable(model), allow_unused=True, materialize_grads=True)
        gradients = [gradient.to_dense().double() for gradient in gradients]
        norm = math.sqrt(sum((gradient**2).sum() for gradient in gradients))
        if 0 < norm < math.inf:
            for total, gradient in zip(totals, gradients, strict=True):
                total += gradient * min(1, clip / norm)
    return totals


def flat(tensors):
    return torch.cat([tensor.flatten().double() for tensor in tensors])


def assert_exact(clipped, model, x, y, clip, tolerance=2e-5):
    found, expected = clipped(x, y, clip), one_by_one(model, x, y, clip)
    assert [total.shape for total in found] == [total.shape for total in expected]
    assert (flat(found) - flat(expected)).norm() <= tolerance * flat(expected).norm()


def prepare(model, shape, rows=7):
    x = torch.randint(9, (rows, shape)) if isinstance(shape, int) else torch.randn(rows, *shape)
    x = x if isinstance(shape, int) else x.to(next(model.parameters()).dtype)
    y = torch.randint(3, (rows,))
    return ClippedGradient(model, trainable(model), losses, (x, y)), x, y


@pytest.fixture(autouse=True)
def seeded():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def no_loop(monkeypatch):
    """Fails a test whose batch is quietly handed to the loop, which would hide a broken fast path."""
    return lambda clipped: monkeypatch.setattr(clipped, "_looped", None)


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def headed(*layers):
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(3))


def mlp(*middle):
    return nn.Sequential(nn.Linear(5, 8), *middle, nn.Linear(8, 3))


def cnn():
    first = nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, nn.Conv2d(4, 16, 3), nn.Flatten(), nn.Linear(64, 3))


def tied():
    model = Net(lambda m, x: m.out(m.table(x).tanh()).mean(1), table=nn.Embedding(9, 4), out=nn.Linear(4, 9))
    model.out.weight = model.table.weight
    return model


def changed(model, change):
    change(model)
    return model


def hooked():
    model = mlp(nn.Tanh())
    model[0].register_forward_hook(lambda layer, inputs, output: output - output.mean(0) / 2)
    return model


def two(function):
    return lambda: Net(function, a=nn.Linear(5, 5), b=nn.Linear(5, 3))


def recurrent(kind):
    return lambda: Net(lambda m, x: m.b(m.a(x)[0][:, -1]), a=kind(5, 4, batch_first=True), b=nn.Linear(4, 3))


# A maker, the shape of a row (a number for so many tokens), and the method that should be chosen.
MODELS = {
    "mlp": (lambda: mlp(nn.Tanh()), (5,), "layers"),
    "in place": (lambda: nn.Sequential(nn.ELU(inplace=True), *mlp(nn.ReLU(True))), (5,), "layers"),
    "cnn": (cnn, (2, 8, 8), "layers"),
    "channels last": (lambda: cnn().to(memory_format=torch.channels_last), (2, 8, 8), "layers"),
    "same padding": (lambda: headed(nn.Conv2d(2, 3, (2, 3), padding="same")), (2, 5, 4), "layers"),
    "reflected": (lambda: headed(nn.Conv1d(2, 3, 3, padding=2, padding_mode="reflect")), (2, 6), "layers"),
    "volume": (lambda: headed(nn.Conv3d(2, 3, 2, padding="valid", bias=False)), (2, 3, 4, 3), "layers"),
    "grouped": (lambda: headed(nn.Conv2d(4, 4, 3, groups=2)), (4, 5, 5), "layers"),
    "transposed": (lambda: headed(nn.ConvTranspose1d(2, 3, 3)), (2, 5), "layers"),
    "layer norm": (lambda: headed(nn.Linear(5, 40), nn.LayerNorm((2, 40)), nn.GELU()), (2, 5), "layers"),
    "long sequence": (lambda: headed(nn.Linear(5, 4), nn.LayerNorm(4, bias=False)), (30, 5), "layers"),
    "embedding": (lambda: headed(nn.Embedding(9, 4, padding_idx=2)), 6, "layers"),
    "long text": (lambda: headed(nn.Embedding(9, 4)), 20, "layers"),
    "tied": (tied, 4, "layers"),
    "reused in a stack": (lambda: mlp(*[nn.Linear(8, 8), nn.Tanh()] * 2), (5,), "layers"),
    "reused": (two(lambda m, x: m.b(m.a(m.a(x).tanh()))), (5,), "layers"),
    "reused kernel": (
        lambda: Net(lambda m, x: m.a(m.a(x).tanh()).mean((2, 3)), a=nn.Conv2d(3, 3, 2)),
        (3, 5, 4),
        "layers",
    ),
    "weight outside": (two(lambda m, x: m.b(m.a(x) @ m.a.weight + m.a.bias)), (5,), "layers"),
    "bias as input": (two(lambda m, x: m.b(m.a(x) * m.a(m.a.bias))), (5,), "layers"),
    "unused layer": (two(lambda m, x: m.b(x)), (5,), "layers"),
    "unused output": (two(lambda m, x: (m.a(x), m.b(x))[1]), (5,), "layers"),
    "no grad": (two(lambda m, x: m.b(torch.no_grad()(m.a)(x) + m.a(x))), (5,), "layers"),
    "folded": (two(lambda m, x: m.b(m.a(x.reshape(-1, 5)).view(len(x), -1, 5).mean(1))), (4, 5), "layers"),
    "time first": (two(lambda m, x: m.b(m.a(x.transpose(0, 1)).tanh().sum(0))), (7, 5), "layers"),
    "mixes rows": (two(lambda m, x: m.b(m.a(x) + x.mean(0))), (5,), "layers"),
    "mixes large rows": (two(lambda m, x: m.b(m.a(x / x.abs().max().clamp(min=1)))), (5,), "layers"),
    "branches on values": (two(lambda m, x: m.b(m.a(x / 9 if x.max() > 1 else x))), (5,), "loop"),
    "hook": (hooked, (5,), "layers"),
    "frozen weight": (lambda: changed(mlp(), lambda m: m[0].weight.requires_grad_(False)), (5,), "layers"),
    "frozen bias": (lambda: changed(mlp(), lambda m: m[0].bias.requires_grad_(False)), (5,), "layers"),
    "frozen batch norm": (lambda: mlp(nn.BatchNorm1d(8).eval()), (5,), "layers"),
    "weight norm": (lambda: mlp(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))), (5,), "layers"),
    "attention": (
        lambda: headed(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)),
        (3, 4),
        "layers",
    ),
    "own parameter": (lambda: Net(lambda m, x: x @ m.w, w=nn.Parameter(torch.randn(5, 3))), (5,), "vmap"),
    "lstm": (recurrent(nn.LSTM), (4, 5), None),
    "gru": (recurrent(nn.GRU), (4, 5), None),
    "sparse": (lambda: headed(nn.Embedding(9, 4, sparse=True)), 6, None),
    "bag": (lambda: headed(nn.EmbeddingBag(9, 4)), 6, None),
    "checkpointed": (two(lambda m, x: m.b(checkpoint(m.a, x, use_reentrant=False))), (5,), None),
    "spare weight": (lambda: changed(mlp(), lambda m: setattr(m[1], "spare", m[0].bias)), (5,), "layers"),
    "double": (lambda: mlp(nn.Tanh()).double(), (5,), "layers"),
}
if hasattr(torch.jit, "script"):  # Later releases of PyTorch have dropped it.
    MODELS["scripted"] = (lambda: torch.jit.script(mlp(nn.Tanh())), (5,), None)


def build(name):
    make, shape, _ = MODELS[name]
    model = make()
    sample = torch.zeros(2, shape).long() if isinstance(shape, int) else torch.zeros(2, *shape)
    model(sample.double() if name == "double" else sample)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model, shape


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("wrapped", [False, True])
def test_the_sum_equals_a_loop_over_rows(name, wrapped, no_loop):
    model, shape = build(name)
    model = Net(lambda m, x: m.inner(x), inner=model) if wrapped else model
    clipped, x, y = prepare(model, shape)
    assert MODELS[name][2] in (clipped.method.replace("stack", "layers"), None)
    if clipped.method != "loop":
        no_loop(clipped)
    before = x.clone()
    for clip in (0.01, 2.0, 1e6):
        assert_exact(clipped, model, x, y, clip)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter *= 0.9
    assert_exact(clipped, model, x[:1], y[:1], 1.0)
    assert torch.equal(x, before)
    assert all(parameter.grad is None for parameter in model.parameters())


@given(
    kernel=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    stride=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    padding=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    dilation=st.integers(1, 2),
    channels=st.sampled_from([1, 3, 24]),
)
@settings(max_examples=25)
def test_any_convolution_takes_the_fast_path(kernel, stride, padding, dilation, channels):
    model = headed(nn.Conv2d(channels, 24, kernel, stride, padding, dilation), nn.Tanh())
    model(torch.zeros(1, channels, 5, 6))
    clipped, x, y = prepare(model, (channels, 5, 6), rows=4)
    assert clipped.method == "stack"
    assert_exact(clipped, model, x, y, 0.5)


def test_large_layers_are_exact_on_the_quicker_kernels(no_loop):
    model = nn.Sequential(nn.Linear(300, 400), nn.Tanh(), nn.Linear(400, 300), nn.Tanh(), nn.Linear(300, 3))
    clipped, x, y = prepare(model, (300,), rows=64)
    no_loop(clipped)
    assert_exact(clipped, model, x, y, 0.5)


@pytest.mark.parametrize(
    "middle", [[nn.Softmax(0)], [nn.Flatten(0), nn.Unflatten(0, (-1, 8))], [type("Own", (nn.ReLU,), {})()]]
)
def test_only_layers_known_to_keep_rows_apart_see_a_whole_batch(middle):
    clipped, x, y = prepare(model := mlp(*middle), (5,))
    assert clipped.method == "layers"
    assert_exact(clipped, model, x, y, 0.5)


def test_a_hook_added_later_is_not_shown_a_whole_batch():
    clipped, x, y = prepare(model := mlp(), (5,))
    model[0].register_forward_hook(lambda layer, inputs, output: output + output.mean(0))
    assert_exact(clipped, model, x, y, 0.5)


@pytest.mark.parametrize(
    "name", ["mlp", "cnn", "mixes rows", "mixes large rows", "branches on values", "gru"]
)
@pytest.mark.parametrize("value", [50.0, 1e25, 3e38, math.inf, math.nan])
def test_no_row_moves_the_sum_by_more_than_the_clip(name, value):
    model, shape = build(name)
    clipped, x, y = prepare(model, shape)
    x[0] = x[0].sign() * value
    assert (flat(clipped(x, y, 1.0)) - flat(clipped(x[1:], y[1:], 1.0))).norm() <= 1 + 1e-5


def test_a_row_that_is_not_finite_counts_as_zero_and_a_huge_one_is_clipped():
    model = nn.Linear(5, 3)
    clipped, x, y = prepare(model, (5,))
    x[1, 0], x[2, 0], x[3] = math.nan, math.inf, x[3] * 1e25
    y[3] = model(x[3]).argmin()
    assert_exact(clipped, model, x, y, 1.0)
    assert flat(clipped(x[1:3], y[1:3], 1.0)).norm() == 0
    assert flat(clipped(x[3:4], y[3:4], 1.0)).norm() == pytest.approx(1)


def test_terms_that_cancel_cannot_hide_a_large_gradient():
    model = Net(lambda m, x: m.a(x).diff(dim=1)[:, 0], a=nn.Linear(64, 16, bias=False))
    clipped, x, y = prepare(model, (2, 64), rows=20)
    x += 1e4
    for row in range(20):
        assert flat(clipped(x[row : row + 1], y[row : row + 1], 1.0)).norm() < 1.01


@pytest.mark.parametrize("name", ["mlp", "branches on values"])
def test_an_empty_batch_gives_zeros(name):
    model, shape = build(name)
    clipped, x, y = prepare(model, shape, rows=0)
    totals = clipped(x, y, 1.0)
    assert [total.shape for total in totals] == [parameter.shape for parameter in model.parameters()]
    assert not flat(totals).any()


def test_a_big_batch_goes_in_pieces(monkeypatch):
    monkeypatch.setattr(clipping, "_PIECE_VALUES", 20_000)
    monkeypatch.setattr(row_gradients, "_CACHED_VALUES", 2500)
    model, shape = build("cnn")
    clipped, x, y = prepare(model, shape, rows=40)
    passes = []
    monkeypatch.setattr(clipped, "_row_losses", lambda *batch: passes.append(len(batch[1])) or losses(*batch))
    clipped(x, y, 1.0)
    assert sum(passes) == 40 and 1 < max(passes) < 20
    assert_exact(clipped, model, x, y, 1.0)


@pytest.mark.parametrize("name", ["mlp", "cnn", "layer norm"])
def test_half_precision_is_summed_in_single(name):
    model, shape = build(name)
    clipped, x, y = prepare(model.bfloat16(), shape)
    assert clipped.method == "stack"
    assert {total.dtype for total in clipped(x, y, 0.1)} == {torch.float32}
    assert flat(clipped(x[:1], y[:1], 0.1)).norm() == pytest.approx(0.1, rel=1e-5)
    assert_exact(clipped, model, x, y, 0.1, tolerance=0.1)


def test_autocast_does_not_loosen_the_clip(no_loop):
    model, shape = build("cnn")
    clipped, x, y = prepare(model, shape)
    no_loop(clipped)
    with torch.autocast("cpu", torch.bfloat16):
        assert flat(clipped(x[:1], y[:1], 0.1)).norm() == pytest.approx(0.1, rel=1e-5)


def test_each_row_has_its_own_dropout_which_the_seed_does_not_give_away():
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(200, 3, bias=False))
    clipped, x, y = prepare(model, (200,), rows=1)
    assert clipped.method == "stack" and model.training

    def kept(rows):
        torch.manual_seed(0)
        return clipped(x.repeat(rows, 1), y.repeat(rows), 1.0)[0][0] != 0

    assert 40 < kept(1).sum() < 160
    assert not torch.equal(kept(1), kept(1))
    assert kept(60).all()


def test_a_path_not_taken_on_trial_is_still_exact():
    model = two(lambda m, x: m.b(m.a(x) + (m.a.weight[0] if m.late else 0)))()
    model.late = False
    clipped, x, y = prepare(model, (5,))
    model.late = True
    assert_exact(clipped, model, x, y, 1.0)


@pytest.mark.parametrize("branch", [False, True])
def test_a_row_cannot_reach_the_next_through_an_attribute(branch):
    def carry(model, x):
        model.last = model.a(x + model.last.detach()) if not branch or x.sum() < 99 else x
        return model.b(model.last)

    model = two(carry)()
    model.last = torch.zeros(1, 5)
    clipped, x, y = prepare(model, (5,))
    assert (clipped.method == "loop") == branch
    apart = sum(flat(clipped(x[row : row + 1], y[row : row + 1], 1.0)) for row in range(len(x)))
    assert torch.allclose(flat(clipped(x, y, 1.0)), apart, atol=1e-5) and not model.last.any()


def test_rows_leave_no_trace_in_buffers():
    def remember(model, x):
        if x.max() > 5:
            model.peak.copy_(x.max())
        return model.b(model.a(x) / model.peak.clone())

    model = two(remember)()
    model.register_buffer("peak", torch.ones(()))
    clipped, x, y = prepare(model, (5,))
    clipped(x * 100, y, 1.0)
    assert model.peak == 1


@pytest.mark.parametrize(
    ("model", "shape", "advice"),
    [
        (mlp(nn.BatchNorm1d(8)), (5,), "GroupNorm"),
        (
            nn.Sequential(nn.InstanceNorm1d(1, track_running_stats=True), nn.Flatten(), mlp()),
            (1, 5),
            "running statistics",
        ),
        (nn.Sequential(nn.Embedding(9, 3, max_norm=99.0), nn.Flatten()), 1, "max_norm"),
    ],
)
def test_a_model_that_remembers_rows_is_refused(model, shape, advice):
    with pytest.raises(InputError, match=advice):
        prepare(model, shape)


def test_bad_arguments_are_refused():
    clipped, x, y = prepare(model := mlp(), (5,))
    for clip in (0, -1, math.nan, math.inf):
        with pytest.raises(InputError, match="clipping norm"):
            clipped(x, y, clip)
    with pytest.raises(InputError, match="labels"):
        clipped(x, y[1:], 1.0)
    with pytest.raises(InputError, match="made-up row"):
        prepare(model, (4,))
    for parameters in ([], trainable(model) * 2, trainable(mlp())):
        with pytest.raises(InputError, match="trainable parameters"):
            ClippedGradient(model, parameters, losses, (x, y))


def test_threads_work_side_by_side():
    model, shape = build("cnn")

    def work(own):
        clipped, x, y = prepare(own, shape)
        for _ in range(5):
            assert_exact(clipped, own, x, y, 1.0)
        return clipped.method

    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(work, [copy.deepcopy(model) for _ in range(3)])) == {"stack"}
